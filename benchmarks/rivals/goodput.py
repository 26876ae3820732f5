"""Goodput: the highest load at which every objective holds.

A scenario's rates are all scaled by one factor, and the highest that holds is found by bisection. Each rival
gets the settings that carry most on the tuning seeds.
"""

import itertools
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from benchmarks.results import FIRST_SEED, Figure, Measurement
from benchmarks.rivals.model import Knobs, Load, simulate
from benchmarks.rivals.tuning import FINE, LIMITS
from controller.capacity.scenario import Scenario, draw_workload, load_scenario
from controller.capacity.simulate import ADAPTIVE, DIRECT, run_trial, spread
from controller.core.request import Request

SCENARIOS = ("assistant", "files", "drift")
RIVALS = {"No daemon": DIRECT, "Priority levels": "priority", "HAProxy": "haproxy"}
TUNING_SEEDS = range(2)
LEAST_FACTOR, MOST_FACTOR = 1 / 16, 4.0


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--step", type=float, default=1.02, help="the ratio to which the rate is found")


@cache
def scaled(name: str, factor: float) -> Scenario:
    scenario = load_scenario(name)
    phases = (phase.model_copy(update={"rate": factor * phase.rate}) for phase in scenario.phases)
    return replace(scenario, phases=tuple(phases))


@cache
def load_of(name: str, factor: float, seed: int) -> Load:
    workload = draw_workload(scaled(name, factor), seed)
    return Load(seed, workload, [arrival.audio_s for arrival in workload.arrivals])


def holds(name: str, setup: str, knobs: Knobs | None, seeds: Iterable[int], factor: float) -> bool:
    scenario = scaled(name, factor)

    def run(seed: int) -> Sequence[Request]:
        if knobs is None:
            return run_trial(scenario, setup, seed).requests
        return simulate(scenario.engine, load_of(name, factor, seed), knobs, by_window=setup == "priority")

    requests = [request for seed in seeds for request in run(seed)]
    return all(objective.attainment(requests).holds for objective in scenario.settings.objectives)


def highest(holds_at: Callable[[float], bool], least: float, step: float) -> float:
    """0 if not even the least factor holds."""
    if not holds_at(least):
        return 0.0
    most = MOST_FACTOR
    while most / least > step:
        middle = math.sqrt(least * most)
        least, most = (middle, most) if holds_at(middle) else (least, middle)
    return least


def settings_of(rival: str) -> Iterator[Knobs]:
    classes = [(3,), (5,), (30,), (5, 12, 15), (3, 30, 120), FINE]
    apart = [(math.inf, 0), *([(31, 1), (121, 1), (121, 4)] if rival == "haproxy" else [])]
    for limit, bounds_s, section in itertools.product(LIMITS, classes, apart):
        yield Knobs(limit, bounds_s, *section)


def goodput_per_s(name: str, setup: str, seeds: range, step: float) -> float:
    best, best_factor = None, 0.0
    for knobs in settings_of(setup) if setup not in (ADAPTIVE, DIRECT) else ():
        least = max(LEAST_FACTOR, step * best_factor)
        factor = highest(partial(holds, name, setup, knobs, TUNING_SEEDS), least, step)
        if best is None or factor > best_factor:
            best, best_factor = knobs, factor
    factor = highest(partial(holds, name, setup, best, seeds), LEAST_FACTOR, step)
    phases = load_scenario(name).phases
    mean_per_s = sum(each.rate * each.duration_s for each in phases) / sum(each.duration_s for each in phases)
    print(f"{name}, {setup}: {factor:.2f} times its rates, with {best or 'nothing to set'}"[:160], flush=True)
    return factor * mean_per_s


def measure(options: Namespace) -> Measurement:
    seeds, setups = range(FIRST_SEED, FIRST_SEED + options.seeds), (ADAPTIVE, *RIVALS.values())
    calls = [(name, setup, seeds, options.step) for name in options.scenarios for setup in setups]
    found, figures = iter(list(spread(goodput_per_s, calls))), []
    for name in options.scenarios:
        figures.append(
            Figure(f"`{name}`", next(found), "/s", {label: next(found) for label in RIVALS}, "higher")
        )
    return Measurement(
        f"This is the highest mean rate of requests at which every SLO holds, over {options.seeds} seeds of "
        "a [shipped scenario](../scenarios) whose rates are scaled together. It is 0 if none does.",
        figures,
    )
