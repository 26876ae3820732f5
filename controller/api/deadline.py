"""How long an HTTP client says that it will wait."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from controller.policy.notation import parse_duration_s
from controller.service.invalid import InvalidRequestError

TIMEOUT_HEADER = "x-shortcue-timeout"
_READ_HINT = "x-stainless-read-timeout"  # OpenAI's Python SDK: the longest silence, once it has sent all
_WHOLE_HINT = "x-stainless-timeout"  # its others: from the start, in whole seconds, rounded down
_LEAST_KEEP_ALIVE_S = 0.1


@dataclass(frozen=True, slots=True)
class Patience:
    """Seconds, or infinity for what was not said."""

    total_s: float = math.inf
    whole_hint_s: float = math.inf
    read_hint_s: float = math.inf

    def deadline_s(self, started_s: float, uploaded_s: float, *, stream: bool) -> float:
        """A stream's events keep an SDK waiting, so its hints are no deadline there."""
        if stream or self.total_s < math.inf:
            return started_s + self.total_s
        return min(started_s + self.whole_hint_s + 1, uploaded_s + self.read_hint_s)

    def keep_alive_s(self, usual_s: float) -> float:
        """Often enough that the client's timeout never passes."""
        return min(usual_s, max(min(self.read_hint_s, self.whole_hint_s) / 2, _LEAST_KEEP_ALIVE_S))


def patience_of(headers: Mapping[str, str]) -> Patience:
    """A hint that cannot be read is ignored, since the client's author did not write it."""
    stated = headers.get(TIMEOUT_HEADER, "").strip()
    total_s = _seconds(stated)
    if stated and total_s == math.inf:
        message = f"X-Shortcue-Timeout must be a time above 0, such as 30 or 500ms, not {stated[:40]!r}."
        raise InvalidRequestError(message, param=TIMEOUT_HEADER)
    return Patience(total_s, _seconds(headers.get(_WHOLE_HINT, "")), _seconds(headers.get(_READ_HINT, "")))


def _seconds(text: str) -> float:
    if not text:
        return math.inf
    for parse in (float, parse_duration_s):
        try:
            seconds = parse(text[:40])
        except ValueError:
            continue
        return seconds if seconds > 0 else math.inf
    return math.inf
