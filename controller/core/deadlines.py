"""Turns objectives into a deadline for each request.

An objective at the median needs only half of its traffic, and trying to give it all would make it an
objective for all. So one below P90 gives its deadline only to the cheapest requests, with a margin.
This runs under every order, so that a switch to `deadline` finds its history ready.
"""

import math
from collections import deque
from collections.abc import Iterable

from controller.core.limit.learned import LatencyCap
from controller.core.request import Deadline, Request
from controller.core.slo import Objective

_FOR_ALL_PERCENTILE = 90
_LARGE_WINDOW_SHARE = 0.97
_MARGIN = 0.12  # of the traffic that the objective could leave out
_SIZES_KEPT = 500
_SERVICE_SHARE = 0.55  # of the tightest allowance, which leaves the rest for waiting
_LOAD_MEMORY_S = 3.0
_GAPS_TO_FORGET, _GAP_KEPT_PER_REQUEST = 3.0, 0.98
_SPENT_MEMORY_REQUESTS = 20
_LEAST_SERVICE_LEFT = 0.5


class _Cheapest:
    """The size below which `share` of recent requests fall."""

    def __init__(self, share: float) -> None:
        self.tokens = math.inf
        self._share = share
        self._sizes: deque[float] = deque(maxlen=_SIZES_KEPT)
        self._since_sort = 0

    def add(self, tokens: float) -> None:
        self._sizes.append(tokens)
        self._since_sort += 1
        if self._since_sort >= len(self._sizes) / 16:
            self._since_sort = 0
            self.tokens = sorted(self._sizes)[int(self._share * len(self._sizes))]


class ObjectiveLoad:
    """The requests that have lately been given one objective's deadline."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.spent_s = 0.0  # before admission, as a recent mean
        self._served = _Cheapest(1 - objective.allowed_miss_share * (1 - _MARGIN))
        self.large_window = _Cheapest(_LARGE_WINDOW_SHARE)  # its size is infinite until one has come
        self._windows = self._tokens = 0.0  # arrivals of the last few seconds, decayed
        self._last_s = -math.inf
        self._long_gap_s = 0.0

    def takes(self, request: Request) -> bool:
        """Whether the request gets this objective's deadline. One that is arriving is counted."""
        if not self.objective.match.covers(request.attributes, request.audio_s):
            return False
        arriving = request.deadlines is None
        if arriving and self.objective.percentile < _FOR_ALL_PERCENTILE:
            self._served.add(request.tokens)
        if request.tokens > self._served.tokens:
            return False
        if arriving:
            self._count(request)
        return True

    def demand(self, now: float) -> tuple[float, float]:
        """Windows and tokens a second."""
        per_s = self._kept(now) / _LOAD_MEMORY_S
        return self._windows * per_s, self._tokens * per_s

    def is_expected(self, now: float) -> bool:
        """Whether it has been quiet for not much longer than it often is."""
        return now - self._last_s < _GAPS_TO_FORGET * max(_LOAD_MEMORY_S, self._long_gap_s)

    def _count(self, request: Request) -> None:
        kept = self._kept(request.arrived_s)
        self._windows = self._windows * kept + request.windows_left
        self._tokens = self._tokens * kept + request.tokens
        if math.isfinite(gap_s := request.arrived_s - self._last_s):
            self._long_gap_s = max(gap_s, self._long_gap_s * _GAP_KEPT_PER_REQUEST)
        self._last_s = max(self._last_s, request.arrived_s)
        self.spent_s += (request.spent_s - self.spent_s) / _SPENT_MEMORY_REQUESTS
        self.large_window.add(request.window_tokens)

    def _kept(self, now: float) -> float:
        return math.exp(min(0.0, self._last_s - now) / _LOAD_MEMORY_S)


class Deadlines:
    def __init__(self, objectives: Iterable[Objective]) -> None:
        self.loads = sorted(map(ObjectiveLoad, objectives), key=lambda each: each.objective.within_s)
        tightest_s = self.loads[0].objective.within_s
        self._tight = [each for each in self.loads if each.objective.within_s == tightest_s]

    def assign(self, request: Request) -> None:
        """Set the request's deadlines. Call again whenever its length or attributes are corrected."""
        if request.due_s is not None:
            request.deadlines = (Deadline(request.due_s, tight=False),)
            return
        deadlines = [
            Deadline(request.arrived_s + each.objective.allowance_s(request.audio_s), each in self._tight)
            for each in self.loads
            if each.takes(request)
        ]
        if request.client_deadline_s < math.inf:
            deadlines.append(Deadline(request.client_deadline_s, tight=False))
        request.deadlines = tuple(sorted(deadlines))

    def tight_demand(self, now: float) -> tuple[float, float]:
        """Windows and tokens a second that arrive with the tightest deadline."""
        windows, tokens = zip(*(each.demand(now) for each in self._tight), strict=True)
        return sum(windows), sum(tokens)

    def latency_cap(self) -> LatencyCap | None:
        tight = next((each for each in self._tight if each.large_window.tokens < math.inf), None)
        if tight is None:
            return None
        # What went before admission comes out of service: the wait for a slot does not shrink by itself.
        service_s = _SERVICE_SHARE * tight.objective.within_s
        left_s = max(_LEAST_SERVICE_LEFT * service_s, service_s - tight.spent_s)
        return LatencyCap(tight.large_window.tokens, left_s)
