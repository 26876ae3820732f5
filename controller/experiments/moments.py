"""A column of times, as programs and spreadsheets write them. What could be read in two ways is refused."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from controller.experiments.sheet import Column

_LATEST_UNIX_S = 1e11
_SPREADSHEET_DAYS = range(36_526, 73_051)  # the years 2000 to 2099
_YEAR_FIRST = re.compile(r"\d{4}([-/])\d\d\1\d\d([ T]|$)")
_YEAR_LAST = re.compile(r"(\w{1,9}[-/. ]\w{1,9}[-/., ]+\d{2,4})(?:,? +(.+))?")
_DATE_FORMS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%d %b %y", "%b %d %Y", "%d %B %Y")
_TIME_OF_DAY = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?", re.IGNORECASE)
_AS_ISO = "format the column as ISO times, such as 2026-03-01 14:30:05.250"


def times_s(column: Column) -> list[float]:
    """Only the intervals between them are sure."""
    first = column.texts[0]
    if _YEAR_FIRST.match(first):
        return column.parsed(_iso_s)
    if _YEAR_LAST.fullmatch(first) and not re.fullmatch(r"[\d. ]+,\d+", first):
        return _local_times_s(column)
    if re.fullmatch(r"\d+:\d\d([.,]\d+)?", first):
        raise column.error(0, f"{first} has lost its date, or its seconds; {_AS_ISO}")
    found_s = column.seconds()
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


def _local_times_s(column: Column) -> list[float]:
    """Whether the day or the month comes first matters only if both fit, and give different intervals."""
    parts = column.parsed(_date_and_seconds)
    dates = list(dict.fromkeys(date for date, _ in parts))
    readings = set()
    for form in _DATE_FORMS:
        if form.startswith("%m") and "." in dates[0]:
            continue  # those who write dots put the day first
        with suppress(ValueError):
            days = [datetime.strptime(" ".join(re.findall(r"\w+", date)), form).toordinal() for date in dates]
            readings.add(tuple(day - days[0] for day in days))
    if len(readings) != 1:
        cause = "could have the day or the month first" if readings else "are not all real dates of one form"
        raise column.error(0, f"{dates[0]} and the dates below it {cause}; {_AS_ISO}")
    day_of = dict(zip(dates, readings.pop(), strict=True))
    return [86_400 * day_of[date] + since_midnight_s for date, since_midnight_s in parts]


def _date_and_seconds(text: str) -> tuple[str, float]:
    whole = _YEAR_LAST.fullmatch(text)
    clock = whole and _TIME_OF_DAY.fullmatch(whole[2] or "0:00")
    if not whole or not clock or int(clock[1]) > 23:
        raise ValueError(f"{text!r} is not a date and a time; {_AS_ISO}")
    hours = int(clock[1]) % 12 + 12 * (clock[4].lower() == "pm") if clock[4] else int(clock[1])
    return whole[1], 3600 * hours + 60 * int(clock[2]) + float((clock[3] or "0").replace(",", "."))
