"""Drives the real core on virtual time, on modelled engines."""

import math
import random
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from controller.core.request import WINDOW_AUDIO_S, Attributes, Outcome, Request, Window
from controller.core.scheduler import Scheduler
from controller.simulation.engines import Engine, EngineModel


class Arrival(NamedTuple):
    at_s: float
    audio_s: float
    attributes: Attributes
    tokens_per_s: float  # what its speech really holds; the core is not told
    windows: int | None = None  # None: as few as hold it
    skipped_audio_s: float = 0.0  # silence that is never sent, and holds no tokens

    def request(self) -> Request:
        return Request(self.at_s, self.audio_s, self.attributes, skipped_audio_s=self.skipped_audio_s)


class Controller(Protocol):
    def arrived(self, request: Request, now: float) -> None: ...

    def ended(self, request: Request) -> None: ...

    def step(self, now: float) -> None:
        """Called after every event."""


class Simulation:
    """One engine for each of the scheduler's replicas. `run` can be stopped and continued."""

    def __init__(
        self,
        scheduler: Scheduler,
        engines: Sequence[Engine],
        arrivals: Iterable[Arrival] = (),
        *,
        network_s: float = 0.0,
        controller: Controller | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.engines = engines
        self.requests: list[Request] = []
        self.first_token_s: dict[Request, float] = {}
        self.service_s: list[float] = []  # each window's time in flight, in order of return
        self._arrivals = deque(arrivals)
        self._network_s = network_s
        self._controller = controller
        self._replies: deque[tuple[float, Window]] = deque()  # on their way back
        self._unadmitted: dict[Request, tuple[float, int | None]] = {}  # with tokens a second, and windows
        self._windows_out: dict[Request, int] = {}

    @property
    def finished(self) -> bool:
        return not (self._arrivals or self._unadmitted or self._windows_out)

    @property
    def next_event_s(self) -> float:
        """Of its engines and their replies."""
        reply_s = self._replies[0][0] if self._replies else math.inf
        return min(reply_s, *[engine.next_event_s for engine in self.engines])

    def run(self, until_s: float = math.inf) -> None:
        arrivals, replies = self._arrivals, self._replies
        engine = self.engines[0]
        while True:
            if len(self.engines) > 1:
                engine = min(self.engines, key=lambda each: each.next_event_s)
            arrival_s = arrivals[0].at_s if arrivals else math.inf
            reply_s = replies[0][0] if replies else math.inf
            now = min(engine.next_event_s, arrival_s, reply_s)
            if now >= until_s:
                return
            if now == engine.next_event_s:
                for window, first_token_s in engine.advance():
                    self.first_token_s.setdefault(window.request, first_token_s + self._network_s)
                    replies.append((now + self._network_s, window))
                continue
            if now == reply_s:
                self._receive(replies.popleft()[1], now)
                self._settle(now)
            else:
                arrival = arrivals.popleft()
                self.arrive(arrival.request(), arrival, now)

    def arrive(self, request: Request, arrival: Arrival, now: float) -> None:
        """Also for a request that is not among its arrivals, once it has been run up to `now`."""
        self.enqueue(request, arrival.tokens_per_s, now, arrival.windows)
        self._settle(now)

    def withdraw(self, request: Request, now: float) -> None:
        """Take out a queued request that has not begun, so that it can arrive elsewhere."""
        self.scheduler.admission.release(request, now)
        del self._windows_out[request]
        request.deadlines = None
        self._settle(now)

    def enqueue(self, request: Request, tokens_per_s: float, now: float, windows: int | None = None) -> None:
        """Put a request to admission. Once it has a place, all its audio that is left is offered."""
        self.requests.append(request)
        self._unadmitted[request] = (tokens_per_s, windows)
        self.scheduler.admission.admit(request, now)
        self._follow_admission(now)

    def dispatch(self, now: float) -> None:
        self._follow_admission(now)
        for window in self.scheduler.dispatch(now):
            self.engines[window.replica].submit(window, window.payload, now, window.audio_s)

    def _follow_admission(self, now: float) -> None:
        decisions = self.scheduler.admission.decisions
        while decisions:
            request, refusal, _ = decisions.popleft()
            if content := self._unadmitted.pop(request, None):
                if refusal is None:
                    self._offer(request, *content, now)
                if self._controller:
                    self._controller.arrived(request, now)
            if refusal:
                self._end(request, refusal.outcome, now)

    def _offer(self, request: Request, tokens_per_s: float, windows: int | None, now: float) -> None:
        audio_s = request.remaining_audio_s
        windows = self._windows_out[request] = windows or math.ceil(audio_s / WINDOW_AUDIO_S) or 1
        tokens = max(1, round(tokens_per_s * audio_s / windows))
        for _ in range(windows):
            self.scheduler.offer(Window(request, audio_s / windows, tokens), now)

    def _settle(self, now: float) -> None:
        self.scheduler.admission.expire(now)
        self.dispatch(now)
        if self._controller:
            self._controller.step(now)

    def _receive(self, window: Window, now: float) -> None:
        self.service_s.append(now - self.scheduler.replicas[window.replica].running[window])
        self.scheduler.finish(window, now, window.payload)
        request = window.request
        if request.outcome is None:
            self._windows_out[request] -= 1
            if not self._windows_out[request]:
                self.scheduler.admission.release(request, now)
                self._end(request, Outcome.COMPLETED, now)

    def _end(self, request: Request, outcome: Outcome, now: float) -> None:
        request.outcome, request.ended_s = outcome, now
        self._windows_out.pop(request, None)
        if self._controller:
            self._controller.ended(request)


def reply_times(
    model: EngineModel,
    sent_s: Sequence[float],
    tokens: Sequence[int],
    audio_s: Sequence[float],
    rng: random.Random,
) -> list[float]:
    """With no daemon: when each window's reply is back. `sent_s` is in order."""
    engine = model.start(rng)
    replied_s = [math.inf] * len(sent_s)
    for index, now in enumerate([*sent_s, math.inf]):
        while (event_s := engine.next_event_s) < now:
            for finished in engine.advance():
                replied_s[finished.key] = event_s + model.network_s
        if index < len(sent_s):
            engine.submit(index, tokens[index], now, audio_s[index])
    return replied_s
