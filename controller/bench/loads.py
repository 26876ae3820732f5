"""The loads that a benchmark sends: the user's scenario, or one written here to suit the engine.

The search for the highest rate that passes sends steady loads. It brackets that rate, then halves the gap.
"""

import csv
import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from controller.bench.processes import locust_command, policy_document
from controller.capacity.scenario import Phase, Scenario, Workload, changed_scenario, draw_workload
from controller.core.request import WINDOW_AUDIO_S
from controller.policy import Policy
from controller.simulation.driver import Arrival
from controller.traces.reading import Columns

# Seconds, share of the engine's capacity, and whether it is scored.
_BURST = ((10, 0.9, False), (5, 0.55, True), (15, 1.4, True), (15, 0.55, True))
_ENOUGH_PER_S = 2.0  # a slower engine gets longer phases, to have enough requests to count
_MOST_STRETCH = 4.0
_STEP_WARM_UP_SHARE = 1 / 3
_AT_ONCE = Phase.model_validate({"requests": 1, "rate": 1e9})
_STRIDE = 1.5  # small, since a rate far too high takes long to drain
_PRECISION = 1.08
_MOST_STEPS = 8
_ALLOWED_GROWTH_SHARE = 0.05  # of arrivals
_CHANCE_GROWTH_REQUESTS = 3


@dataclass(frozen=True, slots=True)
class Load:
    """As Locust's command line gives it."""

    scenario: str
    seed: int = 0
    policy: str | None = None
    rate: float | None = None
    durations: Path | None = None
    arrivals: Path | None = None
    audio: Path | None = None
    columns: str | None = None
    is_fitted: bool = False  # the scenario file is not the user's, and `fit` writes it

    def read(self, columns: Columns | None = None) -> Scenario:
        """`columns` learns what was used of the files."""
        columns = columns or Columns.parse(self.columns)
        return changed_scenario(self.scenario, self.policy, self.rate, self.durations, self.arrivals, columns)

    def draw(self) -> Workload:
        """The very requests that Locust will send."""
        return draw_workload(self.read(), self.seed)

    def scored_arrivals(self) -> list[Arrival]:
        return [arrival for arrival, scored in zip(*self.draw(), strict=True) if scored]

    def warm_up_ends_s(self) -> float:
        """A phase's length can depend on the seed, so this draws the warm-up with one request at its end."""
        scenario = self.read()
        warm_up = itertools.takewhile(lambda phase: not phase.scored, scenario.phases)
        marked = replace(scenario, phases=(*warm_up, _AT_ONCE), besides=())
        return draw_workload(marked, self.seed).arrivals[-1].at_s

    def windows_a_request(self) -> float:
        return fmean(math.ceil(arrival.audio_s / WINDOW_AUDIO_S) for arrival in self.scored_arrivals())

    def command(self, host: str, model: str, rows: Path) -> list[str]:
        flags = asdict(self)
        del flags["is_fitted"]
        return locust_command(host, rows=rows, model=model, stream=True, **flags)

    def fit(self, capacity_per_s: float) -> None:
        """A calm load with one burst of overload, which is where set-ups differ."""
        if self.is_fitted:
            stretch = min(max(1.0, _ENOUGH_PER_S / capacity_per_s), _MOST_STRETCH)
            phases = [
                _phase(stretch * span_s, share * capacity_per_s, scored) for span_s, share, scored in _BURST
            ]
            _write_scenario(Path(self.scenario), phases)


def steady_load(like: Load, rate_per_s: float, span_s: float, folder: Path) -> Load:
    """Poisson arrivals at one rate, drawn from the scored requests of `like`."""
    phases = [_phase(span_s * _STEP_WARM_UP_SHARE, rate_per_s, False), _phase(span_s, rate_per_s, True)]
    scenario, trace = folder / "step.yaml", folder / "requests.csv"
    _write_scenario(scenario, [phase | {"clips": "trace"} for phase in phases], like.read().policy)
    with trace.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["offset_s", "audio_s", "task", "language", "tenant", "class", "model"])
        for at_s, audio_s, given, *_ in like.scored_arrivals():
            attributes = (given.task, given.language, given.tenant, given.request_class, given.model)
            writer.writerow([f"{at_s:.6f}", f"{audio_s:.6f}", *attributes])
    return Load(str(scenario), like.seed, arrivals=trace, audio=like.audio)


def _phase(span_s: float, rate_per_s: float, scored: bool) -> dict[str, Any]:
    return {"for": f"{span_s:.1f}s", "rate": _rounded(rate_per_s), "scored": scored}


def _write_scenario(path: Path, phases: list[dict[str, Any]], policy: Policy | None = None) -> None:
    document = {"version": 1, "policy": policy_document(policy) if policy else {}, "load": phases}
    path.write_text(yaml.safe_dump(document), "utf-8")


@dataclass(frozen=True, slots=True)
class Step:
    rate_per_s: float
    requests: int
    p50_s: float
    p95_s: float
    broken: list[str]  # objectives
    kept_up: bool
    generator_kept_up: bool

    @property
    def passed(self) -> bool:
        return self.kept_up and not self.broken

    @property
    def verdict(self) -> str:
        faults = [f"broken: {', '.join(self.broken)}"] if self.broken else []
        faults += [] if self.kept_up else ["the backlog grows"]
        return "; ".join(faults) or "holds"


@dataclass(slots=True)
class RateSearch:
    """The answer lies between `highest_per_s` and `fails_at_per_s`. Either is None until a step finds it."""

    label: str
    step_s: float
    steps: list[Step] = field(default_factory=list)
    highest_per_s: float | None = None
    fails_at_per_s: float | None = None

    def next_rate(self, first_per_s: float) -> float | None:
        low, high = self.highest_per_s, self.fails_at_per_s
        if len(self.steps) >= _MOST_STEPS:
            return None
        if low and high:
            return _rounded(math.sqrt(low * high)) if high / low > _PRECISION else None
        return _rounded(low * _STRIDE if low else high / _STRIDE if high else first_per_s)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if step.passed:
            self.highest_per_s = step.rate_per_s
        else:
            self.fails_at_per_s = step.rate_per_s


def kept_up(stays: Sequence[tuple[float, float]], first_s: float) -> bool:
    """Whether the backlog stayed level. In a short step, objectives can hold at a rate that cannot last.

    It compares the mean number of open requests over the first and the last third of the time from `first_s`
    to the last arrival.
    """
    last_s = max(start for start, _ in stays)
    third_s = (last_s - first_s) / 3
    if not third_s:
        return True

    def mean_open(from_s: float) -> float:
        return (
            sum(max(0.0, min(end, from_s + third_s) - max(start, from_s)) for start, end in stays) / third_s
        )

    # From the middle of one third to that of the other.
    arrivals_between = sum(start >= first_s for start, _ in stays) * 2 / 3
    allowed = max(_CHANCE_GROWTH_REQUESTS, _ALLOWED_GROWTH_SHARE * arrivals_between)
    return mean_open(last_s - third_s) - mean_open(first_s) <= allowed


def _rounded(rate_per_s: float) -> float:
    return float(f"{rate_per_s:.3g}")
