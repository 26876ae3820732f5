"""Drives the core with real time and real backends. It is the only way to a backend."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from controller.backends.backend import (
    Backend,
    BackendError,
    BackendOverloadedError,
    BackendUnavailableError,
    Capabilities,
    EncoderPass,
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
from controller.service.events import Arrived, Bypassed, Draining, Ended, Events, Returned, Served
from controller.service.fleet import Endpoint, Fleet, Weights
from controller.service.record import RequestRecord, Stage

log = logging.getLogger(__name__)

_PATROL_S = 0.25  # how late a backend's timeout can be
_RETRY_S = 0.05  # while windows wait, since a pause or a hold on them ends with no event
_MOST_EXPIRED_AT_ONCE = 100  # each wakes a task that writes a reply, and thousands would hold up the loop
_GRACE_S = 1.0  # a server that is stopping calls itself down, and still finishes what it has
# One for the next free slot, and one more to cover the time that preparing another takes.
_WINDOWS_AHEAD = 2

_CallBackend = Callable[[RequestRecord, Backend, WindowQuery], Coroutine[Any, Any, WindowReply]]


class _PendingWindow(NamedTuple):
    query: WindowQuery
    reply: asyncio.Future[WindowReply]


class _HungError(BackendError):
    pass


class RequestHandle:
    """A request's hold on the queue: where its windows go in and their replies come out."""

    def __init__(self, dispatcher: "Dispatcher", record: RequestRecord) -> None:
        self.record = record
        self.admitted = False
        self.calls: dict[Window, asyncio.Task[WindowReply]] = {}  # its windows in flight
        self.weights: Weights | None = None  # that answered its first window
        self.on_close: Callable[[RequestError], None] = lambda _: None  # for a wait outside the queue
        self._dispatcher = dispatcher
        self._unanswered: set[asyncio.Future[WindowReply]] = set()
        self._changed = asyncio.Event()
        self._error: RequestError | None = None
        self._submitted_audio_s = 0.0

    def revise(self, *, audio_s: float | None = None, language: str | None = None) -> None:
        """Give the true length once it is decoded, or the language once it is detected."""
        audio_s = self.record.audio_s if audio_s is None else audio_s
        language = language or self.record.attributes.language
        self._dispatcher.scheduler.revise(self.record, audio_s, language, time.monotonic())

    def seek(self, position_s: float) -> None:
        """Say where in the recording the next window starts, so that skipped audio is not counted as work."""
        self.record.skipped_audio_s = position_s - self._submitted_audio_s

    async def room(self) -> None:
        """Return when it has a place, and so few windows waiting that another is worth preparing."""
        while not self._error and (not self.admitted or len(self.record.ready) >= _WINDOWS_AHEAD):
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error

    def submit(self, query: WindowQuery, *, again: bool = False) -> asyncio.Future[WindowReply]:
        """Queue one window. Audio that is sent `again` goes ahead of the request's other windows."""
        reply: asyncio.Future[WindowReply] = asyncio.get_running_loop().create_future()
        self._unanswered.add(reply)
        self._submitted_audio_s += 0.0 if again else query.audio_s
        self.record.calls += 1
        if self._error:
            self.close(self._error)
        else:
            self.follow()
            self._dispatcher.offer(
                self, Window(self.record, query.audio_s, _PendingWindow(query, reply), again)
            )
        return reply

    def answer(self, window: Window, reply: WindowReply) -> None:
        self.record.served_windows += 1
        self.record.served_audio_s += window.audio_s
        self.record.output_tokens += reply.tokens
        self.record.short_passes += reply.encoder_pass is EncoderPass.SHORT
        self.record.redone_passes += reply.encoder_pass is EncoderPass.REDONE
        self._unanswered.discard(future := window.payload.reply)
        if not future.done():
            future.set_result(reply)

    def close(self, error: RequestError) -> None:
        """Wake whoever still waits on this request."""
        self._error = error
        self.on_close(error)
        while self._unanswered:
            if not (future := self._unanswered.pop()).done():
                future.set_exception(error)
                future.exception()  # only the first is likely to be awaited; asyncio would log the others
        self.follow()

    def follow(self) -> None:
        """Call when its place or its windows have changed."""
        self._changed.set()
        stage = Stage.INFERENCE if self.calls else Stage.QUEUEING
        self.record.stages.follow_windows(stage if self._unanswered else None)


class Dispatcher:
    def __init__(self, settings: Settings, backends: Sequence[Backend]) -> None:
        self.scheduler = Scheduler(settings, [ReplicaProfile()] * len(backends))
        self.events = Events()
        self.fleet = Fleet(self.scheduler, backends, self.events, self._follow_health)
        self.handles: dict[Request, RequestHandle] = {}  # of the requests that have a place, or wait for one
        self.retries: Counter[Fault] = Counter()
        self.draining = False
        self.call_backend: _CallBackend = lambda _, backend, query: backend.transcribe(query)  # or tracing's
        self._stopped = False
        self._admission = self.scheduler.admission
        self._calls: dict[Window, asyncio.Task[WindowReply]] = {}
        self._taken_back: dict[Window, BackendError] = {}
        self._drain_holds = 0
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

    def kappa(self, attributes: Attributes) -> float:
        return self.scheduler.kappas.of(attributes.language, attributes.task)

    def windows_in_flight(self, now: float) -> list[Returned]:
        """As if they returned now."""
        return [_as_returned(window, self.fleet.endpoints[window.replica], now) for window in self._calls]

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
        self, record: RequestRecord, *, during_drain: bool = False
    ) -> AsyncIterator[RequestHandle]:
        """Hold a place in the queue for a request whose capture has ended. Raises RequestError.

        `during_drain` is for work that `holding_drain` covers.
        """
        if self._stopped or (self.draining and not during_drain):
            raise _stopping()
        record.arrived_s = record.stages.captured_s
        record.stages.enter(Stage.QUEUEING)  # a full queue may make it wait for a place
        handle = self.handles[record] = RequestHandle(self, record)
        try:
            self._admission.admit(record, time.monotonic())
            self._dispatch()
            await handle.room()
            record.stages.enter(Stage.PREPROCESSING)
            yield handle
        except RequestError as error:
            if error.outcome is Outcome.EXPIRED and record.deadlines is None and record in self.handles:
                self.scheduler.demand.count(None, time.monotonic(), refused=True)  # it was never decoded
            raise
        finally:
            self._release(record, _left_the_queue())

    def offer(self, handle: RequestHandle, window: Window) -> None:
        record, now = handle.record, time.monotonic()
        self.scheduler.offer(window, now)
        if math.isnan(record.prepare_s):
            record.prepare_s = now - record.arrived_s
            self._announce(record, now)
        self._dispatch()

    def end(self, record: RequestRecord) -> None:
        """End a request for a transcript, once its reply has gone or its client has. Call it exactly once."""
        self._release(record, _left_the_queue())
        record.close()
        record.objectives = self.scheduler.settings.objectives
        self.events.publish(Ended(record))

    def bypass(self, record: RequestRecord, *, is_poll: bool = False) -> None:
        """End any other call, or a try at a job."""
        record.close()
        self.events.publish(Bypassed(record, is_poll))

    @contextmanager
    def holding_drain(self) -> Iterator[None]:
        """For work that was accepted before it had a request, such as an upload or a live stream."""
        self._drain_holds += 1
        try:
            yield
        finally:
            self._drain_holds -= 1
            self._idle.set()

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and give those already accepted this long to finish."""
        if not self.draining:
            self.draining = True
            self.events.publish(Draining())
        self._stop([request for request, handle in self.handles.items() if not handle.admitted])
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.handles or self._drain_holds:
                    self._idle.clear()
                    await self._idle.wait()
        self._stopped = True
        self._stop(list(self.handles))

    async def close(self) -> None:
        await self.drain(0)
        for call in self._calls.values():
            call.cancel()
        await asyncio.gather(*self._calls.values(), return_exceptions=True)
        await self.fleet.close()
        if self._next_patrol:
            self._next_patrol.cancel()

    def _announce(self, record: RequestRecord, now: float) -> None:
        if not record.is_job:  # which is no traffic to plan for, and is judged by no objective
            self.events.publish(Arrived(record, now))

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
        handle = self.handles.pop(request)
        handle.close(error)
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
                self._announce(handle.record, time.monotonic())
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
        handle: RequestHandle,
        window: Window,
        endpoint: Endpoint,
        weights: Weights | None,
        call: asyncio.Task[WindowReply],
    ) -> None:
        del self._calls[window], handle.calls[window]
        self.events.publish(_as_returned(window, endpoint, time.monotonic()))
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
                self._failed(handle.record, window, endpoint, error)
        finally:  # a fault in learning must not stop the queue
            handle.follow()
            self.fleet.release(endpoint)
            self._dispatch()

    def _succeeded(
        self, handle: RequestHandle, window: Window, weights: Weights | None, reply: WindowReply
    ) -> None:
        endpoint, now = self.fleet.endpoints[window.replica], time.monotonic()
        sent_s = endpoint.replica.running[window]
        handle.weights = handle.weights or weights
        if weights and handle.weights and not weights.same_as(handle.weights):
            message = "The server changed to other weights in the middle of this recording. Send it again."
            self._release(window.request, unavailable(message))
        handle.answer(window, reply)
        self.scheduler.finish(
            window, now, reply.tokens, language=reply.language, whole=reply.finish is Finish.STOP
        )
        address = endpoint.backend.address
        self.events.publish(
            Served(address, window.audio_s, reply.tokens, sent_s, now - sent_s, reply.encoder_pass)
        )

    def _failed(
        self, record: RequestRecord, window: Window, endpoint: Endpoint, error: BaseException
    ) -> None:
        if not isinstance(error, BackendError):
            log.error("a call to %s went wrong", endpoint.backend.address, exc_info=error)
            error = BackendError("The call to the backend went wrong.")
        fault, alone = _fault_of(error), self.scheduler.pool.was_alone(window)
        verdict = self.scheduler.fail(
            window, fault, time.monotonic(), repeatable=window.payload.query.repeatable
        )
        if verdict.resent:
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

    def _take_back(self, window: Window, error: BackendError) -> None:
        if self._calls[window].cancel():
            self._taken_back.setdefault(window, error)


def _as_returned(window: Window, endpoint: Endpoint, now: float) -> Returned:
    request, sent_s = window.request, endpoint.replica.running[window]
    return Returned(request.serial, request.attributes, window.audio_s, endpoint.backend.address, sent_s, now)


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
