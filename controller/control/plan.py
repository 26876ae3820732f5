"""Plan: heavy and rare. Replay the near future with each candidate order and fill.

Every candidate starts from the present queue and meets the same forecast arrivals. The replay has the real
queue, orders, bids and prices, and replicas that behave as their fitted models say. It refuses nobody, and
learns nothing. A snapshot and its plan cross to another process and back, so they hold no audio.
"""

import heapq
import math
import pickle
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

from controller.control.forecast import forecast
from controller.control.gate import PLAN_LIFE_S
from controller.control.observe import MOST_REPLAYED, Observer
from controller.core.cost.latency import LatencyModel, ServiceRate
from controller.core.deadlines import Deadlines
from controller.core.fill import Bids, Fill, price
from controller.core.orders import OrderName
from controller.core.queue import Queue
from controller.core.request import Request
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.core.slo import Objective
from controller.simulation.driver import Arrival

_HORIZON = 3.0  # in the time of the loosest objective that is at stake


class Choice(NamedTuple):
    order: OrderName
    fill: Fill = Fill.NORMAL

    def __str__(self) -> str:
        return self.order if self.fill is Fill.NORMAL else f"{self.order} with {self.fill} fill"


USUAL = Choice(OrderName.DEADLINE)


class _Running(NamedTuple):
    sent_s: float
    tokens: float


class _ReplicaState(NamedTuple):
    model: LatencyModel
    limit: float
    mean_tokens: float
    running: list[_Running]


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: float
    settings: Settings
    choice: Choice
    replicas: list[_ReplicaState]  # those that are up
    service_rate: ServiceRate
    deadlines: bytes  # pickled, so that the forecast is counted in a copy
    waiting: list[tuple[Request, float]]  # with the time since which each has waited
    arrivals: list[Arrival]
    regime_age_s: float
    horizon_s: float


class Score(NamedTuple):
    """A candidate's predicted result. Lower is better, in this order."""

    violation: float  # Σ over objectives that fail of ln(missed / allowed) + ln(percentile / allowance)
    budget_spent: float  # Σ over objectives of missed share / allowed share
    mean_latency_s: float


@dataclass(frozen=True, slots=True)
class Plan:
    scores: dict[Choice, Score]
    replayed_windows: int
    on_time: dict[Choice, dict[str, float]] = field(default_factory=dict)  # by objective; only for readers


def take_snapshot(scheduler: Scheduler, observer: Observer, now: float) -> Snapshot:
    kappa_of = scheduler.kappas.charged
    return Snapshot(
        now=now,
        settings=scheduler.settings,
        choice=Choice(scheduler.order, scheduler.fill),
        replicas=[
            _ReplicaState(
                each.model,
                each.settled_limit,
                each.mean_tokens,
                [_Running(sent_s, window.tokens) for window, sent_s in each.running.items()],
            )
            for each in scheduler.replicas
            if each.up
        ],
        service_rate=scheduler.service_rate,
        deadlines=pickle.dumps(scheduler.deadlines),
        waiting=list(_newest_waiting(scheduler))[::-1],
        arrivals=[
            Arrival(r.arrived_s, r.audio_s, r.attributes, kappa_of(r.attributes.language, r.attributes.task))
            for r in sorted(observer.arrivals, key=lambda request: request.arrived_s)
        ],
        horizon_s=_horizon_s(scheduler),
        regime_age_s=now - observer.regimes.current.started_s,
    )


def _horizon_s(scheduler: Scheduler) -> float:
    """An objective of hours is no reason to look that far ahead, until the backlog threatens it."""
    times_s = [objective.within_s for objective in scheduler.settings.objectives]
    at_stake_s = _HORIZON * max(PLAN_LIFE_S, scheduler.backlog_s)
    return _HORIZON * max((time_s for time_s in times_s if time_s <= at_stake_s), default=at_stake_s)


_SIZE = ("serial", "due_s", "deadlines", "max_wait_s", "is_background", "tokens", "windows_left")


def _newest_waiting(scheduler: Scheduler) -> Iterator[tuple[Request, float]]:
    windows_left = MOST_REPLAYED
    for request in scheduler.queue.newest(MOST_REPLAYED):
        size = {name: getattr(request, name) for name in _SIZE}
        bare = Request(request.arrived_s, request.audio_s, request.attributes, **size)
        if bare.windows_left > MOST_REPLAYED:  # a day's recording is no reason to replay a day
            bare.tokens, bare.windows_left = MOST_REPLAYED * bare.window_tokens, MOST_REPLAYED
        yield bare, scheduler.queue.waiting_since_s[request]
        if (windows_left := windows_left - bare.windows_left) <= 0:
            return


def plan(snapshot: Snapshot) -> Plan:
    if not snapshot.replicas:
        return Plan({}, 0)
    future, scores, on_time = _Future(snapshot), {}, {}
    for choice in _candidates(snapshot):
        latencies_s = _Replay(future, choice).run()
        scores[choice], on_time[choice] = future.score(latencies_s), future.on_time(latencies_s)
        if choice == USUAL and not scores[choice].violation:
            break  # no other would be chosen
    return Plan(scores, len(scores) * sum(windows for _, windows in future.sizes), on_time)


def _candidates(snapshot: Snapshot) -> list[Choice]:
    """Each order, and each fill of the order in force."""
    settings, (order, _) = snapshot.settings, snapshot.choice
    fills = list(Fill) if Bids(settings, order, Fill.NORMAL).most < math.inf else []
    orders = sorted(settings.orders, key=lambda each: each is not OrderName.DEADLINE)
    return list(dict.fromkeys([*map(Choice, orders), snapshot.choice, *(Choice(order, it) for it in fills)]))


class _Future:
    """The requests that every candidate meets, and all that is the same for each."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.requests = [request for request, _ in snapshot.waiting]
        self._times_s, self._tight_loads = [snapshot.now], []
        deadlines: Deadlines = pickle.loads(snapshot.deadlines)
        expected = deadlines.expected(snapshot.now)
        self.price: Callable[[LatencyModel, int, int, bool], float] = cache(
            lambda model, *state: price(model, expected, *state)
        )
        for request in self._arrivals():
            self._tight_loads.append(snapshot.service_rate.cost_s(*deadlines.tight_demand(self._times_s[-1])))
            deadlines.assign(request)
            self.requests.append(request)
            self._times_s.append(request.arrived_s)
        self._tight_loads.append(0.0)
        self.sizes = [(request.tokens, request.windows_left) for request in self.requests]
        self._allowances_s = [
            (each, np.array([_allowance_s(each, request) for request in self.requests]))
            for each in snapshot.settings.objectives
        ]

    def tight_load(self, now: float) -> float:
        return self._tight_loads[max(0, bisect_right(self._times_s, now) - 1)]

    def score(self, latencies_s: Sequence[float]) -> Score:
        return score(np.array(latencies_s), self._allowances_s)

    def on_time(self, latencies_s: Sequence[float]) -> dict[str, float]:
        return {
            objective.name: int((np.array(latencies_s) <= allowance_s).sum()) / covered
            for objective, allowance_s in self._allowances_s
            if (covered := int(np.isfinite(allowance_s).sum()))
        }

    def _arrivals(self) -> Iterator[Request]:
        snapshot, windows = self.snapshot, 0
        serials = count(1 + max((request.serial for request in self.requests), default=0))
        for arrival in forecast(snapshot.arrivals, snapshot.regime_age_s, snapshot.horizon_s, snapshot.now):
            request = Request(arrival.at_s, arrival.audio_s, arrival.attributes, serial=next(serials))
            snapshot.settings.set_waits(request)
            request.is_background = request.within_s > snapshot.settings.max_wait_s
            request.size_at(arrival.tokens_per_s)
            if (windows := windows + request.windows_left) > MOST_REPLAYED:
                return
            yield request


def _allowance_s(objective: Objective, request: Request) -> float:
    return objective.allowance_s(request.audio_s) if objective.covers(request) else math.nan


def score(latencies_s: np.ndarray, allowances_s: Sequence[tuple[Objective, np.ndarray]]) -> Score:
    """An allowance is NaN for a request that the objective does not cover.

    An objective that fails counts by how many are late, and by how late its percentile is. Both count as
    logarithms, so that one which holds is not given up to soften the loss of another.
    """
    violation = budget_spent = 0.0
    for objective, allowance_s in allowances_s:
        used = (latencies_s / allowance_s)[~np.isnan(allowance_s)]
        missed, allowed = int((used > 1).sum()), objective.allowed_miss_share
        spent = missed / max(1, len(used)) / allowed
        if spent > 1:
            odds = missed / (len(used) - missed + 1) * (1 - allowed) / allowed
            violation += math.log(max(1.0, odds) * max(1.0, np.percentile(used, objective.percentile)))
        budget_spent += spent
    return Score(violation, budget_spent, float(latencies_s.mean()) if len(latencies_s) else 0.0)


@dataclass(slots=True, eq=False)
class _Engine:
    """A window's latency is settled when it starts, from the windows that are running then."""

    state: _ReplicaState
    running: int = 0
    turnover: float = 0.0  # Σ 1 / (tokens + 1)

    def add(self, tokens: float, sign: int = 1) -> None:
        self.running += sign
        self.turnover += sign / (tokens + 1)

    @property
    def neighbour_tokens(self) -> float:
        return (self.running + 1) / (self.turnover + 1 / (self.state.mean_tokens + 1)) - 1

    def latency_s(self, tokens: float) -> float:
        return self.state.model.latency_s(tokens, self.running, self.neighbour_tokens)


class _Replay:
    def __init__(self, future: _Future, choice: Choice) -> None:
        snapshot = future.snapshot
        self.service_rate, self.tight_load = snapshot.service_rate, future.tight_load
        self._future, self._now = future, snapshot.now
        self._bids = Bids(snapshot.settings, *choice)
        self._queue = Queue(snapshot.settings, self)
        self._queue.reorder(choice.order, self._now)
        self._engines = [_Engine(state) for state in snapshot.replicas]
        self._ends: list[tuple[float, int, float]] = []  # a heap, with each window's engine and tokens
        self._ended_s: dict[Request, float] = {}

    @property
    def backlog_s(self) -> float:
        return self.service_rate.cost_s(self._queue.windows, self._queue.tokens)

    def run(self) -> list[float]:
        """Each request's latency."""
        future, ends = self._future, self._ends
        for request, size in zip(future.requests, future.sizes, strict=True):
            request.tokens, request.windows_left = size
        for index, engine in enumerate(self._engines):
            for window in engine.state.running:
                engine.add(window.tokens)
            for sent_s, tokens in engine.state.running:
                heapq.heappush(ends, (max(self._now, sent_s + engine.latency_s(tokens)), index, tokens))
        for request, since_s in future.snapshot.waiting:
            self._queue.add(request, since_s)
        coming = deque(future.requests[len(future.snapshot.waiting) :])
        while coming or self._queue:
            self._dispatch()
            if coming and (not ends or coming[0].arrived_s < ends[0][0]):
                self._now = coming[0].arrived_s
                self._queue.add(coming.popleft(), self._now)
            else:
                self._now, index, tokens = heapq.heappop(ends)
                self._engines[index].add(tokens, -1)
        return [self._ended_s[request] - request.arrived_s for request in future.requests]

    def _dispatch(self) -> None:
        while self._queue and (placed := self._place_next()):
            request, index = placed
            engine, tokens = self._engines[index], request.window_tokens
            engine.add(tokens)
            end_s = self._now + engine.latency_s(tokens)
            heapq.heappush(self._ends, (end_s, index, tokens))
            self._ended_s[request] = max(end_s, self._ended_s.get(request, end_s))
            if request.windows_left > 1:
                request.tokens, request.windows_left = request.tokens - tokens, request.windows_left - 1
                self._queue.add(request, self._now)

    def _place_next(self) -> tuple[Request, int] | None:
        """Only the emptiest replica is tried."""
        index = min(range(len(self._engines)), key=self._share_used)
        engine = self._engines[index]
        if engine.running and engine.running + 1 > engine.state.limit:
            return None
        model, tokens = engine.state.model, round(engine.neighbour_tokens)

        def place(request: Request, is_rescue: bool) -> int | None:
            bid = self._bids.most if is_rescue else self._bids.of(request, self, self._now)
            return index if asked(request.is_tight) <= bid else None

        def asked(is_tight: bool) -> float:
            return self._future.price(model, engine.running + 1, tokens, is_tight) if engine.running else 0.0

        return self._queue.pop(self._now, place) if asked(True) <= self._bids.most else None

    def _share_used(self, index: int) -> float:
        return (self._engines[index].running + 1) / self._engines[index].state.limit
