"""The record of a live run: one CSV row for each request."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from controller.capacity.summary import Summary, summarise
from controller.core.request import Attributes, Outcome, Request, Task
from controller.core.slo import Objective
from controller.traces.format import plain_text

VERSION = 1
STAGES = (  # as the daemon names them in Server-Timing
    "capture",
    "preprocessing_queue",
    "preprocessing",
    "queueing",
    "inference",
    "postprocessing",
    "sending",
    "total",
)
ALLOWED_LAG_S = 0.05  # of the load generator behind its schedule, at P99

RowOutcome = Literal["completed", "refused", "failed", "stopped"]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(slots=True, kw_only=True)
class Row:
    """`lag_s`, `first_text_s` and `latency_s` all count from the moment that the request was due.

    A sender fills it in as the answer comes, so that a request that is cut short keeps what was seen.
    """

    index: int
    rate: float | None = None
    offset_s: float
    unix_s: float
    scored: bool
    audio_s: float
    language: str = ""
    task: str = Task.TRANSCRIBE.value
    tenant: str = "default"
    request_class: str = "default"
    model: str = ""  # that it asks for, if the policy lists any
    codec: str
    bytes: int = 0
    windows: int | None = None
    lag_s: float
    first_text_s: float | None = None
    latency_s: float = 0.0
    outcome: RowOutcome = "stopped"
    status: str = ""
    error: str = ""
    request_id: str = ""
    served_by: str = ""  # the model that the reply names
    retries: int = 0
    worker: int = 0
    stages_ms: dict[str, float] = field(default_factory=dict)

    @property
    def ended_s(self) -> float:
        return self.offset_s + self.latency_s

    @property
    def cause(self) -> str:
        return f"{self.status} {self.error}".strip()

    @property
    def overflowed(self) -> bool:
        return bool(self.model) and self.served_by not in ("", self.model)

    def request(self) -> Request:
        """As an objective sees it."""
        return Request(
            self.offset_s,
            self.audio_s,
            Attributes(Task(self.task), self.language, self.tenant, self.request_class, self.model),
            outcome=Outcome.COMPLETED if self.outcome == "completed" else Outcome.FAILED,
            ended_s=self.ended_s,
        )


_FIELDS = [
    "class" if each.name == "request_class" else each.name for each in fields(Row) if each.name != "stages_ms"
]
_COLUMNS = ("version", *_FIELDS, *(f"{stage}_ms" for stage in STAGES))
_ROW = TypeAdapter(Row)


class RowWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("w", encoding="utf-8", newline="")
        self._writer = csv.DictWriter(self._file, _COLUMNS, extrasaction="ignore")
        self._writer.writeheader()
        self._file.flush()

    def write(self, row: Row) -> None:
        stages = {f"{stage}_ms": ms for stage, ms in row.stages_ms.items()}
        values = {"version": VERSION, "class": row.request_class, **asdict(row), **stages}
        self._writer.writerow({name: _cell(value) for name, value in values.items()})
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def read_rows(path: Path) -> list[Row]:
    """In the order that they ended. A last line that is still being written is left out."""
    whole_lines = path.read_bytes().rpartition(b"\n")[0].decode("utf-8")
    return [_row(cells) for cells in csv.DictReader(io.StringIO(whole_lines, newline=""))]


def summarise_rows(rows: Sequence[Row], objectives: Sequence[Objective]) -> Summary:
    """Judge the scored rows, of which there must be one, as the simulator judges its requests."""
    scored = [row for row in rows if row.scored]
    first_texts_s = [row.first_text_s for row in scored if row.first_text_s is not None]
    overflowed = sum(row.overflowed for row in scored)
    return summarise([row.request() for row in scored], objectives, first_texts_s, overflowed=overflowed)


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, float):
        return round(value, 6)
    if isinstance(value, str):  # some are a server's words, which a spreadsheet must not run
        return ("'" if value.startswith(_FORMULA_STARTS) else "") + " ".join(value.splitlines())
    return value


def _row(cells: dict[str, str]) -> Row:
    given = {name: cell for name, cell in cells.items() if cell}
    stages_ms = {stage: given[f"{stage}_ms"] for stage in STAGES if f"{stage}_ms" in given}
    tenant, request_class = (plain_text(given.get(name, "default")) for name in ("tenant", "class"))
    return _ROW.validate_python(
        {**given, "tenant": tenant, "request_class": request_class, "stages_ms": stages_ms}
    )
