"""In `mode: observe`, works out what the policy would have done."""

from controller.service.services import Services


class Shadow:
    def __init__(self, services: Services) -> None:
        self._services = services

    def as_json(self) -> dict[str, object] | None:
        return None

    async def start(self) -> None: ...

    async def close(self) -> None: ...
