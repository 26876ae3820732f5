"""Overflow: which model serves a request, where the operator lets one model stand in for another.

A request stays with the model that it asks for unless that is down, would refuse it, or would make it late:

    wait = the queued work that goes first + the tight work that will overtake it meanwhile

It then takes the first model along the chain that can spare the time, which is one whose whole queue, with
the newcomer in it, would be on time even if every wait were longer by

    headroom = 2 / (1 − the share of its open requests that are its own)

That is for its own requests still to come, whose queue swings the wider the more of its time they take. If no
model can spare it, the request stays, since moving would save nothing. But from a model that is down it moves
even so, as best effort: with no deadline, behind all that can still be on time. Where the order has no such
place for it, that is only to a model with no requests of its own.

This is asked on arrival, so that the other model is not idle for the first part of a burst. It is asked again
as the request waits, since the start of a burst overtakes requests that came when nothing foretold it. So
entering overload, the queue fills as far as the objectives allow, and then the excess moves. Leaving it, the
next arrival stays.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from controller.core.orders import OrderName
from controller.core.replicas import Replica
from controller.core.request import Deadline, Request
from controller.core.scheduler import Scheduler
from controller.core.slo import Match

_CAUTION = 1.25  # as the `deadline` order defers a request a little before it would be late
_HEADROOM = 2.0
_MOST_OVERTAKING = 0.9  # of a model's time
_MOST_SCANNED = 500  # the newest waiting requests, which stand for the rest
_SHARES_LEFT_AT_REVIEW = (1 / 2, 1 / 4, 1 / 8)  # of its allowance
_PROBE_SHARE = 0.25  # of an objective's error budget


@dataclass(frozen=True, slots=True)
class Overflow:
    """A model's `overflow` in the policy."""

    to: str
    match: Match = field(default_factory=Match)


def chain(model: str, rules: Mapping[str, Overflow], request: Request | None = None) -> Iterator[str]:
    """A model, and then each that its requests, or this one, may move to. The policy allows no cycle."""
    yield model
    rule = rules.get(model)
    if rule and (request is None or rule.match.covers(request.attributes, request.audio_s)):
        yield from chain(rule.to, rules, request)


def route(
    request: Request,
    model: str,
    rules: Mapping[str, Overflow],
    schedulers: Mapping[str, Scheduler],
    now: float,
) -> str:
    """The model to serve a request that asks for `model`. One that is not in `schedulers` is passed over.

    It changes nothing but the request's `best_effort`.
    """
    if model not in rules or request.is_job:
        return model
    up = {
        name: _Forecast(request, name, schedulers[name], now)
        for name in chain(model, rules, request)
        if name in schedulers and schedulers[name].pool.any_up
    }
    if not up:
        return model
    deadlines = next(iter(up.values())).request.deadlines or ()
    home = up.pop(model, None)
    request.best_effort = False
    # One that is late anywhere for its tightest objective may still meet the next, or at least be served.
    for deadline in (*deadlines, Deadline(math.inf, tight=False)):
        if home and (not up or home.keeps(deadline)):
            return model
        if other := next((name for name, forecast in up.items() if forecast.can_spare(deadline)), None):
            return other
    if not home and (other := next((name for name, forecast in up.items() if forecast.can_defer), None)):
        request.best_effort = True
        return other
    return model


def next_review_s(request: Request, now: float) -> float:
    """When to `route` again a request that waits at the model it asked for, if no window has gone by then."""
    times_s = (
        deadline.at_s - share * (deadline.at_s - request.arrived_s)
        for deadline in request.deadlines or ()
        for share in _SHARES_LEFT_AT_REVIEW
    )
    return min((at_s for at_s in times_s if at_s > now), default=math.inf)


class _Forecast:
    """How a request would fare on one model."""

    def __init__(self, request: Request, model: str, scheduler: Scheduler, now: float) -> None:
        self._original, self._model, self._scheduler, self._now = request, model, scheduler, now
        self._has_place = request in scheduler.admission.occupancy
        # A copy, sized by this model's κ. With deadlines of its own, it is not counted as an arrival.
        self.request = Request(
            request.arrived_s, request.audio_s, request.attributes, request.client_deadline_s, deadlines=()
        )
        scheduler.kappas.size(self.request)
        scheduler.deadlines.assign(self.request)

    @property
    def has_spare_room(self) -> bool:
        return self._has_place or self._scheduler.admission.has_room(self.request, _HEADROOM)

    @property
    def can_defer(self) -> bool:
        """Whether it could wait here behind the model's own requests. Only `deadline` would keep it there."""
        is_behind = OrderName.DEADLINE in self._scheduler.settings.orders
        return self.has_spare_room and (is_behind or not self._own_share)

    def keeps(self, deadline: Deadline) -> bool:
        """Whether the model that was asked for would take the request, and meet this deadline."""
        scheduler, request = self._scheduler, self.request
        if not (self._has_place or scheduler.admission.has_room(request)):
            return False
        if self._is_in_time(request, deadline, scheduler.backlog_s, _CAUTION) or self._is_probe(deadline):
            return True  # the usual case, with no look at the queue
        return self._is_in_time(request, deadline, self._ahead_s(deadline), _CAUTION)

    def can_spare(self, deadline: Deadline) -> bool:
        """Whether another model would meet this deadline, and those of its own requests too."""
        scheduler = self._scheduler
        if not self.has_spare_room:
            return False
        headroom = _HEADROOM / (1 - self._own_share)
        # Under any other order, the tightest request to come may wait behind the whole queue.
        if scheduler.order is not OrderName.DEADLINE and headroom * scheduler.backlog_s > self._least_slack_s:
            return False
        due = [(each.deadlines[0], each, cost_s) for each, cost_s in self._waiting.items() if each.deadlines]
        due.append((deadline, self.request, self._cost_s(self.request)))
        ahead_s = 0.0
        for its_deadline, each, cost_s in sorted(due, key=lambda entry: entry[0].at_s):
            if not self._is_in_time(each, its_deadline, ahead_s, headroom):
                return False
            ahead_s += cost_s
        return True

    def _is_probe(self, deadline: Deadline) -> bool:
        """An idle model that is thought too slow keeps a few requests, or it would never be found faster."""
        replicas = self._scheduler.replicas
        if self._scheduler.queue or any(each.running for each in replicas):
            return False
        is_drawn = random.Random(self.request.arrived_s).random() < _PROBE_SHARE * deadline.allowed_miss_share
        return is_drawn or not any(each.fitted for each in replicas)

    def _is_in_time(self, request: Request, deadline: Deadline, ahead_s: float, margin: float) -> bool:
        (fixed_s, step_s), tokens = self._times_s, request.window_tokens
        rest_s = (request.windows_left - 1) * self._scheduler.service_rate.cost_s(1, tokens)
        ahead_s, load = ahead_s + self._overrun_s, 0.0 if deadline.tight else self._overtaking_load
        # The present load says nothing of the hours that background work may wait.
        wait_s = ahead_s + load * min((ahead_s + rest_s) / (1 - load), self._scheduler.settings.max_wait_s)
        return self._now + margin * wait_s + rest_s + fixed_s + step_s * tokens <= deadline.at_s

    def _ahead_s(self, deadline: Deadline) -> float:
        """Its tenant's work that goes first, and as much of each other's as their weights allow meanwhile."""
        tenant, weights = self.request.attributes.tenant, self._scheduler.settings.tenant_weights
        queued_s = defaultdict[str, float](float)
        for each, cost_s in self._waiting.items():
            if each.attributes.tenant != tenant or self._goes_first(each, deadline):
                queued_s[each.attributes.tenant] += cost_s
        turns_s = (queued_s[tenant] + self._cost_s(self.request)) / weights.get(tenant, 1.0)
        return sum(min(work_s, turns_s * weights.get(name, 1.0)) for name, work_s in queued_s.items())

    def _goes_first(self, waiting: Request, deadline: Deadline) -> bool:
        request, due_s = self.request, deadline.at_s
        match self._scheduler.order:
            case OrderName.FCFS:
                return waiting.arrived_s <= request.arrived_s
            case OrderName.SJF:
                return waiting.tokens <= request.tokens
            case OrderName.HRRN:
                ratio_when_due = (due_s - request.arrived_s) / request.tokens
                return (due_s - waiting.arrived_s) / waiting.tokens >= ratio_when_due
            case OrderName.DEADLINE:
                its = waiting.next_deadline(self._now)
                return its is not None and its.at_s <= due_s and (its.tight or not deadline.tight)

    def _cost_s(self, request: Request) -> float:
        return self._scheduler.service_rate.cost_s(request.windows_left, request.tokens)

    @cached_property
    def _waiting(self) -> dict[Request, float]:
        """The newest, each with its cost and that of the older ones for which it stands."""
        queue = self._scheduler.queue
        newest = queue.newest(_MOST_SCANNED)
        return {
            each: self._cost_s(each) * len(queue) / len(newest)
            for each in newest
            if each is not self._original
        }

    @property
    def _least_slack_s(self) -> float:
        """How long the tightest request to come could wait, once its own service is allowed for."""
        scheduler, (fixed_s, step_s) = self._scheduler, self._times_s
        slacks_s = (
            max(0.0, each.allowance_s - fixed_s - step_s * each.tokens)
            for each in scheduler.deadlines.expected(self._now)
        )
        return min([*slacks_s, *(each.within_s for each in scheduler.settings.objectives)])

    @cached_property
    def _own_share(self) -> float:
        """Of its open requests and the newcomer. Stored jobs take only what is spare, so none is counted."""
        running = (window.request for replica in self._scheduler.replicas for window in replica.running)
        models = [each.attributes.model for each in (*running, *self._waiting) if not each.is_job]
        return models.count(self._model) / (len(models) + 1)

    @cached_property
    def _overtaking_load(self) -> float:
        """The share of the model that later arrivals take from a request that is not tight."""
        if self._scheduler.order is OrderName.FCFS:
            return 0.0
        return min(_MOST_OVERTAKING, self._scheduler.tight_load(self._now))

    @cached_property
    def _overrun_s(self) -> float:
        """Where even the newest window of every full replica is overdue, they may well take as long again."""

        def overrun_s(replica: Replica) -> float:
            if not replica.running or replica.has_room(self._now):
                return 0.0
            window, sent_s = next(reversed(replica.running.items()))
            concurrency = len(replica.running) + replica.others
            return (
                self._now - sent_s - replica.model.latency_s(window.tokens, concurrency, replica.mean_tokens)
            )

        return max(0.0, min(overrun_s(each) for each in self._scheduler.replicas if each.up))

    @cached_property
    def _times_s(self) -> tuple[float, float]:
        """Behind what is in flight now. The recent mean would stay high once a burst had moved away."""
        return min(
            each.model.times_s(len(each.running) + 1 + each.others, each.mean_tokens)
            for each in self._scheduler.replicas
            if each.up
        )
