"""Voice commands beside recordings that are due in hours, on a daemon that has never met its engine."""

import random
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import accumulate, takewhile
from statistics import fmean

from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.capacity.scenario import load_scenario
from controller.capacity.simulate import ADAPTIVE, DIRECT, run_trial, spread
from controller.core.request import Attributes
from controller.core.settings import Settings
from controller.core.slo import Match, Objective
from controller.traces.format import RequestRow

COMMANDS = Objective("commands", 95, 0.8, match=Match(request_class="command"))
NIGHTLY = Objective("nightly", 99, 6 * 3600, match=Match(request_class="batch"))
CALL_S, COMMANDS_PER_S = 600.0, 2.0
MOST_SLOWDOWN = {"a100": 1.2, "current": 1.2, "wide": 1.2, "slots8": 1.5}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--engines", nargs="+", choices=MOST_SLOWDOWN, default=list(MOST_SLOWDOWN))
    parser.add_argument("--calls", type=int, default=40, help="how many recordings")
    parser.add_argument("--seeds", type=int, default=5, help="how many")


def run(engine: str, calls: int, setup: str, seed: int) -> tuple[float, float]:
    """The percentage of commands on time, and when the last recording ended."""
    rng = random.Random(seed)
    times_s = accumulate(iter(lambda: rng.expovariate(COMMANDS_PER_S), None))
    rows = [RequestRow(0.0, CALL_S, attributes=Attributes(request_class="batch"))] * calls + [
        RequestRow(at_s, rng.uniform(1, 3), attributes=Attributes(request_class="command"))
        for at_s in takewhile(lambda at_s: at_s < 2 * calls, times_s)
    ]
    scenario = replace(load_scenario("calm").on(engine), settings=Settings((COMMANDS, NIGHTLY)))
    trial = run_trial(scenario.replaying(rows), setup, seed)
    assert not trial.summary.refused
    ended_s = max(request.ended_s for request in trial.requests if request.audio_s == CALL_S)
    return 100 * (COMMANDS.attainment(trial.requests).on_time or 0), ended_s


def measure(options: Namespace) -> Measurement:
    figures, seeds = [], range(FIRST_SEED, FIRST_SEED + options.seeds)
    for engine in options.engines:
        (ours, ours_s), (direct, direct_s) = (
            map(fmean, zip(*spread(run, [(engine, options.calls, setup, it) for it in seeds]), strict=True))
            for setup in (ADAPTIVE, DIRECT)
        )
        most_s = MOST_SLOWDOWN[engine] * direct_s
        figures += [
            Figure(f"`{engine}`, commands on time", ours, "%", {"No daemon": direct}, "higher", target=97),
            Figure(f"`{engine}`, recordings done", ours_s, "s", {"No daemon": direct_s}, target=most_s),
        ]
    return Measurement(
        f"{options.calls} ten-minute recordings, due in 6 h, reach a cold daemon at once. Two commands a "
        f"second are due in 800 ms. Means of {options.seeds} seeds.",
        figures,
    )
