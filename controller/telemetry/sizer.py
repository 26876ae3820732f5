"""Keeps `replicas_needed` up to date. Its replays take seconds, so each is made in a process of its own."""

import asyncio
import logging
import time

from controller.capacity.needed import ReplicasNeeded, size
from controller.jobs.service import Jobs
from controller.service.dispatcher import Dispatcher
from controller.telemetry.recorder import subscribe_to_rows
from controller.worker import AsyncWorker

log = logging.getLogger(__name__)

POLL_S = 30.0
_REST_PER_WORK = 19  # so that it takes at most a twentieth of a core
_LONGEST_REST_S = 600.0  # on a busy machine, most of that work was waiting for a core
_TIMEOUT_S = 600.0
_NICENESS = 15


class Sizer:
    def __init__(self, dispatcher: Dispatcher, jobs: Jobs) -> None:
        self._needed = ReplicasNeeded(dispatcher.scheduler)
        self._dispatcher = dispatcher
        self._jobs = jobs
        subscribe_to_rows(dispatcher.events, self._needed.keep, background=False)

    def replicas_needed(self, now: float) -> float:
        return round(self._needed.value(now, self._jobs.forecast_of(self._dispatcher).busy_replicas), 3)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            started_s = time.monotonic()
            await self.refresh()
            await asyncio.sleep(min(_LONGEST_REST_S, _REST_PER_WORK * (time.monotonic() - started_s)))

    async def refresh(self) -> None:
        if question := self._needed.question(time.monotonic()):
            try:
                async with AsyncWorker(niceness=_NICENESS) as worker:
                    self._needed.sizing = await worker.call(size, question, timeout_s=_TIMEOUT_S)
            except OSError as error:
                cause = str(error) or "it took too long"
                log.warning("the replay behind replicas_needed failed, so its last result stands: %s", cause)
