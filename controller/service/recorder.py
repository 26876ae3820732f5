"""Records the traffic as a trace."""

from controller.service.services import Services


class Recorder:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def start(self) -> None: ...

    async def close(self) -> None: ...
