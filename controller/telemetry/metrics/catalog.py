"""Every metric's name, type, labels and meaning. A test holds the table in docs/monitoring.md to it."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, Literal

from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString


class Histogram:
    """Its edges can change with the policy, which those of prometheus_client's cannot."""

    def __init__(self, edges: Iterable[float]) -> None:
        self.total = 0.0
        self._edges = [math.inf]
        self._counts = [0]
        self.set_edges(edges)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._edges, value)] += 1
        self.total += value

    def set_edges(self, edges: Iterable[float]) -> None:
        """An edge that stays keeps its count. A new one starts from the edge below it, so rates are right."""
        before = list(zip(self._edges, self._counts, strict=True))
        self._edges = sorted({*edges, math.inf})
        self._counts = [0] * len(self._edges)
        for edge, count in before:
            self._counts[bisect_left(self._edges, edge)] += count

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip(map(floatToGoString, self._edges), accumulate(self._counts), strict=True))


# A metric's value, or its values by label. Several labels make a tuple.
Reading = float | Histogram | Mapping[Any, float | Histogram]


class Spec:
    def __init__(self, kind: Literal["counter", "gauge", "histogram"], meaning: str, *labels: str) -> None:
        self.kind, self.meaning, self.labels = kind, meaning, labels


_counter, _gauge, _histogram = partial(Spec, "counter"), partial(Spec, "gauge"), partial(Spec, "histogram")

# Where the policy lists models, each of these has the label `model` too.
MODEL_CATALOG = {
    # Load
    "arrival_rate_per_second": _gauge("Over about 10 s, refusals included."),
    "duration_drift_ratio": _gauge("This regime's mean audio length over the last one's."),
    "capacity_windows_per_second": _gauge("Of the replicas that are up, as learned."),
    "capacity_bound_windows_per_second": _gauge("Its `lower` and `upper` bound, which may be +Inf.", "bound"),
    "load_ratio": _gauge("Work offered over capacity. Above 1 the queue grows."),
    "utilisation_ratio": _gauge("Windows in flight over the limit. It can pass 1 in observe mode."),
    "overloaded_seconds": _gauge("How long arrivals have outrun capacity. 0 until that has lasted."),
    "overflow_ratio": _gauge("The share of its requests served elsewhere, over 5 minutes."),
    # The queue
    "open_requests": _gauge("Requests admitted and not ended."),
    "queued_requests": _gauge("Requests with a window waiting."),
    "queued_audio_seconds": _gauge("Audio that waits to be sent."),
    "oldest_wait_seconds": _gauge("Of any waiting window."),
    "backlog_seconds": _gauge("Predicted time to serve all that waits. Jobs add only their lateness."),
    "order": _gauge("1 for the order in force.", "order"),
    "fill": _gauge("1 for the fill in force.", "fill"),
    "order_switches_total": _counter("Switches to each order.", "order", "reason"),
    "kappa": _gauge("Tokens per second of audio, as learned.", "language", "task"),
    # Replicas
    "replicas_needed": _gauge("For the objectives at the present load, unrounded. Scale on this."),
    "replicas_up": _gauge("Replicas that are in use."),
    "replica_up": _gauge("0 while it is down or ejected.", "replica"),
    "replica_ejections_total": _counter("Times taken out of use.", "replica"),
    "in_flight": _gauge("Windows that it has now.", "replica"),
    "in_flight_limit": _gauge("The most that it is sent at once.", "replica"),
    "prediction_error_ratio": _gauge("Its recent latency over the prediction, less 1.", "replica"),
    "window_seconds": _histogram("Answered windows' time in flight."),
    "encoder_passes_total": _counter("Those windows, by how they were encoded.", "pass"),
    "retries_total": _counter("Windows sent again after a fault.", "cause"),
}

CATALOG = {
    # Requests
    "requests_total": _counter("Ended requests, even those refused unread.", "door", "outcome"),
    "tenant_requests_total": _counter("The same, by caller.", "tenant", "class", "outcome"),
    "model_requests_total": _counter("Completed requests.", "model", "asked_for"),
    "errors_total": _counter("Errors answered.", "code"),
    "audio_seconds_total": _counter("Audio in completed requests.", "tenant", "class"),
    "request_latency_seconds": _histogram(
        "From capture's end to the reply's, if completed.", "tenant", "class"
    ),
    "stage_seconds": _histogram("Time in each stage, if completed.", "stage"),
    "real_time_factor": _histogram("Inference time over audio length, if completed."),
    # Objectives
    "objective_requests_total": _counter("Requests that met or missed it.", "objective", "result"),
    "objective_attainment_ratio": _gauge("The share that met it over 5 minutes, or NaN.", "objective"),
    "objective_target_ratio": _gauge("The share that must meet it.", "objective"),
    "objective_allowance_used_ratio": _histogram(
        "Latency over the request's allowance, if completed.", "objective"
    ),
    **MODEL_CATALOG,
    # Jobs
    "jobs_total": _counter("Jobs that have ended.", "status"),
    "open_jobs": _gauge("Jobs that are queued or running."),
    "late_jobs": _gauge("Those expected after their due time."),
    "job_store_bytes": _gauge("Their audio and text."),
    "job_callbacks_total": _counter("Attempts, by the status that each left.", "status"),
    # The daemon
    "ready": _gauge("1 while /readyz answers 200."),
    "mode": _gauge("1 for the mode in force.", "mode"),
    "learning": _gauge("0 while the policy freezes learning."),
    "policy_reloads_total": _counter("Policies applied or refused.", "result"),
    "policy_last_reload_successful": _gauge("0 while the file is not in force."),
    "uploads_in_progress": _gauge("Uploads being received."),
    "spool_bytes": _gauge("Recordings held on disk."),
    "live_connections": _gauge("Open realtime sockets."),
    "log_lines_dropped_total": _counter("Lost while standard error went unread."),
}


def families(
    readings: Mapping[str, Reading], by_model: Mapping[str, Mapping[str, Reading]]
) -> Iterable[Metric]:
    """One for each metric of the catalog, so that none can be promised and left out."""
    for name, spec in CATALOG.items():
        full_name = f"shortcue_{name}"
        family = Metric(full_name.removesuffix("_total"), spec.meaning, spec.kind)
        for model, its_readings in by_model.items() if name in MODEL_CATALOG else [("", readings)]:
            reading = its_readings[name]
            for key, value in reading.items() if isinstance(reading, Mapping) else [((), reading)]:
                labels = {"model": model} if model else {}
                labels.update(zip(spec.labels, (key,) if isinstance(key, str) else key, strict=True))
                if isinstance(value, Histogram):
                    _add_histogram(family, labels, value)
                else:
                    family.add_sample(full_name, labels, value)
        yield family


def _add_histogram(family: Metric, labels: dict[str, str], histogram: Histogram) -> None:
    buckets = histogram.buckets()
    for edge, count in buckets:
        family.add_sample(f"{family.name}_bucket", labels | {"le": edge}, count)
    family.add_sample(f"{family.name}_count", labels, buckets[-1][1])
    family.add_sample(f"{family.name}_sum", labels, histogram.total)
