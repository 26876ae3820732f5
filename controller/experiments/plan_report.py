"""A capacity plan in a terminal."""

import textwrap
from collections.abc import Iterator

from controller.control.engine_fit import describe
from controller.control.rehearsal import Attainment, Result
from controller.experiments.capacity import MOST_REPLICAS, Need, Search
from controller.experiments.planning import CapacityPlan
from controller.experiments.tables import print_table, seconds

WITH, WITHOUT = "with shortcue", "round-robin"
_WIDTH = 100


def print_plan(plan: CapacityPlan) -> None:
    print(f"Trace:  {plan.requests:,} requests in {_span(plan.span_s)}, with {_span(plan.audio_s)} of audio")
    _say(f"Engine: modelled, {plan.engine_source}: {describe(plan.engine)}", indent=8)
    print()
    if plan.needs:
        which = "the other objectives" if plan.hopeless else "the objectives"
        print_table(f"Replicas that hold {which}", ("", WITH, f"without ({WITHOUT})"), _count_rows(plan))
    for need in plan.needs:
        objectives = next(iter(need.with_shortcue.tried.values())).objectives
        on_time = (f"{each.name}\n{each.percentile:g}% on time" for each in objectives)
        header = ("", "replicas", "P50 s", "P95 s", "P99 s", "refused", *on_time)
        print_table(traffic_name(need).capitalize(), header, _result_rows(plan, need))
    for name, why in plan.hopeless.items():
        _say(f"No number of replicas meets objective {name!r}: {why}")
    for caution in plan.cautions:
        _say(caution)


def traffic_name(need: Need) -> str:
    return "the traffic as traced" if need.growth == 1 else f"{need.growth:g} times the traffic"


def count(search: Search, spare: int = 0) -> str:
    return f"over {MOST_REPLICAS}" if search.needed is None else str(search.needed + spare)


def _count_rows(plan: CapacityPlan) -> Iterator[tuple[str, ...]]:
    for need in plan.needs:
        for spare, name in enumerate((traffic_name(need), "  with one down")):
            yield name, count(need.with_shortcue, spare), count(need.round_robin, spare)


def _result_rows(plan: CapacityPlan, need: Need) -> Iterator[tuple[str, ...]]:
    """Each count that holds, the one below it, and the one that was recorded."""
    searches = {WITH: need.with_shortcue, WITHOUT: need.round_robin}
    shown = {(search.needed or MOST_REPLICAS) - fewer for search in searches.values() for fewer in (0, 1)}
    if plan.recorded and need.growth == 1:
        shown.add(plan.recorded.replicas)
        yield _row("as recorded", plan.recorded.replicas, plan.recorded.result)
    for name, search in searches.items():
        yield from (
            _row(name, replicas, found) for replicas, found in search.tried.items() if replicas in shown
        )


def _row(name: str, replicas: int, result: Result) -> tuple[str, ...]:
    latencies = (
        "-" if each_s is None else seconds(each_s) for each_s in (result.p50_s, result.p95_s, result.p99_s)
    )
    return name, str(replicas), *latencies, f"{result.refused:.0f}", *map(_verdict, result.objectives)


def _verdict(found: Attainment) -> str:
    return (
        "-" if found.attainment is None else f"{found.attainment:.1%} {'  held' if found.holds else 'missed'}"
    )


def _span(span_s: float) -> str:
    for unit, unit_s in (("days", 86_400), ("h", 3600), ("min", 60)):
        if span_s >= 2 * unit_s:
            return f"{span_s / unit_s:,.1f} {unit}"
    return f"{span_s:.1f} s"


def _say(text: str, indent: int = 2) -> None:
    print(textwrap.fill(text, _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False))
