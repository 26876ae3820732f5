"""Counts the requests as they end, and reads the rest of the daemon's state only at a scrape.

A series is shown at 0 before its first event wherever that can be known, since `rate` cannot see the step
by which a series appears.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import product

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from controller.backends.backend import EncoderPass
from controller.control.regimes import Cause
from controller.core.fill import Fill
from controller.core.orders import OrderName
from controller.core.overflow import chain
from controller.core.replicas import Fault
from controller.core.request import Attributes, Outcome
from controller.core.slo import Objective
from controller.jobs.job import CallbackStatus, JobStatus
from controller.jobs.service import Jobs
from controller.languages import LANGUAGES
from controller.policy import Policy
from controller.service.dispatcher import Dispatcher
from controller.service.events import Ended, Served
from controller.service.record import Frontend, RequestRecord, Stage
from controller.service.services import Services
from controller.telemetry.log import relay
from controller.telemetry.metrics.catalog import Histogram, Reading, families
from controller.telemetry.status import ModelStatus, Status

_LATENCY_EDGES_S = (0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 900)
_STAGE_EDGES_S = (0.001, 0.005, 0.02, *_LATENCY_EDGES_S)
_REAL_TIME_EDGES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
_ALLOWANCE_EDGES = (0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 4, 10)
_USUAL_CODES = ("queue_full", "queue_timeout", "unavailable", "backend_failed", "internal_error")
_UNNAMED = "other"  # stands for a tenant or class that the policy does not name
_WINDOW_EDGES_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 120)
_RECENT_S = 300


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
        self._served: Counter[tuple[str, str]] = Counter()  # by the model that served, and the one asked for
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """What the policy still names goes on counting, and what it has dropped is dropped."""
        settings, plain = policy.settings(), Attributes()
        kept = self._verdicts
        self._verdicts = {each.name: kept.get(each.name) or _Verdicts(each) for each in settings.objectives}
        for objective in settings.objectives:
            self._verdicts[objective.name].objective = objective

        rules, names = policy.overflow_rules(), {model.name for model in policy.models}
        ways = {(model, asked): 0 for asked in names for model in chain(asked, rules)}
        self._served = Counter(
            ways | {key: n for key, n in self._served.items() if not names or names >= {*key}}
        )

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
        if record.model:
            self._served[record.model, record.attributes.model or record.model] += 1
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
            "model_requests_total": self._served,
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
    def __init__(self, services: Services, status: Status, jobs: Jobs) -> None:
        self._jobs = jobs
        self._services = services
        self._status = status
        self._requests = RequestMetrics(services.policy.current)
        self._windows: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(_WINDOW_EDGES_S))
        self._passes: Counter[tuple[str, EncoderPass]] = Counter()  # both by model
        self._process = ProcessCollector(registry=None)
        services.events.subscribe(Ended, lambda event: self._requests.count(event.record))
        services.events.subscribe(Served, self._count_window)
        services.policy.on_change(self._requests.follow)

    async def exposition(self) -> bytes:
        """The values are of one moment. With many tenants, writing them out would hold up the event loop."""
        now = time.monotonic()
        readings = self._requests.read() | self._attainment(now) | self._daemon() | self._job_readings()
        by_model = {
            name: self._queue(self._status.models[each], now) | self._replicas(each)
            for name, each in self._services.models.serving.items()
        }
        snapshot = _Snapshot([*families(readings, by_model), *self._process.collect()])
        return await asyncio.to_thread(generate_latest, snapshot)

    def _count_window(self, served: Served) -> None:
        self._windows[served.model].observe(served.latency_s)
        self._passes[served.model, served.encoder_pass] += 1

    def _attainment(self, now: float) -> dict[str, Reading]:
        objectives = self._services.policy.current.settings().objectives
        shares = {each.name: self._status.attainment(each, now - _RECENT_S).on_time for each in objectives}
        return {
            "objective_attainment_ratio": {
                name: math.nan if it is None else it for name, it in shares.items()
            }
        }

    def _queue(self, model: ModelStatus, now: float) -> dict[str, Reading]:
        scheduler, seen = model.dispatcher.scheduler, model.loop.observer.observe(now)
        least_per_s, most_per_s = scheduler.pool.capacity_range_per_s
        return {
            "arrival_rate_per_second": scheduler.demand.rate_per_s(now),
            "duration_drift_ratio": seen.duration_drift,
            "capacity_windows_per_second": scheduler.pool.capacity_per_s,
            "capacity_bound_windows_per_second": {"lower": least_per_s, "upper": most_per_s},
            "load_ratio": scheduler.demand.present_load(now),
            "replicas_needed": model.sizer.replicas_needed(now),
            "overloaded_seconds": scheduler.demand.overloaded_s(now),
            "overflow_ratio": model.traffic.overflowed_share(now - _RECENT_S) or 0.0,
            "open_requests": scheduler.open_requests,
            "queued_requests": seen.queued_requests,
            "queued_audio_seconds": scheduler.queue.audio_s,
            "oldest_wait_seconds": seen.oldest_wait_s,
            "backlog_seconds": max(0.0, seen.backlog_s - self._jobs.backlog_s(model.dispatcher))
            + self._jobs.forecast_of(model.dispatcher).lateness_s,
            "order": {order: order is scheduler.order for order in OrderName},
            "fill": {fill: fill is scheduler.fill for fill in Fill},
            "order_switches_total": {key: model.loop.switches[key] for key in product(OrderName, Cause)},
            "kappa": {
                (language or "pooled", task): kappa
                for (language, task), kappa in scheduler.kappas.values().items()
                if language is None or language in LANGUAGES  # a backend may name anything
            },
        }

    def _replicas(self, dispatcher: Dispatcher) -> dict[str, Reading]:
        """A replica that has left takes its series with it."""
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
            "window_seconds": self._windows[dispatcher.name],
            "encoder_passes_total": {each: self._passes[dispatcher.name, each] for each in EncoderPass},
            "retries_total": {fault: dispatcher.retries[fault] for fault in Fault},
        }

    def _job_readings(self) -> dict[str, Reading]:
        jobs, endings = self._jobs, (JobStatus.COMPLETED, JobStatus.FAILED, JobStatus.CANCELLED)
        return {
            "jobs_total": {status: jobs.ended[status] for status in endings},
            "open_jobs": jobs.total.open_jobs,
            "late_jobs": jobs.forecast.late_jobs,
            "job_store_bytes": jobs.total.size_bytes,
            "job_callbacks_total": {status: jobs.callbacks.attempts[status] for status in CallbackStatus},
        }

    def _daemon(self) -> dict[str, Reading]:
        services, policy = self._services, self._services.policy
        return {
            "ready": services.models.ready,
            "mode": {mode: mode == policy.current.mode for mode in ("enforce", "observe")},
            "learning": policy.current.learning,
            "policy_reloads_total": {"applied": policy.reloads, "refused": policy.failed_reloads},
            "policy_last_reload_successful": policy.trouble is None,
            "uploads_in_progress": services.intake.uploads.used,
            "spool_bytes": services.intake.spool.used,
            "live_connections": len(services.live_sessions),
            "log_lines_dropped_total": relay.dropped_lines,
        }


@dataclass
class _Snapshot(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics
