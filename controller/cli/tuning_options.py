"""The options that tune the embedded Whisper, which `serve`, `triton` and `bench` share."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from controller.backends.embedded import Tuning

_PANEL = "Tuning of the embedded Whisper (fitted to the machine by default)"

Device = Annotated[str | None, typer.Option(help="cpu or cuda.", rich_help_panel=_PANEL)]
Instances = Annotated[
    int | None, typer.Option(min=1, help="Batches computed at once.", rich_help_panel=_PANEL)
]
Threads = Annotated[
    int | None, typer.Option(min=1, help="Threads for each instance.", rich_help_panel=_PANEL)
]
Batch = Annotated[
    int | None, typer.Option(min=1, help="The most windows in one batch.", rich_help_panel=_PANEL)
]
ComputeType = Annotated[
    str | None, typer.Option(help="int8, float16, float32 and so on.", rich_help_panel=_PANEL)
]


def checked_tuning(
    device: str | None,
    instances: int | None,
    threads: int | None,
    batch: int | None,
    compute_type: str | None,
) -> "Tuning":
    from controller.backends.embedded import EmbeddedTritonError, Tuning

    try:
        return Tuning(device, instances, threads, batch, compute_type)
    except EmbeddedTritonError as error:
        raise typer.BadParameter(str(error)) from None
