"""Traffic that was served: its requests, and the engine's time over each window. It holds no audio or text.

A week of it is millions of rows, so in memory it is numpy tables, whose columns are the rows' fields. On disk
it is CSV, in a form that a spreadsheet can open and save again without harm.
"""

import csv
import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from controller.core.request import Attributes, Outcome
from controller.languages import LANGUAGES

Table = NDArray[np.void]

VERSION = 1
REQUEST, WINDOW = "request", "window"
FILE_PATTERN = "trace-[0-9]*Z-*.csv"

# The version comes last, so that a line cut short has none.
_COLUMNS = (
    *("time", "record", "audio_s", "tokens", "latency_s", "replica"),
    *("sent_audio_s", "windows", "prepare_s", "outcome", "language", "task", "tenant", "class"),
    *("model", "version"),
)
HEADER = ",".join(_COLUMNS) + "\n"
# A spreadsheet would run it as a formula, or turn it into a number or a date.
_NOT_TAKEN_AS_TEXT = re.compile(r"[=+\-@'\s]|\d+([-./,:e]\d+){0,2}%?$", re.IGNORECASE)
_STRETCH_WINDOWS = 2000


class RequestRow(NamedTuple):
    """A number that is not known is NaN."""

    at_s: float  # when it arrived
    audio_s: float = math.nan
    sent_audio_s: float = math.nan  # in the windows that were answered; silence is not sent
    windows: float = math.nan
    tokens: float = math.nan
    prepare_s: float = math.nan  # until its first window could be queued
    latency_s: float = math.nan
    outcome: Outcome | None = None
    attributes: Attributes = Attributes()

    @property
    def served_whole(self) -> bool:
        """Whether `tokens` are those of all its audio."""
        return self.outcome in (Outcome.COMPLETED, None) and self.tokens >= 0


class WindowRow(NamedTuple):
    at_s: float  # when it was sent
    audio_s: float
    tokens: float
    latency_s: float  # its time in flight
    replica: str
    model: str = ""  # the one that served it, where the policy lists several


REQUEST_COLUMNS, WINDOW_COLUMNS = (
    np.dtype([(name, float if kind is float else object) for name, kind in row.__annotations__.items()])
    for row in (RequestRow, WindowRow)
)


class Traffic(NamedTuple):
    """Both tables are in order of time."""

    requests: Table
    windows: Table

    @classmethod
    def of(cls, requests: Iterable[RequestRow], windows: Iterable[WindowRow]) -> "Traffic":
        return cls(
            by_time(np.array(list(requests), dtype=REQUEST_COLUMNS)),
            by_time(np.array(list(windows), dtype=WINDOW_COLUMNS)),
        )

    @property
    def replicas(self) -> int:
        """How many served it at a time, as a rule. Replicas that came and went do not add up."""
        stretches = np.array_split(self.windows["replica"], max(1, len(self.windows) // _STRETCH_WINDOWS))
        return sorted(len(set(stretch)) for stretch in stretches)[len(stretches) // 2]


def by_time(table: Table) -> Table:
    return table[np.argsort(table["at_s"], kind="stable")]


def engine_load(requests: Table) -> Table:
    return requests.compress(needs_engine(requests))


def needs_engine(requests: Table) -> NDArray[np.bool_]:
    """Invalid ones never did, nor recordings of silence."""
    silent = ended_as(requests, Outcome.COMPLETED) & (requests["windows"] == 0)
    return np.asarray(~(silent | ended_as(requests, Outcome.INVALID) | (requests["audio_s"] <= 0)))


def ended_as(requests: Table, outcome: Outcome | None) -> NDArray[np.bool_]:
    return np.array([each is outcome for each in requests["outcome"]], dtype=np.bool_)


def request_rows(requests: Table) -> list[RequestRow]:
    return list(map(RequestRow._make, requests.tolist()))


def lines(records: Iterable[RequestRow | WindowRow]) -> list[str]:
    written: list[str] = []
    sink = SimpleNamespace(write=written.append)  # the writer makes one call for each row
    csv.DictWriter(sink, _COLUMNS, lineterminator="\n").writerows(map(_cells, records))
    return written


def plain_text(cell: str) -> str:
    return cell.removeprefix("'")


def _cells(record: RequestRow | WindowRow) -> dict[str, object]:
    # Spreadsheets leave this form of a time as it is. They would round a Unix time to a tenth of a second.
    time = datetime.fromtimestamp(record.at_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    shared = {
        "time": time,
        "audio_s": _seconds(record.audio_s),
        "tokens": round(record.tokens),
        "latency_s": _seconds(record.latency_s),
        "version": VERSION,
    }
    if isinstance(record, WindowRow):
        return shared | {
            "record": WINDOW,
            "replica": _guarded(record.replica),
            "model": _guarded(record.model),
        }
    language = record.attributes.language
    return shared | {
        "record": REQUEST,
        "sent_audio_s": _seconds(record.sent_audio_s),
        "windows": round(record.windows),
        "prepare_s": _seconds(record.prepare_s),
        "outcome": record.outcome,
        "language": language if language in LANGUAGES else None,  # a backend may name anything
        "task": record.attributes.task,
        "tenant": _guarded(record.attributes.tenant),
        "class": _guarded(record.attributes.request_class),
        "model": _guarded(record.attributes.model),
    }


def _seconds(value_s: float) -> str:
    """Four decimals, since three would be read as thousands where a point groups them."""
    return f"{value_s:.4f}" if math.isfinite(value_s) else ""


def _guarded(text: str) -> str:
    text = "".join(text.splitlines())
    return f"'{text}" if _NOT_TAKEN_AS_TEXT.match(text) else text
