"""The options that `simulate`, `plan` and `bench` share, and their checks."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from controller.cli.exits import checking, failing_on

if TYPE_CHECKING:
    from controller.traces.reading import Columns

_LOAD = "Changes to the scenario"
_CHART_SUFFIXES = (".png", ".svg", ".pdf")

ScenarioName = Annotated[
    str, typer.Argument(metavar="SCENARIO", help="A scenario file, or a ready one such as paper or drift.")
]
PolicyName = Annotated[
    str | None,
    typer.Option(metavar="FILE|NAME", help="Use this policy instead of its own.", rich_help_panel=_LOAD),
]
EngineNames = Annotated[
    list[str] | None,
    typer.Option(
        "--engine",
        metavar="[MODEL=]FILE|NAME",
        help="Use this engine model. Repeat it for each of the policy's models.",
        rich_help_panel=_LOAD,
    ),
]
Replicas = Annotated[
    list[str] | None,
    typer.Option(metavar="[MODEL=]COUNT", help="Use so many replicas, likewise.", rich_help_panel=_LOAD),
]
Rate = Annotated[
    float | None,
    typer.Option(min=0.001, max=1e6, help="Requests a second, in every phase.", rich_help_panel=_LOAD),
]
Durations = Annotated[
    Path | None, typer.Option(metavar="CSV", help="Draw clip lengths from this file.", rich_help_panel=_LOAD)
]
Arrivals = Annotated[
    Path | None,
    typer.Option(metavar="CSV", help="Replay the arrival times in this file.", rich_help_panel=_LOAD),
]
ColumnNames = Annotated[
    str | None,
    typer.Option(
        "--columns",
        metavar="KEY=NAME,...",
        help="The file's own column names, as in time=NAME,audio=NAME,tenant=NAME,class=NAME.",
    ),
]
JsonPath = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Also write the results as JSON.")
]


def chosen_columns(text: str | None) -> Columns:
    from controller.traces.reading import Columns

    with checking("--columns", ValueError):
        return Columns.parse(text)


def by_model(texts: Sequence[str] | None, flag: str) -> dict[str, str]:
    """The values of a flag such as `--engine small=cpu`. One that names no model is under "", and first."""
    values: dict[str, str] = {}
    for text in texts or ():
        model, value = text.split("=", 1) if "=" in text and not Path(text).exists() else ("", text)
        if not value:
            raise typer.BadParameter(f"{text!r} has no value", param_hint=flag)
        values[model] = value
    return dict(sorted(values.items()))


def replica_counts(texts: Sequence[str] | None) -> dict[str, int]:
    from controller.capacity.scenario import MOST_REPLICAS

    counts = by_model(texts, "--replicas")
    for text in counts.values():
        if not (text.isdecimal() and 1 <= int(text) <= MOST_REPLICAS):
            raise typer.BadParameter(f"{text!r} is not from 1 to {MOST_REPLICAS}", param_hint="--replicas")
    return {model: int(text) for model, text in counts.items()}


def check_writable(*paths: Path | None) -> None:
    """Before a long run, not after it."""
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise typer.BadParameter(f"cannot write {path}: {cause}")


def check_outputs(json_path: Path | None, chart: Path | None) -> None:
    check_writable(json_path, chart)
    if chart and chart.suffix.lower() not in _CHART_SUFFIXES:
        raise typer.BadParameter(f"its name must end in {', '.join(_CHART_SUFFIXES)}", param_hint="--chart")
    if chart and not importlib.util.find_spec("matplotlib"):
        raise typer.BadParameter("charts need the `plot` extra: pip install matplotlib", param_hint="--chart")


def explaining_mistakes() -> AbstractContextManager[None]:
    from controller.capacity.scenario import ScenarioError
    from controller.policy import PolicyError

    return failing_on(PolicyError, ScenarioError, OSError)
