"""A capacity plan as a picture. Needs the `plot` extra."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from controller.experiments.capacity import Need
from controller.experiments.charts import COLOURS
from controller.experiments.plan_report import WITH, WITHOUT, count, traffic_name
from controller.experiments.planning import CapacityPlan

_COLOURS = {WITH: COLOURS["adaptive"], WITHOUT: COLOURS["fcfs"]}
_MOST_OBJECTIVES = 6
_BAR = 0.38


def draw_plan(plan: CapacityPlan, path: Path) -> None:
    """The counts, above each objective's attainment by the number of replicas."""
    objectives = next(iter(plan.needs[0].with_shortcue.tried.values())).objectives
    places = [place for place, each in enumerate(objectives) if each.requests][:_MOST_OBJECTIVES]
    figure = Figure(figsize=(10, 3.2 + 2.3 * len(places)), layout="constrained")
    grid = figure.add_gridspec(1 + len(places), len(plan.needs), height_ratios=[1.3] + [1] * len(places))
    _plot_counts(figure.add_subplot(grid[0, :]), plan)
    for row, place in enumerate(places, 1):
        for column, need in enumerate(plan.needs):
            _plot_attainment(figure.add_subplot(grid[row, column]), need, place)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    which = "the objectives that can be met" if plan.hopeless else "the objectives"
    figure.suptitle(f"{plan.name}: replicas that hold {which}, on a modelled engine", parse_math=False)
    figure.savefig(path, dpi=110)


def _plot_counts(axes: Axes, plan: CapacityPlan) -> None:
    cases = [(need, spare) for need in plan.needs for spare in (0, 1)]
    for name, offset in ((WITH, -_BAR / 2), (WITHOUT, _BAR / 2)):
        found = [(need.with_shortcue if name == WITH else need.round_robin, spare) for need, spare in cases]
        widths = [search.needed + spare if search.needed else 0 for search, spare in found]
        bars = axes.barh(
            [row + offset for row in range(len(cases))], widths, _BAR, color=_COLOURS[name], label=name
        )
        axes.bar_label(bars, [count(*each) for each in found], padding=3)
    axes.set_yticks(
        range(len(cases)), ["with one down" if spare else traffic_name(need) for need, spare in cases]
    )
    axes.invert_yaxis()
    axes.set_xlabel("replicas")
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def _plot_attainment(axes: Axes, need: Need, place: int) -> None:
    for name, search in ((WITHOUT, need.round_robin), (WITH, need.with_shortcue)):
        found = [result.objectives[place] for result in search.tried.values()]
        axes.plot(list(search.tried), [each.attainment or 0 for each in found], "o-", color=_COLOURS[name])
    objective = found[0]
    axes.axhline(objective.percentile / 100, color="#D55E00", linestyle="--", linewidth=1)
    title = f"{objective.name} (needs {objective.percentile:g}%), {traffic_name(need)}"
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.set(xlabel="replicas", ylabel="on time")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.2)
