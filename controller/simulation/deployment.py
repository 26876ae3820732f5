"""Several models behind one address, on virtual time: a `Simulation` for each, and overflow between them."""

import heapq
import itertools
import math
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from controller.core.overflow import Overflow, next_review_s, route
from controller.core.request import Request
from controller.simulation.driver import Arrival, Simulation
from controller.simulation.engines import Engine, EngineModel, Finished

_NEXT_EVENT_S = attrgetter("next_event_s")


class Hosting(NamedTuple):
    """What one model runs on."""

    engine_name: str
    engine: EngineModel
    replicas: int = 1
    gpu: str | None = None  # models that name the same one share a GPU, replica by replica


class Deployment:
    """An arrival asks for the model in its attributes, or else the first. `run` can be continued."""

    def __init__(
        self,
        simulations: Mapping[str, Simulation],
        rules: Mapping[str, Overflow],
        arrivals: Iterable[Arrival],
    ) -> None:
        self.simulations = simulations
        self.requests: list[Request] = []
        self.overflowed: set[Request] = set()
        self._schedulers = {name: simulation.scheduler for name, simulation in simulations.items()}
        self._rules = rules
        self._arrivals = deque(arrivals)
        self._reviews: list[tuple[float, int, Request, Arrival, str]] = []  # a heap
        self._serials = itertools.count()

    @property
    def finished(self) -> bool:
        return not self._arrivals and all(each.finished for each in self.simulations.values())

    def run(self, until_s: float = math.inf) -> None:
        arrivals, reviews = self._arrivals, self._reviews
        while True:
            arrival_s = arrivals[0].at_s if arrivals else math.inf
            now = min(arrival_s, reviews[0][0]) if reviews else arrival_s
            if now >= until_s:
                self._advance(until_s)
                return
            self._advance(math.nextafter(now, math.inf))
            if now == arrival_s:
                self._arrive(arrivals.popleft(), now)
            else:
                self._review(*heapq.heappop(reviews)[2:], now)

    def _arrive(self, arrival: Arrival, now: float) -> None:
        request, asked = arrival.request(), arrival.attributes.model
        asked = asked if asked in self.simulations else next(iter(self.simulations))
        self.requests.append(request)
        model = route(request, asked, self._rules, self._schedulers, now)
        self.simulations[model].arrive(request, arrival, now)
        self._follow(request, arrival, asked, model, now)

    def _review(self, request: Request, arrival: Arrival, asked: str, now: float) -> None:
        if request.outcome or request.dispatched_audio_s:
            return
        if (model := route(request, asked, self._rules, self._schedulers, now)) != asked:
            self.simulations[asked].withdraw(request, now)
            self.simulations[model].arrive(request, arrival, now)
        self._follow(request, arrival, asked, model, now)

    def _follow(self, request: Request, arrival: Arrival, asked: str, model: str, now: float) -> None:
        if model != asked:
            self.overflowed.add(request)
        elif asked in self._rules and (at_s := next_review_s(request, now)) < math.inf:
            heapq.heappush(self._reviews, (at_s, next(self._serials), request, arrival, asked))

    def _advance(self, until_s: float) -> None:
        """Several go one event at a time, since on a shared GPU each moves the others' events."""
        simulations = self.simulations.values()
        if len(simulations) == 1:
            next(iter(simulations)).run(until_s)
            return
        while (now := (first := min(simulations, key=_NEXT_EVENT_S)).next_event_s) < until_s:
            first.run(math.nextafter(now, math.inf))


def start_engines(hostings: Mapping[str, Hosting], rng: random.Random) -> dict[str, list[Engine]]:
    gpus: defaultdict[tuple[str, int], _SharedGpu] = defaultdict(_SharedGpu)

    def start(hosting: Hosting, replica: int) -> Engine:
        engine = hosting.engine.start(rng)
        return gpus[hosting.gpu, replica].host(engine) if hosting.gpu else engine

    return {name: [start(each, index) for index in range(each.replicas)] for name, each in hostings.items()}


class _SharedGpu:
    """Time slicing, which is how CUDA runs several processes: k busy engines each run at 1/k of their speed.

    So the engines keep a clock of their own, which runs that much slower than the simulation's.
    """

    def __init__(self) -> None:
        self._slices: list[_TimeSlice] = []
        self._now = self._own_s = 0.0
        self._busy = 1

    def host(self, engine: Engine) -> Engine:
        self._slices.append(_TimeSlice(self, engine))
        return self._slices[-1]

    def own_time_s(self, now: float) -> float:
        """Move both clocks on. Rounding must not carry the engines past an event."""
        next_s = min(each.engine.next_event_s for each in self._slices)
        self._now, self._own_s = now, min(next_s, self._own_s + (now - self._now) / self._busy)
        return self._own_s

    def time_s(self, own_s: float) -> float:
        return self._now + (own_s - self._own_s) * self._busy

    def share_out(self) -> None:
        self._busy = sum(each.engine.next_event_s < math.inf for each in self._slices) or 1
        for each in self._slices:
            each.next_event_s = self.time_s(each.engine.next_event_s)


class _TimeSlice(Engine):
    """An engine on a shared GPU, as the simulation's clock sees it."""

    def __init__(self, gpu: _SharedGpu, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self._gpu = gpu
        self._submitted_s: dict[Any, tuple[float, float]] = {}  # on both clocks

    def submit(self, key: Any, tokens: int, now: float, audio_s: float = 30.0) -> None:
        own_s = self._gpu.own_time_s(now)
        self._submitted_s[key] = now, own_s
        self.engine.submit(key, tokens, own_s, audio_s)
        self._reschedule(now)

    def advance(self) -> list[Finished]:
        """A first token is placed as if the window had been slowed evenly."""
        now, finished = self.next_event_s, []
        own_s = self._gpu.own_time_s(now)
        for key, first_token_s in self.engine.advance():
            sent_s, own_sent_s = self._submitted_s.pop(key)
            share = (first_token_s - own_sent_s) / (own_s - own_sent_s)
            finished.append(Finished(key, sent_s + share * (now - sent_s)))
        self._reschedule(now)
        return finished

    def _reschedule(self, now: float) -> None:
        self._gpu.share_out()
