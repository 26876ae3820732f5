"""Generated cases: engines, mixes of lengths, loads and policies that nobody chose by hand.

Seeds below FIRST_SEED were used for tuning, and the results come from those after it.
"""

import math
import random
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.capacity.calibration_fit import knee
from controller.capacity.scenario import DURATIONS_S, Extra, Phase, Scenario
from controller.capacity.simulate import ADAPTIVE, DIRECT, run_trial, spread
from controller.capacity.summary import Summary
from controller.core.cost.kappa import DEFAULT_KAPPA
from controller.core.orders import OrderName
from controller.core.request import WINDOW_AUDIO_S
from controller.core.settings import Settings
from controller.core.slo import Match, Objective
from controller.policy import Policy
from controller.simulation.driver import reply_times
from controller.simulation.engines import BatchingModel, EngineModel, SlotsModel

KNEE_SHARES = (0.35, 0.6, 1.0, 1.4)  # the hand-set limits that are tried
ALLOWED_RATIO, ALLOWED_POINTS = 1.15, 0.5  # over the best hand-set choice's misses
KEPT_SHARE = 0.98  # of the throughput with no daemon
# The share of capacity, and the number of requests, in each phase after the warm-up.
LOADS = {
    "steady": ((0.85, 600),),
    "burst": ((0.5, 100), (1.4, 350), (0.5, 150)),
    "bursts": ((0.4, 60), (1.8, 140), (0.4, 100), (1.8, 140), (0.4, 100)),
    "overload": ((1.25, 700),),
}


class Result(NamedTuple):
    load: str
    adaptive: Summary
    direct: Summary
    hand_set: Summary
    hand_set_at_full_throughput: Summary


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--cases", type=int, default=200, help="how many")
    parser.add_argument("--first", type=int, default=FIRST_SEED, help="the first seed")


def _between(rng: random.Random, least: float, most: float) -> float:
    return math.exp(rng.uniform(math.log(least), math.log(most)))


def draw_engine(rng: random.Random) -> EngineModel:
    kind = rng.choice(["slots", "batching", "current"])
    if kind == "current":  # about 30 to 120 clips a second, with batched encoders and knees of 32 or more
        start_s = _between(rng, 0.004, 0.015)
        times_s = _between(rng, 0.003, 0.008), start_s / 22 * rng.uniform(0.5, 1.5), start_s
        return BatchingModel(
            *times_s, max_batch=rng.choice([64, 128, 256]), max_starts=rng.choice([4, 8, 16])
        )
    if kind == "slots":
        return SlotsModel(rng.choice([1, 2, 3, 4, 8]), _between(rng, 0.08, 0.5), _between(rng, 0.003, 0.012))
    times_s = _between(rng, 0.0015, 0.012), _between(rng, 0.00005, 0.0006), _between(rng, 0.005, 0.05)
    return BatchingModel(*times_s, max_batch=rng.choice([16, 32, 64, 256]))


def draw_lengths_s(rng: random.Random) -> list[float]:
    commands = [rng.uniform(1, 3) for _ in range(200)]
    dictation = [min(120.0, rng.lognormvariate(math.log(6), 1.17)) for _ in range(200)]
    return rng.choice(
        [rng.sample(DURATIONS_S, 200), dictation, commands + dictation, 3 * commands + dictation]
    )


def window_tokens(audio_s: float) -> list[int]:
    windows = math.ceil(audio_s / WINDOW_AUDIO_S)
    return [max(1, round(DEFAULT_KAPPA * audio_s / windows))] * windows


def seconds_to_serve(engine: EngineModel, lengths_s: list[float]) -> float:
    tokens = [each for audio_s in lengths_s for each in window_tokens(audio_s)]
    return max(
        reply_times(engine, [0.0] * len(tokens), tokens, [WINDOW_AUDIO_S] * len(tokens), random.Random(0))
    )


def draw_case(seed: int) -> tuple[str, Scenario]:
    rng = random.Random(f"case {seed}")
    engine, lengths_s, load = draw_engine(rng), draw_lengths_s(rng), rng.choice(list(LOADS))
    capacity_per_s = 1500 / seconds_to_serve(engine, rng.choices(lengths_s, k=1500))
    command_s = rng.uniform(3, 10) * seconds_to_serve(engine, [5.0])
    loose_s = max(4 * command_s, rng.uniform(60, 200) / capacity_per_s)
    objectives = [
        Objective("commands", 95, command_s, match=Match(max_audio_s=5)),
        Objective("rest", 99, loose_s, loose_s / 100, Match(max_audio_s=120)),
    ]
    if rng.random() < 0.4:
        objectives.append(Objective("clips", 90, (command_s + loose_s) / 2, match=Match(max_audio_s=15)))
    besides: tuple[Extra, ...] = ()
    if rng.random() < 0.4:
        objectives.append(Objective("recordings", 99, 6 * 3600, match=Match(min_audio_s=121)))
        besides = (Extra(audio=600, count=rng.randint(2, 6)),)
    phases = [Phase(requests=300, rate=capacity_per_s, scored=False)]
    phases.append(Phase.model_validate({"for": 3 * loose_s, "rate": 0, "scored": False}))
    phases += [Phase(requests=count, rate=share * capacity_per_s) for share, count in LOADS[load]]
    settings = Settings(tuple(objectives), max_wait_s=max(120.0, 12 * loose_s))
    name = f"case {seed}"
    return load, Scenario(
        name, name, engine, Policy(version=1), settings, tuple(phases), besides, lengths_s, {}
    )


def run_case(seed: int) -> Result:
    load, case = draw_case(seed)
    tokens = [each for audio_s in case.durations_s for each in window_tokens(audio_s)]
    full = knee(case.engine, tokens[:100])
    hand_set = [
        run_trial(replace(case, settings=replace(case.settings, in_flight=limit)), order, seed).summary
        for limit in {max(1, round(share * full)) for share in KNEE_SHARES} | {full + 1}
        for order in OrderName
    ]
    adaptive, direct = (run_trial(case, setup, seed).summary for setup in (ADAPTIVE, DIRECT))
    at_full = [each for each in hand_set if each.throughput_per_s >= KEPT_SHARE * direct.throughput_per_s]
    best = partial(min, key=lambda summary: summary.miss_rate)
    return Result(load, adaptive, direct, best(hand_set), best([direct, *at_full]))


def is_near(summary: Summary, hand_set: Summary) -> bool:
    return summary.miss_rate <= ALLOWED_RATIO * hand_set.miss_rate + ALLOWED_POINTS / 100


def measure(options: Namespace) -> Measurement:
    seeds = range(options.first, options.first + options.cases)
    results = list(spread(run_case, [(seed,) for seed in seeds]))
    ours, direct, hand_set = (
        100 * fmean(getattr(each, setup).miss_rate for each in results) for setup in Result._fields[1:4]
    )
    near = 100 * fmean(is_near(each.adaptive, each.hand_set) for each in results)
    worse = sum(each.adaptive.miss_rate > each.direct.miss_rate for each in results)
    tails = [each.adaptive.p99_s / each.direct.p99_s for each in results]
    figures = [
        Figure("Missed, mean", ours, "%", {"No daemon": direct, "Best hand-set": hand_set}),
        Figure("Cases near the hand-set", near, "%", better="higher", target=95),
        Figure("Cases worse than no daemon", worse, target=0),
        Figure("P99 over no daemon's, median", median(tails)),
    ]
    if overloads := [each for each in results if each.load == "overload"]:
        kept = {
            setup: [
                100 * getattr(it, setup).throughput_per_s / it.direct.throughput_per_s for it in overloads
            ]
            for setup in ("adaptive", "hand_set")
        }
        for name, pick in (("median", median), ("least", min)):
            ours, theirs = pick(kept["adaptive"]), {"Best hand-set": pick(kept["hand_set"])}
            figures.append(
                Figure(f"Throughput kept in overload, {name}", ours, "%", theirs, "higher", 100 * KEPT_SHARE)
            )
        torn = [each for each in overloads if not is_near(each.hand_set_at_full_throughput, each.hand_set)]
        figures.append(Figure("Overloads where no hand-set meets both targets", len(torn)))
        if torn:
            ours, theirs = (
                100 * fmean(getattr(it, setup).miss_rate for it in torn)
                for setup in ("adaptive", "hand_set_at_full_throughput")
            )
            figures.append(Figure("Missed in those, mean", ours, "%", {"Best at 98%": theirs}))
    return Measurement(
        f"{options.cases} cases each draw an engine, lengths, a load and SLOs. The hand-set order and limit "
        f"are that case's best. *Near* is {ALLOWED_RATIO} times their misses, plus {ALLOWED_POINTS} points.",
        figures,
    )
