"""The comparison in the simulator, on more seeds and loads than there is time for live."""

import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from benchmarks.results import FIRST_SEED, Figure, Measurement
from benchmarks.rivals.tuning import RIVALS, TUNED, Trials
from benchmarks.scheduling.simulation import simulate
from controller.capacity.scenario import load_scenario

BASELINES = {"Priority levels": "priority", "HAProxy": "haproxy wav"}
MISS_TARGETS = {"drift": ("HAProxy", 0.5), "files": ("Priority levels", 1.0)}
ROWS = (("missed", "miss_rate", 100, "%"), ("P99", "p99_s", 1, "s"), ("slowest", "max_s", 1, "s"))


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--scenarios", nargs="+", choices=TUNED, default=list(TUNED))
    parser.add_argument("--seeds", type=int, default=20, help="how many")


def figures_of(name: str, seeds: range) -> Iterator[Figure]:
    summaries = simulate(name, "adaptive", len(seeds))
    knobs = dict(zip(RIVALS, TUNED[name], strict=True))
    runs = {
        label: list(Trials(load_scenario(name), rival, seeds).summaries(knobs[rival]))
        for label, rival in BASELINES.items()
    }
    for what, key, scale, unit in ROWS:
        theirs = {"No daemon": scale * summaries["direct"][key]}
        theirs |= {label: scale * statistics.median(getattr(s, key) for s in runs[label]) for label in runs}
        rival, share = MISS_TARGETS[name]
        target = share * theirs[rival] if what == "missed" else None
        yield Figure(f"`{name}`, {what}", scale * summaries["adaptive"][key], unit, theirs, target=target)


def measure(options: Namespace) -> Measurement:
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    return Measurement(
        f"These are medians of {options.seeds} seeds, with WAV. `files` adds half-hour recordings.",
        [figure for name in options.scenarios for figure in figures_of(name, seeds)],
    )
