"""Fill: how full a replica may be, given the work that is to be sent and the work that may come.

No order helps a command that finds every slot taken, or that must run in a full batch. One more window in
flight gains some of the engine's throughput, and makes some of the expected requests late:

    price = the rise in their chance of a miss, summed over the objectives / the share of throughput gained

A window is sent only if it bids that price. One with the tightest deadline bids most. Any other bids little
while the backlog would take a small part of its time, and more as that part grows. So background work takes
what is spare, takes everything once tighter work has stopped coming, and presses harder as it comes due. An
objective that is lost at any fill, or safe at any, adds nothing to the price. An idle replica is free.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from controller.core.cost.latency import LatencyModel
from controller.core.deadlines import Expected
from controller.core.limit import MAX_LIMIT
from controller.core.replicas import Replica
from controller.core.request import Request

U=0.7
TIGHT_BID = 1.5
_LEAST_BID, _LOOSE_BID = 0.1, 0.6
_SHARPNESS = 6.0  # a window that is predicted to take 20% too long misses three times in four
_LEAST_GAIN = 0.02  # even past a knee, a window in hand hides the time between two
_LEVELS = sorted({round(MAX_LIMIT ** (step / 70)) for step in range(71)})  # of concurrency
_SIZES_PER_OCTAVE = 6


def bid(request: Request, backlog_s: float, now: float) -> float:
    for at_s, tight, _ in request.deadlines or ():
        if now < at_s:
            pressure = min(1.0, backlog_s / (at_s - now))
            return TIGHT_BID if tight else _LEAST_BID + pressure * (_LOOSE_BID - _LEAST_BID)
    return _LOOSE_BID


class _Table(NamedTuple):
    """For each of `_LEVELS`."""

    prices: list[float]
    tight_latency_s: list[float]


class Prices:
    """Of one replica, while its model and the expected work stay the same."""

    def __init__(self, replica: Replica, expected: Expected) -> None:
        self.model, self.expected = replica.model, expected
        self._replica = replica
        self._by_size: dict[int, _Table] = {}

    def of_next(self, tokens: float, now: float) -> float:
        """What matters is who is there now: short windows end sooner, and each new one stalls the batch."""
        replica, running = self._replica, len(self._replica.running)
        if not running or not len(self.expected.tokens):
            return -math.inf
        turnover = 1 / (tokens + 1) + sum(1 / (window.tokens + 1) for window in replica.running)
        prices, latency_s = self._table((running + 1) / turnover - 1)
        level = bisect_left(_LEVELS, running + 1 + min(round(replica.others), running), hi=len(prices) - 1)
        # A burst that has yet to start delays a newcomer as a fuller replica would.
        delayed_s = latency_s[level] + U * replica.unstarted(now) * self.model.start_interval_s
        return prices[max(level, bisect_left(latency_s, delayed_s) - 1)]

    def fill_at(self, bid: float) -> float:
        """The concurrency that such bids would keep up, with windows of the usual size."""
        prices = self._table(self._replica.mean_tokens).prices if len(self.expected.tokens) else []
        return next((level for level, price in zip(_LEVELS, prices[1:], strict=False) if price > bid), math.inf)

    def _table(self, neighbour_tokens: float) -> _Table:
        size = round(_SIZES_PER_OCTAVE * math.log2(neighbour_tokens + 1))
        if size not in self._by_size:
            self._by_size[size] = _tabulate(self.model, self.expected, 2 ** (size / _SIZES_PER_OCTAVE) - 1)
        return self._by_size[size]


def _tabulate(model: LatencyModel, expected: Expected, neighbour_tokens: float) -> _Table:
    """A level's price is the highest of those for getting there from any lower one."""
    # A newcomer finds that many, and is one more.
    fixed_s, step_s = np.array([model.times_s(level + 1, neighbour_tokens) for level in _LEVELS]).T
    latency_s = fixed_s[:, np.newaxis] + np.outer(step_s, expected.tokens)
    missed = 1 / (1 + (np.maximum(0.0, expected.allowance_s) / latency_s) ** _SHARPNESS) @ expected.weight
    throughput = np.array([model.windows_per_s(level, neighbour_tokens) for level in _LEVELS])
    throughput = throughput / throughput[-1] + _LEAST_GAIN * np.log(_LEVELS)
    harm, gain = (each[:, np.newaxis] - each for each in (missed, throughput))
    prices = np.divide(harm, gain, out=np.zeros_like(harm), where=np.tri(len(harm), k=-1, dtype=bool))
    tight = expected.allowance_s <= np.median(expected.allowance_s[: 64])
    return _Table(prices.max(axis=1).tolist(), latency_s[:, tight].mean(axis=1).tolist())
