"""Gathers the document at /status. docs/status.md describes every key."""

import time
from collections import Counter
from dataclasses import asdict
from importlib.metadata import version
from itertools import islice

from controller.api.status.timeline import Json, Timeline, load_of, unix_time
from controller.api.status.traffic import KEPT_S, Attainment, Traffic
from controller.api.status.verdict import RECENT_S, explain_order, judge, notices
from controller.core.outcome import REFUSALS, Outcome
from controller.core.replica import Replica
from controller.core.traits import Task
from controller.policy.summary import describe_objective
from controller.service.dispatch.health import Health
from controller.service.learning.steering import Steering
from controller.service.services import Services
from controller.service.traffic.shadow import Shadow

_DECISIONS_SHOWN = 20
_TENANTS_SHOWN = 50


class Reporter:
    def __init__(
        self, services: Services, steering: Steering, shadow: Shadow, traffic: Traffic, timeline: Timeline
    ) -> None:
        self._policy = services.policy
        self._dispatcher = services.dispatcher
        self._scheduler = services.dispatcher.scheduler
        self._live_sessions = services.live_sessions
        self._steering = steering
        self._shadow = shadow
        self._traffic = traffic
        self._timeline = timeline
        self._version = version("shortcue")
        self._started = round(time.time(), 3)

    def report(self, now: float) -> Json:
        dispatcher, policy, settings = self._dispatcher, self._policy, self._scheduler.settings
        recent = [self._traffic.attainment(each, RECENT_S, now) for each in settings.objectives]
        outcomes = sum(
            (second.outcomes for second in self._traffic.since(now - RECENT_S)), Counter[Outcome]()
        )
        return {
            "time": unix_time(now),
            "started": self._started,
            "version": self._version,
            **judge(dispatcher, recent, now)._asdict(),
            "notices": notices(dispatcher, policy),
            "ready": dispatcher.ready,
            "draining": dispatcher.draining,
            "model": dispatcher.model,
            "mode": "observe" if settings.observing else "enforce",
            "learning": settings.learning,
            "policy": {
                "reloads": policy.reloads,
                "failed_reloads": policy.failed_reloads,
                "trouble": policy.trouble,
                "awaiting_restart": policy.awaiting_restart,
            },
            "objectives": [self._objective(each, now) for each in recent],
            "outcomes": {outcome: outcomes[outcome] for outcome in Outcome},
            **self._load(now),
            **self._order(),
            "kappa": self._kappas(Task.TRANSCRIBE),
            "kappa_translating": self._kappas(Task.TRANSLATE),
            "replicas": list(map(_replica, dispatcher.health, self._scheduler.replicas)),
            "retries": dict(dispatcher.retries),
            "tenants": self._tenants(now),
            "shadow": self._shadow.as_json(),
        }

    def _objective(self, recent: Attainment, now: float) -> Json:
        objective = recent.objective
        longer = Attainment(objective, *self._traffic.verdicts(objective, now - KEPT_S), recent.late_open)
        return {
            "name": objective.name,
            "description": describe_objective(objective),
            "percentile": objective.percentile,
            "within_s": objective.within_s,
            "holds": recent.holds,
            "attainment": recent.share,
            "attainment_10min": longer.share,
            "met": recent.met,
            "missed": recent.missed,
            "late_open": recent.late_open,
        }

    def _load(self, now: float) -> Json:
        scheduler = self._scheduler
        return {
            "load": load_of(scheduler, now),
            "capacity_per_s": scheduler.capacity_per_s,
            "overloaded_s": scheduler.overloaded_s(now),
            "in_flight": sum(len(replica.running) for replica in scheduler.replicas),
            "in_flight_limit": sum(replica.limit for replica in scheduler.replicas),
            "open_requests": scheduler.open_requests,
            "live_sessions": len(self._live_sessions),
            "queued_audio_s": scheduler.queued_audio_s,
            **asdict(self._steering.loop.observer.observe(now)),
        }

    def _order(self) -> Json:
        loop, scheduler = self._steering.loop, self._scheduler
        newest = islice(reversed(loop.decisions), _DECISIONS_SHOWN)
        return {
            "order": scheduler.order,
            "order_reason": explain_order(scheduler, self._timeline.last_switch),
            "adaptive": scheduler.settings.pinned_order is None,
            "switches": loop.switches.total(),
            "decisions": [decision.as_json(unix_time(decision.at_s)) for decision in newest],
        }

    def _kappas(self, task: Task) -> dict[str, float]:
        kappas = self._scheduler.kappas.values().items()
        return {language: kappa for (language, its_task), kappa in kappas if language and its_task is task}

    def _tenants(self, now: float) -> list[Json]:
        """The busiest first."""
        weights = self._scheduler.settings.tenant_weights
        opened = Counter(self._traffic.open.values())
        queued = Counter(map(self._traffic.open.get, self._scheduler.queue.waiting_since_s))
        completed, refused = Counter[str](), Counter[str]()
        for second in self._traffic.since(now - RECENT_S):
            for (name, outcome), count in second.outcomes_by_tenant.items():
                if outcome is Outcome.COMPLETED:
                    completed[name] += count
                elif outcome in REFUSALS:
                    refused[name] += count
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


def _replica(health: Health, replica: Replica) -> Json:
    return {
        "address": health.backend.address,
        "up": health.up,
        "trouble": health.trouble or None,
        "retiring": health.retiring,
        "ejections": health.ejections,
        "in_flight": len(replica.running),
        "in_flight_limit": replica.limit,
        "fitted": replica.fitted,
        "latency_model": asdict(replica.model),
    }
