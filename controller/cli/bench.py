"""`shortcue bench`, which checks all that it was given before it starts anything; and `locustfiles`."""

import signal
import tempfile
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from controller.cli import scenario_options
from controller.cli.exits import checking, fail
from controller.cli.scenario_options import by_model, check_writable, chosen_columns, explaining_mistakes
from controller.cli.triton import Batch, ComputeType, Device, Instances, ShortWindows, Threads
from controller.folders import shipped

if TYPE_CHECKING:
    from controller.backends.embedded import Tuning
    from controller.bench.engine import EngineChoice

_EXTRA_MODULES = ("locust", "jinja2")
_INTERRUPTED = 130

_engine_option = partial(typer.Option, rich_help_panel="The engine (default: the scenario's modelled one)")
_limits_option = partial(typer.Option, rich_help_panel="Finding limits")


def bench(
    scenario: Annotated[
        str | None,
        typer.Argument(
            metavar="[SCENARIO]",
            help="A scenario file, or a ready one such as paper or drift.",
            show_default="a short burst, fitted to the engine",
        ),
    ] = None,
    setup: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE",
            help="direct, an order, adaptive, no-overflow, or a policy. Repeat it, or use commas.",
            show_default="direct,fcfs,sjf,adaptive",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="The report. Its JSON goes beside it.", show_default="bench-TIME.html"
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed makes the same requests as in simulate.")] = 0,
    audio: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Your own speech. With its texts, the word error rate is measured."
        ),
    ] = None,
    engines: Annotated[
        list[str] | None,
        _engine_option(
            "--engine",
            metavar="[MODEL=]FILE|NAME",
            help="Another modelled engine. Repeat this and the next two for each of the policy's models.",
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        _engine_option(
            "--model",
            metavar="[MODEL=]NAME",
            help="Real Whisper, embedded: a Hugging Face name or a folder. With --triton, its model.",
        ),
    ] = None,
    tritons: Annotated[
        list[str] | None,
        _engine_option(
            "--triton", metavar="[MODEL=]HOST:PORT", help="Your own Triton. It will be overloaded."
        ),
    ] = None,
    triton_metrics: Annotated[
        str | None, _engine_option(metavar="URL", help="Its metrics, for GPU use.")
    ] = None,
    find_rate: Annotated[
        bool, _limits_option("--find-rate", help="Find the highest rate at which the objectives hold.")
    ] = False,
    step: Annotated[
        float, _limits_option(min=1, max=86_400, metavar="SECONDS", help="How long it tries each rate.")
    ] = 30.0,
    sweep: Annotated[
        list[str] | None,
        _limits_option(
            metavar="SETTING[=A,B]",
            help="Vary the embedded Whisper's instances, threads, batch or compute-type. Repeat it for each.",
        ),
    ] = None,
    policy: scenario_options.PolicyName = None,
    rate: scenario_options.Rate = None,
    durations: scenario_options.Durations = None,
    arrivals: scenario_options.Arrivals = None,
    column_names: scenario_options.ColumnNames = None,
    device: Device = None,
    instances: Instances = None,
    threads: Threads = None,
    batch: Batch = None,
    compute_type: ComputeType = None,
    short_windows: ShortWindows = "auto",
) -> None:
    """Run one load through several set-ups on real Triton, and write a report."""
    if not all(map(find_spec, _EXTRA_MODULES)):
        fail("shortcue bench needs the locust extra. In shortcue's folder: pip install '.[locust]'")

    from controller.backends.embedded import EmbeddedTritonError, Tuning
    from controller.bench import report
    from controller.bench.benchmark import Benchmark, parse_axes
    from controller.bench.loads import Load
    from controller.capacity.calibration_sweep import CalibrationError
    from controller.capacity.scenario import check_listed, load_scenario, model_names
    from controller.policy import load_policy

    columns = chosen_columns(column_names)
    with checking(None, EmbeddedTritonError):
        tuning = Tuning(device, instances, threads, batch, compute_type, short_windows)
    with checking("--sweep", ValueError):
        axes = parse_axes(sweep or [])
    if triton_metrics and not tritons:
        raise typer.BadParameter("it goes with --triton", param_hint="--triton-metrics")
    flags = (by_model(engines, "--engine"), by_model(models, "--model"), by_model(tritons, "--triton"))
    with explaining_mistakes():
        given = load_scenario(scenario) if scenario else None
        listing = given.policy if given and not policy else load_policy(policy)
        hosted = given.own_hostings if given else {}
        for name in filter(None, chain(*flags)):
            check_listed(name, listing)
    if axes and len(listing.models) > 1:
        raise typer.BadParameter("it is for a policy with one model", param_hint="--sweep")
    choices = {}
    for name in model_names(listing):
        engine, model, triton = _flags_for(name, *flags, has_engine="engine" in hosted.get(name, {}))
        choices[name] = _engine_choice(engine, model, triton, triton_metrics, tuning, sweeps=bool(axes))
    page = _checked_page(out or Path(f"bench-{datetime.now():%Y%m%d-%H%M%S}"))
    with tempfile.TemporaryDirectory(prefix="shortcue-bench-") as folder, explaining_mistakes():
        file = scenario or str(Path(folder, "steady.yaml" if rate else "burst.yaml"))
        load = Load(file, seed, policy, rate, durations, arrivals, audio, column_names, not scenario)
        with checking("--audio", CalibrationError):
            benchmark = Benchmark(
                choices, load, _listed(setup or []), axes, step if find_rate else None, page
            )
        if durations or arrivals:
            load.read(columns)
            typer.echo("\n".join(columns.report))
        _interrupt_on_any_signal()
        stopped_by, results = benchmark.run(), benchmark.results
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # all has stopped, and only the saving is left
        report.save(results, page)
    if results.runs:
        findings = report.findings(results)
        for caution in findings.cautions:
            typer.echo(caution, err=True)
        report.print_objectives(results)
        searches = (f"{each.label}: highest rate {report.highest_rate(each)}" for each in results.searches)
        for line in filter(None, (findings.headline, *searches)):
            typer.echo(line)
        typer.echo(f"Wrote {page} and {page.with_suffix('.json')}")
    else:
        typer.echo(f"{results.unfinished}\nNothing was measured, so there is no report.", err=True)
    if stopped_by:
        raise typer.Exit(_INTERRUPTED if isinstance(stopped_by, KeyboardInterrupt) else 1)


def locustfiles() -> None:
    """Print the folder that holds the locustfiles, for `locust -f`."""
    typer.echo(shipped("locustfiles"))


def _flags_for(
    name: str, engines: dict[str, str], models: dict[str, str], tritons: dict[str, str], *, has_engine: bool
) -> tuple[str | None, str | None, str | None]:
    """A flag that names no model gives way to those that name this one, and to its engine in the scenario."""
    if name and name in engines:
        return engines[name], models.get(name), tritons.get(name)
    is_settled = name and (has_engine or name in models or name in tritons)
    model, triton = (each.get(name) or each.get("") for each in (models, tritons))
    return None if is_settled else engines.get(""), model, triton


def _engine_choice(
    engine: str | None,
    model: str | None,
    triton: str | None,
    metrics: str | None,
    tuning: "Tuning",
    *,
    sweeps: bool,
) -> "EngineChoice":
    from controller.backends.backend import AddressError
    from controller.backends.embedded import DEFAULT_WEIGHTS, Tuning
    from controller.backends.server import Server
    from controller.bench.engine import EngineChoice

    with checking(None, AddressError):
        address = Server("triton", triton).backend().address if triton else None
    is_tuned = sweeps or tuning != Tuning()
    if engine and (model or triton or is_tuned):
        raise typer.BadParameter(
            "a modelled engine takes no --model, --triton, --sweep or tuning", param_hint="--engine"
        )
    if triton and is_tuned:
        raise typer.BadParameter(
            "--sweep and tuning are for the embedded Whisper only", param_hint="--triton"
        )
    metrics_url = _checked_metrics_url(metrics) if metrics and triton else None
    return EngineChoice(
        address, metrics_url, model or (DEFAULT_WEIGHTS if is_tuned else None), tuning, engine
    )


def _interrupt_on_any_signal() -> None:
    """A closed terminal or a `kill` gets the same care as Ctrl-C, which asyncio knows how to take."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))


def _checked_page(out: Path) -> Path:
    page = out.with_suffix(".html") if out.suffix.lower() in (".html", ".json") else Path(f"{out}.html")
    check_writable(out, page, page.with_suffix(".json"))
    try:
        tempfile.TemporaryFile(dir=page.parent).close()
    except OSError as error:
        raise typer.BadParameter(f"cannot write {page}: {error.strerror}") from None
    return page


def _listed(names: Sequence[str]) -> list[str]:
    """Commas separate names, except in the name of a file."""
    parts = (part for name in names for part in ([name] if Path(name).is_file() else name.split(",")))
    return [part.strip() for part in parts if part.strip()]


def _checked_metrics_url(text: str) -> str:
    from controller.bench.machine import read_triton_gpus

    url = text if text.startswith(("http://", "https://")) else f"http://{text}"
    url = url.rstrip("/") if url.rstrip("/").count("/") > 2 else f"{url.rstrip('/')}/metrics"
    try:
        read_triton_gpus(url)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(f"no metrics at {url}: {error}", param_hint="--triton-metrics") from None
    return url
