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
from bisect import bisect_right
from collections.abc import Sequence

from controller.core.cost.latency import LatencyModel
from controller.core.deadlines import ExpectedWindow
from controller.core.replicas import Replica
from controller.core.request import Request

TIGHT_BID = 1.5
_LEAST_BID, _LOOSE_BID = 0.1, 0.6
_SHARPNESS = 6  # a window that is predicted to take 20% too long misses three times in four
_LEAST_GAIN = 0.02  # even past a knee, a window in hand hides the time between two
U=1.0
PW=1


def bid(request: Request, backlog_s: float, now: float) -> float:
    for deadline in request.deadlines or ():
        if now < deadline.at_s:
            pressure = min(1.0, backlog_s / (deadline.at_s - now))**PW
            return TIGHT_BID if deadline.tight else _LEAST_BID + pressure * (_LOOSE_BID - _LEAST_BID)
    return _LOOSE_BID


def price_of_next(replica: Replica, expected: Sequence[ExpectedWindow], now: float) -> float:
    """What matters is who is there now: short windows end sooner, and each new one stalls the batch."""
    running = len(replica.running)
    if not running:
        return 0.0
    turnover = sum([1 / (window.tokens + 1) for window in replica.running]) + 1 / (replica.mean_tokens + 1)
    concurrency = running + 1 + min(round(replica.others), running)
    return _price(replica.model, expected, concurrency, (running + 1) / turnover - 1, replica.unstarted(now))


def fill_at(offered: float, replica: Replica, expected: Sequence[ExpectedWindow]) -> float:
    """The concurrency that such bids would keep up, with windows of the usual size."""
    concurrencies = range(2, math.ceil(replica.settled_limit) + 1)
    return 1 + bisect_right(
        concurrencies, offered, key=lambda each: _price(replica.model, expected, each, replica.mean_tokens)
    )


def _price(
    model: LatencyModel, expected: Sequence[ExpectedWindow], concurrency: int, tokens: float, unstarted: float = 0.0
) -> float:
    """Past some point all are late already, and one more looks harmless. So half as many are tried too."""

    def missed(level: int) -> float:
        fixed_s, step_s = model.times_s(level + 1, tokens)
        fixed_s += U * max(0.0, unstarted - (concurrency - level)) * model.start_interval_s
        return sum([share / (1 + (allowance_s / (fixed_s + step_s * size)) ** _SHARPNESS) for size, allowance_s, share in expected])

    most_per_s = model.windows_per_s(1e6, tokens)

    def throughput(level: int) -> float:
        return model.windows_per_s(level, tokens) / most_per_s + _LEAST_GAIN * math.log(level)

    harm, gain = missed(concurrency), throughput(concurrency)
    return max((harm - missed(lower)) / (gain - throughput(lower)) for lower in {concurrency - 1, concurrency // 2})
