"""Results as tables in a terminal."""

import math
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from controller.experiments.summary import Summary

_WIDEST = 200


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are plain text, and are never cut to fit: a wrapped line loses no figure."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for place, name in enumerate(header):
        table.add_column(Text(name), justify="right" if place else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=_WIDEST)
    console.print(Text(title, style="bold"), table, "", sep="\n")


def print_summaries(title: str, summaries: Mapping[str, Summary]) -> None:
    """Percentages beside a time are changes from the first row."""
    first = next(iter(summaries.values()))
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
            f"{summary.miss_rate:.1%}",
            f"{summary.periods_held:.0%}",
            f"{summary.refused:g}",
            f"{summary.switches:g}" if summary.switches else "-",
        )
        for setup, summary in summaries.items()
    ]
    print_table(title, (*header, "refused", "switches"), rows)


def seconds(value_s: float) -> str:
    return "-" if math.isnan(value_s) else f"{value_s:.2f}" if value_s < 10 else f"{value_s:.1f}"


def change(value: float, baseline: float) -> str:
    return "" if math.isnan(value / baseline) else f"{value / baseline - 1:+.0%}"
