"""In `mode: observe`, works out what the policy would have done.

The recent traffic is replayed through the real core and control loop, on an engine fitted to the same
traffic. That takes seconds, so each report is made in a process of its own.
"""

import asyncio
import logging
import math
import time
from collections import deque

from controller.capacity.replay import Report, report
from controller.capacity.summary import Result
from controller.core.request import Outcome
from controller.core.settings import Settings
from controller.service.dispatcher import Dispatcher
from controller.telemetry.recorder import Row, subscribe_to_rows
from controller.traces.format import RequestRow, Traffic, WindowRow
from controller.worker import AsyncWorker

log = logging.getLogger(__name__)

LEAST_WINDOWS = 50
_REQUESTS_KEPT = 3000
_WINDOWS_KEPT = 4000
_POLL_S = 2.0
_LEAST_REST_S = 10.0
_REST_PER_WORK = 9  # so that reports take at most a tenth of a core
_TIMEOUT_S = 300.0
_LOG_EVERY_S = 300.0
_SETTLING_S = 30.0
_NICENESS = 15  # nothing waits for a report


class Shadow:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._requests: deque[RequestRow] = deque(maxlen=_REQUESTS_KEPT)
        self._windows: deque[WindowRow] = deque(maxlen=_WINDOWS_KEPT)
        self._has_news = False
        self._report: dict[str, object] | None = None
        self._trouble: str | None = None
        self._next_log_s = 0.0
        subscribe_to_rows(dispatcher.events, self._keep)

    @property
    def _settings(self) -> Settings:
        return self._dispatcher.scheduler.settings

    @property
    def _observing(self) -> bool:
        return self._settings.observing

    def as_json(self) -> dict[str, object] | None:
        if not self._observing:
            return None
        waiting = (
            None if self._report else f"the first report comes once {LEAST_WINDOWS} windows have been served"
        )
        return {"trouble": self._trouble or waiting, "report": self._report}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            started_s = time.monotonic()
            if self._has_news and await self.refresh():
                await asyncio.sleep(max(_LEAST_REST_S, _REST_PER_WORK * (time.monotonic() - started_s)))

    async def refresh(self) -> bool:
        """Make a new report. False if there is too little to go on."""
        settings = self._settings
        if (question := self._question()) is None:
            return False
        self._has_news = False
        try:
            async with AsyncWorker(niceness=_NICENESS) as worker:
                found = await worker.call(report, *question, timeout_s=_TIMEOUT_S)
        except OSError as error:
            self._trouble = f"the last report could not be made: {str(error) or 'it took too long'}"
            log.warning("%s", self._trouble)
            return True
        if settings is self._settings:
            self._publish(found)
        return True

    def _keep(self, record: Row) -> None:
        if not self._observing:
            return
        self._has_news = True
        if isinstance(record, WindowRow):
            self._windows.append(record)
        elif not math.isnan(record.audio_s):
            self._requests.append(record)

    def reconfigure(self) -> None:
        """Call when the model's settings have changed."""
        self._report, self._has_news, self._next_log_s = None, self._observing, 0.0
        self._trouble = None
        if not self._observing:
            self._requests.clear()
            self._windows.clear()

    def _question(self) -> tuple[Traffic, Settings, int] | None:
        # Of the newest requests only the quick ones have ended, and they would flatter what was observed.
        now = time.monotonic()
        unfinished = [
            RequestRow(each.arrived_s, each.audio_s, attributes=each.attributes)
            for each in self._dispatcher.handles
        ]
        until_s = min((each.at_s for each in unfinished if each.at_s > now - _SETTLING_S), default=now)
        # Likewise, of the oldest only the slow ones are still kept.
        is_full = len(self._requests) == _REQUESTS_KEPT
        since_s = self._requests[0].at_s + self._requests[0].latency_s if is_full else 0.0
        if len(self._windows) == _WINDOWS_KEPT:  # long recordings, whose windows would take long to replay
            since_s = max(since_s, self._windows[0].at_s)
        requests = [each for each in (*self._requests, *unfinished) if since_s <= each.at_s < until_s]
        windows = [each for each in self._windows if each.at_s < until_s]
        served = sum(each.outcome is Outcome.COMPLETED and each.windows > 0 for each in requests)
        if not served or len(windows) < LEAST_WINDOWS:
            return None
        replicas = sum(endpoint.up for endpoint in self._dispatcher.fleet.endpoints)
        return Traffic.of(requests, windows), self._settings, max(1, replicas)

    def _publish(self, report: Report) -> None:
        sides = {"observed": report.observed.as_json(), "predicted": report.predicted.as_json()}
        self._report, self._trouble = {"time": time.time()} | report._asdict() | sides, report.doubt
        del self._report["doubt"]
        if time.monotonic() >= self._next_log_s:
            self._next_log_s = time.monotonic() + _LOG_EVERY_S
            log.info(
                "observing: the last %d requests had %s. With the policy enforced, they would have had %s.",
                report.requests,
                _in_words(report.observed),
                _in_words(report.predicted),
            )
            if report.doubt:
                log.warning("%s", report.doubt)


def _in_words(result: Result) -> str:
    latencies = (("P50", result.p50_s), ("P95", result.p95_s))
    parts = [f"{name} {value_s:.2f} s" for name, value_s in latencies if value_s is not None]
    parts += [
        f"{each.objective.name!r} {each.on_time:.1%} on time ({'held' if each.holds else 'missed'})"
        for each in result.objectives
        if each.on_time is not None
    ]
    return ", ".join(parts)
