"""The adaptive order on the shipped scenarios, against no daemon and against the best fixed order."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import ROOT, Figure, Measurement
from benchmarks.scheduling.simulation import simulate

FIXED_ORDERS = ("fcfs", "sjf", "hrrn")
SCENARIOS = ("bursty", "languages", "starvation", "switching", "calm")
# As multiples of the miss rate with no daemon, and under the best fixed order. Both must hold.
MISS_TARGETS = {"bursty": (0.25, 0.55), "languages": (0.15, 0.8)}
PERIODS_GAINED = 15  # percentage points, in `switching`
CALM_SLOWDOWN = 1.05


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument(
        "--trace",
        type=Path,
        default=ROOT.parent / "shared/data/arrivals/azure_llm_2023_code.csv",
        help="the arrivals for bursty; scenarios/bursty.yaml says where they are published",
    )


def figures_of(scenario: str, summaries: dict[str, dict[str, float]]) -> Iterator[Figure]:
    def compared(key: str, scale: float = 1, best=min) -> tuple[float, dict[str, float]]:
        fixed = best(summaries[order][key] for order in FIXED_ORDERS)
        theirs = {"No daemon": scale * summaries["direct"][key], "Best fixed order": scale * fixed}
        return scale * summaries["adaptive"][key], theirs

    if scenario == "switching":  # its objective for the median lets half of the requests miss
        ours, theirs = compared("periods_held", 100, max)
        target = theirs["Best fixed order"] + PERIODS_GAINED
        yield Figure("`switching`, 30 s periods within SLO", ours, "%", theirs, "higher", target)
    elif scenario != "calm":
        ours, theirs = compared("miss_rate", 100)
        bounds = [a * b for a, b in zip(MISS_TARGETS.get(scenario, ()), theirs.values(), strict=False)]
        yield Figure(f"`{scenario}`, missed", ours, "%", theirs, target=min(bounds, default=None))
    if scenario in ("starvation", "calm"):
        ours, theirs = compared("p99_s")
        target = CALM_SLOWDOWN * theirs["No daemon"] if scenario == "calm" else None
        yield Figure(f"`{scenario}`, P99", ours, "s", theirs, target=target)


def measure(options: Namespace) -> Measurement:
    if "bursty" in options.scenarios and not options.trace.is_file():
        raise SystemExit(f"{options.trace} does not exist; see --help.")
    figures, orders = [], ",".join([*FIXED_ORDERS, "adaptive"])
    for scenario in options.scenarios:
        flags = [f"--arrivals={options.trace}"] if scenario == "bursty" else []
        figures += figures_of(scenario, simulate(scenario, orders, options.seeds, *flags))
    return Measurement(
        f"These are medians of {options.seeds} seeds of the [shipped scenarios](../scenarios). `bursty` "
        "replays Azure's LLM inference trace (Patel et al., ISCA 2024).",
        figures,
    )
