"""`shortcue triton`: the embedded Triton on its own, and the options that tune it wherever it runs."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from controller.cli.exits import ExitCode, failing_on


def _tunes(purpose: str, least: int | None = None) -> Any:
    panel = "Tuning of the embedded Whisper (fitted to the machine by default)"
    return typer.Option(min=least, help=purpose, rich_help_panel=panel)


Device = Annotated[str | None, _tunes("cpu or cuda.")]
Instances = Annotated[int | None, _tunes("Batches computed at once.", least=1)]
Threads = Annotated[int | None, _tunes("Threads for each instance.", least=1)]
Batch = Annotated[int | None, _tunes("The most windows in one batch.", least=1)]
ComputeType = Annotated[str | None, _tunes("int8, float16, float32 and so on.")]
ShortWindows = Annotated[
    Literal["auto", "on", "off"],
    _tunes("Encode only a clip's audio, not its padding to 30 s. auto: if the weights have qualified."),
]


def triton(
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face name or a folder.", show_default="openai/whisper-base"),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port; 0 takes a free one.")] = 8001,
    timed: Annotated[
        str | None,
        typer.Option(
            metavar="ENGINE",
            help="Host a modelled engine instead of Whisper: a name such as a100, or a YAML file.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the modelled engine's noise.")] = 0,
    device: Device = None,
    instances: Instances = None,
    threads: Threads = None,
    batch: Batch = None,
    compute_type: ComputeType = None,
    short_windows: ShortWindows = "auto",
) -> None:
    """Start the embedded Triton server alone, on 127.0.0.1."""
    from controller.backends import embedded
    from controller.policy import PolicyError

    # Leaving by an exception stops the server before this process ends.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        failing_on(PolicyError),
        failing_on(embedded.EmbeddedTritonError, code=ExitCode.FAILED),
        suppress(KeyboardInterrupt),
    ):
        tuning = embedded.Tuning(device, instances, threads, batch, compute_type, short_windows)
        if timed is None:
            hosting = embedded.embedded_whisper(model or embedded.DEFAULT_WEIGHTS, port=port, tuning=tuning)
        elif model is not None or tuning != embedded.Tuning():
            raise typer.BadParameter("a modelled engine takes no --model and no tuning", param_hint="--timed")
        else:
            from controller.capacity.scenario import load_engine

            hosting = embedded.embedded_timed(load_engine(timed), port=port, seed=seed, name=Path(timed).stem)
        with hosting as server:
            typer.echo(f"Triton is ready at {server.address}. To put the queue in front of it:")
            typer.echo(f"  shortcue serve --triton {server.address} --model {server.model}")
            raise embedded.EmbeddedTritonError(f"Triton stopped: {server.wait()}")
