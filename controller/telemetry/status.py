"""The document at /status. docs/monitoring.md describes every key.

It also says in plain words how things stand, so that the page, the terminal and a script all say the same.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from importlib.metadata import version
from itertools import islice
from typing import NamedTuple

from controller.control.loop import ControlLoop, Decision
from controller.core.request import REFUSALS, Outcome, Task
from controller.core.scheduler import Scheduler
from controller.core.slo import Attainment, Objective
from controller.jobs.service import Jobs
from controller.policy.summary import describe_objective
from controller.service.dispatcher import Dispatcher
from controller.service.events import Arrived, Bypassed, Ended, Moved
from controller.service.fleet import Endpoint
from controller.service.live_policy import LivePolicy
from controller.service.models import Models
from controller.service.record import Frontend, RequestRecord
from controller.service.services import Services
from controller.telemetry.explain import Explainer
from controller.telemetry.shadow import Shadow
from controller.telemetry.sizer import Sizer
from controller.telemetry.traffic import (
    KEPT_S,
    Endings,
    Json,
    Timeline,
    Traffic,
    count_of,
    load_of,
    unix_time,
)
from controller.telemetry.words import counted, duration

RECENT_S = 60.0  # the sentences here call it "the last minute"
_SHARED_BELOW = 0.9
_DECISIONS_SHOWN = 20
_TENANTS_SHOWN = 50
_CAUSES_SAID = 3
_REASON_LASTS_S = 12.0  # while there is trouble, the gate reconsiders more often than this
_PAST_THE_SECOND_S = 0.005  # uvloop's timers are in milliseconds, and can fire early


class State(StrEnum):
    """The first that applies."""

    DRAINING = "draining"
    DOWN = "down"
    OVERLOADED = "overloaded"
    MISSING = "missing"
    REFUSING = "refusing"
    UNCOVERED = "uncovered"
    HOLDING = "holding"
    IDLE = "idle"


class Verdict(NamedTuple):
    state: State
    headline: str
    detail: str


class LastMinute(NamedTuple):
    attainments: Sequence[Attainment]
    completed: int
    bypassed: int
    errors: Counter[tuple[str, Outcome]]  # by code and outcome
    uncovered: int  # by any objective, open requests included


def judge(models: Models, minute: LastMinute, open_requests: int, now: float) -> Verdict:
    if models.draining:
        left = counted(sum(each.scheduler.open_requests for each in models.dispatchers), "request")
        return Verdict(State.DRAINING, "Stopping", f"New requests are refused, with {left} left to finish.")
    troubles = filter(None, (_judge_engines(models, each, now) for each in models.serving.values()))
    worst = min(troubles, key=lambda verdict: list(State).index(verdict.state), default=None)
    return worst or _judge_traffic(minute, open_requests)


def _judge_engines(models: Models, dispatcher: Dispatcher, now: float) -> Verdict | None:
    scheduler, which = dispatcher.scheduler, f" for {dispatcher.name}" * (len(models.serving) > 1)
    if not scheduler.pool.any_up:
        detail = "New requests get a 503. Those already queued wait for a replica, up to max_wait."
        if rule := models.rules.get(dispatcher.name):
            detail = (
                f"Its requests overflow to {rule.to} where they can. The rest get a 503, or wait if queued."
            )
        return Verdict(State.DOWN, f"No backend is up{which}", detail)
    if overloaded_s := scheduler.demand.overloaded_s(now):
        detail = (
            f"For {duration(overloaded_s)} more work has arrived than the engines can serve, and the load "
            f"is now {scheduler.demand.present_load(now):.0%}. No order can cure that: add replicas, or "
            "admit less."
        )
        return Verdict(State.OVERLOADED, f"Arrivals have outrun capacity{which}", detail)
    return None


def _judge_traffic(minute: LastMinute, open_requests: int) -> Verdict:
    attainments, completed, bypassed, errors, uncovered = minute
    if failing := [each for each in attainments if not each.holds]:
        verb = "does" if len(failing) == 1 else "do"
        headline = f"{len(failing)} of {counted(len(attainments), 'objective')} {verb} not hold"
        return Verdict(State.MISSING, headline, f"In the last minute: {'; '.join(map(_shortfall, failing))}.")
    if errors.total() > (succeeded := completed + bypassed):
        causes = ", ".join(f"{count:,} {code}" for (code, _), count in errors.most_common(_CAUSES_SAID))
        detail = f"In the last minute {succeeded:,} succeeded, and {errors.total():,} did not: {causes}."
        return Verdict(State.REFUSING, "Requests are being refused", detail)
    is_judged = any(each.requests for each in attainments)
    if uncovered and not is_judged and uncovered >= completed + open_requests:
        detail = (
            f"None matches the last minute's {counted(uncovered, 'request')}, so none can be missed. Compare "
            "their tenants and classes in the log with what `shortcue check` says."
        )
        return Verdict(State.UNCOVERED, "No objective covers this traffic", detail)
    if is_judged or open_requests:
        detail = (
            "Over the last minute, counting what still waits." if is_judged else "No open request is late."
        )
        rest = f" No objective covers {counted(uncovered, 'other request')}." if uncovered else ""
        return Verdict(State.HOLDING, "The objectives hold", detail + rest)
    return Verdict(
        State.IDLE, "Idle", "Ready. In the last minute no request has counted toward an objective."
    )


def notices(models: Models, policy: LivePolicy) -> list[str]:
    """What an operator should know, whatever the state."""
    replicas = [each for model in models.serving.values() for each in model.fleet.endpoints]
    said = [f"Replica {each.backend.address} is down: {each.trouble}" for each in replicas if each.trouble]
    said += [
        f"Others also use replica {each.backend.address}, and leave this daemon about {share:.0%} of it."
        for each in replicas
        if each.up and (share := each.replica.our_share) < _SHARED_BELOW
    ]
    if not replicas:
        said.append("There is no replica.")
    said += [
        f"The model {each.public_name} is finishing its requests, and then leaves." for each in models.leaving
    ]
    if policy.trouble:
        said.append(f"The policy file is not the policy in force: {policy.trouble}")
    if policy.awaiting_restart:
        said.append(f"Changes to these keys wait for a restart: {', '.join(policy.awaiting_restart)}.")
    if not policy.current.learning:
        said.append("Learning is frozen: κ, the latency models and the limits stay as they are.")
    return said


def job_notices(jobs: Jobs) -> list[str]:
    said, forecast = [f"Jobs are refused. {jobs.trouble}"] if jobs.trouble else [], jobs.forecast
    said += [
        f"The policy has no model {name}, so {counted(count, 'job')} cannot run. List it, or an alias."
        for name, count in jobs.stranded.items()
    ]
    if forecast.late_jobs:
        said.append(
            f"{counted(forecast.late_jobs, 'job')} will be late at the present load. Add replicas, or "
            "cancel some."
        )
    return said


def explain_order(scheduler: Scheduler, decisions: Sequence[Decision], now: float) -> str:
    """A reason is given only while it may still be true. The list of switches keeps the old ones."""
    settings = scheduler.settings
    if settings.observing:
        return "Observe mode forwards everything at once, in arrival order."
    if settings.pinned_order:
        return "The policy pins it."
    if not scheduler.queue:
        return "Nothing waits, so the order makes no difference now."
    if decisions and (age_s := now - (last := decisions[-1]).at_s) < _REASON_LASTS_S:
        return f"Reconsidered {max(1, round(age_s))} s ago, as {last.trigger}: {last.reason}."
    return "Nothing in the queue calls for another order."


def _shortfall(attainment: Attainment) -> str:
    # Rounded down, so that a miss never reads as the target itself.
    per_cent = math.floor(round(1000 * (attainment.on_time or 0), 6)) / 10
    objective = attainment.objective
    return f"{objective.name} had {per_cent:g}% on time, and needs {objective.percentile:g}%"


class ModelStatus:
    """Follows one model's events, and samples it once a second for as long as there is traffic."""

    def __init__(self, dispatcher: Dispatcher, loop: ControlLoop, jobs: Jobs) -> None:
        self.dispatcher = dispatcher
        self.loop = loop
        self.shadow = Shadow(dispatcher)
        self.sizer = Sizer(dispatcher, jobs)
        self._scheduler = dispatcher.scheduler
        self.traffic = Traffic(self._scheduler)
        self.timeline = Timeline(self._scheduler, loop, self.traffic)
        self._is_sampling = False
        dispatcher.events.subscribe(Arrived, self._arrived)
        dispatcher.events.subscribe(Moved, lambda event: self.traffic.open.pop(event.record, None))
        dispatcher.events.subscribe(Ended, self._ended)
        dispatcher.events.subscribe(Bypassed, self._bypassed)

    def figures(self, now: float) -> Json:
        dispatcher = self.dispatcher
        return {
            "model": dispatcher.name or dispatcher.model,
            **self._load(now),
            **self._order(now),
            "kappa": self._kappas(Task.TRANSCRIBE),
            "kappa_translating": self._kappas(Task.TRANSLATE),
            "replicas": list(map(_replica, dispatcher.fleet.endpoints)),
            "retries": dict(dispatcher.retries),
            "shadow": self.shadow.as_json(),
        }

    def summary(self, overflows_to: str | None, now: float) -> Json:
        scheduler, seconds = self._scheduler, self.traffic.since(now - RECENT_S)
        return {
            "name": self.dispatcher.name or self.dispatcher.model,
            "replicas_up": sum(replica.up for replica in scheduler.replicas),
            "load": load_of(scheduler, now),
            "queued_requests": len(scheduler.queue),
            "completed": sum(count_of(second.ended, Outcome.COMPLETED) for second in seconds),
            "overflows_to": overflows_to,
            "overflowed": self.traffic.overflowed_share(now - RECENT_S),
        }

    def was_asked(self, record: RequestRecord) -> None:
        self.traffic.was_asked(record.ended_s, overflowed=record.overflowed_from is not None)
        self._sample_soon()

    def _arrived(self, event: Arrived) -> None:
        self.traffic.arrived(event.record, event.now)
        self.timeline.follow_regime()
        self._sample_soon()

    def _ended(self, event: Ended) -> None:
        self.traffic.ended(event.record)
        self._count_error(event.record)
        self._sample_soon()

    def _bypassed(self, event: Bypassed) -> None:
        """A job that is refused, or a post to a wrong address, is a client in trouble too. A probe is not."""
        record = event.record
        if not event.is_poll and (record.route.startswith("POST ") or record.frontend is Frontend.GRPC):
            self._count_error(record)
            self.traffic.second_at(record.ended_s).bypassed += record.outcome is Outcome.COMPLETED

    def _count_error(self, record: RequestRecord) -> None:
        if record.outcome and record.outcome not in (Outcome.COMPLETED, Outcome.CANCELLED):
            self.traffic.failed(record.code or record.outcome, record.outcome, record.ended_s)

    def _sample_soon(self) -> None:
        if not self._is_sampling:
            self._is_sampling = True
            asyncio.get_running_loop().call_later(1 - time.monotonic() % 1 + _PAST_THE_SECOND_S, self._sample)

    def _sample(self) -> None:
        self._is_sampling, now = False, time.monotonic()
        if self.traffic.open:
            self.traffic.second_at(now)  # a second in which requests only wait is not idle
        if any(self.traffic.since(math.floor(now))):
            self._sample_soon()
        self.timeline.sample(now)

    def _load(self, now: float) -> Json:
        scheduler = self._scheduler
        return {
            "load": load_of(scheduler, now),
            "capacity_per_s": scheduler.pool.capacity_per_s,
            "capacity_range_per_s": scheduler.pool.capacity_range_per_s,
            "replicas_needed": self.sizer.replicas_needed(now),
            "overloaded_s": scheduler.demand.overloaded_s(now),
            "in_flight": sum(len(replica.running) for replica in scheduler.replicas),
            "in_flight_limit": sum(replica.limit for replica in scheduler.replicas),
            "open_requests": scheduler.open_requests,
            "queued_audio_s": scheduler.queue.audio_s,
            **asdict(self.loop.observer.observe(now)),
        }

    def _order(self, now: float) -> Json:
        loop, scheduler = self.loop, self._scheduler
        newest = islice(reversed(loop.decisions), _DECISIONS_SHOWN)
        return {
            "order": scheduler.order,
            "fill": scheduler.fill,
            "order_reason": explain_order(scheduler, loop.decisions, now),
            "adaptive": scheduler.settings.pinned_order is None,
            "switches": loop.switches.total(),
            "decisions": [decision.as_json(unix_time(decision.at_s)) for decision in newest],
        }

    def _kappas(self, task: Task) -> dict[str, float]:
        kappas = self._scheduler.kappas.values().items()
        return {language: kappa for (language, its_task), kappa in kappas if language and its_task is task}


class Status:
    """Objectives, errors and tenants are of the whole daemon. The engines' figures are of one model."""

    def __init__(self, services: Services, jobs: Jobs) -> None:
        self.models: dict[Dispatcher, ModelStatus] = {}
        self.explainer = Explainer(services.models)
        self._services = services
        self._jobs = jobs
        self._version = version("shortcue")
        self._started = round(time.time(), 3)
        services.events.subscribe(Ended, self._ended)

    def add(self, dispatcher: Dispatcher, loop: ControlLoop) -> ModelStatus:
        added = self.models[dispatcher] = ModelStatus(dispatcher, loop, self._jobs)
        return added

    def report(self, shown: Dispatcher, history_s: float | None = None) -> Json:
        now, models, policy = time.monotonic(), self._services.models, self._services.policy
        objectives = policy.current.settings().objectives
        late_open = {it: sum(each.late_open(it, now) for each in self._traffics) for it in objectives}
        recent = [self.attainment(each, now - RECENT_S, late) for each, late in late_open.items()]
        seconds = [second for each in self._traffics for second in each.since(now - RECENT_S)]
        ended = sum((second.ended for second in seconds), Endings())
        minute = LastMinute(
            recent,
            completed=count_of(ended, Outcome.COMPLETED),
            bypassed=sum(second.bypassed for second in seconds),
            errors=sum((second.errors for second in seconds), Counter()),
            uncovered=sum(each.uncovered(now - RECENT_S) for each in self._traffics),
        )
        targets = {name: rule.to for name, rule in models.rules.items()}
        return {
            "time": unix_time(now),
            "started": self._started,
            "version": self._version,
            **judge(models, minute, sum(len(each.open) for each in self._traffics), now)._asdict(),
            "notices": notices(models, policy) + job_notices(self._jobs),
            "ready": models.ready,
            "draining": models.draining,
            "mode": policy.current.mode,
            "learning": policy.current.learning,
            "policy": {
                "reloads": policy.reloads,
                "failed_reloads": policy.failed_reloads,
                "trouble": policy.trouble,
                "awaiting_restart": policy.awaiting_restart,
            },
            "objectives": [self._objective(each, late_open[each.objective], now) for each in recent],
            "outcomes": {outcome: count_of(ended, outcome) for outcome in Outcome},
            "errors": [
                {"code": code, "outcome": outcome, "count": count}
                for (code, outcome), count in minute.errors.most_common()
            ],
            "uncovered": minute.uncovered,
            "recent_misses": self.explainer.recent_misses(),
            "live_sessions": len(self._services.live_sessions),
            "tenants": self._tenants(ended),
            "jobs": self._job_figures(),
            "models": [
                self.models[each].summary(targets.get(name), now) for name, each in models.serving.items()
            ],
            **self.models[shown].figures(now),
            **({} if history_s is None else {"history": self.models[shown].timeline.as_json(history_s, now)}),
        }

    def attainment(self, objective: Objective, start_s: float, late_open: int = 0) -> Attainment:
        """A request is counted at the model where it ended."""
        parts = [each.attainment(objective, start_s) for each in self._traffics]
        return Attainment(objective, sum(it.met for it in parts), sum(it.missed for it in parts) + late_open)

    @property
    def _traffics(self) -> list[Traffic]:
        return [each.traffic for each in self.models.values()]

    def _ended(self, event: Ended) -> None:
        for leaving in self._services.models.leaving:  # one that has been replaced is not told under its name
            self.models[leaving].traffic.open.pop(event.record, None)
        if event.record.model and (asked := self._services.models.serving.get(event.record.attributes.model)):
            self.models[asked].was_asked(event.record)

    def _objective(self, recent: Attainment, late_open: int, now: float) -> Json:
        objective = recent.objective
        longer = self.attainment(objective, now - KEPT_S, late_open)
        return {
            "name": objective.name,
            "description": describe_objective(objective),
            "percentile": objective.percentile,
            "within_s": objective.within_s,
            "holds": recent.holds if recent.requests else None,
            "attainment": recent.on_time,
            "attainment_10min": longer.on_time,
            "met": recent.met,
            "missed": recent.missed - late_open,
            "late_open": late_open,
        }

    def _job_figures(self) -> Json:
        jobs, total, forecast = self._jobs, self._jobs.total, self._jobs.forecast
        is_known = forecast.wait_s and jobs.can_all_run
        return {
            "open": total.open_jobs,
            "late": forecast.late_jobs,
            "audio_s": forecast.audio_s,
            "expected_at": round(forecast.made_at + forecast.wait_s, 3) if is_known else None,
            "stored": total.jobs,
            "size_bytes": total.size_bytes,
            "trouble": jobs.trouble,
        }

    def _tenants(self, ended: Endings) -> list[Json]:
        """The busiest first."""
        weights, opened, queued = (
            self._services.policy.current.access.weights(),
            Counter[str](),
            Counter[str | None](),
        )
        for each in self.models.values():
            opened.update(each.traffic.open.values())
            queued.update(map(each.traffic.open.get, each.dispatcher.scheduler.queue.waiting_since_s))
        completed, refused = Counter[str](), Counter[str]()
        for (name, outcome), count in ended.items():
            completed[name] += count * (outcome is Outcome.COMPLETED)
            refused[name] += count * (outcome in REFUSALS)
        activity = opened + completed + refused
        names = sorted({*activity, *weights}, key=lambda name: (-activity[name], name))
        return [
            {
                "name": name,
                "weight": weights.get(name, 1.0),
                "open_requests": opened[name],
                "queued_requests": queued[name],
                "completed": completed[name],
                "refused": refused[name],
            }
            for name in names[:_TENANTS_SHOWN]
        ]


def _replica(endpoint: Endpoint) -> Json:
    replica = endpoint.replica
    return {
        "address": endpoint.backend.address,
        "up": endpoint.up,
        "trouble": endpoint.trouble or None,
        "retiring": endpoint.retiring,
        "ejections": endpoint.ejections,
        "in_flight": len(replica.running),
        "in_flight_limit": replica.limit,
        "fitted": replica.fitted,
        "capacity_range_per_s": replica.capacity_range_per_s,
        "latency_model": asdict(replica.model),
    }
