"""Runs the control loop in the daemon. Plans are computed in a worker, and never hold up the event loop."""

import asyncio
import logging
import time
from functools import partial
from importlib import import_module

from controller.control.loop import POLL_S, ControlLoop, Decision
from controller.control.plan import plan
from controller.core.scheduler import Scheduler
from controller.service.events import Arrived, Ended, Events
from controller.worker import AsyncWorker

log = logging.getLogger(__name__)

_PLAN_TIMEOUT_S = 30.0
_PLANNER_NICENESS = 5  # requests come first, but a plan must still get its turn on a busy machine


class ControlTask:
    def __init__(self, scheduler: Scheduler, events: Events, model: str = "") -> None:
        self._prefix = f"{model}: " if model else ""
        self.loop = ControlLoop(scheduler, time.monotonic())
        self.planner = AsyncWorker(partial(import_module, plan.__module__), niceness=_PLANNER_NICENESS)
        self._scheduler = scheduler
        self._busy = asyncio.Event()
        events.subscribe(Arrived, self._arrived)
        events.subscribe(Ended, lambda event: self.loop.ended(event.record))

    def reconfigure(self) -> None:
        if decision := self.loop.reconfigure(time.monotonic()):
            self._log(decision)

    def _arrived(self, event: Arrived) -> None:
        self.loop.arrived(event.record, event.now)
        self._busy.set()

    async def run(self) -> None:
        async with self.planner:
            self.planner.start()  # now, so that the first burst does not wait for its imports
            while True:
                if self._scheduler.open_requests < 2:
                    self._busy.clear()
                    await self._busy.wait()  # with nothing to order, it looks only after an arrival
                await asyncio.sleep(POLL_S)
                try:
                    await self._consider()
                except Exception:  # the order in force still serves, and the next poll may do better
                    log.exception("the control loop went wrong")

    async def _consider(self) -> None:
        if snapshot := self.loop.poll(time.monotonic()):
            answer = None
            try:
                answer = await self.planner.call(plan, snapshot, timeout_s=_PLAN_TIMEOUT_S)
            except OSError as error:  # a process that dies or hangs costs one plan
                log.warning("the planner gave no answer (%s); starting another", type(error).__name__)
                await self.planner.close()
                self.planner.start()
            finally:
                decision = self.loop.answer(answer, time.monotonic())
            self._log(decision)

    def _log(self, decision: Decision) -> None:
        switched = decision.after is not decision.before
        seen = decision.inputs
        scores = {
            order: "/".join(f"{part:.2f}" for part in score) for order, score in decision.scores.items()
        }
        log.info(
            "%sorder %s: %s; %s. fill=%s capacity=%.1f..%.1f/s rate=%.1f/s mean_audio=%.1fs queued=%d "
            "backlog=%.1fs scores: %s",
            self._prefix,
            f"{decision.before} -> {decision.after}" if switched else f"stays {decision.after}",
            decision.trigger,
            decision.reason,
            decision.fill,
            *self._scheduler.pool.capacity_range_per_s,
            seen.arrival_rate_per_s,
            seen.mean_audio_s,
            seen.queued_requests,
            seen.backlog_s,
            " ".join(f"{order}={score}" for order, score in scores.items()),
        )
