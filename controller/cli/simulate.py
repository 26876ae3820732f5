"""`shortcue simulate`: the real scheduler on virtual time."""

import json
from pathlib import Path
from typing import Annotated

import typer

from controller.cli import scenario_options as options


def simulate(
    name: options.ScenarioName = "paper",
    orders: Annotated[
        str, typer.Option(help="What to compare with direct, which is the same load with no daemon.")
    ] = "fcfs,sjf,hrrn,deadline,adaptive",
    seeds: Annotated[int, typer.Option(min=1, help="How many runs to take the median of.")] = 3,
    seed: Annotated[int, typer.Option(help="The first seed.")] = 0,
    json_path: options.JsonPath = None,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the first seed, as .png, .svg or .pdf.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes to use.", show_default="all cores")
    ] = None,
    engines: options.EngineNames = None,
    replicas: options.Replicas = None,
    policy: options.PolicyName = None,
    rate: options.Rate = None,
    durations: options.Durations = None,
    arrivals: options.Arrivals = None,
    column_names: options.ColumnNames = None,
) -> None:
    """Compare the orders on a modelled engine, with the daemon's own scheduler."""
    from controller.capacity.progress import Progress
    from controller.capacity.scenario import changed_scenario, enforced_overflow
    from controller.capacity.simulate import ADAPTIVE, DIRECT, NO_OVERFLOW, SETUPS, compare
    from controller.capacity.summary import uncovered
    from controller.capacity.tables import print_summaries
    from controller.policy.problems import advice

    setups = list(dict.fromkeys([DIRECT, *orders.lower().replace(",", " ").split()]))
    if typo := next((setup for setup in setups if setup not in SETUPS), None):
        raise typer.BadParameter(f"unknown order {typo!r}; {advice(typo, SETUPS)}", param_hint="--orders")
    columns = options.chosen_columns(column_names)
    if column_names and not (durations or arrivals):
        raise typer.BadParameter("it needs a file in --arrivals or --durations", param_hint="--columns")
    options.check_outputs(json_path, chart)
    with options.explaining_mistakes():
        scenario = changed_scenario(name, policy, rate, durations, arrivals, columns)
        for line in columns.report:
            typer.echo(line)
        scenario = scenario.hosted(options.by_model(engines, "--engine"), options.replica_counts(replicas))
        may_overflow = bool(enforced_overflow(scenario.policy))
        if may_overflow and ADAPTIVE in setups and NO_OVERFLOW not in setups:
            setups.insert(setups.index(ADAPTIVE), NO_OVERFLOW)
        with Progress() as progress:
            comparison = compare(scenario, setups, range(seed, seed + seeds), jobs, progress.begin)
        print_summaries(comparison.title, comparison.medians, may_overflow=may_overflow)
        for line in uncovered(comparison.medians[DIRECT].objectives, columns):
            typer.echo(line)
        if json_path:
            rows = columns.rows.as_json() if columns.used else None
            results = comparison.as_json() | {"columns": columns.used, "rows": rows}
            json_path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        if chart:
            from controller.capacity.charts import draw_comparison

            draw_comparison(comparison, chart)
