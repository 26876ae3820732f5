"""Records the traffic as a trace. A disk that is slow, full or gone costs records, and never a request."""

import asyncio
import logging
import math
import threading
import time
from collections import deque
from pathlib import Path

from controller.core.outcome import Outcome
from controller.policy.trace import TracePolicy
from controller.service.accounts.entry import Door, Entry
from controller.service.entrance.quotas import QUOTA_EXCEEDED
from controller.service.services import Services
from controller.service.traffic.tap import Record, Tap
from controller.service.traffic.trace_files import TraceFiles
from controller.simulation import trace_format
from controller.simulation.traffic import RequestRecord

log = logging.getLogger(__name__)

MOST_WAITING_RECORDS = 50_000
_WRITE_EVERY_S = 1.0
_LAST_WRITE_S = 2.0
_CLOCK_STEP_S = 1.0  # a smaller drift of the wall clock is not followed, so that intervals stay exact


class Recorder:
    def __init__(self, services: Services) -> None:
        self._policy = services.policy
        self._waiting: deque[Record] = deque()
        self._overflowed = 0  # counted on the event loop
        self._closing = threading.Event()
        # Not an executor's thread, which a hung disk would keep from ever letting the daemon exit.
        self._writer = threading.Thread(target=self._keep_writing, name="trace", daemon=True)
        # These are the writer's own.
        self._section = TracePolicy()
        self._files: TraceFiles | None = None
        self._epoch_s = 0.0  # the Unix time at which the monotonic clock read 0
        self._overflow_told = 0
        self._unwritten = 0  # since writing began to fail
        Tap(services.dispatcher, self._keep)
        services.ledger.listeners.append(self._keep_if_refused_unread)

    async def start(self) -> None:
        self._writer.start()

    async def close(self) -> None:
        self._closing.set()
        if self._writer.is_alive():
            await asyncio.to_thread(self._writer.join, _LAST_WRITE_S)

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

    def _keep(self, record: Record) -> None:
        if self._policy.current.trace.folder is None:
            return
        if len(self._waiting) < MOST_WAITING_RECORDS:
            self._waiting.append(record)
        else:
            self._overflowed += 1

    def _keep_if_refused_unread(self, entry: Entry) -> None:
        """The dispatcher never sees these, and without them a trace of an overload would show none."""
        wanted_room = (
            entry.outcome in (Outcome.REJECTED, Outcome.UNAVAILABLE) and entry.code != QUOTA_EXCEEDED
        )
        if wanted_room and entry.audio_s is None and entry.door is not Door.WEBSOCKET:
            at_s, unknown = entry.stages.captured_s, math.nan
            self._keep(RequestRecord(at_s, unknown, 0, 0, 0, unknown, 0, entry.outcome, entry.traits))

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

    def _append(self, files: TraceFiles, records: list[Record]) -> None:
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
