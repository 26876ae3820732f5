"""Events on their way to the client. Whoever has one to send never waits for the client to read."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable

from controller.api.realtime.server_events import Event

MAX_UNSENT_BYTES = 2**20


class Outbox:
    def __init__(self, on_overflow: Callable[[], None]) -> None:
        self.overflowed = False
        self._on_overflow = on_overflow
        self._messages: asyncio.Queue[str | None] = asyncio.Queue()
        self._unsent_bytes = 0

    def put(self, event: Event) -> None:
        """After an overflow nothing more is taken, so what the client does get has no gaps."""
        if not self.overflowed:
            self._put(event)
            if self._unsent_bytes > MAX_UNSENT_BYTES:
                self.overflowed = True
                self._on_overflow()

    def put_last(self, event: Event) -> None:
        self._put(event)
        self._messages.put_nowait(None)

    async def deliver(self, send: Callable[[str], Awaitable[None]]) -> None:
        """Returns once the last event is sent."""
        while message := await self._messages.get():
            await send(message)
            self._unsent_bytes -= len(message)

    def _put(self, event: Event) -> None:
        message = json.dumps({**event, "event_id": f"event_{secrets.token_hex(10)}"}, separators=(",", ":"))
        self._unsent_bytes += len(message)  # it is ASCII
        self._messages.put_nowait(message)
