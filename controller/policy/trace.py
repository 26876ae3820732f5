"""The policy's `trace:` section: recording the traffic."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from controller.policy.notation import format_size
from controller.policy.values import ByteSize, Section

_LEAST_BYTES = 16_000


def _a_path(folder: str) -> str:
    if not folder.strip() or not folder.isprintable():
        raise ValueError(f"{folder!r} is not a folder's name; leave this key out to record nothing")
    try:
        Path(folder.strip()).expanduser()
    except RuntimeError:
        raise ValueError(
            f"{folder!r} starts with a home folder that is not known; write it in full"
        ) from None
    return folder.strip()


def _roomy(size_bytes: int) -> int:
    if size_bytes < _LEAST_BYTES:
        raise ValueError(f"must be at least {format_size(_LEAST_BYTES)}, which holds about 100 requests")
    return size_bytes


class TracePolicy(Section):
    folder: Annotated[str, AfterValidator(_a_path)] | None = Field(
        None, description="Where the trace's files are kept. Unset: nothing is recorded."
    )
    max_size: Annotated[ByteSize, AfterValidator(_roomy)] = Field(
        256_000_000,
        description="Past this size in all, the oldest file is deleted. A request takes about 180 bytes.",
    )
