"""Reads traces that the daemon recorded, and other people's logs of durations and arrivals.

A gateway's `duration` is its latency, and a manifest's is the audio's length. So a title that does not say
"audio" is believed only when no other column could be the audio's, and none is an HTTP method.
Otherwise the user is asked to choose.
A row that lacks a value is skipped and counted. One whose value cannot be read stops the reading, since the
rest of that column may then be misread too.
"""

import math
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from controller.core.request import Attributes, Outcome, Task
from controller.languages import parse_language
from controller.policy.problems import PolicyError, choose, printable, unusable
from controller.traces import format as trace_format
from controller.traces import reshaping
from controller.traces.access_log import is_access_log, were_load
from controller.traces.format import REQUEST_COLUMNS, WINDOW_COLUMNS, RequestRow, Table, Traffic, by_time
from controller.traces.sheet import Column, Sheet, times_s, words

T = TypeVar("T")

_SUFFIXES = ((".csv", ".tsv"), (".jsonl", ".ndjson", ".log"))  # the first kind that a folder has
_LONGEST_AUDIO_S = 24 * 3600
_MOST_COUNTED = 10_000_000  # of one request's tokens or windows
_AUDIO_NAMES = (
    "audio",
    *(f"{what}_{how}" for what in ("audio", "clip", "recording", "media") for how in ("duration", "length")),
)
_NAMES = {  # for each but the audio, the first that a file has is used
    "time": (
        *("offset", "arrival", "arrived", "arrival_time", "timestamp"),
        *("start_time", "started_at", "time_iso8601", "time_local", "time", "at"),
        *("received_at", "created_at", "datetime"),
    ),
    "audio": ("duration", *_AUDIO_NAMES, "length", "seconds"),
    "tenant": ("tenant",),
    "class": ("class",),
    "language": ("language", "lang"),
    "task": ("task",),
    "tokens": ("tokens",),
    "model": ("model",),
}
# These three search a title's words.
_SOUND = re.compile(r"audio|speech|sound|voice|talk|\b(clip|recording|media|wav)")
_SPAN = re.compile(
    r"dur|time|(len|length|secs?|seconds)\b|\b([mnu]?s|min|mins|minutes|milli\w*|hours|samples|frames)\b"
)
_OTHER_THAN_AUDIO = re.compile(
    r"latency|elapsed|took|respons|process|infer|upstream|queue|wait|timeout|deadline|request time"
    r"|stamp|byte|content|text|transcript|prompt"
    r"|\b(ttf\w|rtt|start|end|unix|epoch|created|offset|id|size|rate)\b"
)
_DATE = re.compile(r"\[?\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}(?![.\d])")
_MOST_TITLES_SHOWN = 20
_ZERO = re.compile(r"[0:]+([.,]0*)?")
_RECORDS = (trace_format.REQUEST, trace_format.WINDOW)
_CUT_SHORT, _NO_ENGINE = "cut short", "that needed no engine, or were jobs"
_NO_REQUESTS = "has no rows of requests that needed an engine"


@dataclass(slots=True)
class Rows:
    """What became of the rows of the files that were read."""

    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by cause
    rounded_to_s: float | None = None  # their times were, so arrivals were spread within that
    _first: dict[str, str] = field(default_factory=dict)

    def skip(self, path: Path, lines: Sequence[int], cause: str) -> None:
        if lines:
            self.skipped[cause] += len(lines)
            self._first.setdefault(cause, f"{path.name}:{lines[0]}")

    def keep(self, sheet: Sheet, wanted: Sequence[bool], cause: str) -> Sheet:
        self.skip(
            sheet.path, [line for line, kept in zip(sheet.lines, wanted, strict=True) if not kept], cause
        )
        return sheet.where(wanted)

    def as_json(self) -> dict[str, object]:
        return {"read": self.read, "skipped": self.skipped.total(), "rounded_to_s": self.rounded_to_s}

    def __str__(self) -> str:
        causes = (
            f"{count:,} {cause}, first at {self._first[cause]}" for cause, count in self.skipped.items()
        )
        said = f"{self.read:,} read, {self.skipped.total():,} skipped"
        said += f" ({'; '.join(causes)})." if self.skipped else "."
        if self.rounded_to_s:
            said += f" Times are rounded to {self.rounded_to_s:g} s, so arrivals were spread within that."
        return said


@dataclass(slots=True)
class Columns:
    """Finds a file's columns, and remembers which it used, and which rows."""

    chosen: Mapping[str, str] = field(default_factory=dict)  # titles that the user gave, by role
    used: dict[str, list[str]] = field(default_factory=dict)  # a folder's files may differ
    titles: dict[str, None] = field(default_factory=dict)  # all that were seen, in order
    rows: Rows = field(default_factory=Rows)

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Read `time=NAME,audio=NAME`. Raises ValueError."""
        chosen: dict[str, str] = {}
        for item in re.split(r",(?=\s*\w+\s*=)", text.rstrip(", ")) if text else ():
            role, _, title = (part.strip() for part in item.partition("="))
            if not title:
                raise ValueError(f"{item!r} is not of the form audio=NAME")
            if (role := choose(role, _NAMES, "key")) in chosen:
                raise ValueError(f"{role} is given twice")
            chosen[role] = title
        return cls(chosen)

    def __str__(self) -> str:
        found = [f"{role}={' or '.join(self.used[role])}" for role in _NAMES if role in self.used]
        missing = [role for role in ("audio", "tenant", "class") if role not in self.used]
        return ", ".join(found) + (f"; none for {', '.join(missing)}" if missing else "")

    @property
    def report(self) -> list[str]:
        """Nothing if no file was read."""
        return [printable(f"Columns: {self}"), printable(f"Rows: {self.rows}")] if self.used else []

    def hint(self, roles: Iterable[str]) -> str:
        """How to name the columns for those of these roles that have none."""
        used = {title for titles in self.used.values() for title in titles}
        spare = [title for title in self.titles if title not in used][:_MOST_TITLES_SHOWN]
        wanted = ",".join(f"{role}=NAME" for role in roles if role not in self.used)
        return (
            f"Name one of {', '.join(map(repr, spare))} with --columns {wanted}." if spare and wanted else ""
        )

    def without(self, role: str) -> Self:
        return replace(self, chosen={each: title for each, title in self.chosen.items() if each != role})

    def names(self, role: str) -> tuple[str, ...]:
        """By which a header line is known."""
        return (*_NAMES[role], *self.chosen.values())

    def find(self, sheet: Sheet, role: str) -> Column | None:
        self.titles.update(dict.fromkeys(filter(None, sheet.titles)))
        if role in self.chosen:
            column: Column | None = self._chosen(sheet, role)
        elif role == "audio":
            column = self._audio(sheet)
        else:
            column = sheet.column(_NAMES[role])
            if column and role == "time":
                _check_is_not_latency(sheet, column)
        if column and column.name not in self.used.setdefault(role, []):
            self.used[role].append(column.name)
        return column

    def need(self, sheet: Sheet, role: str) -> Column:
        if not len(sheet):
            raise unusable(sheet.path, "has no rows of data")
        if column := self.find(sheet, role):
            return column
        fix = f"name one of {_listed(sheet)} with --columns {role}=NAME"
        raise unusable(sheet.path, f"has no column for the {role}; {fix}")

    def _chosen(self, sheet: Sheet, role: str) -> Column:
        wanted = self.chosen[role]
        places = [place for place, title in enumerate(sheet.titles) if title == wanted] or [
            place for place, title in enumerate(sheet.titles) if words(title) == words(wanted)
        ]
        if len(places) != 1:
            count = "several columns" if places else "no column"
            cause = f"has {count} named {wanted!r}, for --columns {role}="
            raise unusable(sheet.path, f"{cause}; it has {_listed(sheet)}")
        return sheet.at(places[0])

    def _audio(self, sheet: Sheet) -> Column | None:
        taken = [words(title) for title in self.chosen.values()]
        named = [
            column
            for column in sheet.columns(_NAMES["audio"])
            if words(column.name) not in taken
            and (words(column.name) != "audio" or column.holds_spans or not any(column.texts))  # file names
        ]
        said = [column.name for column in sheet.columns(_AUDIO_NAMES) if words(column.name) != "audio"]
        candidates = [column for column in named if column.name in said]
        if not candidates:
            known = {column.name for column in sheet.columns([*_NAMES["audio"], *_NAMES["time"]])}
            others = [
                sheet.at(place)
                for place, title in enumerate(sheet.titles)
                if title not in known
                and words(title) not in taken
                and _may_be_audio(title, rivalled=bool(named))
            ]
            candidates = named + [column for column in others if column.holds_spans]
        if not candidates:
            return None
        if (
            named
            and len(candidates) == 1
            and (_SOUND.search(words(candidates[0].name)) or not _is_of_http(sheet))
        ):
            return candidates[0]
        raise _undecided(sheet, candidates, "audio", "the audio's length")


def _may_be_audio(title: str, *, rivalled: bool) -> bool:
    """Any length of time casts doubt on a rival. With no rival, only a title that speaks of sound matters."""
    text = words(title)
    return bool(
        _SPAN.search(text) and (rivalled or _SOUND.search(text)) and not _OTHER_THAN_AUDIO.search(text)
    )


def _is_of_http(sheet: Sheet) -> bool:
    places = (place for place, title in enumerate(sheet.titles) if words(title).endswith("method"))
    return any("POST" in sheet.at(place).texts for place in places)


def _check_is_not_latency(sheet: Sheet, column: Column) -> None:
    """In a log that has dates, a `time` of plain numbers is often how long each request took."""
    first = next(compress(column.texts, column.filled), ":")
    if words(column.name).split()[0] == "time" and ":" not in first and not _DATE.match(first):
        others = map(sheet.at, range(len(sheet.titles)))
        if dated := [other for other in others if _DATE.match(other.texts[0])]:
            raise _undecided(sheet, [*dated, column], "time", "the time of arrival")


def _undecided(sheet: Sheet, candidates: list[Column], role: str, meaning: str) -> PolicyError:
    titles = [column.name for column in candidates[:_MOST_TITLES_SHOWN]]
    verb = {1: "could", 2: "could both"}.get(len(titles), "could each")
    which = f"column{'s' * (len(titles) > 1)} {' and '.join(map(repr, titles))}"
    example = shlex.quote(f"{role}={next((it for it in titles if _SOUND.search(words(it))), 'NAME')}")
    return unusable(sheet.path, f"{which} {verb} be {meaning}; say which with --columns {example}")


def _listed(sheet: Sheet) -> str:
    return ", ".join(map(repr, sheet.titles[:_MOST_TITLES_SHOWN]))


def read_durations(path: Path, columns: Columns | None = None) -> list[float]:
    columns = columns or Columns()
    durations_s = []
    for file in _files(path):
        sheet = Sheet(file, columns.names("audio"))
        if _is_recorded(sheet) or is_access_log(sheet):
            recorded_s = read_traffic(path, columns=columns).requests["audio_s"]
            durations_s = recorded_s[recorded_s > 0].tolist()
            break
        columns.need(sheet, "audio")
        sheet = _with_values(sheet, columns, ["audio"])
        durations_s += _durations(columns.need(sheet, "audio"))
        columns.rows.read += len(sheet)
    if not durations_s:
        raise unusable(path, _NO_REQUESTS)
    return durations_s


def read_arrivals(path: Path, columns: Columns | None = None) -> list[RequestRow]:
    """With times that count from the first."""
    requests = read_traffic(path, columns=columns).requests
    requests["at_s"] -= requests["at_s"][0]
    return trace_format.request_rows(requests)


def read_traffic(
    path: Path, progress: Callable[[str], None] = lambda _: None, columns: Columns | None = None
) -> Traffic:
    """A file, or every one in a folder, with rows in any order. Only a recorded trace has windows."""
    files, columns = _files(path), columns or Columns()
    alone = len(files) == 1
    requests, windows = [np.empty(0, REQUEST_COLUMNS)], [np.empty(0, WINDOW_COLUMNS)]
    for number, file in enumerate(files, 1):
        progress(f"Reading file {number} of {len(files)}")
        sheet = Sheet(file, columns.names("time"))
        if _is_recorded(sheet):
            sheet, window_rows = _by_record(sheet, columns.rows)
            table = _recorded_requests(sheet, columns, alone=alone)
            windows.append(_windows(window_rows, columns, alone=alone))
            columns.rows.read += len(windows[-1])
        elif is_access_log(sheet):
            columns.rows.skip(file, sheet.broken_lines, _CUT_SHORT)
            sheet = columns.rows.keep(sheet, were_load(sheet), _NO_ENGINE)
            table = _logged_requests(sheet, columns)
        else:
            columns.need(sheet, "time")
            sheet = _with_values(sheet, columns, ["time", "audio"])
            table = _foreign_requests(sheet, columns, alone=alone)
        is_load = trace_format.needs_engine(table)
        columns.rows.read += len(columns.rows.keep(sheet, is_load.tolist(), _NO_ENGINE))
        requests.append(table[is_load])
    load = by_time(np.concatenate(requests))
    if not len(load):
        raise unusable(path, _NO_REQUESTS)
    if tick_s := reshaping.coarse_tick_s(load):
        load, columns.rows.rounded_to_s = reshaping.spread_within(load, tick_s), tick_s
    # A request that was refused before its upload takes the length of another, drawn at random.
    if len(known_s := load["audio_s"][~np.isnan(load["audio_s"])]):
        unread = np.isnan(load["audio_s"]) & ~trace_format.ended_as(load, None)
        load["audio_s"][unread] = np.random.default_rng(0).choice(known_s, unread.sum())
    return Traffic(load, by_time(np.concatenate(windows)))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Beside recorded files there may be a copy that a spreadsheet saved, which would count twice.
    files = sorted(path.glob(trace_format.FILE_PATTERN))
    for suffixes in _SUFFIXES:
        files = files or sorted(it for it in path.glob("[!.]*") if it.suffix.lower() in suffixes)
    if not files:
        raise unusable(path, "this folder holds no .csv, .jsonl or .log file")
    return [file for file in files if not _cut_within_header(file)]


def _cut_within_header(file: Path) -> bool:
    header = trace_format.HEADER.encode()
    with file.open("rb") as opened:
        start = opened.read(2 * len(header)).rstrip(b"\0")
    return header.startswith(start) or header.replace(b"model,", b"").startswith(start)  # as first released


def _is_recorded(sheet: Sheet) -> bool:
    record, version = sheet.column(["record"]), sheet.column(["version"])
    return bool(record and (version or any(text.lower() in _RECORDS for text in set(record.texts))))


def _by_record(sheet: Sheet, rows: Rows) -> tuple[Sheet, Sheet]:
    """A recorded trace's requests, and its windows."""
    if version := sheet.column(["version"]):
        sheet = rows.keep(sheet, version.parsed(_is_whole), _CUT_SHORT)
    found = _needed(sheet, "record").parsed(lambda text: choose(text, _RECORDS))
    requests, windows = (sheet.where([each == kind for each in found]) for kind in _RECORDS)
    return requests, windows


def _is_whole(version: str) -> bool:
    """A crash can cut a line short, and then it has no version."""
    if version and not re.fullmatch(rf"{trace_format.VERSION}([.,]0*)?", version):
        raise ValueError(f"this shortcue reads version {trace_format.VERSION}, not {version!r}; upgrade it")
    return bool(version)


def _with_values(sheet: Sheet, columns: Columns, roles: Sequence[str]) -> Sheet:
    """Without the rows that lack one. If most do, the column is the wrong one, or the rest are no sample."""
    rows, total = columns.rows, len(sheet)
    rows.skip(sheet.path, sheet.broken_lines, _CUT_SHORT)
    for role in roles:
        if (column := columns.find(sheet, role)) is None:
            continue
        wanted = column.filled
        if role == "audio":
            wanted = [
                is_filled and not _ZERO.fullmatch(it)
                for is_filled, it in zip(wanted, column.texts, strict=True)
            ]
        if 2 * sum(wanted) < total:
            cause = f"is empty or 0, which leaves {sum(wanted):,} of {total:,} rows"
            fix = f"remove those that are no requests, or name another column with --columns {role}=NAME"
            raise column.error(wanted.index(False), f"{cause}; {fix}")
        sheet = rows.keep(sheet, wanted, f"with no {column.name}")
    return sheet


def _requests(sheet: Sheet, columns: Columns, *, alone: bool) -> Table:
    """With what every kind of file says in the same way."""
    table = np.full(len(sheet), np.array(RequestRow(math.nan), REQUEST_COLUMNS))
    table["at_s"] = times_s(columns.need(sheet, "time"), alone=alone)
    table["attributes"] = _attributes(sheet, columns)
    if tokens := columns.find(sheet, "tokens"):
        table["tokens"] = _counts(tokens)
    return table


def _foreign_requests(sheet: Sheet, columns: Columns, *, alone: bool) -> Table:
    table = _requests(sheet, columns, alone=alone)
    if audio := columns.find(sheet, "audio"):
        table["audio_s"] = _durations(audio)
    return table


def _served_requests(sheet: Sheet, columns: Columns, windows_title: str, *, alone: bool) -> Table:
    table = _requests(sheet, columns, alone=alone)
    table["audio_s"] = _spans(columns.need(sheet, "audio"), math.nan)
    for name in ("sent_audio", "latency"):
        table[f"{name}_s"] = _spans(_needed(sheet, name))
    table["windows"] = _counts(_needed(sheet, windows_title))
    table["outcome"] = _needed(sheet, "outcome").parsed(lambda text: choose(text, Outcome))
    return table


def _recorded_requests(sheet: Sheet, columns: Columns, *, alone: bool) -> Table:
    if not len(sheet):
        return np.empty(0, REQUEST_COLUMNS)
    table = _served_requests(sheet, columns, "windows", alone=alone)
    table["prepare_s"] = _spans(_needed(sheet, "prepare"), math.nan)
    return table


def _logged_requests(sheet: Sheet, columns: Columns) -> Table:
    if not len(sheet):
        return np.empty(0, REQUEST_COLUMNS)
    table = _served_requests(sheet, columns, "calls", alone=False)
    table["at_s"] -= table["latency_s"]
    return table


def _windows(sheet: Sheet, columns: Columns, *, alone: bool) -> Table:
    table = np.empty(len(sheet), WINDOW_COLUMNS)
    if len(sheet):
        table["at_s"] = times_s(columns.need(sheet, "time"), alone=alone)
        table["audio_s"] = _spans(_needed(sheet, "audio"))
        table["latency_s"] = _spans(_needed(sheet, "latency"))
        table["tokens"] = _counts(_needed(sheet, "tokens"))
        table["replica"] = _needed(sheet, "replica").parsed(trace_format.plain_text)
        table["model"] = model.parsed(trace_format.plain_text) if (model := sheet.column(["model"])) else ""
    return table[table["tokens"] >= 0]


def _needed(sheet: Sheet, name: str) -> Column:
    if column := sheet.column([name]):
        return column
    raise unusable(sheet.path, f"is a recorded trace, but has lost its column for {name}")


def _attributes(sheet: Sheet, columns: Columns) -> list[Attributes]:
    def values(role: str, parse: Callable[[str], T]) -> list[T]:
        column = columns.find(sheet, role)
        return column.parsed(parse) if column else [parse("")] * len(sheet)

    def name(text: str) -> str:
        return unicodedata.normalize("NFC", trace_format.plain_text(text)) or "default"

    tasks = values("task", lambda text: choose(text or Task.TRANSCRIBE, Task))
    languages = values("language", parse_language)
    models = values("model", trace_format.plain_text)
    if is_access_log(sheet) and (moved := sheet.column(["overflowed_from"])):  # its `model` is what served
        models = [asked or served for asked, served in zip(moved.texts, models, strict=True)]
    return list(
        map(cache(Attributes), tasks, languages, values("tenant", name), values("class", name), models)
    )


def _durations(column: Column) -> list[float]:
    what = "a duration between 0 and 24 hours"
    return _within(column, column.seconds(), math.ulp(0), _LONGEST_AUDIO_S, what)


def _spans(column: Column, blank: float | None = None) -> list[float]:
    return _within(column, column.seconds(blank), 0, 30 * _LONGEST_AUDIO_S, "a length of time")


def _counts(column: Column) -> list[float]:
    return _within(column, column.counts(), 0, _MOST_COUNTED, f"a count from 0 to {_MOST_COUNTED:,}")


def _within(column: Column, values: list[float], least: float, most: float, what: str) -> list[float]:
    for row, value in enumerate(values):
        if value < least or value > most:
            raise column.error(row, f"{column.texts[row]!r} is not {what}")
    return values
