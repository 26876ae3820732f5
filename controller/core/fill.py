"""Fill: how full a replica may be, given the work that is to be sent and the work that may come.

No order helps a command that finds every slot taken, or that must run in a full batch. One more window in
flight gains some of the engine's throughput, and makes some other requests late:

    price = the rise in their chance of a miss / the share of throughput gained

That is worked out for the requests that are expected, summed over the objectives, and for the windows that
are running. The first soon become the second, so the higher price counts, not their sum.

A window is sent only if it bids that price. One with the tightest deadline bids most. Any other bids little
while the backlog would take a small part of its slack, and more as that part grows. So background work takes
what is spare, takes everything once tighter work has stopped coming, and presses harder as it comes due. An
objective that is lost at any fill, or safe at any, adds nothing to the price. An idle replica is free.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from controller.core.cost.latency import LatencyModel
from controller.core.deadlines import Deadlines, ExpectedWindow
from controller.core.limit import MAX_LIMIT
from controller.core.orders import OrderName
from controller.core.orders.order import Estimates
from controller.core.replicas import Replica
from controller.core.request import Request
from controller.core.settings import Goal, Settings

_LEAST_BID, _LOOSE_BID, _TIGHT_BID = 0.115, 0.75, 1.4
_SHARPNESS = 7  # a window that is predicted to take 20% too long misses nearly four times in five
# Even past a knee, a window in hand hides the time between two. The first gains most.
_IN_HAND_GAIN, _LEAST_GAIN = 0.02, 0.004


class Fill(StrEnum):
    """The planner's choice. It scales every bid."""

    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"


_SCALES = {Fill.LOW: 1 / 4, Fill.NORMAL: 1.0, Fill.HIGH: 4.0}


class Bids(NamedTuple):
    settings: Settings
    order: OrderName
    fill: Fill

    @property
    def most(self) -> float:
        """A limit that the operator set is not lowered, except for work that can wait."""
        settings = self.settings
        is_free = settings.goal is Goal.THROUGHPUT or settings.in_flight or settings.observing
        return math.inf if is_free else _SCALES[self.fill] * _TIGHT_BID

    def of(self, request: Request, estimates: Estimates, now: float) -> float:
        # Under any other order, tighter work could be waiting behind the request.
        if self.order is not OrderName.DEADLINE or self.settings.goal is Goal.THROUGHPUT:
            return self.most
        backlog_s = estimates.backlog_s
        deadline = request.next_deadline(now)
        if (deadline and deadline.tight) or (
            self.settings.in_flight and not request.can_wait(backlog_s, now)
        ):
            return self.most
        service_s = estimates.service_rate.service_s(request.window_tokens)
        slack_s = deadline.at_s - now - service_s if deadline else 0.0
        pressure = (backlog_s / slack_s) ** 3 if backlog_s < slack_s else 1.0
        return _SCALES[self.fill] * (_LEAST_BID + pressure * (_LOOSE_BID - _LEAST_BID))


class _Step(NamedTuple):
    """One more window in flight, and what that gains over some lower concurrencies."""

    concurrency: int
    gains: tuple[tuple[int, float], ...]  # as shares of the most throughput, from the nearest
    most_per_s: float

    def price(self, missed: Callable[[int], float]) -> float:
        harm = missed(self.concurrency)
        if harm < _SCALES[Fill.LOW] * _LEAST_BID * self.gains[0][1]:
            return 0.0  # the usual case: every request bids more
        return max([(harm - missed(level)) / gain for level, gain in self.gains])


class Prices:
    """A replica's price is kept until its windows change, or every event would price every replica."""

    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._known: WeakKeyDictionary[Replica, tuple[tuple[float, ...], float]] = WeakKeyDictionary()

    def of_next(self, replica: Replica, now: float, *, is_tight: bool) -> float:
        running, unstarted = len(replica.running), round(replica.unstarted(now))
        if not running:
            return 0.0
        is_tight &= running + 1 + round(replica.others) >= replica.model.knee  # below it, all pay alike
        state, known = (replica.last_dispatch, running, unstarted, is_tight), self._known.get(replica)
        if known is None or known[0] != state:
            # What matters is who is there now: short windows end sooner, and each new one stalls the batch.
            turnover = sum([1 / (each.tokens + 1) for each in replica.running], 1 / (replica.mean_tokens + 1))
            neighbour_tokens = round((running + 1) / turnover - 1)
            concurrency = running + 1 + min(round(replica.others), running)  # half is ours, as in the limit
            expected = self._deadlines.expected(now)
            to_expected = price(replica.model, expected, concurrency, neighbour_tokens, is_tight, unstarted)
            to_running = _price_to_running(replica, concurrency, neighbour_tokens, now)
            known = self._known[replica] = state, max(to_expected, to_running)
        return known[1]


def _price_to_running(replica: Replica, concurrency: int, neighbour_tokens: int, now: float) -> float:
    """A newcomer slows a batch at once, so holding it back can still save a window that is nearly due."""
    model = replica.model
    if concurrency > model.knee or not (model.crowding_s or model.stall_s):
        return 0.0
    fixed_s, step_s = model.times_s(concurrency, neighbour_tokens)
    at_risk = [
        (window.tokens, (now - sent_s) / service_s, due.at_s - now)
        for window, sent_s in replica.running.items()
        if not window.request.met_standing_queue  # or saving it would only displace another
        and (due := window.request.next_deadline(now))
        and due.at_s - sent_s < 2 * (service_s := fixed_s + step_s * window.tokens)
    ]
    if not at_risk:
        return 0.0
    step = _step_to(concurrency, model, neighbour_tokens)

    def missed(level: int) -> float:
        """Over the windows that the engine could serve for as long as the batch must be held down."""
        fixed_s, step_s = model.times_s(level, neighbour_tokens)
        return sum(
            [
                (1 + done**_SHARPNESS)  # it has not ended yet
                / (1 + (done + left_s / (fixed_s + step_s * tokens)) ** _SHARPNESS)
                / max(1.0, step.most_per_s * left_s)
                for tokens, done, left_s in at_risk
            ]
        )

    return step.price(missed)


def usual_concurrency(bid: float, replica: Replica, expected: Sequence[ExpectedWindow]) -> int:
    """What such bids would keep in flight, with windows of the usual size."""
    model, levels = replica.model, range(2, math.ceil(replica.settled_limit) + 1)
    tokens = round(replica.mean_tokens)
    return 1 + bisect_right(levels, bid, key=lambda level: price(model, expected, level, tokens, True))


def price(
    model: LatencyModel,
    expected: Sequence[ExpectedWindow],
    concurrency: int,
    neighbour_tokens: int,
    is_tight: bool,
    unstarted: float = 0.0,
) -> float:
    """To the expected, of the window that brings a replica to this concurrency, behind some yet to start."""

    def missed(level: int) -> float:
        fixed_s, step_s = model.times_s(level + 1, neighbour_tokens)  # a newcomer is one more
        fixed_s += max(0.0, unstarted - (concurrency - level)) * model.start_interval_s
        if level >= model.knee and not is_tight:  # long windows end in clumps, so a slot can be long coming
            fixed_s += (math.sqrt(model.knee) - 1) * model.cost_s(neighbour_tokens, model.knee)
        return sum(
            [
                share / (1 + (allowance_s / (fixed_s + step_s * tokens)) ** _SHARPNESS)
                for tokens, allowance_s, share in expected
            ]
        )

    return _step_to(concurrency, model, neighbour_tokens).price(missed)


@lru_cache(maxsize=4096)
def _step_to(concurrency: int, model: LatencyModel, neighbour_tokens: int) -> _Step:
    most_per_s = model.windows_per_s(MAX_LIMIT, neighbour_tokens)

    def throughput(level: int) -> float:
        in_hand = _IN_HAND_GAIN * (1 + math.log(level / model.knee)) if level > model.knee else 0.0
        return (
            model.windows_per_s(level, neighbour_tokens) / most_per_s
            + in_hand
            + _LEAST_GAIN * math.log(level)
        )

    # Past some point all are late already, and one more looks harmless. So it is held against half, too.
    lower = dict.fromkeys((concurrency - 1, concurrency // 2))
    gains = tuple((level, throughput(concurrency) - throughput(level)) for level in lower)
    return _Step(concurrency, gains, most_per_s)
