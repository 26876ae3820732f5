"""`shortcue plan`: capacity from real traffic."""

import gc
import json
from pathlib import Path
from typing import Annotated

import typer

from controller.cli import scenario_options as options


def plan(
    trace: Annotated[
        Path,
        typer.Argument(help="A recorded trace, the daemon's log or your own; a file or a folder."),
    ],
    policy: Annotated[
        str | None,
        typer.Option(metavar="FILE|NAME", help="The policy to enforce.", show_default="the built-in one"),
    ] = None,
    engines: Annotated[
        list[str] | None,
        typer.Option(
            "--engine",
            metavar="[MODEL=]FILE|NAME",
            help="A ready engine model, or a file from `shortcue calibrate`. Repeat it for each model.",
            show_default="fitted to the trace",
        ),
    ] = None,
    growth: Annotated[
        float, typer.Option(min=1, max=20, help="Also plan for this many times the traffic.")
    ] = 2,
    sample: Annotated[
        int, typer.Option(min=100, help="The most windows to simulate, from around the trace's peaks.")
    ] = 10_000,
    column_names: options.ColumnNames = None,
    json_path: options.JsonPath = None,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Find how many replicas hold the objectives on a trace, with shortcue and without."""
    from threadpoolctl import threadpool_limits

    from controller.capacity.model_mix import plan_models
    from controller.capacity.progress import Progress
    from controller.capacity.tables import print_plans
    from controller.policy import load_policy

    gc.freeze()  # a simulation causes many collections, and each would walk every imported module
    columns = options.chosen_columns(column_names)
    options.check_outputs(json_path, chart)
    if json_path and json_path.resolve() == trace.resolve():
        raise typer.BadParameter("it would overwrite the trace", param_hint="--json")
    with options.explaining_mistakes():
        enforced, given = load_policy(policy), options.by_model(engines, "--engine")
        # The fits are tiny, and BLAS threads would only fight for the cores.
        with Progress() as progress, threadpool_limits(1):
            found = plan_models(trace, enforced, given, growth, sample, progress.begin, columns)
        print_plans(found)
        if json_path:
            json_path.write_text(json.dumps(found.as_json(), indent=2) + "\n", encoding="utf-8")
        first = next(iter(found.plans.values()))
        if chart and first.needs:
            from controller.capacity.charts import draw_plan

            draw_plan(first, chart)
        elif chart:
            typer.echo(f"{chart} was not drawn, since there is no count to show.", err=True)
    if not all(each.is_feasible for each in found.plans.values()):
        raise typer.Exit(1)
