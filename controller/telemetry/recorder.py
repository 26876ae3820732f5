"""Records the traffic as a trace. A disk that is slow, full or gone costs records, and never a request."""

import asyncio
import logging
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from controller.core.request import Outcome
from controller.policy.schema import TracePolicy
from controller.service.events import Ended, Events, Served
from controller.service.record import Frontend, RequestRecord
from controller.service.services import Services
from controller.traces import format as trace_format
from controller.traces.format import FILE_PATTERN, HEADER, RequestRow, WindowRow

log = logging.getLogger(__name__)

_LEAST_FILES = 8  # so that deleting the oldest loses little
_MOST_FILE_BYTES = 8_000_000  # about 100,000 rows, which any spreadsheet opens
MOST_WAITING_RECORDS = 50_000
_WRITE_EVERY_S = 1.0
_LAST_WRITE_S = 2.0
_CLOCK_STEP_S = 1.0  # a smaller drift of the wall clock is not followed, so that intervals stay exact


Row = RequestRow | WindowRow


def subscribe_to_rows(events: Events, keep: Callable[[Row], None], *, background: bool = True) -> None:
    """Rows are on the monotonic clock."""

    def served(event: Served) -> None:
        keep(
            WindowRow(event.sent_s, event.audio_s, event.tokens, event.latency_s, event.address, event.model)
        )

    def ended(event: Ended) -> None:
        if _was_load(record := event.record) and (background or not record.is_background):
            work = (record.served_audio_s, record.served_windows, record.output_tokens)
            times_s = (record.prepare_s, record.latency_s)
            keep(
                RequestRow(
                    record.arrived_s, record.audio_s, *work, *times_s, record.outcome, record.attributes
                )
            )

    events.subscribe(Served, served)
    events.subscribe(Ended, ended)


def _was_load(record: RequestRecord) -> bool:
    """Uploads that were refused unread count too, or a trace of an overload would show none."""
    wanted_room = record.outcome in (Outcome.REJECTED, Outcome.UNAVAILABLE) and not record.over_quota
    return bool(record.serial) or (wanted_room and record.frontend is not Frontend.WEBSOCKET)


class TraceFiles:
    """Files that are appended to, begun anew when full, and deleted when old. It blocks.

    It never adds to a file from an earlier run, whose last line may have been cut short.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._file_bytes = min(max_bytes // _LEAST_FILES, _MOST_FILE_BYTES)
        self._path: Path | None = None
        self._size_bytes = 0

    def append(self, lines: deque[bytes]) -> None:
        """Write them all, or raise OSError and leave in `lines` those that were not written."""
        while lines:
            if self._path is None or not self._takes(self._path, lines[0]):
                self._path, self._size_bytes = self._next_path(), 0
            chunk = [] if self._size_bytes else [HEADER.encode()]
            size_bytes, taken = self._size_bytes + sum(map(len, chunk)), 0
            for line in lines:
                if taken and size_bytes + len(line) > self._file_bytes:
                    break
                chunk.append(line)
                size_bytes, taken = size_bytes + len(line), taken + 1
            self._write(self._path, b"".join(chunk))
            self._size_bytes = size_bytes
            for _ in range(taken):
                lines.popleft()

    def _takes(self, path: Path, line: bytes) -> bool:
        """Not if it is full, nor if someone has moved, deleted or changed it."""
        try:
            return path.stat().st_size == self._size_bytes <= self._file_bytes - len(line)
        except FileNotFoundError:
            return False

    def _write(self, path: Path, content: bytes) -> None:
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            with suppress(OSError):  # a full disk takes a part of it
                if self._size_bytes:
                    os.truncate(path, self._size_bytes)
                else:
                    path.unlink()
            raise

    def _next_path(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        room_bytes = self._max_bytes - self._file_bytes
        for path in sorted(self._folder.glob(FILE_PATTERN), reverse=True):
            with suppress(FileNotFoundError):  # another daemon may share the folder
                if (room_bytes := room_bytes - path.stat().st_size) < 0:
                    path.unlink()
        return self._folder / f"trace-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(2)}.csv"


class Recorder:
    def __init__(self, services: Services) -> None:
        self._policy = services.policy
        self._models = services.models
        self._waiting: deque[Row] = deque()
        self._overflowed = 0  # counted on the event loop
        self._closing = threading.Event()
        # These are the writer's own.
        self._section = TracePolicy()
        self._files: TraceFiles | None = None
        self._epoch_s = 0.0  # the Unix time at which the monotonic clock read 0
        self._overflow_told = 0
        self._unwritten = 0  # since writing began to fail
        subscribe_to_rows(services.events, self._keep)

    async def run(self) -> None:
        # Not an executor's thread, which a hung disk would keep from ever letting the daemon exit.
        writer = threading.Thread(target=self._keep_writing, name="trace", daemon=True)
        writer.start()
        try:
            await asyncio.Future()
        finally:
            self._closing.set()
            await asyncio.to_thread(writer.join, _LAST_WRITE_S)

    def write(self) -> None:
        """Write what waits, and then follow the policy. It blocks."""
        if self._files is None:
            self._follow_policy()
        records = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if records and self._files:
            self._append(self._files, records)
        if lost := self._overflowed - self._overflow_told:
            self._overflow_told += lost
            log.warning("the trace lost %d records, because its disk is too slow", lost)
        self._follow_policy()

    def _keep(self, record: Row) -> None:
        if self._policy.current.trace.folder is None:
            return
        if len(self._waiting) < MOST_WAITING_RECORDS:
            self._waiting.append(record if self._policy.current.models else self._named(record))
        else:
            self._overflowed += 1

    def _named(self, record: Row) -> Row:
        """A model that the policy does not list has its servers' name, as in the log."""
        name = self._models.default.public_name
        if isinstance(record, WindowRow):
            return record._replace(model=name)
        return record._replace(attributes=replace(record.attributes, model=name))

    def _keep_writing(self) -> None:
        self._follow_policy()
        closing = False
        while not closing:
            closing = self._closing.wait(_WRITE_EVERY_S)
            try:
                self.write()
            except Exception:  # the next records may do better
                log.exception("recording the trace went wrong")

    def _follow_policy(self) -> None:
        section = self._policy.current.trace
        if section == self._section:
            return
        self._section, self._files = section, None
        if section.folder is not None:
            folder = Path(section.folder).expanduser().absolute()
            self._files = TraceFiles(folder, section.max_size)
            log.info("recording a trace in %s", folder)

    def _append(self, files: TraceFiles, records: list[Row]) -> None:
        if abs((epoch_s := time.time() - time.monotonic()) - self._epoch_s) > _CLOCK_STEP_S:
            self._epoch_s = epoch_s
        dated = (record._replace(at_s=record.at_s + self._epoch_s) for record in records)
        lines = deque(line.encode(errors="replace") for line in trace_format.lines(dated))
        try:
            files.append(lines)
        except OSError as error:
            if not self._unwritten:
                log.warning("cannot write the trace in %s: %s", self._section.folder, error.strerror)
            self._unwritten += len(lines)
        else:
            if self._unwritten:
                log.warning("writing the trace again; %d records were lost", self._unwritten)
            self._unwritten = 0
