"""The options that tune the embedded Whisper, which `serve`, `triton` and `bench` share."""

from typing import Annotated

import typer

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
