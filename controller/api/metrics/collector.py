"""Joins what is counted as it happens with what is read at a scrape."""

import asyncio
import time

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from controller.api.metrics.catalog import families
from controller.api.metrics.histogram import Histogram
from controller.api.metrics.requests import RequestMetrics
from controller.api.metrics.state import read_state
from controller.service.learning.steering import Steering
from controller.service.services import Services

_WINDOW_EDGES_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 120)


class Metrics:
    def __init__(self, services: Services, steering: Steering) -> None:
        self._services = services
        self._steering = steering
        self._requests = RequestMetrics(services.policy.current)
        self._windows = Histogram(_WINDOW_EDGES_S)
        services.ledger.listeners.append(self._requests.count)
        services.policy.on_change(self._requests.follow)
        services.dispatcher.on_reply.append(lambda _window, _reply, seconds: self._windows.observe(seconds))
        self._process = ProcessCollector(registry=None)

    async def exposition(self) -> bytes:
        """The values are of one moment. With many tenants, writing them out would hold up the event loop."""
        now = time.monotonic()
        state = read_state(self._services, self._steering, now)
        readings = self._requests.read(now) | state | {"window_seconds": self._windows}
        snapshot = _Snapshot([*families(readings), *self._process.collect()])
        return await asyncio.to_thread(generate_latest, snapshot)


class _Snapshot(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics
