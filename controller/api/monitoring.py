"""The routes for operators and their machines: health and metrics."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from controller.api.metrics.collector import Metrics
from controller.service.learning.steering import Steering
from controller.service.services import Services


class Monitoring:
    def __init__(self, services: Services, steering: Steering) -> None:
        self._dispatcher = services.dispatcher
        self._metrics = Metrics(services, steering)

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self._alive),
            web.get("/readyz", self._ready),
            web.get("/metrics", self._scrape),
        ]

    async def _alive(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, _: web.Request) -> web.Response:
        if not self._dispatcher.ready:
            raise self._dispatcher.unready()
        return web.Response(text="ok\n")

    async def _scrape(self, _: web.Request) -> web.Response:
        body = await self._metrics.exposition()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
