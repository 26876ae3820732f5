"""Says in plain words how things stand, so that the page, the terminal and a script all say the same."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from controller.api.status.traffic import Attainment
from controller.control.loop import Decision
from controller.core.scheduler import Scheduler
from controller.service.dispatch.dispatcher import Dispatcher
from controller.service.live_policy import LivePolicy

RECENT_S = 60.0  # the sentences here call it "the last minute"
_SHARED_BELOW = 0.9


class State(StrEnum):
    """The first that applies."""

    DRAINING = "draining"
    DOWN = "down"
    OVERLOADED = "overloaded"
    MISSING = "missing"
    HOLDING = "holding"
    IDLE = "idle"


class Verdict(NamedTuple):
    state: State
    headline: str
    detail: str


def judge(dispatcher: Dispatcher, recent: Sequence[Attainment], now: float) -> Verdict:
    scheduler = dispatcher.scheduler
    if dispatcher.draining:
        detail = (
            f"New requests are refused, with {_counted(scheduler.open_requests, 'request')} left to finish."
        )
        return Verdict(State.DRAINING, "Stopping", detail)
    if not dispatcher.ready:
        detail = "New requests get a 503. Those already queued wait for a replica, up to max_wait."
        return Verdict(State.DOWN, "No backend is up", detail)
    if overloaded_s := scheduler.overloaded_s(now):
        detail = (
            f"For {_duration(overloaded_s)} more work has arrived than the engines can serve, and the load "
            f"is now {scheduler.load(now):.0%}. No order can cure that: add replicas, or admit less."
        )
        return Verdict(State.OVERLOADED, "Arrivals have outrun capacity", detail)
    return _judge_objectives(recent, scheduler.open_requests)


def _judge_objectives(recent: Sequence[Attainment], open_requests: int) -> Verdict:
    if failing := [each for each in recent if each.holds is False]:
        verb = "does" if len(failing) == 1 else "do"
        headline = f"{len(failing)} of {_counted(len(recent), 'objective')} {verb} not hold"
        return Verdict(State.MISSING, headline, f"In the last minute: {'; '.join(map(_shortfall, failing))}.")
    if any(each.holds for each in recent):
        return Verdict(
            State.HOLDING, "The objectives hold", "Over the last minute, counting what still waits."
        )
    if open_requests:
        return Verdict(State.HOLDING, "The objectives hold", "Requests are under way, and none is late.")
    return Verdict(
        State.IDLE, "Idle", "Ready. In the last minute no request has counted toward an objective."
    )


def notices(dispatcher: Dispatcher, policy: LivePolicy) -> list[str]:
    """What an operator should know, whatever the state."""
    settings, replicas = dispatcher.scheduler.settings, dispatcher.health
    said = [f"Replica {each.backend.address} is down: {each.trouble}" for each in replicas if each.trouble]
    said += [
        f"Others also use replica {each.backend.address}, and leave this daemon about {share:.0%} of it."
        for each in replicas
        if each.up and (share := each.replica.our_share) < _SHARED_BELOW
    ]
    if not replicas:
        said.append("There is no replica.")
    if policy.trouble:
        said.append(f"The policy file is not the policy in force: {policy.trouble}")
    if policy.awaiting_restart:
        said.append(f"Changes to these keys wait for a restart: {', '.join(policy.awaiting_restart)}.")
    if not settings.learning:
        said.append("Learning is frozen: κ, the latency models and the limits stay as they are.")
    return said


def explain_order(scheduler: Scheduler, last_switch: Decision | None) -> str:
    settings = scheduler.settings
    if settings.observing:
        return "Observe mode forwards everything at once, in arrival order."
    if settings.pinned_order:
        return "The policy pins it."
    if last_switch and last_switch.after is scheduler.order:
        return f"{last_switch.trigger[:1].upper()}{last_switch.trigger[1:]}, and {last_switch.reason}."
    return "No other order has been clearly better so far."


def _shortfall(attainment: Attainment) -> str:
    # Rounded down, so that a miss never reads as the target itself.
    per_cent = math.floor(round(1000 * (attainment.share or 0), 6)) / 10
    objective = attainment.objective
    return f"{objective.name} had {per_cent:g}% on time, and needs {objective.percentile:g}%"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
