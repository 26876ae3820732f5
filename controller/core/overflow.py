"""Overflow: which model serves a request, where the operator lets one model stand in for another."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from controller.core.request import Request
from controller.core.scheduler import Scheduler
from controller.core.slo import Match

_HEADROOM = 2.0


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
    """The model to serve a request that asks for `model`. One that is not in `schedulers` is passed over."""
    if model not in rules or request.is_job:
        return model
    names = (name for name in chain(model, rules, request) if name in schedulers)
    up = [name for name in names if schedulers[name].pool.any_up]
    if len(up) < 2:
        return up[0] if up else model
    for name in up:
        if _is_in_time(request, schedulers[name], 1.0 if name == model else _HEADROOM, now):
            return name
    return up[0]


def _is_in_time(request: Request, scheduler: Scheduler, headroom: float, now: float) -> bool:
    objectives = scheduler.settings.objectives
    allowed_s = [each.allowance_s(request.audio_s) for each in objectives if each.covers(request)]
    due_s = min(request.client_deadline_s, request.arrived_s + min(allowed_s, default=math.inf))
    tokens = request.audio_s * scheduler.kappas.of(request.attributes.language, request.attributes.task)
    return now + headroom * scheduler.backlog_s + scheduler.service_rate.service_s(tokens) <= due_s
