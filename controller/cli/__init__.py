"""The `shortcue` command. Each subcommand imports its heavy parts only when it runs."""

from typing import Annotated

import typer

from controller.cli import (
    bench,
    calibrate,
    check,
    explain,
    jobs,
    plan,
    qualify,
    rules,
    serve,
    simulate,
    status,
    transcribe,
    triton,
)

app = typer.Typer(
    help="A duration-aware queue that meets latency SLOs for Whisper on NVIDIA Triton.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"shortcue {version('shortcue')}")
        raise typer.Exit


@app.callback()
def _shortcue(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for command in (
    serve.serve,
    transcribe.transcribe,
    jobs.jobs,
    status.status,
    explain.explain,
    check.check,
    rules.rules,
    triton.triton,
    qualify.qualify,
    simulate.simulate,
    plan.plan,
    bench.bench,
    bench.locustfiles,
    calibrate.calibrate,
):
    app.command()(command)
