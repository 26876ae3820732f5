"""Simulations and capacity plans as pictures. Needs the `plot` extra."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from controller.capacity.plan import CapacityPlan, Need
from controller.capacity.simulate import Comparison, Trial
from controller.capacity.summary import latencies
from controller.capacity.tables import WITH, WITHOUT, count, traffic_name
from controller.core.request import Outcome
from controller.core.slo import Objective

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "direct": "#000000",
    "fcfs": "#999999",
    "sjf": "#E69F00",
    "hrrn": "#009E73",
    "deadline": "#56B4E9",
    "no-overflow": "#CC79A7",
    "adaptive": "#0072B2",
    WITHOUT: "#999999",
    WITH: "#0072B2",
}
_MOST_OBJECTIVES = 6
_BAR = 0.38
_LENGTH_GROUPS = 8
_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:g}")


def draw_comparison(comparison: Comparison, path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    panels = figure.subplot_mosaic([["share", "length"], ["time", "time"]])
    for setup, (trial, *_) in comparison.trials.items():
        _plot_latencies(panels["share"], panels["length"], trial, setup)
    setup, (trial, *_) = list(comparison.trials.items())[-1]
    _plot_timeline(panels["time"], trial, setup)

    panels["share"].set(xscale="log", xlabel="latency, s", ylabel="requests done by then")
    panels["share"].xaxis.set_major_formatter(_PLAIN_NUMBERS)
    panels["share"].yaxis.set_major_formatter(PercentFormatter(1))
    panels["share"].legend(frameon=False)
    panels["length"].set(xlabel="audio, s", ylabel="median latency, s", ylim=0)
    for axes in panels.values():
        axes.grid(alpha=0.2)
    if len(models := list(comparison.scenario.hostings)) > 1:
        panels["time"].set_title(f"{setup}, the queue of {models[0]}", parse_math=False)
    _save(figure, f"{comparison.scenario.title}, seed {comparison.seeds[0]}", path)


def _save(figure: Figure, title: str, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)


def _plot_latencies(by_share: Axes, by_length: Axes, trial: Trial, setup: str) -> None:
    style = {"color": COLOURS[setup], "linewidth": 2.4 if setup == "adaptive" else 1.4}
    done = sorted((r for r in trial.requests if r.outcome is Outcome.COMPLETED), key=lambda r: r.audio_s)
    if not done:
        return
    latencies_s = np.array(latencies(done))
    shares = np.arange(1, len(done) + 1) / len(trial.requests)  # refused ones keep the curve below 100%
    by_share.plot(np.sort(latencies_s), shares, label=setup, **style)  # type: ignore[arg-type]
    pairs = np.column_stack(([request.audio_s for request in done], latencies_s))
    medians = np.array([np.median(g, axis=0) for g in np.array_split(pairs, min(_LENGTH_GROUPS, len(done)))])
    by_length.plot(*medians.T, marker=".", **style)  # type: ignore[arg-type]


def _plot_timeline(axes: Axes, trial: Trial, setup: str) -> None:
    times_s, queued, in_flight, limits, _ = zip(*trial.timeline, strict=True)
    axes.plot(times_s, queued, "#D55E00", label="queued requests")
    axes.plot(times_s, in_flight, "#333333", lw=0.8, label="in flight")
    if setup != "direct":
        axes.plot(times_s, limits, "#CC79A7", label="in-flight limit")
        start_s, named = 0.0, set()
        for order, moments in itertools.groupby(trial.timeline, key=lambda moment: moment.order):
            end_s = list(moments)[-1].at_s
            label = None if order in named else f"order: {order}"
            axes.axvspan(start_s, end_s, color=COLOURS[order], alpha=0.15, linewidth=0, label=label)
            start_s = end_s
            named.add(order)
    axes.set(title=setup, xlabel="time, s", xlim=(0, times_s[-1]), ylim=0)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def draw_plan(plan: CapacityPlan, path: Path) -> None:
    """The counts, above each objective's attainment by the number of replicas."""
    objectives = plan.needs[0].objectives[:_MOST_OBJECTIVES]
    figure = Figure(figsize=(10, 3.2 + 2.3 * len(objectives)), layout="constrained")
    heights = [1.3] + [1] * len(objectives)
    grid = figure.add_gridspec(len(heights), len(plan.needs), height_ratios=heights)
    _plot_counts(figure.add_subplot(grid[0, :]), plan)
    for row, objective in enumerate(objectives, 1):
        for column, need in enumerate(plan.needs):
            _plot_attainment(figure.add_subplot(grid[row, column]), need, objective)
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    which = "the objectives that can be met" if plan.hopeless else "the objectives"
    _save(figure, f"{plan.name}: replicas that hold {which}, on a modelled engine", path)


def _plot_counts(axes: Axes, plan: CapacityPlan) -> None:
    cases = [(need, spare) for need in plan.needs for spare in (0, 1)]
    rows = np.arange(len(cases))
    for name, offset in ((WITH, -_BAR / 2), (WITHOUT, _BAR / 2)):
        found = [(need.with_shortcue if name == WITH else need.round_robin, spare) for need, spare in cases]
        widths = [search.needed + spare if search.needed else 0 for search, spare in found]
        bars = axes.barh(rows + offset, widths, _BAR, color=COLOURS[name], label=name)
        axes.bar_label(bars, [count(*each) for each in found], padding=3)
    axes.set_yticks(rows, ["with one down" if spare else traffic_name(need.growth) for need, spare in cases])
    axes.invert_yaxis()
    axes.set_xlabel("replicas")
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def _plot_attainment(axes: Axes, need: Need, objective: Objective) -> None:
    for name, search in ((WITHOUT, need.round_robin), (WITH, need.with_shortcue)):
        found = (each for result in search.tried.values() for each in result.objectives)
        shares = [each.on_time or 0 for each in found if each.objective == objective]
        axes.plot(list(search.tried), shares, "o-", color=COLOURS[name])
    axes.axhline(objective.percentile / 100, color="#D55E00", linestyle="--", linewidth=1)
    title = f"{objective.name} (needs {objective.percentile:g}%), {traffic_name(need.growth)}"
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.set(xlabel="replicas", ylabel="on time")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.2)
