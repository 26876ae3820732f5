"""Drives one model's core with real time and real backends. It is the only way to a backend."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from controller.backends.backend import (
    Backend,
    BackendError,
    BackendOverloadedError,
    BackendUnavailableError,
    Capabilities,
    Finish,
    InvalidWindowError,
    WindowQuery,
    WindowReply,
)
from controller.core.admission import Decision, Refusal
from controller.core.replicas import Fault, ReplicaProfile
from controller.core.request import Attributes, Outcome, Request, Window
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.service.errors import RequestError, after_fault, refused, unavailable
from controller.service.events import Arrived, Bypassed, Ended, Events, Moved, Returned, Served
from controller.service.fleet import Endpoint, Fleet, Weights
from controller.service.handle import RequestHandle, Reroute
from controller.service.plausibility import HiddenCap
from controller.service.record import RequestRecord, Stage

log = logging.getLogger(__name__)

_PATROL_S = 0.25  # how late a backend's timeout can be
_RETRY_S = 0.05  # while windows wait, since a pause or a hold on them ends with no event
_MOST_EXPIRED_AT_ONCE = 100  # each wakes a task that writes a reply, and thousands would hold up the loop
_MOST_MOVED_AT_ONCE = 100  # likewise
_GRACE_S = 1.0  # a server that is stopping calls itself down, and still finishes what it has

CallBackend = Callable[[RequestRecord, Backend, WindowQuery], Coroutine[Any, Any, WindowReply]]
Handle = RequestHandle["Dispatcher"]


class _HungError(BackendError):
    pass


class Dispatcher:
    def __init__(self, settings: Settings, backends: Sequence[Backend], name: str = "") -> None:
        self.name = name  # in the policy; empty if that lists no models
        self.scheduler = Scheduler(settings, [ReplicaProfile()] * len(backends))
        self.events = Events()
        self.fleet = Fleet(self.scheduler, backends, self.events, self._follow_health)
        self.handles: dict[Request, Handle] = {}  # of the requests that have a place, or wait for one
        self.retries: Counter[Fault] = Counter()
        self.overflows = False  # the policy lets its requests move
        self.draining = False
        self.is_open = True  # until a drain has ended
        self.hidden_cap = HiddenCap()
        self.call_backend: CallBackend = lambda _, backend, query: backend.transcribe(query)
        self._admission = self.scheduler.admission
        self._calls: dict[Window, asyncio.Task[WindowReply]] = {}
        self._taken_back: dict[Window, BackendError] = {}
        self._stranded: deque[Handle] = deque()  # yet to be offered to another model
        self._idle = asyncio.Event()
        self._next_patrol: asyncio.TimerHandle | None = None
        self._next_patrol_s = math.inf

    @property
    def ready(self) -> bool:
        return not self.draining and self.scheduler.pool.any_up

    @property
    def capabilities(self) -> Capabilities:
        if self.fleet.capabilities is None:
            raise self.unready()
        return self.fleet.capabilities

    @property
    def model(self) -> str:
        return self.fleet.model

    @property
    def backend_names(self) -> list[str]:
        """What its servers call the model, the most telling first."""
        weights = self.fleet.capabilities.weights if self.fleet.capabilities else ""
        return [name for name in (weights, self.fleet.model) if name]

    @property
    def public_name(self) -> str:
        return self.name or next(iter(self.backend_names), "")

    def has_room(self, request: Request) -> bool:
        return self.scheduler.pool.any_up and self._admission.occupancy.has_room(request)

    def kappa(self, attributes: Attributes) -> float:
        return self.scheduler.kappas.of(attributes.language, attributes.task)

    def windows_in_flight(self, now: float) -> list[Returned]:
        """As if they returned now."""
        return [self._as_returned(window, now) for window in self._calls]

    def unready(self) -> RequestError:
        return _stopping() if self.draining else self._refused_unread(Refusal.NO_BACKEND)

    async def start(self) -> None:
        await self.fleet.start()

    def reconfigure(self, settings: Settings) -> None:
        self.scheduler.reconfigure(settings, time.monotonic())
        self._dispatch()

    def check_room(self, attributes: Attributes) -> None:
        """Raise what `admit` would raise for even the shortest audio, so that none need be read."""
        if self.draining:
            raise _stopping()
        if refusal := self._admission.refusal_unread(attributes, time.monotonic()):
            raise self._refused_unread(refusal)

    @asynccontextmanager
    async def admit(
        self,
        record: RequestRecord,
        *,
        during_drain: bool = False,
        reroute: Reroute["Dispatcher"] | None = None,
    ) -> AsyncIterator[Handle]:
        """Hold a place in the queue for a request whose capture has ended. Raises RequestError.

        `during_drain` is for work that `Models.holding_drain` covers.
        """
        if not self.is_open or (self.draining and not during_drain):
            raise _stopping()
        record.arrived_s = record.stages.captured_s
        record.stages.enter(Stage.QUEUEING)  # a full queue may make it wait for a place
        handle = RequestHandle(self, record, reroute)
        try:
            self.take(handle)
            await handle.room()
            record.stages.enter(Stage.PREPROCESSING)
            yield handle
        except RequestError as error:
            if error.outcome is Outcome.EXPIRED and record.deadlines is None and record in self.handles:
                self.scheduler.demand.count(None, time.monotonic(), refused=True)  # it was never decoded
            raise
        finally:
            handle.dispatcher._release(record, _left_the_queue())

    def take(self, handle: Handle) -> None:
        handle.record.model = self.public_name
        self.handles[handle.record] = handle
        self._admission.admit(handle.record, time.monotonic())
        self._dispatch()

    def give_up(self, handle: Handle) -> None:
        """Another model is about to take it."""
        self._admission.release(handle.record, time.monotonic())
        self._forget(handle)
        self.events.publish(Moved(handle.record))
        self._follow_admission()

    def offer(self, handle: Handle, window: Window) -> None:
        record, now = handle.record, time.monotonic()
        self.scheduler.offer(window, now)
        if math.isnan(record.prepare_s):
            record.prepare_s = now - record.arrived_s
        if self.overflows and not (handle.has_arrived or record.is_job or record.overflowed_from):
            handle.review_later(now)
        self._announce(handle, now)
        self._dispatch()

    def end(self, record: RequestRecord) -> None:
        """See `Models.end`."""
        self._release(record, _left_the_queue())
        record.close()
        record.objectives = self.scheduler.settings.objectives
        self.events.publish(Ended(record))

    def bypass(self, record: RequestRecord, *, is_poll: bool = False) -> None:
        """End any other call, or a try at a job."""
        record.close()
        self.events.publish(Bypassed(record, is_poll))

    def stop_admitting(self) -> None:
        self.draining = True
        self._stop([request for request, handle in self.handles.items() if not handle.admitted])

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and give those already accepted this long to finish."""
        self.stop_admitting()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.handles:
                    self._idle.clear()
                    await self._idle.wait()
        self.is_open = False
        self._stop(list(self.handles))

    async def close(self) -> None:
        await self.drain(0)
        for call in self._calls.values():
            call.cancel()
        await asyncio.gather(*self._calls.values(), return_exceptions=True)
        await self.fleet.close()
        if self._next_patrol:
            self._next_patrol.cancel()

    def _announce(self, handle: Handle, now: float) -> None:
        # A job is no traffic to plan for, and is judged by no objective.
        if not handle.has_arrived and not handle.record.is_job:
            handle.has_arrived = True
            self.events.publish(Arrived(handle.record, now))

    def _stop(self, requests: list[Request]) -> None:
        for request in reversed(requests):  # or each would make room for the next
            self._release(request, _stopping())

    def _refused_unread(self, refusal: Refusal) -> RequestError:
        return refused(Decision(Request(0.0, 0.0), refusal), self.scheduler, self.fleet.trouble)

    def _release(self, request: Request, error: RequestError) -> None:
        if request in self.handles:
            self._admission.release(request, time.monotonic())
            self._close(request, error)
            self._follow_admission()

    def _close(self, request: Request, error: RequestError) -> None:
        self._forget(handle := self.handles[request])
        handle.close(error)

    def _forget(self, handle: Handle) -> None:
        del self.handles[handle.record]
        for window, call in handle.calls.items():
            # A stock model runs on regardless, so its slot is not free until it replies.
            if self.fleet.endpoints[window.replica].backend.capabilities.cancels:
                call.cancel()
        self._idle.set()

    def _follow_admission(self) -> None:
        while self._admission.decisions:
            decision = self._admission.decisions.popleft()
            handle = self.handles[decision.request]
            if decision.refusal is None:
                handle.admitted = True
                handle.follow()
                continue
            if not handle.admitted:
                self._announce(handle, time.monotonic())
            self._close(decision.request, refused(decision, self.scheduler, self.fleet.trouble))

    def _follow_health(self) -> None:
        self.scheduler.update_service_rate()
        self._dispatch()

    def _dispatch(self) -> None:
        self._follow_admission()
        now = time.monotonic()
        for window in self.scheduler.dispatch(now):
            self._send(window)
        waiting = self.scheduler.queue.waiting_since_s or self.scheduler.pool.waiting
        patrol_s = min(now + (_RETRY_S if waiting else _PATROL_S), self._admission.next_timeout_s)
        if (self.handles or self._calls) and patrol_s < self._next_patrol_s:
            if self._next_patrol:
                self._next_patrol.cancel()
            self._next_patrol_s = patrol_s
            self._next_patrol = asyncio.get_running_loop().call_later(patrol_s - now, self._patrol)

    def _send(self, window: Window) -> None:
        handle, endpoint = self.handles[window.request], self.fleet.endpoints[window.replica]
        call = asyncio.create_task(self.call_backend(handle.record, endpoint.backend, window.payload.query))
        # A callback runs exactly once, even for a task that is cancelled before it begins.
        call.add_done_callback(partial(self._returned, handle, window, endpoint, endpoint.weights))
        self._calls[window] = handle.calls[window] = call
        if endpoint.backend.address not in handle.record.replicas:
            handle.record.replicas += (endpoint.backend.address,)
        handle.follow()

    def _returned(
        self,
        handle: Handle,
        window: Window,
        endpoint: Endpoint,
        weights: Weights | None,
        call: asyncio.Task[WindowReply],
    ) -> None:
        del self._calls[window]
        handle.calls.pop(window, None)  # unless its request has moved
        self.events.publish(self._as_returned(window, time.monotonic()))
        taken_back = self._taken_back.pop(window, None)
        error = taken_back if call.cancelled() else call.exception()
        try:
            if not call.cancelled() and error is None:
                self._succeeded(handle, window, weights, call.result())
            elif error is None or isinstance(error, InvalidWindowError):
                self.scheduler.finish(window, time.monotonic(), None)
                outcome = Outcome.INVALID if error else Outcome.FAILED
                self._release(window.request, RequestError(outcome, str(error or "The call was cancelled.")))
            else:
                self._failed(handle, window, endpoint, error)
        finally:  # a fault in learning must not stop the queue
            handle.follow()
            self.fleet.release(endpoint)
            self._dispatch()

    def _succeeded(self, handle: Handle, window: Window, weights: Weights | None, reply: WindowReply) -> None:
        endpoint, now = self.fleet.endpoints[window.replica], time.monotonic()
        sent_s = endpoint.replica.running[window]
        if handle.dispatcher is self:
            handle.weights = handle.weights or weights
            if weights and handle.weights and not weights.same_as(handle.weights):
                message = (
                    "The server changed to other weights in the middle of this recording. Send it again."
                )
                self._release(window.request, unavailable(message))
            handle.answer(window, reply)
        self.scheduler.finish(
            window, now, reply.tokens, language=reply.language, whole=reply.finish is Finish.STOP
        )
        address = endpoint.backend.address
        self.events.publish(
            Served(address, window.audio_s, reply.tokens, sent_s, now - sent_s, reply.encoder_pass, self.name)
        )

    def _failed(self, handle: Handle, window: Window, endpoint: Endpoint, error: BaseException) -> None:
        if not isinstance(error, BackendError):
            log.error("a call to %s went wrong", endpoint.backend.address, exc_info=error)
            error = BackendError("The call to the backend went wrong.")
        fault, alone = _fault_of(error), self.scheduler.pool.was_alone(window)
        record, repeatable = handle.record, window.payload.query.repeatable
        verdict = self.scheduler.fail(window, fault, time.monotonic(), repeatable=repeatable)
        # Audio that crashes a server even alone must not take the next model down too.
        if verdict.resent or (repeatable and not alone and record in self.handles and handle.flee()):
            self.retries[fault] += 1
            record.retries += 1
        else:
            self._release(record, after_fault(fault, str(error), self.scheduler, alone=alone))
        if verdict.eject_s or (fault is Fault.LOST and not endpoint.trouble):
            endpoint.eject(str(error), verdict.eject_s)

    def _patrol(self) -> None:
        """Refuse the requests that are past their time, and take back such windows."""
        now, settings = max(time.monotonic(), self._next_patrol_s), self.scheduler.settings
        self._next_patrol, self._next_patrol_s = None, math.inf
        # While it only observes, the wait is inside the engine too.
        timeout_s = settings.window_timeout_s + settings.max_wait_s * settings.observing
        try:
            self._admission.expire(now, _MOST_EXPIRED_AT_ONCE)
            for endpoint in self.fleet.endpoints:
                for window, sent_s in endpoint.replica.running.items():
                    if now < sent_s + timeout_s:
                        break
                    cause = f"The backend did not answer within {timeout_s:g} s (backend.timeout)."
                    self._take_back(window, _HungError(cause))
                if settings.attempts > 1:
                    self._evacuate(endpoint, now)
            self._move_stranded(now)
        finally:
            self._dispatch()

    def _evacuate(self, endpoint: Endpoint, now: float) -> None:
        """Take back the windows that a sound replica would serve sooner."""
        replica, pool = endpoint.replica, self.scheduler.pool
        if now > endpoint.down_since_s + _GRACE_S:
            error: BackendError = BackendUnavailableError(endpoint.trouble)
            leaving = list(replica.running) if pool.any_up else []
        elif replica.is_stalled(now):  # it may only be slow, so a window with nowhere better to go stays
            error, leaving = _HungError("The backend has stopped answering."), pool.movable(replica, now)
        else:
            return
        for window in leaving:
            if window.payload.query.repeatable:
                self._take_back(window, error)

    def _move_stranded(self, now: float) -> None:
        """With no replica up, offer the requests to another model, a few at a time."""
        if self.scheduler.pool.any_up:
            self._stranded.clear()
            return
        self._follow_admission()  # one that has just been refused must be told, and not moved
        endpoints = self.fleet.endpoints
        self._stranded = self._stranded or deque(self.handles.values())
        for _ in range(min(len(self._stranded), _MOST_MOVED_AT_ONCE)):
            handle = self._stranded.popleft()
            if handle.dispatcher is self and all(
                now > endpoints[window.replica].down_since_s + _GRACE_S for window in handle.calls
            ):
                handle.flee()

    def _take_back(self, window: Window, error: BackendError) -> None:
        if self._calls[window].cancel():
            self._taken_back.setdefault(window, error)

    def _as_returned(self, window: Window, now: float) -> Returned:
        request, endpoint = window.request, self.fleet.endpoints[window.replica]
        flight = (endpoint.backend.address, endpoint.replica.running[window], now)
        return Returned(request.serial, request.attributes, window.audio_s, *flight, self.public_name)


def _stopping() -> RequestError:
    """Another daemon can take it at once, so this one's backlog is beside the point."""
    return unavailable("The server is stopping.")


def _left_the_queue() -> RequestError:
    return RequestError(Outcome.CANCELLED, "The request has left the queue.")


def _fault_of(error: BackendError) -> Fault:
    if isinstance(error, BackendOverloadedError):
        return Fault.OVERLOADED
    if isinstance(error, BackendUnavailableError):
        return Fault.LOST
    return Fault.HUNG if isinstance(error, _HungError) else Fault.FAILED
