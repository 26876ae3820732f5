"""Overflow to a second engine of half the capacity, on the shipped `drift` and `calm`."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.capacity.scenario import Phase, Scenario, load_scenario
from controller.capacity.simulate import ADAPTIVE, DIRECT, NO_OVERFLOW, run_trial, spread
from controller.capacity.summary import Summary, summarise

BASELINES = {"No daemon": DIRECT, "No overflow": NO_OVERFLOW}
MOST_MISSED, MOST_MOVED = 0.5, 15  # per cent
# More than both engines can serve, while the second has two thirds of its capacity in requests of its own.
CROWDED = Phase.model_validate({"for": "60s", "rate": 36, "models": {"large": 30, "small": 6}})


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=5, help="how many")


def paired(name: str) -> Scenario:
    """A shipped load, on the models of the `overflow` scenario, which has the same objectives."""
    return replace(load_scenario("overflow"), phases=load_scenario(name).phases)


def summary_of(scenario: Scenario, setup: str, seed: int, model: str | None) -> Summary:
    """Of all the requests, or of those that ask for one model."""
    trial = run_trial(scenario, setup, seed)
    asking = [each for each in trial.requests if each.attributes.model == model]
    return summarise(asking, scenario.settings.objectives) if model else trial.summary


def measure(options: Namespace) -> Measurement:
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)

    def runs(scenario: Scenario, setup: str, model: str | None = None) -> list[Summary]:
        return list(spread(summary_of, [(scenario, setup, seed, model) for seed in seeds]))

    def worst(summaries: list[Summary], key: str, scale: float = 100) -> float:
        return scale * max(getattr(each, key) for each in summaries)

    drift, crowded = paired("drift"), replace(load_scenario("overflow"), phases=(CROWDED,))
    ours, theirs = runs(drift, ADAPTIVE), {label: runs(drift, setup) for label, setup in BASELINES.items()}
    missed = {label: worst(summaries, "miss_rate") for label, summaries in theirs.items()}
    p99_s = {label: worst(summaries, "p99_s", 1) for label, summaries in theirs.items()}
    best_direct_s = min(each.p99_s for each in theirs["No daemon"])
    own_missed = worst(runs(crowded, ADAPTIVE, "small"), "miss_rate")
    return Measurement(
        f"The second engine has half the capacity. Each figure is the worst of {options.seeds} seeds.",
        [
            Figure("`drift`, missed", worst(ours, "miss_rate"), "%", missed, target=MOST_MISSED),
            Figure("`drift`, P99", worst(ours, "p99_s", 1), "s", p99_s, target=best_direct_s),
            Figure("`drift`, moved", worst(ours, "overflowed"), "%", target=MOST_MOVED),
            Figure("`calm`, moved", worst(runs(paired("calm"), ADAPTIVE), "overflowed"), "%", target=0),
            Figure("Both overloaded: the second's own missed", own_missed, "%", target=0),
        ],
    )
