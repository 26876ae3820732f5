"""Simulations and capacity plans as tables in a terminal."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from controller.capacity.engine_fit import describe
from controller.capacity.model_mix import Mix, ModelsPlan
from controller.capacity.plan import CapacityPlan, Need, Search
from controller.capacity.summary import Result, Summary
from controller.core.slo import Attainment, Objective

WITH, WITHOUT = "with shortcue", "round-robin"
_TABLE_WIDTH, _TEXT_WIDTH = 200, 100


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are plain text, and are never cut to fit: a wrapped line loses no figure."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for place, name in enumerate(header):
        table.add_column(Text(name), justify="right" if place else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=_TABLE_WIDTH)
    console.print(Text(title, style="bold"), table, "", sep="\n")


def print_summaries(title: str, summaries: Mapping[str, Summary], *, may_overflow: bool = False) -> None:
    """Percentages beside a time are changes from the first row."""
    first = next(iter(summaries.values()))
    is_judged = any(each.requests for each in first.objectives)
    header = ("", "P50 s", "P90 s", "P99 s", "max s", "first\ntoken s", "done\n/s", "missed", "periods\nheld")
    rows = [
        (
            setup,
            *(
                seconds(value_s) + ("" if summary is first else f" {change(value_s, first_s):>5}")
                for value_s, first_s in ((summary.p50_s, first.p50_s), (summary.p90_s, first.p90_s))
            ),
            *map(seconds, (summary.p99_s, summary.max_s, summary.first_token_p50_s)),
            f"{summary.throughput_per_s:.2f}",
            *((f"{summary.miss_rate:.1%}", f"{summary.periods_held:.0%}") if is_judged else ("-", "-")),
            f"{summary.refused:g}",
            f"{summary.switches:g}" if summary.switches else "-",
            *[f"{summary.overflowed:.1%}"] * may_overflow,
        )
        for setup, summary in summaries.items()
    ]
    print_table(title, (*header, "refused", "switches", *["moved"] * may_overflow), rows)
    print_objectives({setup: summary.objectives for setup, summary in summaries.items()})


def print_objectives(attainments: Mapping[str, Sequence[Attainment]]) -> None:
    """A row for each run, all of which have the same objectives."""
    headings = (_heading(each.objective) for each in next(iter(attainments.values())))
    rows = ((name, *map(_verdict, found)) for name, found in attainments.items())
    print_table("Objectives", ("", *headings), rows)


def seconds(value_s: float | None) -> str:
    return "-" if value_s is None or math.isnan(value_s) else f"{value_s:.{2 if value_s < 10 else 1}f}"


def change(value: float, baseline: float) -> str:
    return "" if math.isnan(value / baseline) else f"{value / baseline - 1:+.0%}"


def print_plans(found: ModelsPlan) -> None:
    for place, (model, plan) in enumerate(found.plans.items()):
        if found.has_several:
            print("\n" * bool(place) + f"Model:  {model}, for its own requests, with no overflow")
        _print_plan(plan, () if place else plan.columns.report)
    for (source, target, growth), mixes in groupby(
        found.mixes, key=lambda it: (it.source, it.target, it.growth)
    ):
        rows = list(mixes)
        print()
        print_table(
            f"Replicas with overflow from {source} to {target}, for {traffic_name(growth)}",
            ("", *rows[0].replicas, "moved", "P50 s", "P95 s", "P99 s", "refused", "objectives"),
            map(_mix_cells, rows),
        )
    for caution in found.cautions:
        _say(caution)


def _mix_cells(mix: Mix) -> Sequence[str]:
    result = mix.results[mix.source]
    return (
        "with overflow" if mix.overflows else "without",
        *map(str, mix.replicas.values()),
        f"{mix.overflowed:.1%}",
        *map(seconds, (result.p50_s, result.p95_s, result.p99_s)),
        f"{result.refused:.0f}",
        "held" if mix.holds else "missed",
    )


def _print_plan(plan: CapacityPlan, what_was_read: Sequence[str]) -> None:
    print(f"Trace:  {plan.requests:,} requests in {_span(plan.span_s)}, with {_span(plan.audio_s)} of audio")
    for line in what_was_read:
        _say(line, indent=8)
    _say(f"Engine: modelled, {plan.engine_source}: {describe(plan.engine)}", indent=8)
    print()
    if plan.needs:
        which = "the other objectives" if plan.hopeless else "the objectives"
        counts = (
            (name, count(need.with_shortcue, spare), count(need.round_robin, spare))
            for need in plan.needs
            for spare, name in enumerate((traffic_name(need.growth), "  with one down"))
        )
        print_table(f"Replicas that hold {which}", ("", WITH, f"without ({WITHOUT})"), counts)
    for need in plan.needs:
        objectives = need.objectives
        header = ("", "replicas", "P50 s", "P95 s", "P99 s", "refused", *map(_heading, objectives))
        rows = (
            (
                name,
                str(replicas),
                *map(seconds, (result.p50_s, result.p95_s, result.p99_s)),
                f"{result.refused:.0f}",
                *(_verdict(each) for each in result.objectives if each.objective in objectives),
            )
            for name, replicas, result in _results(plan, need)
        )
        print_table(traffic_name(need.growth).capitalize(), header, rows)
    for name, why in plan.hopeless.items():
        _say(f"No number of replicas meets objective {name!r}: {why}")
    for caution in plan.cautions:
        _say(caution)


def traffic_name(growth: float) -> str:
    return "the traffic as traced" if growth == 1 else f"{growth:g} times the traffic"


def count(search: Search, spare: int = 0) -> str:
    return f"over {max(search.tried)}" if search.needed is None else str(search.needed + spare)


def _results(plan: CapacityPlan, need: Need) -> Iterator[tuple[str, int, Result]]:
    """Each count that holds, the one below it, and the one that was recorded."""
    searches = {WITH: need.with_shortcue, WITHOUT: need.round_robin}
    shown = {(each.needed or max(each.tried)) - fewer for each in searches.values() for fewer in (0, 1)}
    if plan.recorded and need.growth == 1:
        shown.add(plan.recorded_replicas)
        yield "as recorded", plan.recorded_replicas, plan.recorded
    for name, search in searches.items():
        yield from ((name, replicas, found) for replicas, found in search.tried.items() if replicas in shown)


def _heading(objective: Objective) -> str:
    return f"{objective.name}\n{objective.percentile:g}% on time"


def _verdict(found: Attainment) -> str:
    return "-" if found.on_time is None else f"{found.on_time:.1%} {'  held' if found.holds else 'missed'}"


def _span(span_s: float) -> str:
    for unit, unit_s in (("days", 86_400), ("h", 3600), ("min", 60)):
        if span_s >= 2 * unit_s:
            return f"{span_s / unit_s:,.1f} {unit}"
    return f"{span_s:.1f} s"


def _say(text: str, indent: int = 2) -> None:
    print(textwrap.fill(text, _TEXT_WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False))
