"""A CSV file as people and spreadsheets save it: any delimiter, a title above, decimal commas, local dates.

A log of one JSON object a line is read as the same table, with its keys as titles. Those of an inner
object are titled `outer.inner`.

A number or a time that could be read in two ways is refused.
"""

import copy
import csv
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import compress, pairwise
from pathlib import Path
from typing import Self, TypeVar

from controller.policy.problems import PolicyError, unusable
from controller.policy.tree import read_lines
from controller.policy.values import parse_duration_s, parse_number

T = TypeVar("T")

_MAX_FILE_BYTES = 512 * 1024 * 1024
_HEADER_WITHIN_LINES = 30
_JSON_WITHIN_LINES = 10_000  # a server that starts has much else to say
_MOST_KEYS = 500  # every row has a cell for each
_DELIMITERS = ",;\t|"
_UNITS_S = {
    **dict.fromkeys(("", "s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
    "us": 1e-6,
    "ns": 1e-9,
    "hours": 3600.0,
}
_BEFORE_UNIT = re.compile(r".*(audio|duration|length|offset|arrival|arrived|time(stamp)?)")  # DURATIONMS
_SPAN = re.compile(rf"[+-]?[.,]?\d[\d.,: ]*(e[+-]?\d+)?(m|h|{'|'.join(_UNITS_S)})", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_WITH_DECIMAL_COMMA = re.compile(r"[1-9]\d{0,2}([. ]\d{3})+,\d+")
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d([.,]\d+)?)")
_NO_VALUE = {"", "-", "null", "none", "nan", "na", "n/a", "#n/a", "\\n"}  # the last is a database's \N
# journalctl, `kubectl logs --prefix` and Compose put their own words before the daemon's.
_JSON_OBJECT = re.compile(r'(?:[^"{]{0,300} (?=\{"time":)| *)(\{ *"[^"]+" *:.*)')
_FOOTER = re.compile(r"((grand|sub) ?)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)

_LATEST_UNIX_S = 1e11
_SPREADSHEET_DAYS = range(36_526, 73_051)  # the years 2000 to 2099
_YEAR_FIRST = re.compile(r"\d{4}([-/])\d\d\1\d\d([ T]|$)")
_COMMON_LOG_TIME = re.compile(r"\[?(\d\d/[A-Za-z]{3}/\d{4}:\d\d:\d\d:\d\d [+-]\d{4})\]?")  # nginx, Apache
_YEAR_LAST = re.compile(r"(\w{1,9}[-/. ]\w{1,9}[-/., ]+\d{2,4})(?:,? +(.+))?")
_DATE_FORMS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%d %b %y", "%b %d %Y", "%d %B %Y")
_TIME_OF_DAY = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?", re.IGNORECASE)
_ROUNDED_UNIX = re.compile(r"\d([.,]\d{1,8})?e\+?(0?9|1\d)", re.IGNORECASE)
_HALF_A_DAY_S = 12 * 3600
_AS_ISO = "format the column as ISO times, such as 2026-03-01 14:30:05.250"


@dataclass(frozen=True, slots=True)
class Column:
    sheet: "Sheet"
    name: str
    unit_s: float
    texts: Sequence[str]

    @property
    def holds_spans(self) -> bool:
        """Whether any cell could be a length of time."""
        return any(map(_SPAN.fullmatch, self.texts))

    @property
    def filled(self) -> list[bool]:
        return [text.lower() not in _NO_VALUE for text in self.texts]

    def parsed(self, parse: Callable[[str], T]) -> list[T]:
        values: dict[str, T] = {}
        for text in dict.fromkeys(self.texts):
            try:
                values[text] = parse(text)
            except ValueError as error:
                raise self.error(self.texts.index(text), str(error)) from None
        return [values[text] for text in self.texts]

    def seconds(self, blank: float | None = None) -> list[float]:
        """An empty cell is an error, unless `blank` stands for it."""

        def parse(text: str) -> float:
            if not text and blank is not None:
                return blank
            if not math.isfinite(value_s := self._seconds(text)):
                raise ValueError(f"{text!r} is too large")
            return value_s

        return self.parsed(parse)

    def counts(self) -> list[float]:
        """An empty cell is NaN."""

        def parse(text: str) -> float:
            if _GROUPED_OR_DECIMAL.fullmatch(text) and self.sheet.has_decimal_commas():
                return self._seconds(text)
            return float(parse_number(text, whole=True)) if text else math.nan

        return self.parsed(parse)

    def error(self, row: int, cause: str) -> PolicyError:
        return unusable(self.sheet.path, cause, self.sheet.lines[row], (self.name,))

    def _seconds(self, text: str) -> float:
        if not text:
            raise ValueError("is empty")
        if _GROUPED_OR_DECIMAL.fullmatch(text):  # 1,234 and 1.234 mean what the sheet's other numbers show
            if self.sheet.has_decimal_commas():
                return float(text.replace(".", "").replace(",", ".")) * self.unit_s
        elif _NUMBER.fullmatch(text):
            return float(text.replace(",", ".")) * self.unit_s
        if clock := _CLOCK.fullmatch(text):
            return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        if _GROUPED_WITH_DECIMAL_COMMA.fullmatch(text):
            return float(re.sub(r"[. ]", "", text).replace(",", ".")) * self.unit_s
        if text[-1].isalpha() and text[0].isdigit():
            return parse_duration_s(text)
        return float(parse_number(text)) * self.unit_s


class Sheet:
    """Its header is the line that has one of `names`. A file of bare numbers is one column, of the first."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path = path
        lines = read_lines(path, _MAX_FILE_BYTES)
        self.titles: tuple[str, ...] = ()
        self.lines: list[int] = []  # each row's number in the file
        self.broken_lines: list[int] = []  # of JSON that was cut short
        self._rows: list[tuple[str, ...]] = []
        self.has_decimal_commas: Callable[[], bool] = cache(self._shows_decimal_commas)  # its parts share it
        if lines[0].strip() == "[" or lines[0].startswith("[{"):
            lines = _one_object_a_line(lines)
        if any(map(_JSON_OBJECT.fullmatch, lines[:_JSON_WITHIN_LINES])):
            self._read_json(lines)
        else:
            self._read_csv(lines, names)

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, wanted: Sequence[bool]) -> Self:
        part = copy.copy(self)
        part.lines, part._rows = list(compress(self.lines, wanted)), list(compress(self._rows, wanted))
        return part

    def column(self, names: Sequence[str]) -> Column | None:
        """The one with the first of `names` that the sheet has."""
        for name in names:
            found = self.columns([name])
            if len(found) > 1:
                titles = " and ".join(repr(column.name) for column in found)
                cause = f"columns {titles} could both be the {name}; keep one, or choose with --columns"
                raise unusable(self.path, cause)
            if found:
                return found[0]
        return None

    def columns(self, names: Sequence[str]) -> list[Column]:
        return [self.at(place) for place, title in enumerate(self.titles) if _is_named(title, names)]

    def at(self, place: int) -> Column:
        title = self.titles[place]
        texts = [row[place] if place < len(row) else "" for row in self._rows]
        unit = _BEFORE_UNIT.sub("", words(title).rpartition(" ")[2])
        return Column(self, title, _UNITS_S.get(unit, 1.0), texts)

    def _shows_decimal_commas(self) -> bool:
        with_commas = (text for row in self._rows for text in row if "," in text)
        return any(
            _GROUPED_WITH_DECIMAL_COMMA.fullmatch(text)
            or (_NUMBER.fullmatch(text) and not _GROUPED_OR_DECIMAL.fullmatch(text))
            for text in with_commas
        )

    def _read_csv(self, lines: list[str], names: Sequence[str]) -> None:
        header_line, delimiter, self.titles = self._find_header(lines, names)
        if len(self.titles) == 1:
            delimiter = "\t"  # so that a decimal comma does not split the only column
        reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=False)
        try:
            for row in reader:
                self._add(header_line + reader.line_num, tuple(map(str.strip, row)))
        except csv.Error as error:
            line = header_line + reader.line_num
            raise unusable(self.path, f"cannot be read as CSV: {error}", line) from None

    def _read_json(self, lines: list[str]) -> None:
        """Lines of plain text are the log's other messages, and no rows."""
        decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
        titles: dict[str, None] = {}
        for number, line in enumerate(lines, 1):
            if not (found := _JSON_OBJECT.fullmatch(line)):
                continue
            try:
                fields = _flattened(decoder.decode(found[1]), titles)
            except (ValueError, RecursionError):
                self.broken_lines.append(number)
                continue
            cells = {key: value.strip() for key, value in fields.items() if isinstance(value, str)}
            titles.update(dict.fromkeys(fields))
            if len(titles) > _MOST_KEYS:
                raise unusable(self.path, f"its lines have over {_MOST_KEYS} different keys", number)
            self.lines.append(number)
            self._rows.append(tuple(cells.get(title, "") for title in titles))
        self.titles, self.has_decimal_commas = tuple(titles), lambda: False

    def _add(self, line: int, row: tuple[str, ...]) -> None:
        if not any(row) or row[0].startswith(("# ", "```")) or row[: len(self.titles)] == self.titles:
            return
        if _FOOTER.fullmatch(row[0]):
            return
        if any(row[len(self.titles) :]):
            cause = f"has {len(row)} values, but the header has {len(self.titles)}"
            raise unusable(self.path, f"{cause}; quote any value that holds the delimiter", line)
        self.lines.append(line)
        self._rows.append(row)

    def _find_header(self, lines: list[str], names: Sequence[str]) -> tuple[int, str, tuple[str, ...]]:
        top = [line[:10_000] for line in lines[:_HEADER_WITHIN_LINES]]
        headers = []
        for number, line in enumerate(top, 1):
            split = {
                mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
                for mark in _DELIMITERS
            }
            delimiter = max(_DELIMITERS, key=lambda mark: len(split[mark]))
            titles = tuple(title.strip() for title in split[delimiter])
            if any(_is_named(title, names) for title in titles):
                headers.append((number, delimiter, titles))
        if headers:  # a title such as "Arrival times" has a column's name too
            return max(headers, key=lambda header: sum(title[:1].isalpha() for title in header[2]))
        if all(_NUMBER.fullmatch(line.strip()) for line in top if line.strip()):
            return 0, "\t", (names[0],)
        wanted = ", ".join(f"{name}_s" for name in names[:3])
        cause = f"has no column with a name such as {wanted} in its first {len(top)} lines"
        raise unusable(self.path, f"{cause}; name yours with --columns time=NAME,audio=NAME")


def _flattened(fields: dict[str, object], titles: Collection[str]) -> dict[str, object]:
    """Inner keys may be data, and all differ, so they get only half of the titles."""
    flat = {key: value for key, value in fields.items() if not isinstance(value, dict)}
    for outer, inner in fields.items():
        if isinstance(inner, dict):
            for key, value in inner.items():
                if (title := f"{outer}.{key}") in titles or len(titles) + len(flat) < _MOST_KEYS / 2:
                    flat[title] = value
    return flat


def _one_object_a_line(lines: list[str]) -> list[str]:
    """Of a JSON array. Its items' numbers then stand for line numbers."""
    with suppress(ValueError, RecursionError):
        return [json.dumps(item) for item in json.loads("\n".join(lines))]
    return lines


def words(title: str) -> str:
    """`audioLength (ms)` and `AUDIO_LENGTH_MS` are both `audio length ms`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).casefold()))


def _is_named(title: str, names: Sequence[str]) -> bool:
    """Whether it is titled `name`, `name_s` or `Name (ms)`."""
    title = _joined(title)
    return any(
        title.startswith(name) and title.removeprefix(name) in _UNITS_S for name in map(_joined, names)
    )


@lru_cache
def _joined(title: str) -> str:
    return words(title).replace(" ", "")


def times_s(column: Column, *, alone: bool) -> list[float]:
    """If it is `alone`, and not joined with another file's, only the intervals between them are sure."""
    first = column.texts[0]
    if _YEAR_FIRST.match(first):
        return column.parsed(_iso_s)
    if _COMMON_LOG_TIME.fullmatch(first):
        return column.parsed(_common_log_s)
    if _YEAR_LAST.fullmatch(first) and not re.fullmatch(r"[\d. ]+,\d+", first):
        return _local_times_s(column, alone=alone)
    if re.fullmatch(r"\d+:\d\d([.,]\d+)?", first):
        raise column.error(0, f"{first} has lost its date, or its seconds; {_AS_ISO}")
    if all(map(_ROUNDED_UNIX.fullmatch, column.texts)):
        raise column.error(0, f"{first} has lost its last digits in a spreadsheet; {_AS_ISO}")
    found_s = column.seconds()
    if ":" in first:
        for row, (before_s, after_s) in enumerate(pairwise(found_s), 1):
            if before_s - after_s > _HALF_A_DAY_S:
                raise column.error(row, f"{column.texts[row]} could be on the next day; {_AS_ISO}")
    if found_s[0] > _LATEST_UNIX_S:
        raise column.error(0, f"{first} is too large for seconds; name its unit, as in timestamp_ms")
    if column.name.lower() in ("timestamp", "time") and all(int(day) in _SPREADSHEET_DAYS for day in found_s):
        cause = f"{first} could be seconds or a spreadsheet's date"
        raise column.error(0, f"{cause}; name it timestamp_s, or {_AS_ISO}")
    return found_s


def _iso_s(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"{text!r} is not an ISO time, such as 2026-03-01 14:30:05.250") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _common_log_s(text: str) -> float:
    try:
        return datetime.strptime(text.strip("[]"), "%d/%b/%Y:%H:%M:%S %z").timestamp()
    except ValueError:
        raise ValueError(f"{text!r} is not a time such as 02/Mar/2026:09:00:00 +0000") from None


def _local_times_s(column: Column, *, alone: bool) -> list[float]:
    """Whether the day or the month comes first matters only if both fit, and give different times."""
    parts = column.parsed(_date_and_seconds)
    dates = list(dict.fromkeys(date for date, _ in parts))
    readings = set()
    for form in _DATE_FORMS:
        if form.startswith("%m") and "." in dates[0]:
            continue  # those who write dots put the day first
        with suppress(ValueError):
            days = (datetime.strptime(" ".join(re.findall(r"\w+", date)), form) for date in dates)
            days_s = [day.replace(tzinfo=UTC).timestamp() for day in days]
            readings.add(tuple(day_s - days_s[0] if alone else day_s for day_s in days_s))
    if len(readings) != 1:
        cause = "could have the day or the month first" if readings else "are not all real dates of one form"
        raise column.error(0, f"{dates[0]} and the dates below it {cause}; {_AS_ISO}")
    midnights_s = dict(zip(dates, readings.pop(), strict=True))
    return [midnights_s[date] + since_midnight_s for date, since_midnight_s in parts]


def _date_and_seconds(text: str) -> tuple[str, float]:
    whole = _YEAR_LAST.fullmatch(text)
    clock = whole and _TIME_OF_DAY.fullmatch(whole[2] or "0:00")
    if not whole or not clock or int(clock[1]) > 23:
        raise ValueError(f"{text!r} is not a date and a time; {_AS_ISO}")
    hours = int(clock[1]) % 12 + 12 * (clock[4].lower() == "pm") if clock[4] else int(clock[1])
    return whole[1], 3600 * hours + 60 * int(clock[2]) + float((clock[3] or "0").replace(",", "."))
