"""What the operator's policy asks of the core and of the control loop."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from controller.core.cost.kappa import KappaKey
from controller.core.orders import OrderName
from controller.core.request import Request
from controller.core.slo import BUILT_IN_OBJECTIVES, Objective

_MAX_REQUESTS, _MAX_AUDIO_S, _MAX_WAIT_S = 10_000, 100 * 3600.0, 120.0


class WhenFull(StrEnum):
    REJECT = "reject"
    WAIT = "wait"
    SHED = "shed"


class Goal(StrEnum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"


@dataclass(frozen=True, slots=True)
class Settings:
    objectives: tuple[Objective, ...] = BUILT_IN_OBJECTIVES
    pinned_order: OrderName | None = None  # None: the control loop chooses among `candidates`
    candidates: tuple[OrderName, ...] = tuple(OrderName)
    goal: Goal = Goal.LATENCY
    in_flight: int | None = None  # for each replica; None: learn it
    max_wait_s: float = _MAX_WAIT_S
    max_requests: int = _MAX_REQUESTS
    max_audio_s: float = _MAX_AUDIO_S  # in all open requests
    when_full: WhenFull = WhenFull.REJECT
    classes: tuple[str, ...] = ("live", "default", "batch")  # most important first
    window_timeout_s: float = 120.0
    attempts: int = 3  # for each window, the first included
    retry_budget: float = 0.2  # retries for each window that succeeds
    observing: bool = False  # hold nothing back, and only learn
    learning: bool = True
    gate_sensitivity: float = 1.0  # above 1 sees changes sooner, with more false alarms
    starting_kappa: dict[KappaKey, float] = field(default_factory=dict)
    tenant_weights: dict[str, float] = field(default_factory=dict)  # 1 for any tenant not named

    @property
    def first_order(self) -> OrderName:
        """The order at start. Only `deadline` keeps room for tight work before any of it is queued."""
        if self.observing:
            return OrderName.FCFS
        return self.pinned_order or next(
            it for it in (OrderName.DEADLINE, *OrderName) if it in self.candidates
        )

    @property
    def orders(self) -> tuple[OrderName, ...]:
        """Those that can be in force."""
        return (self.first_order,) if self.observing or self.pinned_order else self.candidates

    @property
    def queue_bounds(self) -> tuple[int, float]:
        """Requests and their audio. A trial only reports whom bounds below the defaults would refuse."""
        if self.observing:
            return max(self.max_requests, _MAX_REQUESTS), max(self.max_audio_s, _MAX_AUDIO_S)
        return self.max_requests, self.max_audio_s

    def set_waits(self, request: Request) -> None:
        """It does not expire before its objectives allow, unless one of them has a `max_wait` of its own."""
        if request.is_job:
            request.max_wait_s = request.within_s = math.inf
            return
        audio_s = request.audio_s
        matched = [each for each in self.objectives if each.match.covers(request.attributes, audio_s)]
        own_s = [max(each.max_wait_s, each.allowance_s(audio_s)) for each in matched if each.max_wait_s]
        # The built-in objectives are a guess, which must not overrule a `max_wait` that was lowered.
        is_guess = self.objectives is BUILT_IN_OBJECTIVES and self.max_wait_s < _MAX_WAIT_S
        allowed_s = [0.0 if is_guess else each.allowance_s(audio_s) for each in matched]
        request.max_wait_s = min(own_s, default=max([self.max_wait_s, *allowed_s]))
        request.within_s = min([request.max_wait_s, *(each.within_s for each in matched)])

    def unimportance(self, request_class: str) -> int:
        """0 for the most important class. One that is not listed ranks with `default`, or else last."""
        listed = (name for name in (request_class, "default") if name in self.classes)
        return next(map(self.classes.index, listed), len(self.classes))

    @property
    def loosest_within_s(self) -> float:
        return max(objective.within_s for objective in self.objectives)

    @property
    def patience_s(self) -> float:
        """How long a window waits before the starvation guard takes it up."""
        if self.pinned_order is OrderName.SJF:
            return math.inf
        return min(self.max_wait_s / 4, 2 * self.loosest_within_s)
