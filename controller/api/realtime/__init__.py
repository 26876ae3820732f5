"""Live transcription, in OpenAI's Realtime WebSocket protocol."""

from aiohttp import web

from controller.service.services import Services


class RealtimeDoor:
    def __init__(self, services: Services) -> None:
        self._services = services

    def table(self) -> list[web.RouteDef]:
        return []
