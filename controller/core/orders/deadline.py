"""The `deadline` order: as many requests as possible meet their objectives.

Three groups, each served only when those before it have nothing that can still be on time:

1. requests with the tightest objective's deadline. While all of them have time to spare, they let one
   of the second group go first that is due sooner;
2. those with any other deadline;
3. those with none left. They do go before work that can wait (see fill.py), and see `_Late`.

Within a group the earliest latest-start goes first. When they cannot all be on time, plain
earliest-deadline-first makes them all late; here the costliest are deferred until the rest fit (Moore
and Hodgson, 1968). A request that can no longer meet a deadline falls to its next one.
"""

import heapq
import math
from bisect import bisect_left, insort
from operator import attrgetter

from controller.core.orders.order import Estimates, Order, RequestHeap
from controller.core.request import Request

# The share of its service that a request is to have in hand. A burst is best met by using nearly all the time
# allowed, and leaving fill to save a window that runs late. A standing queue gains nothing by that, so there
# a request keeps the most. Only one that would still have the most gives any of its time away.
_LEAST_SPARE, _MOST_SPARE = 0.1, 0.4
_BURST_ALLOWANCES = 3  # a queue that has lasted for longer is a standing one
# Deferring a looser one is a bet that the overload goes on. It pays in proportion to the cost saved, and more
# the less of the engine tight work leaves. So its predicted wait is multiplied, by up to _MOST_CAUTION, by
# (costliest / this one's cost) / (_EVEN_BET_COST_RATIO · √share left).
_EVEN_BET_COST_RATIO, _MOST_CAUTION = 1.3, 1.5
_LEAST_SHARE_LEFT = 0.1
_URGENT_LATENESS = 1.15  # latency over allowance
# Triage looks at this many of the most urgent, and is repeated after a third as many turns.
_TRIAGE_DEPTH, _TRIAGE_PERIOD = 128, 3
_SERIAL = attrgetter("serial")


class _Group:
    def __init__(self) -> None:
        self.on_time = RequestHeap()  # by latest start
        self.deferred = RequestHeap()
        self.pops_until_triage = 0
        self.crowded_since_s = math.inf


class _Late:
    """Oldest first, except for as many of the very oldest as their objective allows to miss.

    Those are beyond its percentile however soon they go. The next is the one that sets the percentile, so
    when an objective only just fails, it does not wait for the queue to empty. That makes others late in its
    place, so it stops at twice the misses that are allowed.
    """

    def __init__(self) -> None:
        self.newest_serial = 0
        self._requests: list[Request] = []
        self._background = RequestHeap()  # one overdue recording must not hold up hours of later requests
        self._hurried: set[int] = set()  # serials, since none was late

    def __len__(self) -> int:
        return len(self._requests) + len(self._background)

    def add(self, request: Request) -> None:
        if request.is_background:
            self._background.push(request, 0.0)
            return
        if not self._requests:
            self._hurried.clear()
        insort(self._requests, request, key=_SERIAL)

    def discard(self, request: Request) -> None:
        self._background.discard(request)
        place = bisect_left(self._requests, request.serial, key=_SERIAL)
        if self._requests[place : place + 1] == [request]:
            del self._requests[place]

    def pop(self) -> Request:
        if not self._requests:
            return self._background.pop()[1]
        return self._requests.pop(self._allowed if self._allowed < len(self._requests) else 0)

    def pop_urgent(self, now: float) -> Request | None:
        allowed = self._allowed if self._requests else 0
        if not allowed < len(self._requests) <= 2 * allowed - len(self._hurried):
            return None
        request = self._requests[allowed]
        allowance_s = request.deadlines[-1].at_s - request.arrived_s if request.deadlines else math.inf
        if now - request.arrived_s < _URGENT_LATENESS * allowance_s:
            return None
        self._hurried.add(request.serial)
        return self._requests.pop(allowed)

    @property
    def _allowed(self) -> int:
        oldest = self._requests[0]
        share = oldest.deadlines[-1].allowed_miss_share if oldest.deadlines else 0.0
        return int(share * (self.newest_serial - oldest.serial))


class DeadlineOrder(Order):
    def __init__(self, estimates: Estimates) -> None:
        super().__init__(estimates)
        self._tight = _Group()
        self._loose = _Group()
        self._late = _Late()

    def add(self, request: Request, now: float) -> None:
        self._late.newest_serial = max(self._late.newest_serial, request.serial)
        service_rate, tokens = self._estimates.service_rate, request.window_tokens
        needed_s = service_rate.service_s(tokens) + (request.windows_left - 1) * service_rate.cost_s(
            1, tokens
        )
        for at_s, tight, _, _ in request.deadlines or ():
            if now <= at_s - needed_s:
                (self._tight if tight else self._loose).on_time.push(request, at_s - needed_s)
                return
        self._late.add(request)

    def remove(self, request: Request) -> None:
        for group in (self._tight, self._loose):
            group.on_time.discard(request)
            group.deferred.discard(request)
            if not (group.on_time or group.deferred):
                group.crowded_since_s = math.inf
        self._late.discard(request)

    def pop(self, now: float) -> Request:
        if not self._tight.on_time and (request := self._late.pop_urgent(now)):
            return request
        while True:
            for group in (
                (self._loose, self._tight) if self._tight_can_yield(now) else (self._tight, self._loose)
            ):
                if request := self._pop_on_time(group, now):
                    if not self._late or not request.can_wait(self._estimates.backlog_s, now):
                        return request
                    self.add(request, now)
                    return self._late.pop()
            # A request can fall from a loose deadline to a tight one, if its audio lengthens the tight one.
            if not self._tight.on_time:
                return self._late.pop()

    def pop_tight(self, now: float) -> Request | None:
        on_time = self._tight.on_time
        if not on_time or now > on_time.least_rank or self._tight_can_yield(now):
            return None
        return on_time.pop()[1]

    @staticmethod
    def surely_precedes(waiting: Request, newcomer: Request, now: float) -> bool:
        due_first = any(now < each.at_s <= newcomer.client_deadline_s for each in waiting.deadlines or ())
        return due_first and waiting.tokens <= newcomer.tokens

    def _share_left(self, now: float) -> float:
        return max(_LEAST_SHARE_LEFT, 1 - self._estimates.tight_load(now))

    def _tight_can_yield(self, now: float) -> bool:
        """The busier the tight work keeps the engine, the longer it takes to make up for a window."""
        tight, loose, rate = self._tight.on_time, self._loose.on_time, self._estimates.service_rate
        is_crowded = self._tight.deferred or len(tight) > _TRIAGE_DEPTH
        if not tight or is_crowded or loose.least_rank >= tight.least_rank:
            return False
        start_s = now + rate.cost_s(1, loose.first.window_tokens) / self._share_left(now)
        for latest_start_s, request in tight.ranked():
            if start_s + _MOST_SPARE * rate.service_s(request.window_tokens) >= latest_start_s:
                return False
            start_s += rate.cost_s(1, request.window_tokens)
        return True

    def _pop_on_time(self, group: _Group, now: float) -> Request | None:
        group.pops_until_triage -= 1
        is_crowded = len(group.on_time) + len(group.deferred) > 1
        group.crowded_since_s = min(group.crowded_since_s, now) if is_crowded else math.inf
        if group.pops_until_triage < 0 and is_crowded:
            self._triage(group, now)
        while heap := group.on_time or group.deferred:
            latest_start_s, request = heap.pop()
            if now <= latest_start_s:
                return request
            self.add(request, now)
        return None

    def _triage(self, group: _Group, now: float) -> None:
        """Defer the costliest requests until the others can all start in time."""
        # Latest starts are worked out again, since service slows as the engine fills.
        for _, request in group.on_time.pop_first(_TRIAGE_DEPTH) + group.deferred.pop_first(_TRIAGE_DEPTH):
            self.add(request, now)
        service_rate, urgent = self._estimates.service_rate, group.on_time.pop_first(_TRIAGE_DEPTH)
        group.pops_until_triage = len(urgent) // _TRIAGE_PERIOD
        kept: list[tuple[float, int, float, Request]] = []  # costliest first
        wait_s, even_bet_ratio = 0.0, _EVEN_BET_COST_RATIO * math.sqrt(self._share_left(now))
        for latest_start_s, request in urgent:
            if latest_start_s < now:
                self.add(request, now)
                continue
            cost_s = service_rate.cost_s(request.windows_left, request.tokens)
            heapq.heappush(kept, (-cost_s, -request.serial, latest_start_s, request))
            bet = min(_MOST_CAUTION, -kept[0][0] / cost_s / even_bet_ratio)
            caution = 1.0 if group is self._tight else bet
            service_s = service_rate.service_s(request.window_tokens)
            allowance_s = latest_start_s + service_s - request.arrived_s
            request.met_standing_queue = now - group.crowded_since_s > _BURST_ALLOWANCES * allowance_s
            spare_s = service_s * (_MOST_SPARE if request.met_standing_queue else _LEAST_SPARE)
            if now + spare_s + caution * wait_s > latest_start_s:
                minus_cost_s, _, its_latest_start_s, costliest = heapq.heappop(kept)
                group.deferred.push(costliest, its_latest_start_s)
                wait_s += minus_cost_s
            wait_s += cost_s
        for _, _, latest_start_s, request in kept:
            group.on_time.push(request, latest_start_s)
