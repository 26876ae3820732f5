"""The access log, and a relay that keeps a stalled reader of standard error from stalling the daemon.

The relay takes over the descriptor and not only Python's logging, since gRPC, the codecs and the child
processes write there too. Making it non-blocking would not do: that changes it for whoever shares it.
"""

import json
import logging
import math
import os
import select
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from queue import SimpleQueue

from controller.service.events import Bypassed, Ended, Events
from controller.service.record import RequestRecord

MAX_WAITING_BYTES = 2**18
_STDERR = 2
_READ_BYTES = 2**16
_GATHER_S = 0.02  # waking two threads for every line would cost a busy daemon more than making the line
_LAST_LINES_S = 2.0


# Each of this logger's messages is one whole JSON object, to be written with nothing around it.
REQUEST_LOGGER = "controller.requests"
_request_log = logging.getLogger(REQUEST_LOGGER)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def log_requests(events: Events) -> None:
    events.subscribe(Ended, lambda event: _log(event.record, logging.INFO))
    events.subscribe(
        Bypassed, lambda event: _log(event.record, logging.DEBUG if event.is_poll else logging.INFO)
    )


def _log(record: RequestRecord, level: int) -> None:
    if _request_log.isEnabledFor(level):
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        _request_log.log(
            level, _encode({"time": now, "level": logging.getLevelName(level), **fields_of(record)})
        )


def fields_of(record: RequestRecord) -> dict[str, object]:
    attributes = record.attributes
    return {
        "id": record.id,
        "door": record.frontend,
        "route": record.route,
        "outcome": record.outcome,
        "status": None if record.status is None else str(record.status),  # a log index wants one type a key
        "code": record.code,
        "param": record.param,
        "cause": record.cause,
        "model": record.model or None,
        "overflowed_from": record.overflowed_from,
        "tenant": attributes.tenant,
        "class": attributes.request_class,
        "task": attributes.task,
        "language": attributes.language,
        "audio_s": None if math.isnan(record.audio_s) else round(record.audio_s, 3),
        "sent_audio_s": round(record.dispatched_audio_s, 3),
        "calls": record.calls,
        "retries": record.retries,
        "short_passes": record.short_passes,
        "redone_passes": record.redone_passes,
        "tokens": record.output_tokens,
        "replicas": record.replicas,
        "missed": record.missed,
        "stages_ms": {stage: _to_ms(seconds) for stage, seconds in record.stages.seconds.items()},
        "total_ms": _to_ms(record.stages.total_s),
        "latency_ms": _to_ms(min(record.ended_s, record.stages.booked_s) - record.arrived_s),
    }


def _to_ms(seconds: float) -> float:
    return round(seconds * 1e6) / 1e3


class LogRelay:
    def __init__(self) -> None:
        self.dropped_lines = 0
        self._waiting: SimpleQueue[bytes] = SimpleQueue()  # of whole lines; the empty one is the end
        self._waiting_bytes = 0
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        if not _can_block():
            yield
            return
        target, (source, sink) = os.dup(_STDERR), os.pipe()
        os.dup2(sink, _STDERR)
        os.close(sink)
        threading.Thread(target=self._read, args=[source], name="log reader", daemon=True).start()
        writer = threading.Thread(target=self._write, args=[target], name="log writer", daemon=True)
        writer.start()
        try:
            yield
        finally:
            sys.stderr.flush()
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), _STDERR)
            writer.join(_LAST_LINES_S)
            if not writer.is_alive():  # or else whatever is written on the way out would block
                os.dup2(target, _STDERR)
                os.close(target)

    def _read(self, source: int) -> None:
        rest = b""
        while chunk := os.read(source, _READ_BYTES):
            rest += chunk
            if end := rest.rfind(b"\n") + 1 or (len(rest) if len(rest) >= _READ_BYTES else 0):
                self._offer(rest[:end])
                rest = rest[end:]
            if len(chunk) < _READ_BYTES // 4:
                time.sleep(_GATHER_S)
        os.close(source)
        if rest:
            self._offer(rest)
        self._offer(b"")

    def _offer(self, lines: bytes) -> None:
        with self._lock:
            if self._waiting_bytes + len(lines) > MAX_WAITING_BYTES:
                self.dropped_lines += lines.count(b"\n")
            else:
                self._waiting_bytes += len(lines)
                self._waiting.put(lines)

    def _write(self, target: int) -> None:
        for lines in iter(self._waiting.get, b""):
            unwritten = _write_all(target, lines)
            with self._lock:
                self._waiting_bytes -= len(lines)
                self.dropped_lines += unwritten.count(b"\n")


def _can_block() -> bool:
    """A file cannot, and written directly it also gets the last words of a crash."""
    try:
        return sys.platform != "win32" and not stat.S_ISREG(os.fstat(_STDERR).st_mode)
    except OSError:
        return False


def _write_all(target: int, lines: bytes) -> bytes:
    """Return what could not be written, as when the reader has gone."""
    with suppress(OSError):
        while lines:
            try:
                lines = lines[os.write(target, lines) :]
            except BlockingIOError:
                select.select([], [target], [])
    return lines


relay = LogRelay()  # a process has one standard error
