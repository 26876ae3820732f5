"""A benchmark's results as one HTML file, which needs no network and runs no script.

It opens with what the results come to, and with what a reader should know before trusting them.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined, Template, select_autoescape

from controller.bench.loads import RateSearch
from controller.bench.record import Record
from controller.bench.report import charts
from controller.bench.results import Results
from controller.capacity.tables import change, print_table
from controller.core.slo import Objective
from controller.policy.summary import describe_objective

_BUSY_MACHINE_SHARE = 0.9
_OTHER_WORK_SHARE = 0.3
_NOT_KNOWN = "not known"
_OBJECTIVE_COLUMNS = ("Set-up", "Requests", "On time", "Verdict", "P50", "P95", "P99", "Longest")


def save(results: Results, page: Path) -> None:
    """The JSON goes beside the page. Each is replaced whole, so one is there even if this process dies."""
    if results.runs:
        for path, text_of in ((page.with_suffix(".json"), Results.as_json), (page, render)):
            draft = path.with_name(f".{path.name}.part")
            draft.write_text(text_of(results), "utf-8", errors="replace")
            draft.replace(path)


def render(results: Results) -> str:
    """There must be at least one run."""
    return _template("report.html", results).render(findings=findings(results))


def findings(results: Results) -> Any:
    """It has a `headline`, which may be empty, and a list of `cautions`."""
    return _template("findings.txt", results).module


def print_objectives(results: Results) -> None:
    for objective in _tested(results):
        title = f"{objective.name}: {describe_objective(objective)}"
        print_table(title, _OBJECTIVE_COLUMNS, _objective_rows(objective, results.runs))


def _tested(results: Results) -> list[Objective]:
    """The objectives that cover any request."""
    assert results.load is not None
    names = {verdict.objective for run in results.runs for verdict in run.objectives if verdict.requests}
    return [objective for objective in results.load.objectives if objective.name in names]


def _objective_rows(objective: Objective, runs: Sequence[Record]) -> Iterator[tuple[str, ...]]:
    for run in runs:
        (found,) = (each for each in run.objectives if each.objective == objective.name)
        verdict = {True: "holds", False: "broken", None: "covers none"}[found.holds]
        times_s = (found.latency_s.p50, found.latency_s.p95, found.latency_s.p99, found.latency_s.max)
        yield run.label, number(found.requests), share(found.on_time_share), verdict, *map(seconds, times_s)


def _template(name: str, results: Results) -> Template:
    templates = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=number, seconds=seconds, share=share, size=size, change=change)
    templates.filters.update(describe=describe_objective, yaml=_yaml_line, highest_rate=highest_rate)
    templates.tests.update(contended=_cpus_were_contended)
    templates.globals.update(
        results=results,
        runs=results.runs,
        facts=results.engines[0].facts,
        objectives=_tested(results),
        objective_columns=_OBJECTIVE_COLUMNS,
        objective_rows=_objective_rows,
        searches={search.label: search for search in results.searches},
        colours=charts.colours_of([run.label for run in results.runs]),
        charts=charts,
    )
    return templates.get_template(name)


def highest_rate(search: RateSearch) -> str:
    if search.highest_per_s is None:
        return f"below {number(search.fails_at_per_s, '/s')}"
    return ("" if search.fails_at_per_s else "at least ") + number(search.highest_per_s, "/s")


def _cpus_were_contended(run: Record, results: Results) -> bool:
    """Real inference is meant to fill the CPUs, and only an embedded Triton's part of them is known."""
    busy_share, facts = run.usage.machine_busy_share or 0, results.engines[0].facts
    if busy_share <= _BUSY_MACHINE_SHARE or facts is None:
        return False
    if facts.modelled or (engine := run.usage.processes.get("engine")) is None:
        return facts.modelled
    return busy_share - engine.mean_cores / (results.machine.logical_cpus or 1) > _OTHER_WORK_SHARE


def number(value: float | None, unit: str = "") -> str:
    """To three significant figures, and never with an exponent."""
    if value is None or math.isnan(value):
        return _NOT_KNOWN
    decimals = 0 if isinstance(value, int) or not value else min(4, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{max(0, decimals)}f}" + (f"\N{NO-BREAK SPACE}{unit}" if unit else "")


def seconds(value_s: float) -> str:
    decimals = 3 if 0 < value_s < 0.1 else 2 if value_s < 10 else 1
    return _NOT_KNOWN if math.isnan(value_s) else f"{value_s:,.{decimals}f}\N{NO-BREAK SPACE}s"


def share(value: float | None) -> str:
    return _NOT_KNOWN if value is None or math.isnan(value) else f"{value:.1%}"


def size(size_bytes: float | None) -> str:
    if size_bytes is None:
        return _NOT_KNOWN
    return number(size_bytes / 2**30, "GiB") if size_bytes >= 2**30 else number(size_bytes / 2**20, "MiB")


def _yaml_line(value: object) -> str:
    return yaml.safe_dump(
        value, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    ).strip()
