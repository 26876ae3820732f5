"""Feeds waiting windows, oldest first, to a fixed number of blocking instances."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from triton_models.shared.engine import Transcript, Window

if TYPE_CHECKING:
    from triton_models.whisper_ct2.recogniser import Recogniser


@dataclass(frozen=True, slots=True, eq=False)
class _Job:
    window: Window
    result: asyncio.Future[Transcript]
    is_redo: bool = False

    @property
    def decoding(self) -> tuple[str, float, int, int]:
        """What the rows of one CTranslate2 call must have in common."""
        return self.window.prompt, self.window.temperature, self.window.beams, self.window.max_tokens


class BatchingEngine:
    """An instance that falls free takes up to `batch` of the windows that wait; it never waits for more."""

    def __init__(self, recogniser: "Recogniser", *, instances: int, batch: int) -> None:
        self.capabilities = replace(recogniser.capabilities, parallel_windows=instances * batch)
        self._recogniser = recogniser
        self._batch = batch
        self._waiting: list[_Job] = []
        self._arrived = asyncio.Event()
        self._threads = ThreadPoolExecutor(instances, thread_name_prefix="instance")
        self._instances = [asyncio.create_task(self._serve()) for _ in range(instances)]

    @property
    def waiting_windows(self) -> int:
        return sum(not job.result.cancelled() for job in self._waiting)

    async def transcribe(self, window: Window) -> Transcript:
        job = _Job(window, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._arrived.set()
        return await job.result

    async def close(self) -> None:
        for instance in self._instances:
            instance.cancel()
        await asyncio.gather(*self._instances, return_exceptions=True)
        self._threads.shutdown()

    async def _serve(self) -> None:
        while True:
            if jobs := self._take_batch():
                await self._run(jobs)
            else:
                self._arrived.clear()
                await self._arrived.wait()

    def _take_batch(self) -> list[_Job]:
        wanted = [job for job in self._waiting if not job.result.cancelled()]
        jobs = [job for job in wanted if job.decoding == wanted[0].decoding][: self._batch]
        self._waiting = [job for job in wanted if job not in jobs]
        return jobs

    async def _run(self, jobs: Sequence[_Job]) -> None:
        """CTranslate2 cannot be interrupted, so a cancelled batch stops between encoding and decoding."""
        loop = asyncio.get_running_loop()
        windows = [job.window for job in jobs]
        try:
            encoded = await loop.run_in_executor(self._threads, self._recogniser.encode, windows)
            if all(job.result.cancelled() for job in jobs):
                return
            transcripts = await loop.run_in_executor(self._threads, self._recogniser.decode, windows, encoded)
        except Exception as error:
            for job in jobs:
                if not job.result.cancelled():
                    job.result.set_exception(error)
        else:
            for job, transcript in zip(jobs, transcripts, strict=True):
                if transcript is None:  # a short pass in doubt, which has already waited its turn
                    self._waiting.insert(
                        0, _Job(replace(job.window, full_pass=True), job.result, is_redo=True)
                    )
                    self._arrived.set()
                elif not job.result.cancelled():
                    job.result.set_result(
                        replace(transcript, encoder_pass="redone") if job.is_redo else transcript
                    )
