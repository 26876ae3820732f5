"""Shows what a long command is doing, on standard error: a bar on a terminal, and elsewhere a rare line."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Self

import rich.progress
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

_TICK_S = 0.5
_LEAST_SILENCE_S = 15.0
_SILENCE_SHARE = 0.1  # of the time so far, so that a run of hours does not fill a log


class _Step(NamedTuple):
    text: str
    share_done: Callable[[], float] | None


class Progress:
    """It has a thread of its own, so a step that never calls back is not silent either."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = rich.progress.Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            auto_refresh=False,
        )
        self._step: _Step | None = None
        self._started_s = self._said_s = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="progress", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def begin(self, text: str, share_done: Callable[[], float] | None = None) -> None:
        """`share_done` is called on another thread."""
        self._step = _Step(text, share_done)

    def announce(self, text: str, share_done: Callable[[], float] | None = None) -> None:
        """Begin a step that deserves its own line in a log."""
        self.begin(text, share_done)
        if not self._console.is_terminal:
            self.say(text)

    def say(self, line: str) -> None:
        self._said_s = time.monotonic()
        self._console.print(line)

    def _follow(self) -> None:
        if not self._console.is_terminal:
            while not self._stopped.wait(_TICK_S):
                self._log()
            return
        with self._bar:
            shown = None
            while not self._stopped.wait(_TICK_S):
                if step := self._step:
                    self._draw(step, is_new=step is not shown)
                    shown = step

    def _draw(self, step: _Step, *, is_new: bool) -> None:
        if is_new:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(step.text, total=1 if step.share_done else None)
        self._bar.update(self._bar.task_ids[0], completed=step.share_done and step.share_done(), refresh=True)

    def _log(self) -> None:
        now, step = time.monotonic(), self._step
        elapsed_s = now - self._started_s
        if step and now - self._said_s >= max(_LEAST_SILENCE_S, _SILENCE_SHARE * elapsed_s):
            done = f"{step.share_done():.0%} done, " if step.share_done else ""
            self.say(f"{step.text} ({done}{elapsed_s:,.0f} s so far)")
