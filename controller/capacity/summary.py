"""What a run came to, simulated or live: a `Summary` of a scenario, and a `Result` of a trace.

Latencies are those of completed requests, so read them beside `refused`.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np

from controller.core.request import Outcome, Request
from controller.core.slo import BUILT_IN_OBJECTIVES, Attainment, Objective
from controller.traces.reading import Columns

_PERIOD_S = 30.0


@dataclass(frozen=True, slots=True)
class Summary:
    requests: float
    refused: float  # or failed
    p50_s: float
    p90_s: float
    p95_s: float
    p99_s: float
    max_s: float
    first_token_p50_s: float
    throughput_per_s: float
    miss_rate: float  # refused, failed, or later than the tightest objective that they match
    periods_held: float  # the share of 30 s periods, by arrival, in which every objective held
    switches: float
    switches_per_minute: float
    overflowed: float  # the share that moved to another model
    objectives: tuple[Attainment, ...]

    def as_json(self) -> dict[str, object]:
        figures = {name: None if math.isnan(value) else value for name, value in _figures(self).items()}
        return {**figures, "objectives": objectives_json(self.objectives)}


def objectives_json(attainments: Sequence[Attainment], runs: int = 1) -> dict[str, object]:
    """By name. `requests` are those of one run."""
    return {
        each.objective.name: {
            "requests": round(each.requests / runs),
            "on_time": each.on_time,
            "holds": each.holds,
        }
        for each in attainments
    }


def uncovered(attainments: Sequence[Attainment], columns: Columns) -> Iterator[str]:
    """Says which of a policy's own objectives judge nothing, and what may have been left unread."""
    idle = [it.objective for it in attainments if not it.requests and it.objective not in BUILT_IN_OBJECTIVES]
    if len(idle) == len(attainments):
        yield "No objective covers any request, so none can be missed."
    else:
        yield from (f"Objective {each.name!r} covers no request." for each in idle)
    matched = {
        "tenant": any(each.match.tenant for each in idle),
        "class": any(each.match.request_class for each in idle),
        "language": any(each.match.language for each in idle),
    }
    if hint := columns.hint(role for role, is_matched in matched.items() if is_matched):
        yield hint


def summarise(
    requests: Sequence[Request],
    objectives: Sequence[Objective],
    first_token_s: Sequence[float] = (),
    switches: int = 0,
    overflowed: int = 0,
) -> Summary:
    latencies_s = latencies(requests)
    p50_s, p90_s, p95_s, p99_s, max_s = (percentile(latencies_s, p) for p in (50, 90, 95, 99, 100))
    span_s = max(1e-9, max(each.ended_s for each in requests) - min(each.arrived_s for each in requests))
    periods = defaultdict(list)
    for request in requests:
        periods[request.arrived_s // _PERIOD_S].append(request)
    broken = sum(not all(each.attainment(period).holds for each in objectives) for period in periods.values())
    missed = sum(
        request.outcome is not Outcome.COMPLETED or any(each.missed_by(request) for each in objectives)
        for request in requests
    )
    return Summary(
        requests=len(requests),
        refused=len(requests) - len(latencies_s),
        p50_s=p50_s,
        p90_s=p90_s,
        p95_s=p95_s,
        p99_s=p99_s,
        max_s=max_s,
        first_token_p50_s=percentile(first_token_s, 50),
        throughput_per_s=len(latencies_s) / span_s,
        miss_rate=missed / len(requests),
        periods_held=1 - broken / len(periods),
        switches=switches,
        switches_per_minute=60 * switches / span_s,
        overflowed=overflowed / len(requests),
        objectives=tuple(each.attainment(requests) for each in objectives),
    )


def median_summary(summaries: Sequence[Summary]) -> Summary:
    """Each objective has the result of the run in which it did middling."""
    figures = {
        name: statistics.median(getattr(each, name) for each in summaries) for name in _figures(summaries[0])
    }
    by_objective = zip(*(each.objectives for each in summaries), strict=True)
    ranked = (sorted(runs, key=lambda run: run.on_time or 0) for runs in by_objective)
    return Summary(**figures, objectives=tuple(runs[(len(runs) - 1) // 2] for runs in ranked))


def _figures(summary: Summary) -> dict[str, float]:
    return {each.name: getattr(summary, each.name) for each in fields(summary) if each.name != "objectives"}


@dataclass(frozen=True, slots=True)
class Result:
    p50_s: float | None
    p95_s: float | None
    p99_s: float | None
    refused: float  # or failed, in one run
    objectives: list[Attainment]  # over all the runs
    runs: int

    @property
    def figures(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("p50_s", "p95_s", "p99_s", "refused")}

    def as_json(self) -> dict[str, object]:
        """As /status shows it, where objectives are a list."""
        return self.figures | {
            "objectives": [
                {
                    "name": each.objective.name,
                    "percentile": each.objective.percentile,
                    "requests": round(each.requests / self.runs),
                    "attainment": each.on_time,
                    "holds": each.holds,
                }
                for each in self.objectives
            ]
        }


def judge(runs: Sequence[Sequence[Request]], objectives: Sequence[Objective]) -> Result:
    """Several runs of the same requests are pooled."""
    requests = [request for run in runs for request in run]
    latencies_s = latencies(requests)
    p50_s, p95_s, p99_s = (percentile(latencies_s, p) if latencies_s else None for p in (50, 95, 99))
    refused = sum(each.outcome not in (Outcome.COMPLETED, Outcome.CANCELLED) for each in requests)
    attainments = [each.attainment(requests) for each in objectives]
    return Result(p50_s, p95_s, p99_s, refused / len(runs), attainments, len(runs))


def latencies(requests: Sequence[Request]) -> list[float]:
    return [each.latency_s for each in requests if each.outcome is Outcome.COMPLETED]


def percentile(values: Sequence[float], which: float) -> float:
    return float(np.percentile(values, which)) if len(values) else math.nan
