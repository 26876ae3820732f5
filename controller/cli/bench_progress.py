"""A benchmark's progress: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable
from typing import Self

from rich import progress
from rich.console import Console

_LINE_EVERY_S = 15.0


class Progress:
    def __init__(self, on_measured: Callable[[], None]) -> None:
        self._on_measured = on_measured
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._last_line_s = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def begin(self, task: str, requests: int | None = None) -> None:
        self._clear()
        self._bar.add_task(task, total=requests)
        self._log(task if requests is None else f"{task}: sending {requests:,} requests")

    def advance(self, ended: int) -> None:
        (task,) = self._bar.tasks
        self._bar.update(task.id, completed=ended)
        if time.monotonic() - self._last_line_s >= _LINE_EVERY_S:
            self._log(f"{task.description}: {ended:,} of {task.total:,.0f} ended")

    def measured(self, finding: str) -> None:
        self._clear()
        self._on_measured()
        self._console.print(finding)

    def _clear(self) -> None:
        for task_id in self._bar.task_ids:
            self._bar.remove_task(task_id)

    def _log(self, line: str) -> None:
        self._last_line_s = time.monotonic()
        if self._bar.disable:
            self._console.print(line)
