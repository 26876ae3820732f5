"""The capacity record of one run. A figure that cannot be known is None or NaN, never zero."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np

from controller.bench.load.rows import ALLOWED_LAG_S, Row, summarise_rows
from controller.bench.machine import Usage, usage_of
from controller.bench.processes import policy_document
from controller.bench.run import QueueSample, Run
from controller.capacity.summary import latencies, percentile
from controller.core.slo import Objective

_LENGTH_EDGES_S = (0, 3, 5, 8, 12, 20, 30, 120, 600, math.inf)
_LITTLE_ALLOWED_SHARE = 0.10
_LITTLE_STANDARD_ERRORS = 3
_LITTLE_LEAST_READINGS = 10
_MOST_INTERVALS = 240
_LEAST_INTERVALS = 15
_ARRIVALS_AN_INTERVAL = 25  # with fewer, the rate is mostly noise
_DETECTION_KEYS = {"skip", "silence_dbfs", "speech_margin_db", "lead", "hangover", "max_pause", "window"}
_MOST_CAUSES = 10
_ROUNDING_S = 1e-5  # of the times in a row
_ALLOWED_LAG_SHARE = 0.1  # of the median latency


@dataclass(frozen=True, slots=True)
class Distribution:
    """All but `count` is NaN when there is nothing to count."""

    count: int
    mean: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self:
        known = [value for value in values if value is not None]
        percentiles = (percentile(known, which) for which in (0, 50, 90, 95, 99, 100))
        return cls(len(known), fmean(known) if known else math.nan, *percentiles)


@dataclass(frozen=True, slots=True)
class LengthGroup:
    above_s: float
    up_to_s: float
    requests: int
    median_audio_s: float
    latency_s: Distribution


@dataclass(frozen=True, slots=True)
class LittlesLaw:
    """L = λW, with each side measured by a different process.

    L is the mean of the server's own count of open requests, read on a timer. λ and W come from the load
    generator's clock. They differ when requests spend time where the server does not count them (uploads,
    socket buffers, a starved generator), or when the server has work that the generator did not send.
    """

    counted: float  # L
    arrivals_per_s: float  # λ
    mean_stay_s: float  # W
    expected: float  # λW
    tolerance: float
    holds: bool


@dataclass(frozen=True, slots=True)
class Interval:
    """One step of a run's timeline: a second, or longer if the run is long."""

    at_s: float  # the middle of its step, on the scenario's clock
    arrivals_per_s: float
    completed_per_s: float
    queued_requests: int | None  # the most in the step
    in_flight: float | None  # the mean
    limit: int | None  # this and the rest are as at the end of the step
    order: str | None
    kappa: dict[str, float]


@dataclass(frozen=True, slots=True)
class ObjectiveResult:
    objective: str
    requests: int
    on_time_share: float | None
    holds: bool | None  # None: it covers no request of this load
    latency_s: Distribution  # of those that completed


@dataclass(frozen=True, slots=True)
class Throughput:
    """Of the completed requests that came after the warm-up, from the first's arrival to the last end."""

    files_per_s: float
    audio_s_per_s: float
    windows_per_s: float
    mean_window_s: float
    silent_share: float  # of the audio, not sent to the engine
    inference_rtf: float  # time with a window in the engine, over audio
    request_rtf: float  # latency over audio


@dataclass(frozen=True, slots=True)
class Queueing:
    depth: Distribution  # requests, over time
    oldest_wait_s: Distribution  # over time
    wait_s: Distribution  # over requests
    in_flight: Distribution  # windows, over time
    order_switches: int | None


@dataclass(frozen=True, slots=True)
class Failures:
    refused: int
    failed: int
    stopped: int  # still open when the run was cut short
    causes: dict[str, int]
    retries: int | None
    warm_up_failures: int
    opening_backlog: int  # requests that came in the warm-up and were open as scoring began
    foreign_windows: int | None


@dataclass(frozen=True, slots=True)
class RequestTiming:
    offset_s: float
    scored: bool
    audio_s: float
    outcome: str
    latency_s: float
    tenant: str
    request_class: str


@dataclass(frozen=True, slots=True)
class Record:
    """Of the scored requests. The timeline, `requests` and Little's law take in the warm-up too."""

    label: str
    setup: str
    policy: dict[str, Any] | None
    speech_detection: dict[str, Any] | None
    cut_short: bool
    warm_up_requests: int
    warm_up_s: float
    scored_requests: int
    scored_s: float
    audio_s: Distribution
    latency_s: Distribution
    first_text_s: Distribution
    by_length: list[LengthGroup]
    miss_rate: float
    overflowed: float  # the share that moved to another model
    objectives: list[ObjectiveResult]
    work: Throughput
    queue: Queueing
    usage: Usage
    trouble: Failures
    little: LittlesLaw | None
    generator_lag_s: Distribution
    timeline: list[Interval]
    requests: list[RequestTiming]

    @property
    def generator_kept_up(self) -> bool:
        return self.generator_lag_s.p99 <= max(ALLOWED_LAG_S, _ALLOWED_LAG_SHARE * self.latency_s.p50)


def record_of(run: Run, label: str, objectives: Sequence[Objective], warm_up_ends_s: float) -> Record | None:
    """None if no scored request had ended."""
    rows = sorted(run.rows, key=lambda row: row.offset_s)
    # A request that was stopped says nothing of the set-up.
    scored = [row for row in rows if row.scored and row.outcome != "stopped"]
    if not scored:
        return None
    done = [row for row in scored if row.outcome == "completed"]
    # A recording beside the load is scored whenever it comes, but it does not end the warm-up.
    edge_s = warm_up_ends_s - _ROUNDING_S
    first = next((row for row in scored if row.offset_s >= edge_s), scored[0])
    earlier = [row for row in rows[: rows.index(first)] if not row.scored or row.offset_s < edge_s]
    warm_up_requests = sum(not row.scored for row in earlier)
    from_s, to_s = first.unix_s, max(row.unix_s + row.latency_s for row in scored)
    policy = run.setup.policy
    return Record(
        label=label,
        setup=run.setup.name,
        policy=policy_document(policy) if policy else None,
        speech_detection=policy.audio.model_dump(mode="json", include=_DETECTION_KEYS) if policy else None,
        cut_short=run.cut_short_by is not None,
        warm_up_requests=warm_up_requests,
        warm_up_s=first.offset_s if warm_up_requests else 0.0,
        scored_requests=len(scored),
        scored_s=to_s - from_s,
        audio_s=Distribution.of(row.audio_s for row in scored),
        latency_s=Distribution.of(row.latency_s for row in done),
        first_text_s=Distribution.of(row.first_text_s for row in done),
        by_length=_by_length(scored),
        miss_rate=summarise_rows(scored, objectives).miss_rate,
        overflowed=fmean(row.overflowed for row in scored),
        objectives=[_objective_result(each, scored) for each in objectives],
        work=_throughput(run, [row for row in done if row.offset_s >= first.offset_s], to_s - from_s),
        queue=_queueing(run, scored, from_s, to_s),
        usage=usage_of([sample for sample in run.usage if from_s <= sample.unix_s <= to_s]),
        trouble=_failures(run, scored, earlier, first.offset_s),
        little=_littles_law(run),
        generator_lag_s=Distribution.of(row.lag_s for row in scored),
        timeline=_timeline(rows, run.queue),
        requests=[
            RequestTiming(r.offset_s, r.scored, r.audio_s, r.outcome, r.latency_s, r.tenant, r.request_class)
            for r in rows
        ],
    )


def _objective_result(objective: Objective, rows: Sequence[Row]) -> ObjectiveResult:
    covered = [request for request in map(Row.request, rows) if objective.missed_by(request) is not None]
    found, latency_s = objective.attainment(covered), Distribution.of(latencies(covered))
    holds = found.holds if covered else None
    return ObjectiveResult(objective.name, found.requests, found.on_time, holds, latency_s)


def _throughput(run: Run, done: Sequence[Row], span_s: float) -> Throughput:
    audio_s = sum(row.audio_s for row in done)
    windows = sent_audio_s = inference_s = math.nan
    if run.setup.policy is None:  # the engine's own queue cannot be told from its work
        windows, sent_audio_s = sum(row.windows or 0 for row in done), audio_s
    elif len(logged := run.logged_for(done)) == len(done):
        windows = sum(entry.windows for entry in logged)
        sent_audio_s = sum(entry.sent_audio_s for entry in logged)
        inference_s = sum(entry.inference_s for entry in logged)
    return Throughput(
        files_per_s=_ratio(len(done), span_s),
        audio_s_per_s=_ratio(audio_s, span_s),
        windows_per_s=_ratio(windows, span_s),
        mean_window_s=_ratio(sent_audio_s, windows),
        # Audio that is sent twice can take this below 0. NaN goes first, since `max` then keeps it.
        silent_share=max(1 - _ratio(sent_audio_s, audio_s), 0.0),
        inference_rtf=_ratio(inference_s, audio_s),
        request_rtf=_ratio(sum(row.latency_s for row in done), audio_s),
    )


def _queueing(run: Run, scored: Sequence[Row], from_s: float, to_s: float) -> Queueing:
    samples = [sample for sample in run.queue if from_s <= sample.unix_s <= to_s]
    return Queueing(
        depth=Distribution.of(sample.queued_requests for sample in samples),
        oldest_wait_s=Distribution.of(sample.oldest_wait_s for sample in samples),
        wait_s=Distribution.of(entry.queue_s for entry in run.logged_for(scored)),
        in_flight=Distribution.of(sample.in_flight for sample in samples),
        order_switches=samples[-1].switches - samples[0].switches if samples and run.setup.policy else None,
    )


def _failures(run: Run, scored: Sequence[Row], earlier: Sequence[Row], from_s: float) -> Failures:
    unserved = [row for row in scored if row.outcome != "completed"]
    causes = Counter(row.cause for row in unserved)
    logged = run.logged_for(scored)
    return Failures(
        refused=sum(row.outcome == "refused" for row in unserved),
        failed=sum(row.outcome == "failed" for row in unserved),
        stopped=sum(row.outcome == "stopped" for row in run.rows),
        causes=dict(causes.most_common(_MOST_CAUSES)),
        retries=sum(entry.retries for entry in logged) if logged else None,
        warm_up_failures=sum(row.outcome in ("refused", "failed") for row in run.rows if not row.scored),
        opening_backlog=sum(from_s < row.ended_s for row in earlier),
        foreign_windows=run.foreign_windows,
    )


def _by_length(rows: Sequence[Row]) -> list[LengthGroup]:
    groups = defaultdict(list)
    for row in rows:
        groups[bisect.bisect_left(_LENGTH_EDGES_S, row.audio_s, lo=1)].append(row)
    return [
        LengthGroup(
            above_s=_LENGTH_EDGES_S[place - 1],
            up_to_s=_LENGTH_EDGES_S[place],
            requests=len(group),
            median_audio_s=percentile([row.audio_s for row in group], 50),
            latency_s=Distribution.of(row.latency_s for row in group if row.outcome == "completed"),
        )
        for place, group in sorted(groups.items())
    ]


def _littles_law(run: Run) -> LittlesLaw | None:
    """An engine counts windows, which stand for requests only if each request is one window."""
    if run.cut_short_by or any((row.windows or 1) > 1 for row in run.rows):
        return None
    stays = [(row.unix_s + row.lag_s, row.unix_s + row.latency_s) for row in run.rows]
    start_s, end_s = min(start for start, _ in stays), max(end for _, end in stays)
    within = [(each.unix_s, each.open_requests) for each in run.queue if start_s <= each.unix_s <= end_s]
    if len(within) < _LITTLE_LEAST_READINGS:
        return None
    span_s = end_s - start_s
    times_s, readings = np.array(within).T
    # Each reading stands for the time nearest to it, since a busy server is read less often.
    edges_s = np.concatenate([[start_s], (times_s[1:] + times_s[:-1]) / 2, [end_s]])
    counted = float(np.average(readings, weights=np.diff(edges_s)))
    stayed_s = sum(end - start for start, end in stays)
    expected = stayed_s / span_s
    # Read every Δ, one stay is mismeasured with a standard deviation of at most Δ/2.
    sampling_error = math.sqrt(len(stays)) / (2 * len(within))
    tolerance = _LITTLE_ALLOWED_SHARE * expected + _LITTLE_STANDARD_ERRORS * sampling_error
    holds = abs(counted - expected) <= tolerance
    return LittlesLaw(counted, len(stays) / span_s, stayed_s / len(stays), expected, tolerance, holds)


def _timeline(rows: Sequence[Row], samples: Sequence[QueueSample]) -> list[Interval]:
    zero_unix_s = rows[0].unix_s - rows[0].offset_s
    span_s = max(row.ended_s for row in rows)
    arriving_s = max(row.offset_s for row in rows)  # the same for every set-up, and so then is the step
    steps = min(max(len(rows) / _ARRIVALS_AN_INTERVAL, _LEAST_INTERVALS), _MOST_INTERVALS)
    step_s = max(1, math.ceil(arriving_s / steps))
    arrived = Counter(row.offset_s // step_s for row in rows)
    completed = Counter(row.ended_s // step_s for row in rows if row.outcome == "completed")
    sampled: dict[float, list[QueueSample]] = {}
    for sample in samples:
        sampled.setdefault((sample.unix_s - zero_unix_s) // step_s, []).append(sample)
    intervals = []
    for step in range(int(span_s // step_s) + 1):
        seen = sampled.get(step, [])
        queued = [sample.queued_requests for sample in seen if sample.queued_requests is not None]
        intervals.append(
            Interval(
                at_s=(step + 0.5) * step_s,
                arrivals_per_s=arrived[step] / step_s,
                completed_per_s=completed[step] / step_s,
                queued_requests=max(queued, default=None),
                in_flight=fmean(sample.in_flight for sample in seen) if seen else None,
                limit=seen[-1].in_flight_limit if seen else None,
                order=seen[-1].order if seen else None,
                kappa=seen[-1].kappa if seen else {},
            )
        )
    return intervals


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
