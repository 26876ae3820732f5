"""Joins observe, gate and plan, and applies their result. It does no I/O and is told the time.

A driver reports arrivals and endings, calls `poll` often, has each snapshot planned somewhere else, and
brings back the plan, or word that it failed. Serving and observing go on meanwhile.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import NamedTuple

from controller.control.gate import PLAN_LIFE_S, Gate
from controller.control.observe import Observation, Observer
from controller.control.plan import USUAL, Choice, Plan, Score, Snapshot, plan, take_snapshot
from controller.control.regimes import Cause, Trigger
from controller.core.fill import Fill
from controller.core.orders import OrderName
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings

POLL_S = 0.1
_DECISIONS_KEPT = 200
_CLEAR_GAIN = 0.2  # a share of the score of the order in force, or of 1 if that is less
_SHARE_LEFT_TO_LEAVE = 0.4
_PLAN_PER_WINDOW_S = 100e-6  # a modelled delay keeps simulations repeatable


@dataclass(frozen=True, slots=True)
class Decision:
    at_s: float
    cause: Cause
    trigger: str  # the cause, in words
    inputs: Observation
    scores: dict[OrderName, Score]  # each at the best fill that was tried
    before: OrderName
    after: OrderName
    reason: str
    fill: Fill = Fill.NORMAL  # after it
    on_time: Mapping[OrderName, Mapping[str, float]] = field(default_factory=dict)  # predicted, by objective

    def as_json(self, time_s: float) -> dict[str, object]:
        """`time_s` is `at_s` on the reader's clock."""
        return {
            "time": time_s,
            "from": self.before,
            "to": self.after,
            "fill": self.fill,
            "cause": self.cause,
            "trigger": self.trigger,
            "reason": self.reason,
            "inputs": asdict(self.inputs),
            "scores": {
                order: score._asdict() | {"on_time": self.on_time.get(order, {})}
                for order, score in self.scores.items()
            },
        }


class _Question(NamedTuple):
    asked_s: float
    trigger: Trigger
    inputs: Observation
    settings: Settings


class ControlLoop:
    def __init__(self, scheduler: Scheduler, now: float) -> None:
        settings = scheduler.settings
        self.observer = Observer(scheduler, now)
        self.arrived, self.ended = self.observer.arrived, self.observer.ended
        self.decisions: deque[Decision] = deque(maxlen=_DECISIONS_KEPT)
        self.switches: Counter[tuple[OrderName, Cause]] = Counter()  # by the order switched to, and why
        self.last_switches: deque[Decision] = deque(maxlen=_DECISIONS_KEPT)  # or holds would crowd them out
        self._scheduler = scheduler
        self._gate = Gate(settings)
        self._order = scheduler.order
        self._open: _Question | None = None
        self._next_poll_s = -math.inf

    def reconfigure(self, now: float) -> Decision | None:
        """Call when the scheduler has new settings. Returns the switch that they forced, if any."""
        self._gate = Gate(self._scheduler.settings)
        self.observer.reconfigure()
        before, after = self._order, self._scheduler.order
        if after is before:
            return None
        seen, reason = self.observer.observe(now), f"it no longer allows {before}"
        trigger = Trigger(Cause.POLICY, "the policy changed")
        return self._note(Decision(now, *trigger, seen, {}, before, after, reason, self._scheduler.fill))

    def poll(self, now: float) -> Snapshot | None:
        """A snapshot for the planner, if one is called for. There is never more than one out."""
        settings = self._scheduler.settings
        if self._open or now < self._next_poll_s or len(settings.orders) == 1:
            return None
        self._next_poll_s = now + POLL_S / 2
        seen = self.observer.observe(now)
        if trigger := self._gate.reason_to_replan(
            seen, self.observer.regimes.last_edge, self._scheduler.order, now
        ):
            self._open = _Question(now, trigger, seen, settings)
            return take_snapshot(self._scheduler, self.observer, now)
        return None

    def answer(self, plan: Plan | None, now: float) -> Decision:
        """Apply the plan for the snapshot that is out. None says that it failed."""
        assert self._open is not None, "no snapshot is out"
        (asked_s, trigger, inputs, settings), self._open = self._open, None
        outdated = inputs.regime != self.observer.regimes.edges or settings is not self._scheduler.settings
        before, scores = Choice(self._scheduler.order, self._scheduler.fill), plan.scores if plan else {}
        on_time = plan.on_time if plan else {}
        if not scores:
            after, reason = before, "the plan failed, and was dropped"
        elif outdated or now - asked_s > PLAN_LIFE_S:
            after, reason = before, "the plan was stale, and was dropped"
        else:
            after, reason = choose(before, scores, on_time)
        if after != before:
            self._scheduler.switch(after.order, now, after.fill)
        best = {
            it.order: min((each for each in scores if each.order is it.order), key=scores.__getitem__)
            for it in scores
        }
        shown = {order: scores[choice] for order, choice in best.items()}
        shares = {order: on_time.get(choice, {}) for order, choice in best.items()}
        return self._note(
            Decision(now, *trigger, inputs, shown, before.order, after.order, reason, after.fill, shares)
        )

    def _note(self, decision: Decision) -> Decision:
        if decision.after is not decision.before:
            self.switches[decision.after, decision.cause] += 1
            self.last_switches.append(decision)
        self.decisions.append(decision)
        self._order = decision.after
        return decision


def choose(
    current: Choice, scores: dict[Choice, Score], on_time: Mapping[Choice, Mapping[str, float]] | None = None
) -> tuple[Choice, str]:
    """What to use, and why. A later part of the score counts only if the earlier ones lose nothing."""
    gain_in_words = partial(_gain_in_words, scores, on_time or {})
    if usual := scores.get(USUAL):
        # Forecasts are rough, and the other orders know nothing of the objectives. So any other choice
        # must keep showing a great gain.
        best = min(scores, key=scores.__getitem__)
        if scores[best].violation > _SHARE_LEFT_TO_LEAVE * usual.violation - _CLEAR_GAIN:
            return USUAL, f"nothing is clearly better than {USUAL}"
        return best, gain_in_words(best, USUAL, 0)
    held = scores[current]
    for part in range(len(held)):
        rivals = [choice for choice in scores if all(scores[choice][p] <= held[p] for p in range(part))]
        best = min(rivals, key=lambda choice: scores[choice][part:])
        if held[part] - scores[best][part] > _CLEAR_GAIN * max(1, held[part]):
            return best, gain_in_words(best, current, part)
    return current, f"nothing is clearly better than {current}"


def _gain_in_words(
    scores: Mapping[Choice, Score],
    on_time: Mapping[Choice, Mapping[str, float]],
    best: Choice,
    rival: Choice,
    part: int,
) -> str:
    if Score._fields[part] == "mean_latency_s":
        before_s, after_s = scores[rival][part], scores[best][part]
        return f"{best} should cut the mean latency from {before_s:.2f} s to {after_s:.2f} s"
    ours, theirs = on_time.get(best, {}), on_time.get(rival, {})
    name = max(ours, key=lambda each: ours[each] - theirs[each], default=None)
    if name is None or ours[name] < theirs[name] + 0.01:
        return f"{best} should come closer to the objectives than {rival}"
    return f"{best} should have {ours[name]:.0%} of {name!r} on time, and {rival} {theirs[name]:.0%}"


class VirtualLoop(ControlLoop):
    """The loop in a simulation, where a plan takes virtual time to arrive."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler, now=0.0)
        self._plan: Plan | None = None
        self._plan_arrives_s = math.inf

    def step(self, now: float) -> None:
        if now >= self._plan_arrives_s:
            self._plan_arrives_s = math.inf
            self.answer(self._plan, now)
        if snapshot := self.poll(now):
            self._plan = plan(snapshot)
            self._plan_arrives_s = now + _PLAN_PER_WINDOW_S * self._plan.replayed_windows
