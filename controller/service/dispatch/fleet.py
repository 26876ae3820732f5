"""The backends, as they come and go. `members` is in step with the scheduler's replicas."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress

from controller.backends.backend import Backend, UnsuitableModelError
from controller.core.scheduler import Scheduler
from controller.service.dispatch.health import Health

log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self, scheduler: Scheduler, backends: Sequence[Backend], on_change: Callable[[], None]
    ) -> None:
        pairs = zip(backends, scheduler.replicas, strict=True)
        self.members = [Health(backend, replica, on_change) for backend, replica in pairs]
        self.addresses = [backend.address for backend in backends]
        self._scheduler = scheduler
        self._on_change = on_change
        self._watches: dict[Health, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def any_up(self) -> bool:
        return any(member.up for member in self.members)

    async def start(self) -> None:
        """Probe every backend, and go on watching them. Those that are down are waited for."""
        await asyncio.gather(*(member.probe() for member in self.members))
        for member in self.members:
            self._watch(member)

    async def add(self, backend: Backend) -> None:
        if returning := self._named(backend.address):
            returning.set_retiring(False)
            await backend.close()
            return
        member = Health(backend, self._scheduler.add_replica(), self._on_change)
        self.members.append(member)
        self.addresses.append(backend.address)
        self._watch(member)
        with suppress(UnsuitableModelError):  # its watch will say so, and the others go on serving
            await member.probe()

    def retire(self, address: str) -> None:
        if member := self._named(address):
            member.set_retiring(True)
            self.release(member)

    def release(self, member: Health) -> None:
        """Let a retiring member go, if its last window has returned."""
        if not member.retiring or member.replica.running:
            return
        index = self.members.index(member)
        del self.members[index], self.addresses[index]
        self._scheduler.pool.remove(index)
        if watch := self._watches.pop(member, None):
            watch.cancel()
        self._spawn(member.backend.close())
        log.info("backend %s has left", member.backend.address)

    async def close(self) -> None:
        for watch in self._watches.values():
            watch.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(member.backend.close() for member in self.members))

    def _named(self, address: str) -> Health | None:
        return next((member for member in self.members if member.backend.address == address), None)

    def _watch(self, member: Health) -> None:
        if member not in self._watches:
            self._watches[member] = self._spawn(member.watch())

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
