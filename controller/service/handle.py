"""One request's side of a queue: its windows, their replies, and its moves from one model to another."""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from controller.backends.backend import EncoderPass, WindowQuery, WindowReply
from controller.core.overflow import next_review_s
from controller.core.request import Window
from controller.core.scheduler import Scheduler
from controller.service.errors import RequestError
from controller.service.fleet import Weights
from controller.service.record import RequestRecord, Stage

# One for the next free slot, and one more to cover the time that preparing another takes.
_WINDOWS_AHEAD = 2


class Dispatching(Protocol):
    """All that a handle needs of the dispatcher that has its request."""

    scheduler: Scheduler

    def take(self, handle: "RequestHandle[Self]") -> None: ...

    def offer(self, handle: "RequestHandle[Self]", window: Window) -> None: ...

    def give_up(self, handle: "RequestHandle[Self]") -> None: ...


_D = TypeVar("_D", bound=Dispatching)
# Given a request's present model and those that have failed it, another that should serve it, or None.
Reroute = Callable[[_D, Collection[_D]], _D | None]


class _PendingWindow(NamedTuple):
    query: WindowQuery
    reply: asyncio.Future[WindowReply]


class MovedError(Exception):
    """In place of a window's reply: its request has gone to another model. Await `room`, and send it anew."""


class RequestHandle(Generic[_D]):
    """A request's hold on a queue: where its windows go in and their replies come out."""

    def __init__(self, dispatcher: _D, record: RequestRecord, reroute: Reroute[_D] | None) -> None:
        self.record = record
        self.dispatcher = dispatcher  # it can change until a window has been answered
        self.has_arrived = False  # there
        self.admitted = False
        self.calls: dict[Window, asyncio.Task[WindowReply]] = {}  # its windows in flight
        self.weights: Weights | None = None  # that answered its first window
        self.on_close: Callable[[RequestError], None] = lambda _: None  # for a wait outside the queue
        self._reroute = reroute
        self._failed_by: list[_D] = []  # it never goes back, which bounds its moves
        self._is_routed = False
        self._review: asyncio.TimerHandle | None = None
        self._unanswered: dict[asyncio.Future[WindowReply], None] = {}  # in the order sent
        self._changed = asyncio.Event()
        self._error: RequestError | None = None
        self._submitted_audio_s = 0.0

    def revise(self, *, audio_s: float | None = None, language: str | None = None) -> None:
        """Give the true length once it is decoded, or the language once it is detected."""
        audio_s = self.record.audio_s if audio_s is None else audio_s
        language = language or self.record.attributes.language
        self.dispatcher.scheduler.revise(self.record, audio_s, language, time.monotonic())

    def seek(self, position_s: float) -> None:
        """Say where in the recording the next window starts, so that skipped audio is not counted as work."""
        self.record.skipped_audio_s = position_s - self._submitted_audio_s

    def route(self) -> None:
        """Call before a window is prepared for `dispatcher`. At the first, the request may overflow."""
        if not self._is_routed:
            self._is_routed = True
            self._move(self._failed_by)

    def review_later(self, now: float) -> None:
        """While none of it has been sent, ask now and then whether it should overflow after all."""
        record = self.record

        def review() -> None:
            if not (record.dispatched_audio_s or record.served_windows or self._move(self._failed_by)):
                self.review_later(max(at_s, time.monotonic()))

        if (at_s := next_review_s(record, now)) < math.inf:
            self._review = asyncio.get_running_loop().call_later(at_s - now, review)

    def flee(self) -> bool:
        """Leave a model that cannot serve it, if nothing has been answered yet and another can."""
        if self.record.served_windows or not all(each.payload.query.repeatable for each in self.calls):
            return False
        return self._move([*self._failed_by, self.dispatcher])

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
        if not self.admitted and not self._error:  # it has moved, and waits for a place there
            _fail(reply, MovedError())
            return reply
        self._unanswered[reply] = None
        self._submitted_audio_s += 0.0 if again else query.audio_s
        self.record.calls += 1
        if self._error:
            self.close(self._error)
        else:
            self.follow()
            self.dispatcher.offer(
                self, Window(self.record, query.audio_s, _PendingWindow(query, reply), again)
            )
        return reply

    def answer(self, window: Window, reply: WindowReply) -> None:
        self.record.served_windows += 1
        self.record.served_audio_s += window.audio_s
        self.record.output_tokens += reply.tokens
        self.record.short_passes += reply.encoder_pass is EncoderPass.SHORT
        self.record.redone_passes += reply.encoder_pass is EncoderPass.REDONE
        self._unanswered.pop(future := window.payload.reply, None)
        if not future.done():
            future.set_result(reply)

    def close(self, error: RequestError) -> None:
        """Wake whoever still waits on this request."""
        self._error = error
        self.on_close(error)
        self._leave_queue(error)

    def follow(self) -> None:
        """Call when its place or its windows have changed."""
        self._changed.set()
        stage = Stage.INFERENCE if self.calls else Stage.QUEUEING
        self.record.stages.follow_windows(stage if self._unanswered else None)

    def _move(self, failed_by: list[_D]) -> bool:
        record, present = self.record, self.dispatcher
        if self._error or not self._reroute or (target := self._reroute(present, failed_by)) is None:
            return False
        present.give_up(self)
        self.dispatcher, self._failed_by, self.calls = target, failed_by, {}
        self.admitted = self.has_arrived = False
        record.deadlines, record.calls = None, 0
        record.dispatched_audio_s = self._submitted_audio_s = 0.0
        self._leave_queue(MovedError())
        target.take(self)
        return True

    def _leave_queue(self, error: Exception) -> None:
        if self._review:
            self._review.cancel()
        for future in self._unanswered:
            _fail(future, error)
        self._unanswered.clear()
        self.follow()


def _fail(future: asyncio.Future[WindowReply], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
        future.exception()  # only the first is likely to be awaited; asyncio would log the others
