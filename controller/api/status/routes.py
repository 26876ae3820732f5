"""Serves the status, and samples it once a second for as long as there is traffic."""

import asyncio
import math
import time

from aiohttp import web

from controller.api.status.assets import Assets
from controller.api.status.report import Reporter
from controller.api.status.timeline import Timeline
from controller.api.status.traffic import Traffic
from controller.core.jobs import Request
from controller.service.accounts.entry import Entry
from controller.service.invalid import InvalidRequestError
from controller.service.learning.steering import Steering
from controller.service.services import Services
from controller.service.traffic.shadow import Shadow

_PAST_THE_SECOND_S = 0.005  # uvloop's timers are in milliseconds, and can fire early


class StatusRoutes:
    def __init__(self, services: Services, steering: Steering, shadow: Shadow) -> None:
        scheduler = services.dispatcher.scheduler
        self._traffic = Traffic(scheduler)
        self._timeline = Timeline(scheduler, steering, self._traffic)
        self._reporter = Reporter(services, steering, shadow, self._traffic, self._timeline)
        self._services = services
        self._timer: asyncio.TimerHandle | None = None

    def table(self) -> list[web.RouteDef]:
        return [web.get("/status", self._status), *Assets().table()]

    async def start(self) -> None:
        self._services.dispatcher.watchers.append(self)
        self._services.ledger.listeners.append(self._answered)

    async def close(self) -> None:
        self._services.dispatcher.watchers.remove(self)
        self._services.ledger.listeners.remove(self._answered)
        if self._timer:
            self._timer.cancel()

    def arrived(self, request: Request, now: float) -> None:
        self._traffic.arrived(request, now)
        self._timeline.follow_regime()
        self._sample_soon()

    def ended(self, request: Request) -> None:
        self._traffic.ended(request)

    def _answered(self, entry: Entry) -> None:
        self._traffic.answered(entry, time.monotonic())
        self._sample_soon()

    def _sample_soon(self) -> None:
        if self._timer is None:
            delay_s = 1 - time.monotonic() % 1 + _PAST_THE_SECOND_S
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._sample)

    def _sample(self) -> None:
        self._timer, now = None, time.monotonic()
        if self._traffic.open:
            self._traffic.second_at(now)  # a second in which requests only wait is not idle
        if any(self._traffic.since(math.floor(now))):
            self._sample_soon()
        self._timeline.sample(now)

    async def _status(self, request: web.Request) -> web.Response:
        now = time.monotonic()
        self._timeline.follow_switches()
        status = self._reporter.report(now)
        if "history" in request.query:
            status["history"] = self._timeline.as_json(_span_s(request.query["history"]), now)
        return web.json_response(_finite(status), headers={"Cache-Control": "no-store"})


def _span_s(text: str) -> float:
    try:
        if (span_s := float(text)) >= 0:
            return span_s
    except ValueError:
        pass
    raise InvalidRequestError("history is a number of seconds, such as 600.", param="history")


def _finite(value: object) -> object:
    """JSON has no NaN and no infinity, and a browser refuses a whole document that holds one."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return value
