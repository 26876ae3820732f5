"""Where senders wait for room in a full queue, under `when_full: wait`."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from controller.core.jobs import Request

MOST_WAITING = 10_000


class Lobby:
    """First come, first served. A sender is let in before it wakes, or a newcomer would take its place."""

    def __init__(self, let_in: Callable[[Request], bool]) -> None:
        self._let_in = let_in
        self._turns: OrderedDict[Request, asyncio.Future[None]] = OrderedDict()

    @property
    def full(self) -> bool:
        return len(self._turns) >= MOST_WAITING

    @property
    def first(self) -> Request | None:
        return next(iter(self._turns), None)

    async def wait(self, request: Request, timeout_s: float) -> None:
        """Return when it has been let in, the lobby is cleared, or the time is up."""
        turn = self._turns[request] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([turn], timeout=timeout_s)
        finally:
            if self._turns.pop(request, None):
                self.call_next()  # a long recording may have held up short ones that fit

    def call_next(self) -> None:
        while self.first and self._let_in(self.first):
            self._turns.popitem(last=False)[1].set_result(None)

    def clear(self) -> None:
        while self._turns:
            self._turns.popitem(last=False)[1].set_result(None)
