"""Admission: which requests get a place in the queue, which wait for one, and which lose theirs.

Every refusal is decided here, so a simulation refuses what the daemon would. A driver reads `decisions`
after each call, and tells the clients.
"""

import math
from collections import deque
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from controller.core.cost.kappa import Kappas
from controller.core.demand import Demand
from controller.core.occupancy import Occupancy
from controller.core.orders import ORDERS, OrderName
from controller.core.orders.order import RequestHeap
from controller.core.pool import Pool
from controller.core.queue import Queue
from controller.core.request import Attributes, Outcome, Request, Window
from controller.core.settings import Settings, WhenFull

MOST_WAITERS = 10_000
_MOST_SCANNED = 1000  # the newest waiting requests, so that no arrival takes long however long the queue
_LEAST_SERVABLE, _SERVABLE_MARGIN = 256, 1.25
_OPTIMISM = 0.7  # before a refusal: predictions are rough
_CAUTION = 1.5  # before a slot is spent in an overload, when another request could surely use it


class Refusal(Enum):
    NO_BACKEND = auto()
    QUEUE_FULL = auto()
    DISPLACED = auto()  # by a request with a better claim to its place
    WAITED_TOO_LONG = auto()
    DEADLINE_UNREACHABLE = auto()  # on arrival
    DEADLINE_TOO_NEAR = auto()  # in an overload, before it had begun
    DEADLINE_PASSED = auto()

    @property
    def outcome(self) -> Outcome:
        return _OUTCOMES.get(self, Outcome.REJECTED)


_OUTCOMES = {
    Refusal.NO_BACKEND: Outcome.UNAVAILABLE,
    Refusal.DISPLACED: Outcome.SHED,
    Refusal.WAITED_TOO_LONG: Outcome.EXPIRED,
    Refusal.DEADLINE_PASSED: Outcome.EXPIRED,
}


class Decision(NamedTuple):
    request: Request
    refusal: Refusal | None = None  # None: it has a place, and its windows may be offered
    shortfall_s: float = 0.0  # by how much it would at least have missed its deadline


class Admission:
    def __init__(self, settings: Settings, queue: Queue, pool: Pool, kappas: Kappas) -> None:
        self.decisions: deque[Decision] = deque()
        self.occupancy = Occupancy(settings)
        self.demand = Demand(pool, queue)
        self._settings = settings
        self._queue = queue
        self._pool = pool
        self._kappas = kappas
        self._serials = count(1)
        self._waiters: dict[Request, float] = {}  # since when each has waited for room
        self._latest_starts_s: dict[Request, float] = {}
        self._timeouts = RequestHeap()  # by the soonest that each could expire

    @property
    def next_timeout_s(self) -> float:
        return self._timeouts.least_rank

    def refusal_unread(self, attributes: Attributes, now: float) -> Refusal | None:
        """What `admit` would say to even the shortest audio, so that none need be read."""
        if not self._pool.any_up:
            return Refusal.NO_BACKEND
        shortest = Request(now, 0.0, attributes)
        self._classify(shortest)
        if self.occupancy.has_room(shortest) or self._may_wait or self.occupancy.giving_way_to(shortest):
            return None
        self.demand.count(None, now, refused=True)
        return Refusal.QUEUE_FULL

    def has_room(self, request: Request, headroom: float = 1.0) -> bool:
        """Whether it would get a place at once, even with `headroom` times as much in the queue."""
        self._classify(request)
        occupancy, (max_requests, max_audio_s) = self.occupancy, self._settings.queue_bounds
        used = max(
            occupancy.requests / max_requests,
            occupancy.audio_s / max_audio_s,
            0.0 if request.is_background else occupancy.foreground_requests / occupancy.servable,
        )
        return headroom * used < 1 and occupancy.has_room(request)

    def admit(self, request: Request, now: float) -> None:
        """Give a request a place, or have it wait for one, or refuse it."""
        request.serial = next(self._serials)
        self._classify(request)
        if not self._pool.any_up:
            self._refuse(request, Refusal.NO_BACKEND, now)
            return
        occupancy, first = self.occupancy, next(iter(self._waiters), None)
        displaced = [] if request.is_job else occupancy.giving_way_to(request)
        for other in displaced:
            self._refuse(other, Refusal.DISPLACED, now)
        is_next = first is None or occupancy.holds_more(first.attributes.tenant, request)
        if displaced or (is_next and occupancy.has_room(request)):
            self._enter(request, now)
        elif self._may_wait:
            self._waiters[request] = now
        else:
            self._refuse(request, Refusal.QUEUE_FULL, now)
            return
        self._timeouts.push(request, min(request.client_deadline_s, now + request.max_wait_s))

    def judge_first(self, window: Window, now: float) -> bool:
        """Whether to queue a request's first window. Only now is the request's length known."""
        request = window.request
        self._kappas.size(request)
        if shortfall_s := self._shortfall_s(window, now):
            self._refuse(request, Refusal.DEADLINE_UNREACHABLE, now, shortfall_s)
            self._admit_waiters(now)
            return False
        self.demand.count(request, now, refused=False)
        if (deadline_s := request.client_deadline_s) < math.inf:
            service_s = self._pool.service_rate.service_s(self._kappas.tokens_of(window))
            self._latest_starts_s[request] = deadline_s - min(_CAUTION * service_s, (deadline_s - now) / 2)
            self._timeouts.push(request, min(self._latest_starts_s[request], now + request.max_wait_s))
        return True

    def release(self, request: Request, now: float) -> None:
        """Give up a request's place, or its wait for one, and drop its waiting windows."""
        self._remove(request)
        self._admit_waiters(now)

    def expire(self, now: float, at_most: float = math.inf) -> None:
        """Refuse the requests whose time is up."""
        while len(self.decisions) < at_most and (request := self._pool.overdue(now)):
            self._refuse(request, Refusal.WAITED_TOO_LONG, now)
        while len(self.decisions) < at_most and self._timeouts.least_rank <= now:
            self._review(self._timeouts.pop()[1], now)
        self._admit_waiters(now)

    def reconfigure(self, settings: Settings, now: float) -> None:
        self._settings = self.occupancy.settings = settings
        for request in list(self._timeouts):
            before_s = request.max_wait_s
            settings.set_waits(request)
            if request.max_wait_s < before_s:
                self._timeouts.push(request, now)
        self.follow_capacity()
        self._admit_waiters(now)

    def follow_capacity(self) -> None:
        """Bound the open requests by how many could each be begun within `max_wait`."""
        up = [replica for replica in self._pool.replicas if replica.up]
        servable = math.inf
        if not self._settings.observing and any(replica.fitted for replica in up):
            waiting = _SERVABLE_MARGIN * self._pool.capacity_per_s * self._settings.max_wait_s
            servable = max(_LEAST_SERVABLE, sum(replica.settled_limit for replica in up) + waiting)
        self.occupancy.servable = servable

    @property
    def _may_wait(self) -> bool:
        return self._settings.when_full is WhenFull.WAIT and len(self._waiters) < MOST_WAITERS

    def _classify(self, request: Request) -> None:
        self._settings.set_waits(request)
        request.is_background = request.within_s > self._settings.max_wait_s

    def _admit_waiters(self, now: float) -> None:
        while (first := next(iter(self._waiters), None)) and self.occupancy.has_room(first):
            del self._waiters[first]
            self._enter(first, now)

    def _enter(self, request: Request, now: float) -> None:
        self.occupancy.add(request)
        request.spent_s = max(0.0, now - request.arrived_s)
        self.decisions.append(Decision(request))

    def _review(self, request: Request, now: float) -> None:
        latest_start_s = self._latest_starts_s.get(request, math.inf)
        since_s = self._waiters.get(request, self._queue.waiting_since_s.get(request, now))
        if now >= request.client_deadline_s:
            self._refuse(request, Refusal.DEADLINE_PASSED, now)
        elif now >= since_s + request.max_wait_s:
            self._refuse(request, Refusal.WAITED_TOO_LONG, now)
        # Or the head of a long queue would always be one about to be dropped, and no work would count.
        elif now >= latest_start_s and not request.dispatched_audio_s and self.demand.overloaded_s(now):
            self._refuse(request, Refusal.DEADLINE_TOO_NEAR, now)
        else:
            times_s = (latest_start_s, request.client_deadline_s, since_s + request.max_wait_s)
            self._timeouts.push(request, min(at_s for at_s in times_s if at_s > now))

    def _refuse(self, request: Request, refusal: Refusal, now: float, shortfall_s: float = 0.0) -> None:
        if request.deadlines is None:  # it never queued, but it was load
            self._kappas.size(request)
            self.demand.count(request, now, refused=refusal is not Refusal.NO_BACKEND)
        self._remove(request)
        self.decisions.append(Decision(request, refusal, shortfall_s))

    def _remove(self, request: Request) -> None:
        self._waiters.pop(request, None)
        self._latest_starts_s.pop(request, None)
        self._timeouts.discard(request)
        if request in self.occupancy:
            self.occupancy.remove(request)
            self._pool.drop(request)
        if request.ready:
            self._queue.remove(request)
            request.ready.clear()

    def _shortfall_s(self, first: Window, now: float) -> float:
        """By how much a new request would at least miss its client's deadline. 0 if it may be on time.

        Refusing wrongly is worse than trying, so it counts only windows that exist and that surely go first.
        The audio that is not decoded yet may all be silence.
        """
        request, queue, rate = first.request, self._queue, self._pool.service_rate
        left_s = request.client_deadline_s - now
        known = [replica for replica in self._pool.replicas if replica.up and replica.fitted]
        if left_s == math.inf or not known or self._settings.observing:
            return max(0.0, -left_s)
        tokens = self._kappas.tokens_of(first)
        spare_s = left_s / _OPTIMISM - min(replica.model.latency_s(tokens, 1, tokens) for replica in known)
        if spare_s > min(rate.cost_s(queue.windows, queue.tokens), request.max_wait_s):
            return 0.0  # the usual case, with no look at the queue
        # The loop leaves FCFS when a queue builds, but no other order lightly.
        orders = self._settings.orders if queue.order is OrderName.FCFS else (queue.order,)
        ahead = [
            window
            for other in queue.newest(_MOST_SCANNED)
            if other.attributes.tenant == request.attributes.tenant
            and all(ORDERS[order].surely_precedes(other, request, now) for order in orders)
            for window in other.ready
        ]
        ahead_s = rate.cost_s(len(ahead), sum(map(self._kappas.tokens_of, ahead)))
        return _OPTIMISM * max(0.0, min(ahead_s, request.max_wait_s) - spare_s)
