"""The daemon's own log as a trace. It has the requests, but not the windows from which an engine is fitted.

A line is written when its request ends, so the arrival is the line's time less its latency.
"""

from controller.core.request import REFUSALS
from controller.traces.sheet import Sheet

_KEYS = ("route", "outcome", "code", "audio_s", "calls")
_UPLOADS = ("/transcriptions", "/translations", "/infer", "Infer")  # another model's route ends with its name


def is_access_log(sheet: Sheet) -> bool:
    return {*_KEYS, "door", "latency_ms"} <= set(sheet.titles)


def were_load(sheet: Sheet) -> list[bool]:
    """For each line, whether a recorded trace would have it."""
    columns = (sheet.at(sheet.titles.index(key)).texts for key in _KEYS)
    return [_was_load(*line) for line in zip(*columns, strict=True)]


def _was_load(route: str, outcome: str, code: str, audio_s: str, calls: str) -> bool:
    if route == "job" or "/jobs" in route:  # they take what is spare
        return False
    if calls not in ("", "0"):
        return True
    is_upload = route.endswith(_UPLOADS)
    return outcome in REFUSALS and code != "quota_exceeded" and (bool(audio_s) or is_upload)
