"""The --chart option's checks, made before a long run."""

import importlib.util
from pathlib import Path

import typer

_SUFFIXES = (".png", ".svg", ".pdf")


def check_chart(chart: Path | None) -> None:
    if chart and chart.suffix.lower() not in _SUFFIXES:
        raise typer.BadParameter(f"its name must end in {', '.join(_SUFFIXES)}", param_hint="--chart")
    if chart and not importlib.util.find_spec("matplotlib"):
        raise typer.BadParameter("charts need the `plot` extra: pip install matplotlib", param_hint="--chart")
