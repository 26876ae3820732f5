"""Reads a recording's windows a step at a time, off the event loop."""

import asyncio
import os
import time
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import numpy as np

from controller.audio.decode import Decoder
from controller.audio.recording import Recording
from controller.audio.samples import Samples, to_seconds
from controller.audio.windows import MAX_WINDOW, CutRules, Window, WindowCutter

_LARGEST_CLIP_BYTES = 12 * 2**20  # 30 s of stereo at 48 kHz in 32 bits


class DecodePools:
    """Two pools, so that a short clip never waits for a thread behind long recordings."""

    def __init__(self, threads: int | None = None) -> None:
        threads = threads or _usable_cores()
        self.short = ThreadPoolExecutor(threads, "decode-short")
        self.long = ThreadPoolExecutor(threads, "decode-long")

    def close(self) -> None:
        self.short.shutdown(wait=False, cancel_futures=True)
        self.long.shutdown(wait=False, cancel_futures=True)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WindowReader:
    """Hands out a recording's windows in the order of their starts, and closes it at the end."""

    def __init__(
        self,
        recording: Recording,
        pools: DecodePools,
        rules: CutRules,
        *,
        max_duration_s: float,
        split_channels: bool = False,
    ) -> None:
        self.finished = False
        self.waited_s = 0.0  # for its turn at decoding
        self.worked_s = 0.0
        self._recording = recording
        self._pools = pools
        self._rules = rules
        self._split_channels = split_channels
        self._decoder = Decoder(recording, max_duration_s=max_duration_s, split_channels=split_channels)
        self._cutters: list[WindowCutter] = []
        self._max_samples = MAX_WINDOW
        self._steps = self._run()
        self._step: Future[list[Window]] | None = None

    @property
    def duration_s(self) -> float:
        """Provisional until `finished`."""
        return self._decoder.duration_s

    async def read(self, max_samples: int = MAX_WINDOW) -> list[Window]:
        """Do one step of bounded work, which may give no window. A clip takes only one step."""
        self._max_samples = max_samples
        if self._decoder.is_raw and self._recording.in_memory and self.duration_s <= to_seconds(max_samples):
            return self._work()  # scaling the samples costs less than a hop to a thread and back
        may_be_short = self._step is None and self._recording.size_bytes <= _LARGEST_CLIP_BYTES
        pool = self._pools.short if may_be_short else self._pools.long
        idle_s = time.perf_counter() - self.worked_s
        self._step = pool.submit(self._work)
        try:
            return await asyncio.wrap_future(self._step)
        finally:
            self.waited_s += time.perf_counter() - self.worked_s - idle_s

    def _work(self) -> list[Window]:
        started_s = time.perf_counter()
        try:
            return next(self._steps)
        finally:
            self.worked_s += time.perf_counter() - started_s

    def close(self) -> None:
        """A thread cannot be interrupted, so a step that is running closes the reader as it ends."""
        if self._step is None or self._step.cancel() or self._step.done():
            self._release()
        else:
            self._step.add_done_callback(lambda _: self._release())

    def _release(self) -> None:
        self._steps.close()
        self._recording.close()
        self._step = None

    def _run(self) -> Generator[list[Window], None, None]:
        pending: list[Window] = []
        measured = False
        with closing(self._decoder.blocks()) as blocks:
            for block in blocks:
                pending += self._feed(block)
                if self._decoder.decoded_samples <= MAX_WINDOW:
                    continue
                if not measured:
                    measured = True
                    yield []  # it is a long recording: the rest belongs in the other pool
                    yield from ([] for _ in self._decoder.measure())
                yield _take_before(min(cutter.position for cutter in self._cutters), pending)
        for cutter in self._cutters:
            cutter.max_samples = self._max_samples
            pending += cutter.flush()
        self._recording.close()
        self.finished = True
        yield _take_before(self._decoder.decoded_samples, pending)

    def _feed(self, block: Samples) -> list[Window]:
        channels, length = block.shape
        for channel in range(len(self._cutters), channels):
            label = channel if self._split_channels else None
            position = self._decoder.decoded_samples - length
            self._cutters.append(WindowCutter(self._rules, channel=label, position=position))
        windows = []
        for channel, cutter in enumerate(self._cutters):
            cutter.max_samples = self._max_samples
            windows += cutter.feed(block[channel] if channel < channels else np.zeros(length, np.float32))
        return windows


def _take_before(position: int, pending: list[Window]) -> list[Window]:
    pending.sort(key=lambda window: (window.start, window.channel))
    ready = [window for window in pending if window.start < position]
    del pending[: len(ready)]
    return ready
