"""Traffic as CSV, in a form that a spreadsheet can open and save again without harm."""

import csv
import io
import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from controller.languages import LANGUAGES
from controller.simulation.traffic import RequestRecord, WindowRecord

VERSION = 1
REQUEST, WINDOW = "request", "window"
FILE_PATTERN = "trace-[0-9]*Z-*.csv"

# The version comes last, so that a line cut short has none.
_COLUMNS = (
    *("time", "record", "audio_s", "tokens", "latency_s", "replica"),
    *("sent_audio_s", "windows", "prepare_s", "outcome", "language", "task", "tenant", "class", "version"),
)
HEADER = ",".join(_COLUMNS) + "\n"
# A spreadsheet would run it as a formula, or turn it into a number or a date.
_NOT_TAKEN_AS_TEXT = re.compile(r"[=+\-@'\s]|\d+([-./,:e]\d+){0,2}%?$", re.IGNORECASE)


def lines(records: Iterable[RequestRecord | WindowRecord]) -> list[str]:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    written = []
    for record in records:
        writer.writerow(_cells(record))
        written.append(text.getvalue())
        text.seek(text.truncate(0))
    return written


def plain_text(cell: str) -> str:
    return cell.removeprefix("'")


def _cells(record: RequestRecord | WindowRecord) -> dict[str, object]:
    # Spreadsheets leave this form of a time as it is. They would round a Unix time to a tenth of a second.
    time = datetime.fromtimestamp(record.at_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    shared = {
        "time": time,
        "audio_s": _seconds(record.audio_s),
        "tokens": round(record.tokens),
        "latency_s": _seconds(record.latency_s),
        "version": VERSION,
    }
    if isinstance(record, WindowRecord):
        return shared | {"record": WINDOW, "replica": _guarded(record.replica)}
    language = record.traits.language
    return shared | {
        "record": REQUEST,
        "sent_audio_s": _seconds(record.sent_audio_s),
        "windows": round(record.windows),
        "prepare_s": _seconds(record.prepare_s),
        "outcome": record.outcome,
        "language": language if language in LANGUAGES else None,  # a backend may name anything
        "task": record.traits.task,
        "tenant": _guarded(record.traits.tenant),
        "class": _guarded(record.traits.request_class),
    }


def _seconds(value_s: float) -> str:
    """Four decimals, since three would be read as thousands where a point groups them."""
    return f"{value_s:.4f}" if math.isfinite(value_s) else ""


def _guarded(text: str) -> str:
    text = "".join(text.splitlines())
    return f"'{text}" if _NOT_TAKEN_AS_TEXT.match(text) else text
