"""How many replicas hold the objectives on a trace, with shortcue and without, and how far to trust that."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from controller.capacity.engine_fit import LEAST_WINDOWS, TracedEngine, fit_engine
from controller.capacity.replay import Replay, observed
from controller.capacity.scenario import MOST_REPLICAS, load_engine
from controller.capacity.summary import Result, objectives_json, uncovered
from controller.core.request import REFUSALS, WINDOW_AUDIO_S
from controller.core.settings import Settings
from controller.core.slo import Objective
from controller.policy.document import ready_files
from controller.policy.problems import unusable
from controller.simulation.engines import EngineModel, SlotsModel
from controller.traces import reshaping
from controller.traces.format import Table, Traffic, ended_as
from controller.traces.reading import Columns

RESULTS_VERSION = 2

_LEAST_SAMPLE = 100  # requests
_POOR_FIT = 0.2
_FEW_REFUSED = 0.01
_LEAST_MISSES_ALLOWED = 3  # with fewer, chance decides an objective


@dataclass(frozen=True, slots=True)
class Search:
    needed: int | None  # None: not even the most that were tried
    tried: dict[int, Result]

    def as_json(self) -> dict[str, object]:
        return {
            "replicas": self.needed,
            "replicas_with_one_down": self.needed and self.needed + 1,
            "tried": [summary_json(replicas, result) for replicas, result in self.tried.items()],
        }


def summary_json(replicas: int, result: Result) -> dict[str, object]:
    return {
        "replicas": replicas,
        **result.figures,
        "objectives": objectives_json(result.objectives, result.runs),
    }


@dataclass(frozen=True, slots=True)
class Need:
    """What one amount of traffic needs. The counts leave out objectives that no count can meet."""

    growth: float
    least: int  # fewer would fall ever further behind, though the sample may be too short to show it
    with_shortcue: Search
    round_robin: Search

    @property
    def objectives(self) -> list[Objective]:
        """Those that cover any request."""
        result = next(iter(self.with_shortcue.tried.values()))
        return [each.objective for each in result.objectives if each.requests]


@dataclass(frozen=True, slots=True)
class CapacityPlan:
    name: str
    columns: Columns
    requests: int
    span_s: float
    audio_s: float
    simulated_requests: int
    engine: EngineModel
    engine_source: str
    recorded_replicas: int
    recorded: Result | None  # None: the daemon did not record it
    needs: list[Need]  # none if no objective can be met
    hopeless: dict[str, str]  # why, by objective
    cautions: list[str]

    @property
    def is_feasible(self) -> bool:
        """Whether some count meets every objective."""
        return bool(self.needs) and not self.hopeless and all(it.with_shortcue.needed for it in self.needs)

    def as_json(self) -> dict[str, object]:
        return {
            "version": RESULTS_VERSION,
            "trace": {
                name: getattr(self, name) for name in ("requests", "span_s", "audio_s", "simulated_requests")
            },
            "columns": self.columns.used,
            "rows": self.columns.rows.as_json(),
            "modelled_engine": {"source": self.engine_source, **asdict(self.engine)},
            "recorded": self.recorded and summary_json(self.recorded_replicas, self.recorded),
            "needs": [
                {
                    "growth": need.growth,
                    "with_shortcue": need.with_shortcue.as_json(),
                    "round_robin": need.round_robin.as_json(),
                }
                for need in self.needs
            ],
            "cannot_be_met": self.hopeless,
            "cautions": self.cautions,
        }


def make_plan(
    path: Path,
    traffic: Traffic,
    settings: Settings,
    engine_name: str | None,
    growth: float,
    most_windows: int,
    progress: Callable[[str], None],
    columns: Columns,
) -> CapacityPlan:
    """For one model's traffic, from the trace at `path`. Raise PolicyError if it cannot be used."""
    requests, cautions = plannable(path, traffic.requests, most_windows)
    if engine_name is None:
        progress("Fitting the engine")
        fitted = fitted_engine(path, traffic)
        engine, source = fitted.model, f"fitted to the trace, {fitted.error:.0%} off"
        cautions += _doubts_about(fitted)
        if len(models := sorted(set(traffic.windows["model"]) - {""})) > 1:
            cautions.append(
                f"One engine was fitted to the windows of {' and '.join(map(repr, models))}. If those are "
                "different models, give --policy a file that lists them."
            )
    else:
        engine, source = load_engine(engine_name), Path(engine_name).stem

    replay = Replay.of(requests, settings, engine)
    alone = replay.alone()
    hopeless = dict(_hopeless(replay, alone))
    recorded = observed(requests, settings.objectives) if len(traffic.windows) else None
    needs = []
    if any(each.requests and each.holds for each in alone.objectives):
        rate = reshaping.sustained_rate(traffic.requests, requests, settings.objectives)
        also = [traffic.replicas] if recorded else []
        needs.append(_find_need(replay, 1.0, hopeless, also, rate, progress))
        if growth > 1:
            more = Replay.of(reshaping.grown(requests, growth), settings, engine)
            needs.append(_find_need(more, growth, hopeless, [], rate, progress))
    return CapacityPlan(
        name=path.resolve().name,
        columns=columns,
        requests=len(traffic.requests),
        span_s=float(np.ptp(traffic.requests["at_s"])),
        audio_s=float(traffic.requests["audio_s"].sum()),
        simulated_requests=len(requests),
        engine=engine,
        engine_source=source,
        recorded_replicas=traffic.replicas,
        recorded=recorded,
        needs=needs,
        hopeless=hopeless,
        cautions=[
            *_about_counts(needs, hopeless),
            *cautions,
            *uncovered(alone.objectives, columns),
            *_thinly_covered(alone),
        ],
    )


def _find_need(
    replay: Replay,
    growth: float,
    hopeless: Collection[str],
    also: Collection[int],
    sustained_rate: float,
    progress: Callable[[str], None],
) -> Need:
    """`also` are counts to try whatever the search needs. `sustained_rate` is in replays a second."""
    busy_s = replay.busy_s()
    span_s = replay.arrivals[-1].at_s + replay.settings.loosest_within_s
    least = max(1, math.ceil(busy_s * sustained_rate))
    keeps_up = min(max(least, math.ceil(busy_s / span_s)), MOST_REPLICAS)

    def search(name: str, run: Callable[[int], Result], guess: int, most: int) -> Search:
        tried: dict[int, Result] = {}

        def holds_with(replicas: int) -> bool:
            if replicas not in tried:
                progress(f"Simulating {name}: traffic x {growth:g}, replicas {replicas}")
                tried[replicas] = run(replicas)
            return not missed_objectives(tried[replicas], hopeless)

        needed = fewest(holds_with, least, guess, most)
        for replicas in also if tried else [*also, most]:
            holds_with(replicas)
        return Search(needed, dict(sorted(tried.items())))

    without = search("without shortcue", replay.round_robin, keeps_up, MOST_REPLICAS)
    # Runs without are cheap, and runs in deep overload are dear, so start between the two bounds.
    guess = (keeps_up + (without.needed or keeps_up)) // 2
    # Far past the count that holds without it, what fails is the policy, and more replicas will not help.
    most = min(4 * (without.needed or MOST_REPLICAS) + 4, MOST_REPLICAS)
    with_shortcue = search("with shortcue", replay.with_shortcue, guess, most)
    for replicas in with_shortcue.tried.keys() - without.tried.keys():
        without.tried[replicas] = replay.round_robin(replicas)
    return Need(growth, least, with_shortcue, replace(without, tried=dict(sorted(without.tried.items()))))


def missed_objectives(result: Result, hopeless: Collection[str]) -> list[str]:
    missed = (each.objective.name for each in result.objectives if not each.holds)
    return [name for name in missed if name not in hopeless]


def fewest(holds_with: Callable[[int], bool], least: int, guess: int, most: int) -> int | None:
    """Step away from the guess by ever longer strides until the answer changes, and then bisect."""
    too_few, enough = least - 1, most + 1
    replicas, stride = guess, max(1, guess // 8)
    while enough - too_few > 1:
        if holds_with(replicas):
            enough, replicas = replicas, replicas - stride
        else:
            too_few, replicas = replicas, min(replicas + stride, most)
        stride *= 2
        if not too_few < replicas < enough:
            replicas = (too_few + enough) // 2
    return enough if enough <= most else None


def plannable(path: Path, requests: Table, most_windows: int) -> tuple[Table, list[str]]:
    if np.isnan(requests["audio_s"]).any():
        fix = "add a column such as audio_s, or name yours with --columns audio=NAME"
        raise unusable(path, f"does not say how long each recording is; {fix}")
    if len(requests) > 1 and not np.ptp(requests["at_s"]):
        raise unusable(path, "all its requests arrive at one moment; was the time of day lost in saving it?")
    cautions = []
    refused = sum(ended_as(requests, outcome) for outcome in REFUSALS)
    if (share := float(np.mean(refused))) > _FEW_REFUSED:
        cautions.append(
            f"{share:.0%} of the trace's requests were refused. They are replayed, and so is each retry, "
            "so the counts may be too high."
        )
    most = max(_LEAST_SAMPLE, round(most_windows / np.ceil(requests["audio_s"] / WINDOW_AUDIO_S).mean()))
    if len(requests) > most:
        requests = reshaping.busiest(requests, most)
        cautions.append(
            f"The figures are for the {len(requests):,} requests around the trace's peaks (--sample)."
        )
    return requests, cautions


def fitted_engine(path: Path, traffic: Traffic) -> TracedEngine:
    windows = traffic.windows
    if not len(windows):
        cause = "says nothing of the engine's speed, which only a trace recorded by the daemon does"
    elif len(windows) < LEAST_WINDOWS:
        cause = f"has {len(windows)} windows, and fitting the engine needs {LEAST_WINDOWS}"
    elif not (np.diff(windows["at_s"]).round(4) % 1).any():
        cause = "its times were rounded to whole seconds in saving it, so the engine cannot be fitted"
    else:
        return fit_engine(windows)
    ready = ", ".join(ready_files("scenarios/engines"))
    raise unusable(path, f"{cause}; give --engine a file from `shortcue calibrate`, or one of {ready}")


def _doubts_about(fitted: TracedEngine) -> Iterator[str]:
    if fitted.error > _POOR_FIT:
        yield (
            f"The engine model is {fitted.error:.0%} off the recorded latencies, so the counts are rough. "
            "Replicas that differ or serve other traffic too, or a daemon short of CPU, do that."
        )
    if not fitted.filled:
        beyond = (
            "no more is assumed, so fewer replicas may do"
            if isinstance(fitted.model, SlotsModel)
            else "its speed beyond that is extrapolated"
        )
        yield (
            f"The trace never filled a replica: one ran at most {fitted.peak_in_flight} windows at once, "
            f"and {beyond}. `shortcue calibrate` measures its capacity, for --engine."
        )


def _hopeless(replay: Replay, alone: Result) -> Iterator[tuple[str, str]]:
    for found in (each for each in alone.objectives if not each.holds):
        objective = found.objective
        covered = [each for each in replay.arrivals if objective.match.covers(each.attributes, each.audio_s)]
        typical_s = replace(replay, arrivals=covered).alone().p50_s
        yield (
            objective.name,
            f"even alone on an idle replica, only {found.on_time:.1%} of its requests are on time, and it "
            f"asks for {objective.percentile:g}%. Their median then takes {typical_s:.2f} s. "
            "Allow more time, or use a faster engine.",
        )


def _thinly_covered(result: Result) -> Iterator[str]:
    thin = []
    for each in result.objectives:
        name, requests = each.objective.name, round(each.requests / result.runs)
        if 0 < requests * each.objective.allowed_miss_share < _LEAST_MISSES_ALLOWED:
            thin.append(f"{name!r} covers {requests:,}")
    if thin:
        yield f"A longer trace would be surer. A few requests decide an objective here: {', '.join(thin)}."


def _about_counts(needs: Sequence[Need], hopeless: Collection[str]) -> Iterator[str]:
    for need in needs:
        if need.least > MOST_REPLICAS or 1 < need.least == need.with_shortcue.needed:
            yield (
                f"At {need.growth:g} times the traffic, fewer than {need.least} replicas cannot keep up with "
                "the trace's longer busy spells, whatever they do on the sample."
            )
        elif need.with_shortcue.needed is None:
            most, result = max(need.with_shortcue.tried.items())
            names = ", ".join(map(repr, missed_objectives(result, hopeless)))
            cause = (
                f"{result.refused:,.0f} requests are refused; see `queue` and `max_wait` in the policy"
                if result.refused
                else "it leaves almost no time beyond that of a request alone"
            )
            yield f"At {need.growth:g} times the traffic, {most} replicas still miss {names}: {cause}."
