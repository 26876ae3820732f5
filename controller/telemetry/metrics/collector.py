"""Counts the requests as they end, and reads the rest of the daemon's state only at a scrape.

A series is shown at 0 before its first event wherever that can be known, since `rate` cannot see the step
by which a series appears.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from controller.backends.backend import EncoderPass
from controller.control.loop import ControlLoop
from controller.control.regimes import Cause
from controller.core.fill import Fill
from controller.core.orders import OrderName
from controller.core.replicas import Fault
from controller.core.request import Attributes, Outcome
from controller.core.slo import Objective
from controller.jobs.job import CallbackStatus, JobStatus
from controller.jobs.service import Jobs
from controller.languages import LANGUAGES
from controller.policy import Policy
from controller.service.events import Ended, Served
from controller.service.record import Frontend, RequestRecord, Stage
from controller.service.services import Services
from controller.telemetry.log import relay
from controller.telemetry.metrics.catalog import Histogram, Reading, families
from controller.telemetry.sizer import Sizer
from controller.telemetry.traffic import Traffic

_LATENCY_EDGES_S = (0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 900)
_STAGE_EDGES_S = (0.001, 0.005, 0.02, *_LATENCY_EDGES_S)
_REAL_TIME_EDGES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
_ALLOWANCE_EDGES = (0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 4, 10)
_USUAL_CODES = ("queue_full", "queue_timeout", "unavailable", "backend_failed", "internal_error")
_UNNAMED = "other"  # stands for a tenant or class that the policy does not name
_WINDOW_EDGES_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 120)
_ATTAINMENT_OVER_S = 300


class _Caller:
    """The requests of one tenant in one class."""

    def __init__(self, edges_s: list[float]) -> None:
        self.outcomes = dict.fromkeys(Outcome, 0)
        self.audio_s = 0.0
        self.latency = Histogram(edges_s)


class _Verdicts:
    """The requests that one objective covers."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.results = {"met": 0, "missed": 0}
        self.allowance_used = Histogram(_ALLOWANCE_EDGES)

    def count(self, record: RequestRecord) -> None:
        if (missed := self.objective.missed_by(record)) is None:
            return
        self.results["missed" if missed else "met"] += 1
        if record.outcome is Outcome.COMPLETED:
            self.allowance_used.observe(record.latency_s / self.objective.allowance_s(record.audio_s))


class RequestMetrics:
    def __init__(self, policy: Policy) -> None:
        self._ended = dict.fromkeys(product(Frontend, Outcome), 0)
        self._errors = Counter(dict.fromkeys(_USUAL_CODES, 0))
        self._stages = {stage: Histogram(()) for stage in Stage}
        self._real_time = Histogram(_REAL_TIME_EDGES)
        self._callers: dict[tuple[str, str], _Caller] = {}
        self._verdicts: dict[str, _Verdicts] = {}
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """What the policy still names goes on counting, and what it has dropped is dropped."""
        settings, plain = policy.settings(), Attributes()
        kept = self._verdicts
        self._verdicts = {each.name: kept.get(each.name) or _Verdicts(each) for each in settings.objectives}
        for objective in settings.objectives:
            self._verdicts[objective.name].objective = objective

        self._tenants = {plain.tenant, _UNNAMED, *(tenant.name for tenant in policy.access.tenants)}
        self._classes = {plain.request_class, _UNNAMED, *settings.classes}
        for tenant in policy.access.tenants:
            self._classes.update(tenant.classes or (), [tenant.default_class])
        self._callers = {key: each for key, each in self._callers.items() if self._named(*key) == key}

        objective_edges_s = [objective.within_s for objective in settings.objectives]
        self._edges_s = [*_LATENCY_EDGES_S, *objective_edges_s]
        for histogram in self._stages.values():
            histogram.set_edges([*_STAGE_EDGES_S, *objective_edges_s])
        for caller in self._callers.values():
            caller.latency.set_edges(self._edges_s)
        self._caller(plain.tenant, plain.request_class)
        for tenant in policy.access.tenants:
            self._caller(tenant.name, tenant.default_class)

    def count(self, record: RequestRecord) -> None:
        assert record.outcome is not None
        caller = self._caller(record.attributes.tenant, record.attributes.request_class)
        caller.outcomes[record.outcome] += 1
        self._ended[record.frontend, record.outcome] += 1
        if record.code:
            self._errors[record.code] += 1
        for verdicts in self._verdicts.values():
            verdicts.count(record)
        if record.outcome is not Outcome.COMPLETED:
            return
        caller.latency.observe(record.latency_s)
        for stage, seconds in record.stages.seconds.items():
            if stage is not Stage.ENDPOINTING or record.frontend is Frontend.WEBSOCKET:
                self._stages[stage].observe(seconds)
        if record.audio_s > 0:
            caller.audio_s += record.audio_s
            self._real_time.observe(record.stages.seconds[Stage.INFERENCE] / record.audio_s)

    def read(self) -> dict[str, Reading]:
        callers, verdicts = self._callers.items(), self._verdicts.items()
        return {
            "requests_total": self._ended,
            "tenant_requests_total": {
                (*key, outcome): count for key, each in callers for outcome, count in each.outcomes.items()
            },
            "errors_total": self._errors,
            "audio_seconds_total": {key: each.audio_s for key, each in callers},
            "request_latency_seconds": {key: each.latency for key, each in callers},
            "stage_seconds": self._stages,
            "real_time_factor": self._real_time,
            "objective_requests_total": {
                (name, result): count for name, each in verdicts for result, count in each.results.items()
            },
            "objective_target_ratio": {name: each.objective.percentile / 100 for name, each in verdicts},
            "objective_allowance_used_ratio": {name: each.allowance_used for name, each in verdicts},
        }

    def _named(self, tenant: str, request_class: str) -> tuple[str, str]:
        return (
            tenant if tenant in self._tenants else _UNNAMED,
            request_class if request_class in self._classes else _UNNAMED,
        )

    def _caller(self, tenant: str, request_class: str) -> _Caller:
        key = self._named(tenant, request_class)
        if key not in self._callers:
            self._callers[key] = _Caller(self._edges_s)
        return self._callers[key]


class Metrics:
    def __init__(
        self, services: Services, loop: ControlLoop, traffic: Traffic, jobs: Jobs, sizer: Sizer
    ) -> None:
        self._jobs = jobs
        self._sizer = sizer
        self._services = services
        self._loop = loop
        self._traffic = traffic
        self._requests = RequestMetrics(services.policy.current)
        self._windows = Histogram(_WINDOW_EDGES_S)
        self._passes = dict.fromkeys(EncoderPass, 0)
        self._process = ProcessCollector(registry=None)
        services.events.subscribe(Ended, lambda event: self._requests.count(event.record))
        services.events.subscribe(Served, self._count_window)
        services.policy.on_change(self._requests.follow)

    async def exposition(self) -> bytes:
        """The values are of one moment. With many tenants, writing them out would hold up the event loop."""
        readings = self._requests.read() | self._queue(time.monotonic()) | self._replicas() | self._daemon()
        snapshot = _Snapshot([*families(readings | self._job_readings()), *self._process.collect()])
        return await asyncio.to_thread(generate_latest, snapshot)

    def _count_window(self, served: Served) -> None:
        self._windows.observe(served.latency_s)
        self._passes[served.encoder_pass] += 1

    def _queue(self, now: float) -> dict[str, Reading]:
        scheduler, seen = self._services.dispatcher.scheduler, self._loop.observer.observe(now)
        least_per_s, most_per_s = scheduler.pool.capacity_range_per_s
        return {
            "objective_attainment_ratio": recent_attainment(
                self._traffic, scheduler.settings.objectives, now
            ),
            "arrival_rate_per_second": scheduler.demand.rate_per_s(now),
            "duration_drift_ratio": seen.duration_drift,
            "capacity_windows_per_second": scheduler.pool.capacity_per_s,
            "capacity_bound_windows_per_second": {"lower": least_per_s, "upper": most_per_s},
            "load_ratio": scheduler.demand.present_load(now),
            "replicas_needed": self._sizer.replicas_needed(now),
            "overloaded_seconds": scheduler.demand.overloaded_s(now),
            "open_requests": scheduler.open_requests,
            "queued_requests": seen.queued_requests,
            "queued_audio_seconds": scheduler.queue.audio_s,
            "oldest_wait_seconds": seen.oldest_wait_s,
            "backlog_seconds": max(0.0, seen.backlog_s - self._jobs.runner.backlog_s)
            + self._jobs.forecast.lateness_s,
            "order": {order: order is scheduler.order for order in OrderName},
            "fill": {fill: fill is scheduler.fill for fill in Fill},
            "order_switches_total": {key: self._loop.switches[key] for key in product(OrderName, Cause)},
            "kappa": {
                (language or "pooled", task): kappa
                for (language, task), kappa in scheduler.kappas.values().items()
                if language is None or language in LANGUAGES  # a backend may name anything
            },
        }

    def _replicas(self) -> dict[str, Reading]:
        """A replica that has left takes its series with it."""
        dispatcher = self._services.dispatcher
        endpoints = dispatcher.fleet.endpoints
        replicas = [(each.backend.address, each.replica) for each in endpoints]
        up = [replica for _, replica in replicas if replica.up]
        return {
            "replicas_up": len(up),
            "utilisation_ratio": sum(len(each.running) for each in up)
            / (sum(each.limit for each in up) or 1),
            "replica_up": {address: each.up for address, each in replicas},
            "replica_ejections_total": {each.backend.address: each.ejections for each in endpoints},
            "in_flight": {address: len(each.running) for address, each in replicas},
            "in_flight_limit": {address: each.limit for address, each in replicas},
            "prediction_error_ratio": {address: math.expm1(it.samples.log_error) for address, it in replicas},
            "window_seconds": self._windows,
            "encoder_passes_total": dict(self._passes),
            "retries_total": {fault: dispatcher.retries[fault] for fault in Fault},
        }

    def _job_readings(self) -> dict[str, Reading]:
        jobs, endings = self._jobs, (JobStatus.COMPLETED, JobStatus.FAILED, JobStatus.CANCELLED)
        return {
            "jobs_total": {status: jobs.runner.ended[status] for status in endings},
            "open_jobs": jobs.total.open_jobs,
            "late_jobs": jobs.forecast.late_jobs,
            "job_store_bytes": jobs.total.size_bytes,
            "job_callbacks_total": {status: jobs.callbacks.attempts[status] for status in CallbackStatus},
        }

    def _daemon(self) -> dict[str, Reading]:
        services, policy = self._services, self._services.policy
        return {
            "ready": services.dispatcher.ready,
            "mode": {mode: mode == policy.current.mode for mode in ("enforce", "observe")},
            "learning": policy.current.learning,
            "policy_reloads_total": {"applied": policy.reloads, "refused": policy.failed_reloads},
            "policy_last_reload_successful": policy.trouble is None,
            "uploads_in_progress": services.intake.uploads.used,
            "spool_bytes": services.intake.spool.used,
            "live_connections": len(services.live_sessions),
            "log_lines_dropped_total": relay.dropped_lines,
        }


def recent_attainment(traffic: Traffic, objectives: Sequence[Objective], now: float) -> dict[str, float]:
    shares = {each.name: traffic.attainment(each, now - _ATTAINMENT_OVER_S).on_time for each in objectives}
    return {name: math.nan if share is None else share for name, share in shares.items()}


@dataclass
class _Snapshot(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics
