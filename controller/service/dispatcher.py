"""Drives the core with real time and real backends. It is the only way to a backend."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Protocol

from controller.backends.backend import (
    Backend,
    BackendError,
    BackendUnavailableError,
    Capabilities,
    Finish,
    InvalidWindowError,
    WindowQuery,
    WindowReply,
)
from controller.core.jobs import Request, Window
from controller.core.outcome import Outcome
from controller.core.replica import ReplicaProfile
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings, WhenFull
from controller.core.traits import Traits
from controller.service.failure import RequestError
from controller.service.health import Health
from controller.service.lobby import Lobby
from controller.service.ticket import Ticket

log = logging.getLogger(__name__)

_WINDOW_TIMEOUT_S = 600.0
_RETRY_AFTER_S = (1.0, 60.0)  # the least and the most that is advised
_HUNG_UP = "The client hung up."
_STOPPING = "The server is stopping."


class Watcher(Protocol):
    def arrived(self, request: Request, now: float) -> None:
        """Its first window is ready, so its length is known; or it was turned away."""

    def ended(self, request: Request) -> None: ...


class Dispatcher:
    def __init__(self, settings: Settings, backends: Sequence[Backend]) -> None:
        self.scheduler = Scheduler(settings, [ReplicaProfile()] * len(backends))
        self.health = [Health(backend, self._follow_health) for backend in backends]
        self.watchers: list[Watcher] = []
        self.on_first_backend: Callable[[Backend], None] = lambda _: None  # before anything is dispatched
        self.draining = False
        self._found: Backend | None = None
        self._tickets: dict[Request, Ticket] = {}
        self._lobby = Lobby(self._free_places)
        self._tasks: set[asyncio.Task[object]] = set()
        self._expiry: asyncio.TimerHandle | None = None
        self._empty = asyncio.Event()
        self._follow_health()

    @property
    def ready(self) -> bool:
        return not self.draining and any(health.up for health in self.health)

    @property
    def capabilities(self) -> Capabilities:
        if self._found is None:
            raise self.unready()
        return self._found.capabilities

    @property
    def model(self) -> str:
        return (self._found or self.health[0].backend).model

    def kappa(self, traits: Traits) -> float:
        return self.scheduler.kappas.of(traits.language, traits.task)

    async def start(self) -> None:
        """Probe every backend, and go on watching them. Those that are down are waited for."""
        await asyncio.gather(*(health.probe() for health in self.health))
        self._tasks.update(asyncio.create_task(health.watch()) for health in self.health)

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and give those already accepted this long to finish."""
        self.draining = True
        self._lobby.call_next()
        if self._tickets:
            self._empty.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), timeout_s)
        for request in list(self._tickets):
            self._end(request, self._refusal(Outcome.UNAVAILABLE, _STOPPING))

    async def close(self) -> None:
        await self.drain(0)
        if self._expiry:
            self._expiry.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(health.backend.close() for health in self.health))

    @asynccontextmanager
    async def admit(
        self, traits: Traits, audio_s: float, *, deadline_s: float = math.inf
    ) -> AsyncIterator[Ticket]:
        """Hold a place in the queue. Leaving the block ends the request, exactly once."""
        request = Request(time.monotonic(), audio_s, traits, deadline_s)
        if self.scheduler.settings.when_full is WhenFull.WAIT:
            await self._wait_for_room(request)
        ticket = self._enter(request)
        ending = RequestError(Outcome.FAILED, "The request failed.")
        try:
            yield ticket
            ending = RequestError(Outcome.COMPLETED, "The request has already ended.")
        except RequestError as error:
            ending = error
            raise
        except (asyncio.CancelledError, ConnectionError, GeneratorExit):
            ending = RequestError(Outcome.CANCELLED, _HUNG_UP)
            raise
        finally:
            self._end(request, ending)

    def offer(self, window: Window) -> None:
        now = time.monotonic()
        first = window.request.deadlines is None
        self.scheduler.offer(window, now)
        if first:
            for watcher in self.watchers:
                watcher.arrived(window.request, now)
        self._dispatch()

    async def _wait_for_room(self, request: Request) -> None:
        if self._lobby.full:
            raise self._turn_away(request, self._no_room())
        try:
            has_room = await self._lobby.wait(self.scheduler.settings.max_wait_s)
        except asyncio.CancelledError:
            self._turn_away(request, RequestError(Outcome.CANCELLED, _HUNG_UP))
            raise
        if not has_room:
            raise self._turn_away(request, self._waited_too_long())

    def _free_places(self) -> float:
        """While draining, everyone is let through, to be told so."""
        return (
            math.inf if self.draining else self.scheduler.settings.max_requests - self.scheduler.open_requests
        )

    def _enter(self, request: Request) -> Ticket:
        if not self.ready:
            raise self._turn_away(request, self.unready())
        if longer := self.scheduler.shed_for(request):
            message = "The queue is full, and this request was put out to make room for a shorter one."
            self._end(longer, self._refusal(Outcome.SHED, message))
        if not self.scheduler.admit(request, time.monotonic()):
            raise self._turn_away(request, self._no_room())
        ticket = self._tickets[request] = Ticket(self, request)
        return ticket

    def _turn_away(self, request: Request, error: RequestError) -> RequestError:
        """It never reached the queue, but it was load, and it counts against the objectives."""
        request.outcome, request.ended_s = error.outcome, time.monotonic()
        for watcher in self.watchers:
            watcher.arrived(request, request.ended_s)
            watcher.ended(request)
        return error

    def _dispatch(self) -> None:
        for window in self.scheduler.dispatch(time.monotonic()):
            ticket = self._tickets[window.request]
            call = asyncio.create_task(_call(self.health[window.replica].backend, window.payload.query))
            # A callback runs exactly once, even for a task that is cancelled before it begins.
            call.add_done_callback(partial(self._returned, ticket, window))
            self._tasks.add(call)
            ticket.sent(window, call)
        if self._expiry is None and (waits := self.scheduler.queue.waiting_since_s):
            left_s = next(iter(waits.values())) + self.scheduler.settings.max_wait_s - time.monotonic()
            self._expiry = asyncio.get_running_loop().call_later(max(left_s, 0.001), self._expire)

    def _returned(self, ticket: Ticket, window: Window, call: asyncio.Task[WindowReply]) -> None:
        self._tasks.discard(call)
        error = None if call.cancelled() else call.exception()
        reply = None if call.cancelled() or error else call.result()
        ticket.returned(window, reply)
        now = time.monotonic()
        try:
            if reply is None:
                self.scheduler.finish(window, now, None)
                self._end(window.request, self._failure(window, error))
            else:
                whole = reply.finish is Finish.STOP
                self.scheduler.finish(window, now, reply.tokens, language=reply.language, whole=whole)
        finally:
            self._dispatch()  # a fault in learning must not stop the queue

    def _failure(self, window: Window, error: BaseException | None) -> RequestError:
        if isinstance(error, BackendUnavailableError):
            self.health[window.replica].suspect(str(error))
            return self._refusal(Outcome.UNAVAILABLE, str(error))
        if isinstance(error, InvalidWindowError):
            return RequestError(Outcome.INVALID, str(error))
        if isinstance(error, BackendError):
            return RequestError(Outcome.FAILED, str(error))
        if error is not None:
            log.error("a call to %s went wrong", self.health[window.replica].backend.address, exc_info=error)
        return RequestError(Outcome.FAILED, "The call to the backend went wrong.")

    def _expire(self) -> None:
        self._expiry = None
        while request := self.scheduler.overdue(time.monotonic()):
            self._end(request, self._waited_too_long())
        self._dispatch()

    def _end(self, request: Request, ending: RequestError) -> None:
        if not self.scheduler.end(request, ending.outcome, time.monotonic()):
            return
        ticket = self._tickets.pop(request)
        ticket.close(ending)
        for window, call in ticket.calls.items():
            # A stock model runs on regardless, so its slot is not free until it replies.
            if self.health[window.replica].backend.capabilities.cancels:
                call.cancel()
        for watcher in self.watchers:
            watcher.ended(request)
        self._lobby.call_next()
        if not self._tickets:
            self._empty.set()

    def _follow_health(self) -> None:
        for replica, health in zip(self.scheduler.replicas, self.health, strict=True):
            replica.up = health.up
            if health.up and self._found is None:
                self._found = health.backend
                self.on_first_backend(health.backend)
        self.scheduler.repace()
        self._dispatch()

    def unready(self) -> RequestError:
        if self.draining:
            return self._refusal(Outcome.UNAVAILABLE, _STOPPING)
        return self._refusal(Outcome.UNAVAILABLE, f"No backend is up: {self.health[0].trouble}")

    def _no_room(self) -> RequestError:
        limit = self.scheduler.settings.max_requests
        return self._refusal(Outcome.REJECTED, f"The queue is full, at {limit} requests.")

    def _waited_too_long(self) -> RequestError:
        wait_s = self.scheduler.settings.max_wait_s
        return self._refusal(Outcome.EXPIRED, f"The request waited {wait_s:g} s for a backend (max_wait).")

    def _refusal(self, outcome: Outcome, message: str) -> RequestError:
        least_s, most_s = _RETRY_AFTER_S
        return RequestError(
            outcome, message, retry_after_s=max(least_s, min(self.scheduler.backlog_s, most_s))
        )


async def _call(backend: Backend, query: WindowQuery) -> WindowReply:
    try:
        async with asyncio.timeout(_WINDOW_TIMEOUT_S):
            return await backend.transcribe(query)
    except TimeoutError:
        raise BackendError(f"The backend did not answer within {_WINDOW_TIMEOUT_S:g} s.") from None
