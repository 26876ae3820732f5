"""Takes one entry for each request that any door has answered, logs it, and tells the listeners."""

import json
import logging
from collections.abc import Callable
from datetime import UTC, datetime

from controller.service.accounts.entry import Entry

# Each of this logger's messages is one whole JSON object, to be written with nothing around it.
REQUEST_LOGGER = "controller.requests"

log = logging.getLogger(__name__)
_request_log = logging.getLogger(REQUEST_LOGGER)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Ledger:
    def __init__(self) -> None:
        self.listeners: list[Callable[[Entry], None]] = []

    def record(self, entry: Entry) -> None:
        """Call it exactly once for each request for a transcript, however that ended."""
        self.mention(entry, logging.INFO)
        for listener in self.listeners:
            try:
                listener(entry)
            except Exception:  # the client has its answer, and the other listeners are still owed theirs
                log.exception("accounting for request %s went wrong", entry.id)

    def mention(self, entry: Entry, level: int) -> None:
        """Log it without counting it, as befits a probe or a look at the status."""
        entry.close()
        if _request_log.isEnabledFor(level):
            _request_log.log(level, _encode(_line(entry, level)))


def _line(entry: Entry, level: int) -> dict[str, object]:
    traits = entry.traits
    return {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "level": logging.getLevelName(level),
        "id": entry.id,
        "door": entry.door,
        "route": entry.route,
        "outcome": entry.outcome,
        "status": None if entry.status is None else str(entry.status),  # a log index wants one type a key
        "code": entry.code,
        "param": entry.param,
        "cause": entry.cause,
        "tenant": traits.tenant,
        "class": traits.request_class,
        "task": traits.task,
        "language": traits.language,
        "audio_s": None if entry.audio_s is None else round(entry.audio_s, 3),
        "sent_audio_s": round(entry.request.dispatched_audio_s, 3) if entry.request else 0.0,
        "calls": entry.calls,
        "retries": entry.retries,
        "stages_ms": {stage: _to_ms(seconds) for stage, seconds in entry.stages.seconds.items()},
        "total_ms": _to_ms(entry.stages.total_s),
        "latency_ms": _to_ms(entry.latency_s),
    }


def _to_ms(seconds: float) -> float:
    return round(seconds * 1e6) / 1e3
