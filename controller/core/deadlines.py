"""Turns objectives into a deadline for each request.

An objective at the median needs only half of its traffic, and trying to give it all would make it an
objective for all. So one below P90 gives its deadline only to the cheapest requests, with a margin.
This runs under every order, so that a switch to `deadline` finds its history ready.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from controller.core.request import Deadline, Request
from controller.core.slo import Objective

_FOR_ALL_PERCENTILE = 90
_MARGIN = 0.12  # of the traffic that the objective could leave out
_SIZES_KEPT = 500
_WINDOWS_KEPT = 64
_LOAD_MEMORY_S = 3.0
_GAPS_TO_FORGET, _GAP_KEPT_PER_REQUEST = 3.0, 0.98


class Expected(NamedTuple):
    """Windows like those that have lately had deadlines. Each objective's weights add up to 1."""

    tokens: NDArray[np.float64]
    allowance_s: NDArray[np.float64]  # what was left of it at admission
    weight: NDArray[np.float64]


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
        self.requests = 0
        self.recent: deque[tuple[float, float]] = deque(maxlen=_WINDOWS_KEPT)  # tokens and allowance
        self._served = _Cheapest(1 - objective.allowed_miss_share * (1 - _MARGIN))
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
        self.requests += 1
        self.recent.append((request.window_tokens, self.objective.allowance_s(request.audio_s) - request.spent_s))

    def _kept(self, now: float) -> float:
        return math.exp(min(0.0, self._last_s - now) / _LOAD_MEMORY_S)


class Deadlines:
    def __init__(self, objectives: Iterable[Objective]) -> None:
        self.loads = sorted(map(ObjectiveLoad, objectives), key=lambda each: each.objective.within_s)
        tightest_s = self.loads[0].objective.within_s
        self._tight = [each for each in self.loads if each.objective.within_s == tightest_s]
        self._expected, self._expected_key = Expected(*np.empty((3, 0))), [0]

    def assign(self, request: Request) -> None:
        """Set the request's deadlines. Call again whenever its length or attributes are corrected."""
        deadlines = [
            Deadline(request.arrived_s + each.objective.allowance_s(request.audio_s), each in self._tight, each.objective.allowed_miss_share)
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

    def expected(self, now: float) -> Expected:
        """It stays the same object until its sample has much changed, so what follows from it can be kept."""
        key = [
            each.is_expected(now) and len(each.recent).bit_length() + each.requests // _WINDOWS_KEPT
            for each in self.loads
        ]
        if key != self._expected_key:
            loads = (each for each, version in zip(self.loads, key, strict=True) if version)
            rows = [(*window, 1 / len(each.recent)) for each in loads for window in each.recent]
            self._expected, self._expected_key = Expected(*np.array(rows).reshape(-1, 3).T), key
        return self._expected
