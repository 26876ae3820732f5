"""Turns objectives into a deadline for each request.

An objective at the median needs only half of its traffic, and trying to give it all would make it an
objective for all. So one below P90 gives its deadline only to the cheapest requests, with a margin.
Tightness is relative to the objectives that have traffic, so one that nothing matches demotes no other.
This runs under every order, so that a switch to `deadline` finds its history ready.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from controller.core.request import WINDOW_AUDIO_S, Deadline, Request
from controller.core.slo import Objective

_FOR_ALL_PERCENTILE = 90
_MARGIN = 0.07  # of the traffic that the objective could leave out
_TIGHT_RATIO = 2.0  # objectives this near to the tightest count as tight too
_SIZES_KEPT = 500
_SORTS_PER_TURNOVER = 16
_FINEST_STRATUM = 32
_LOAD_MEMORY_S = 3.0
_GAPS_TO_FORGET, _GAP_KEPT_PER_REQUEST = 3.0, 0.98
_SHORTEST_GAP_S, _LONGEST_GAP_S = 10.0, 300.0

T = TypeVar("T", float, tuple[float, float, float])


class ExpectedWindow(NamedTuple):
    """It stands for a share of an objective's recent requests."""

    tokens: float
    allowance_s: float  # what was left of it at admission
    share: float


class _Ranking(Generic[T]):
    """Recent values in order. Sorting is dear, so the order is a little out of date."""

    def __init__(self) -> None:
        self.sorted: list[T] = []
        self._values: deque[T] = deque(maxlen=_SIZES_KEPT)
        self._since_sort = 0

    def add(self, value: T) -> bool:
        """True if it has been sorted again."""
        self._values.append(value)
        self._since_sort += 1
        if self._since_sort < len(self._values) / _SORTS_PER_TURNOVER:
            return False
        self._since_sort, self.sorted = 0, sorted(self._values)
        return True


class ObjectiveLoad:
    """The requests that have lately been given one objective's deadline."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        match = objective.match
        self.window_allowance_s = objective.allowance_s(
            max(match.min_audio_s, min(match.max_audio_s, WINDOW_AUDIO_S))
        )
        self.expected: list[ExpectedWindow] = []
        self._most_tokens = math.inf
        self._sizes: _Ranking[float] = _Ranking()
        self._tightness: _Ranking[tuple[float, float, float]] = _Ranking()
        self._windows = self._tokens = 0.0  # arrivals of the last few seconds, decayed
        self.is_background = False  # as its last request was
        self._last_s = -math.inf
        self._long_gap_s = 0.0

    def takes(self, request: Request) -> bool:
        """Whether the request gets this objective's deadline. One that is arriving is counted."""
        if request.best_effort or not self.objective.covers(request):
            return False
        arriving = request.deadlines is None
        if arriving and self.objective.percentile < _FOR_ALL_PERCENTILE and self._sizes.add(request.tokens):
            share = 1 - self.objective.allowed_miss_share * (1 - _MARGIN)
            self._most_tokens = self._sizes.sorted[int(share * len(self._sizes.sorted))]
        if request.tokens > self._most_tokens:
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
        return now - self._last_s < _GAPS_TO_FORGET * max(_SHORTEST_GAP_S, self._long_gap_s)

    def _count(self, request: Request) -> None:
        kept, self.is_background = self._kept(request.arrived_s), request.is_background
        self._windows = self._windows * kept + request.windows_left
        self._tokens = self._tokens * kept + request.tokens
        if math.isfinite(gap_s := request.arrived_s - self._last_s):
            self._long_gap_s = max(min(gap_s, _LONGEST_GAP_S), self._long_gap_s * _GAP_KEPT_PER_REQUEST)
        self._last_s = max(self._last_s, request.arrived_s)
        tokens, allowance_s = request.window_tokens, self.objective.allowance_s(request.audio_s)
        left_s = max(0.0, allowance_s - request.spent_s)
        if self._tightness.add((left_s / tokens, tokens, left_s)):
            self.expected = list(_strata(self._tightness.sorted))

    def _kept(self, now: float) -> float:
        return math.exp(min(0.0, self._last_s - now) / _LOAD_MEMORY_S)


def _strata(ranked: Sequence[tuple[float, float, float]]) -> Iterator[ExpectedWindow]:
    """The easier half, the next quarter, and so on: it is the hardest few that miss first."""
    end = len(ranked)
    while end:
        start = end // 2 if end > len(ranked) / _FINEST_STRATUM else 0
        yield ExpectedWindow(*ranked[(start + end) // 2][1:], (end - start) / len(ranked))
        end = start


class Deadlines:
    def __init__(self, objectives: Iterable[Objective]) -> None:
        self.loads: list[ObjectiveLoad] = []
        self._latest_arrival_s = -math.inf
        self.reconfigure(objectives)

    def reconfigure(self, objectives: Iterable[Objective]) -> None:
        """One that has not changed keeps its history."""
        known = {each.objective: each for each in self.loads}
        loads = (known.get(each) or ObjectiveLoad(each) for each in objectives)
        self.loads = sorted(loads, key=lambda each: each.objective.within_s)
        self._follow_traffic()

    def assign(self, request: Request) -> None:
        """Set the request's deadlines. Call again whenever its length or attributes are corrected."""
        if request.due_s is not None:
            request.deadlines = (Deadline(request.due_s, tight=False),)
            return
        is_arriving, taken = request.deadlines is None, [each for each in self.loads if each.takes(request)]
        if is_arriving:
            self._latest_arrival_s = max(self._latest_arrival_s, request.arrived_s)
            self._follow_traffic()
        deadlines = [
            Deadline(
                request.arrived_s + each.objective.allowance_s(request.audio_s),
                each.window_allowance_s < self.tight_below_s,
                each.objective.allowed_miss_share,
                each.window_allowance_s,
            )
            for each in taken
        ]
        if request.client_deadline_s < math.inf:
            # Asking for it sooner must not demote a tight request.
            least_s = min((each.window_allowance_s for each in taken), default=math.inf)
            deadlines.append(Deadline(request.client_deadline_s, least_s < self.tight_below_s, 0.0, least_s))
        request.deadlines = tuple(sorted(deadlines))

    def rejudge(self, request: Request) -> bool:
        """Say again which of its deadlines are tight, once `tight_below_s` has moved. True if any changed."""
        before = request.deadlines
        request.deadlines = before and tuple(
            each._replace(tight=each.window_allowance_s < self.tight_below_s) for each in before
        )
        return request.deadlines != before

    def tight_demand(self, now: float) -> tuple[float, float]:
        """Windows and tokens a second that arrive with the tightest deadline."""
        demands = (each.demand(now) for each in self.loads if each.window_allowance_s < self.tight_below_s)
        windows, tokens = zip(*demands, strict=True)
        return sum(windows), sum(tokens)

    def expected(self, now: float) -> list[ExpectedWindow]:
        return [window for each in self.loads if each.is_expected(now) for window in each.expected]

    def _follow_traffic(self) -> None:
        busy = [it for it in self.loads if not it.is_background and it.is_expected(self._latest_arrival_s)]
        self.tight_below_s = _TIGHT_RATIO * min(each.window_allowance_s for each in busy or self.loads)
