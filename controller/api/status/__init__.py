"""The daemon's state, as JSON and as a page."""

import math
import time
from dataclasses import asdict
from itertools import islice

from aiohttp import web

from controller.core.replica import Replica
from controller.core.traits import Task
from controller.service.health import Health
from controller.service.services import Services
from controller.service.shadow import Shadow
from controller.service.steering import Steering

_DECISIONS_SHOWN = 20


class StatusRoutes:
    def __init__(self, services: Services, steering: Steering, shadow: Shadow) -> None:
        self._dispatcher = services.dispatcher
        self._steering = steering
        self._shadow = shadow

    def table(self) -> list[web.RouteDef]:
        return [web.get("/status", self._status)]

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def _status(self, _: web.Request) -> web.Response:
        dispatcher, loop, now = self._dispatcher, self._steering.loop, time.monotonic()
        scheduler = dispatcher.scheduler
        settings, replicas = scheduler.settings, scheduler.replicas
        kappas = scheduler.kappas.values().items()
        return web.json_response(
            {
                "ready": dispatcher.ready,
                "draining": dispatcher.draining,
                "model": dispatcher.model,
                "order": scheduler.order,
                "adaptive": settings.pinned_order is None,
                "switches": loop.switches.total(),
                "in_flight": sum(len(replica.running) for replica in replicas),
                "in_flight_limit": sum(replica.limit for replica in replicas),
                "open_requests": scheduler.open_requests,
                **asdict(loop.observer.observe(now)),
                "kappa": {code: k for (code, task), k in kappas if code and task is Task.TRANSCRIBE},
                "kappa_translating": {
                    code: k for (code, task), k in kappas if code and task is Task.TRANSLATE
                },
                "replicas": list(map(_describe_replica, dispatcher.health, replicas)),
                "decisions": [
                    d.as_json(time.time() - (now - d.at_s))
                    for d in islice(reversed(loop.decisions), _DECISIONS_SHOWN)
                ],
            }
        )


def _describe_replica(health: Health, replica: Replica) -> dict[str, object]:
    model = replica.model
    return {
        "address": health.backend.address,
        "up": health.up,
        "trouble": health.trouble or None,
        "in_flight": len(replica.running),
        "in_flight_limit": replica.limit,
        "latency_model": asdict(model) | {"knee": None if model.knee == math.inf else model.knee},
    }
