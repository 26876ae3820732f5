"""The burst of Makwana et al., arXiv:2603.11273, under their two orders and ours."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.capacity.scenario import Scenario, load_scenario
from controller.capacity.simulate import ADAPTIVE, DIRECT, run_trial, spread
from controller.capacity.summary import Summary, median_summary
from controller.core.slo import Objective

BASELINES = {"No daemon": DIRECT, "SJF": "sjf", "HRRN": "hrrn"}
# As multiples of the latency with no daemon: a little under SJF's median in the paper, and HRRN's P90.
TARGETS = {"P50": 0.25, "P90": 1.24, "P99": 2.5}
WORST_P90 = 1.6
FAR_TAIL = Objective("tail", 99, 14.0)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=20, help="how many")


def summary_of(scenario: Scenario, setup: str, seed: int) -> Summary:
    return run_trial(scenario, setup, seed).summary


def bursts(scenario: Scenario, seeds: range) -> tuple[list[Summary], dict[str, list[Summary]]]:
    """Ours, and each baseline's."""
    ours, *theirs = (
        list(spread(summary_of, [(scenario, setup, seed) for seed in seeds]))
        for setup in (ADAPTIVE, *BASELINES.values())
    )
    return ours, dict(zip(BASELINES, theirs, strict=True))


def share_held(summaries: list[Summary]) -> float:
    return 100 * sum(all(each.holds for each in summary.objectives) for summary in summaries) / len(summaries)


def measure(options: Namespace) -> Measurement:
    paper, seeds = load_scenario("paper"), range(FIRST_SEED, FIRST_SEED + options.seeds)
    far = replace(
        paper, settings=replace(paper.settings, objectives=(paper.settings.objectives[0], FAR_TAIL))
    )
    figures = []
    for scenario, tail, least_held in ((far, "P99", 90), (paper, "P90", None)):
        ours, theirs = bursts(scenario, seeds)
        held = {label: share_held(summaries) for label, summaries in theirs.items()}
        figures.append(
            Figure(f"Asked for {tail}: both hold", share_held(ours), "%", held, "higher", least_held)
        )
        for name in dict.fromkeys(("P50", tail, "P99")):
            key = f"{name.lower()}_s"
            medians = {label: getattr(median_summary(summaries), key) for label, summaries in theirs.items()}
            target_s = TARGETS[name] * medians["No daemon"]
            figures.append(Figure(name, getattr(median_summary(ours), key), "s", medians, target=target_s))
    worst = max(each.p90_s / direct.p90_s for each, direct in zip(ours, theirs["No daemon"], strict=True))
    return Measurement(
        "The load of [Makwana et al.](https://arxiv.org/abs/2603.11273), 20 s at 1.4 times capacity, meets a "
        "model of their A100. The SLOs are P50 within 1.2 s, and either P99 within 14 s or P90 within 9.5 s. "
        f"Latencies are medians of {options.seeds} bursts.",
        [*figures, Figure("Worst P90 over no daemon's", worst, target=WORST_P90)],
    )
