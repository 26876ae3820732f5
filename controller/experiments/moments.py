"""A column of times, as programs and spreadsheets write them. What could be read in two ways is refused."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise

from controller.experiments.sheet import Column

_LATEST_UNIX_S = 1e11
_SPREADSHEET_DAYS = range(36_526, 73_051)  # the years 2000 to 2099
_YEAR_FIRST = re.compile(r"\d{4}([-/])\d\d\1\d\d([ T]|$)")
_YEAR_LAST = re.compile(r"(\w{1,9}[-/. ]\w{1,9}[-/., ]+\d{2,4})(?:,? +(.+))?")
_DATE_FORMS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%d %b %y", "%b %d %Y", "%d %B %Y")
_TIME_OF_DAY = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?", re.IGNORECASE)
_ROUNDED_UNIX = re.compile(r"\d([.,]\d{1,8})?e\+?(0?9|1\d)", re.IGNORECASE)
_HALF_A_DAY_S = 12 * 3600
_AS_ISO = "format the column as ISO times, such as 2026-03-01 14:30:05.250"


def times_s(column: Column, *, alone: bool) -> list[float]:
    """If it is `alone`, and not joined with another file's, only the intervals between them are sure."""
    first = column.texts[0]
    if _YEAR_FIRST.match(first):
        return column.parsed(_iso_s)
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
        raise column.error(
            0, f"{first} could be seconds or a spreadsheet's date; name it timestamp_s, or {_AS_ISO}"
        )
    return found_s


def _iso_s(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"{text!r} is not an ISO time, such as 2026-03-01 14:30:05.250") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _local_times_s(column: Column, *, alone: bool) -> list[float]:
    """Whether the day or the month comes first matters only if both fit, and give different times."""
    parts = column.parsed(_date_and_seconds)
    dates = list(dict.fromkeys(date for date, _ in parts))
    readings = set()
    for form in _DATE_FORMS:
        if form.startswith("%m") and "." in dates[0]:
            continue  # those who write dots put the day first
        with suppress(ValueError):
            days_s = [_midnight_s(date, form) for date in dates]
            readings.add(tuple(day_s - days_s[0] if alone else day_s for day_s in days_s))
    if len(readings) != 1:
        cause = "could have the day or the month first" if readings else "are not all real dates of one form"
        raise column.error(0, f"{dates[0]} and the dates below it {cause}; {_AS_ISO}")
    midnights_s = dict(zip(dates, readings.pop(), strict=True))
    return [midnights_s[date] + since_midnight_s for date, since_midnight_s in parts]


def _midnight_s(date: str, form: str) -> float:
    return datetime.strptime(" ".join(re.findall(r"\w+", date)), form).replace(tzinfo=UTC).timestamp()


def _date_and_seconds(text: str) -> tuple[str, float]:
    whole = _YEAR_LAST.fullmatch(text)
    clock = whole and _TIME_OF_DAY.fullmatch(whole[2] or "0:00")
    if not whole or not clock or int(clock[1]) > 23:
        raise ValueError(f"{text!r} is not a date and a time; {_AS_ISO}")
    hours = int(clock[1]) % 12 + 12 * (clock[4].lower() == "pm") if clock[4] else int(clock[1])
    return whole[1], 3600 * hours + 60 * int(clock[2]) + float((clock[3] or "0").replace(",", "."))
