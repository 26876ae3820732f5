"""Runs one model's stored jobs through the one pipeline, on spare capacity and earliest due first.

Only as many jobs run as it takes to keep the replicas supplied. The scheduler sees each as a short
background request, whose deadline is the time by which it must end if all that are behind it are to be on
time. While that is far off, fill holds it back for tighter work, and it sends nothing while anything but a
job waits. As it nears, the job presses: it is no longer held back, and takes its turn like any request.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from controller.audio.reader import SampleReader
from controller.audio.recording import Recording
from controller.audio.samples import RATE_HZ
from controller.backends.backend import WindowQuery, WindowReply
from controller.core.request import WINDOW_AUDIO_S, Attributes, Deadline, Outcome, Request
from controller.jobs.forecast import Forecast, Share, windows_in
from controller.jobs.job import JobStatus
from controller.jobs.store import PLACE, Line, Started, Store, Waiting
from controller.service.checker import UNTRANSCRIBED
from controller.service.dispatcher import Dispatcher, Handle
from controller.service.errors import RequestError
from controller.service.intake import Lease
from controller.service.options import Options
from controller.service.record import Frontend, RequestRecord
from controller.service.services import Services
from controller.service.transcription import Checkpoint, Passage, Transcript, Transcription, max_open_windows

log = logging.getLogger(__name__)

# The scheduler is told of only this much of a job. Hours of it would fill the queue's bound on audio.
_VISIBLE_AUDIO_S = 2 * WINDOW_AUDIO_S
_WINDOWS_PER_SLOT = 2  # one in flight, and one being decoded
_MOST_RUNNING = 256
_POLL_S = 0.02  # the queue empties with no event
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 30.0
# Failures in a row that are blamed on the audio, before its job fails. A crash costs other requests too.
_STRIKES, _STRIKES_FOR_A_CRASH = 4, 2

Describe = Callable[[Exception], dict[str, Any]]


class _Run:
    """One job that is running, and its place in the queue: a `Place` of the pipeline."""

    def __init__(self, runner: "Runner", tenant: str, waiting: Waiting) -> None:
        self.tenant, self.id, self.rank = tenant, waiting.id, waiting.rank
        self.due_s = math.inf
        self.is_overtaken = False  # by enough work that is due earlier
        self.is_backing_off = False
        self.has_advanced = False
        self.task: asyncio.Task[None]
        self.handle: Handle | None = None
        self._runner = runner
        self._audio_s = self._done_s = 0.0
        self._sent_until_s = self._unsaved_s = self._saved_s = 0.0

    @property
    def has_nothing_to_lose(self) -> bool:
        """All that the engine was given for it is in the store."""
        if self.handle is None:
            return self.is_backing_off
        return math.isclose(self.handle.record.dispatched_audio_s, self._saved_s, abs_tol=1e-3)

    @property
    def dispatcher(self) -> Dispatcher:
        return self._runner.dispatcher

    def route(self) -> None:
        """A job can wait, and so never overflows."""

    def begin(self, handle: Handle, started: Started) -> Checkpoint:
        self.handle, self._audio_s, self._done_s = handle, started.job.audio_s, started.job.done_audio_s
        self._sent_until_s = self._unsaved_s = self._saved_s = 0.0
        return Checkpoint(started.passages, self._save)

    def press_by(self, due_s: float) -> None:
        self.due_s = due_s
        if self.handle:
            self.handle.record.due_s = due_s
            self.handle.revise()

    def advance(self, done_s: float) -> None:
        done_s = max(done_s, self._done_s)
        self._runner.share.advanced(self._audio_s - self._done_s, max(0.0, self._audio_s - done_s))
        self._done_s, self.has_advanced = done_s, True

    async def room(self) -> None:
        assert self.handle
        await self.handle.room()
        while self.is_overtaken or not self._runner.may_send(self.due_s):
            if self._runner.dispatcher.draining:  # what was sent is finished and saved first
                raise self._runner.dispatcher.unready()
            await asyncio.sleep(_POLL_S)
            await self.handle.room()

    def submit(self, query: WindowQuery, *, again: bool = False) -> asyncio.Future[WindowReply]:
        assert self.handle
        if not again:
            self._sent_until_s += query.audio_s
            self._unsaved_s += query.audio_s
        # Or an order that goes by arrival would serve all of its hours before any later request.
        self.handle.record.arrived_s = time.monotonic()
        return self.handle.submit(query, again=again)

    def seek(self, position_s: float) -> None:
        assert self.handle
        self._sent_until_s = position_s
        self.handle.seek(max(0.0, position_s - (self._audio_s - self.handle.record.audio_s)))

    def revise(self, *, audio_s: float | None = None, language: str | None = None) -> None:
        """Its length was measured when it was stored."""
        assert self.handle
        self.handle.revise(language=language)

    async def _save(self, passage: Passage, audio_s: float) -> None:
        assert self.handle and self.handle.weights
        self._unsaved_s -= audio_s
        self.advance(self._sent_until_s - self._unsaved_s)
        await self._runner.store.save(self.id, passage, self.handle.weights, self._done_s)
        self._saved_s += audio_s


class Runner:
    def __init__(
        self,
        services: Services,
        dispatcher: Dispatcher,
        store: Store,
        describe: Describe,
        ended: Counter[JobStatus],
    ) -> None:
        """`describe` words an error as the API would for an upload. It counts in `ended`."""
        self.dispatcher = dispatcher
        self.store = store
        self.share = Share(dispatcher.scheduler)
        self.forecast = Forecast()
        self.ended = ended
        self.runs: dict[str, _Run] = {}
        self._services = services
        self._scheduler = dispatcher.scheduler
        self._describe = describe

    @property
    def backlog_s(self) -> float:
        """The jobs' part of the scheduler's backlog."""
        records = [run.handle.record for run in self.runs.values() if run.handle and run.handle.record.ready]
        return sum(self._scheduler.service_rate.cost_s(it.windows_left, it.tokens) for it in records)

    async def schedule(self, tenants: list[str]) -> None:
        """Start the jobs whose turn has come. `tenants` are those with open jobs."""
        slots = sum(replica.limit for replica in self._scheduler.replicas if replica.up)
        # Half of the queue is always left for others.
        room = min(_MOST_RUNNING, self._scheduler.settings.max_requests // 2) // (len(tenants) or 1)
        wanted = max(1, min(room, math.ceil(_WINDOWS_PER_SLOT * (slots + 1) / (len(tenants) or 1))))
        has_backlog = False
        for tenant in tenants:
            line = await self.store.earliest_due(Line(self.dispatcher.name, tenant), 2 * wanted)
            if self.dispatcher.ready:
                self._follow(tenant, line, wanted, max(1, min(room, 2 * wanted)))
                has_backlog |= sum(windows_in(each.left_audio_s) for each in line) >= wanted
        self.share.follow(time.monotonic(), has_backlog=has_backlog)

    def adopt(self, forecast: Forecast) -> None:
        self.forecast = forecast
        for run in list(self.runs.values()):
            run.press_by(self._due_s(run.tenant, run.rank))

    def may_send(self, due_s: float) -> bool:
        scheduler = self._scheduler
        if self.dispatcher.draining:
            return False
        is_full = all(len(it.running) >= it.limit for it in scheduler.replicas if it.up)
        if is_full and scheduler.settings.observing:
            return False  # the scheduler would send every window at once
        if all(request.is_job for request in scheduler.queue.waiting_since_s):
            return True
        now = time.monotonic()
        return not Request(now, 0.0, deadlines=(Deadline(due_s, tight=False),)).can_wait(self.backlog_s, now)

    def stop(self, job_id: str) -> None:
        if run := self.runs.get(job_id):
            run.task.cancel()

    async def close(self) -> None:
        tasks = [run.task for run in self.runs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def fail(self, job_id: str, error: Exception) -> None:
        if await self.store.fail(job_id, self._describe(error)):
            self.ended[JobStatus.FAILED] += 1

    def _follow(self, tenant: str, line: list[Waiting], wanted: int, most_running: int) -> None:
        """Run the first jobs of the line that have `wanted` windows between them, and pause the others."""
        others = {run.id: run for run in self.runs.values() if run.tenant == tenant}
        running, supplied, needs_room = len(others), 0.0, False
        for waiting in line:
            if supplied >= wanted:
                break
            if run := others.pop(waiting.id, None):
                run.is_overtaken = False
            elif running < most_running and self.may_send(due_s := self._due_s(tenant, waiting.rank)):
                run = self._start(tenant, waiting, due_s)
                running += 1
            else:
                needs_room |= running >= most_running
            if not (run and run.is_backing_off):
                supplied += min(windows_in(waiting.left_audio_s), max_open_windows(self.dispatcher))
        # A paused job holds decoded audio, and one that is stopped must decode its way back. One may stay.
        for place, run in enumerate(sorted(others.values(), key=lambda run: run.rank)):
            run.is_overtaken = True
            if (place or needs_room) and run.has_nothing_to_lose:
                run.task.cancel()

    def _due_s(self, tenant: str, rank: str) -> float:
        return self.forecast.press_at(tenant, rank) - time.time() + time.monotonic()

    def _start(self, tenant: str, waiting: Waiting, due_s: float) -> _Run:
        run = self.runs[waiting.id] = _Run(self, tenant, waiting)
        run.due_s, run.task = due_s, asyncio.create_task(self._run_to_its_end(run))
        run.task.add_done_callback(lambda _: self.runs.pop(run.id))
        return run

    async def _run_to_its_end(self, run: _Run) -> None:
        strikes, backoff_s = 0, _FIRST_BACKOFF_S
        while not self.dispatcher.draining:
            try:
                await self._try(run)
                return
            except Exception as error:
                if run.has_advanced:
                    strikes, backoff_s = 0, _FIRST_BACKOFF_S
                run.has_advanced, run.is_backing_off = False, True
                strikes += await self._strikes_for(error, run)
                if strikes >= _STRIKES:
                    with suppress(RequestError):  # the store's, and then the job is tried again
                        await self.fail(run.id, error)
                        return
            await asyncio.sleep(backoff_s)
            run.is_backing_off, backoff_s = False, min(2 * backoff_s, _LONGEST_BACKOFF_S)
            await self._until_a_backend_is_up()

    async def _until_a_backend_is_up(self) -> None:
        while not self.dispatcher.ready and not self.dispatcher.draining:  # noqa: ASYNC110
            await asyncio.sleep(_FIRST_BACKOFF_S)

    async def _strikes_for(self, error: Exception, run: _Run) -> int:
        """A failing backend looks like audio that it cannot take, and a failed job loses its audio."""
        if not isinstance(error, RequestError):
            log.error("job %s went wrong", run.id, exc_info=error)
            return 1
        if error.outcome is Outcome.INVALID or error.code == UNTRANSCRIBED:
            return _STRIKES
        is_the_backends = error.outcome is Outcome.FAILED or error.code == "backend_timeout"
        if not is_the_backends or not await self._backend_answers(run):
            return 0
        return _STRIKES // _STRIKES_FOR_A_CRASH if error.code == "backend_crashed" else 1

    async def _backend_answers(self, run: _Run) -> bool:
        """Whether it can transcribe a second of silence, once it is up."""
        await self._until_a_backend_is_up()
        attributes = Attributes(
            language=min(self.dispatcher.capabilities.languages or {"en"}), tenant=run.tenant
        )
        record = self._record(run, attributes, 1.0)
        reader = SampleReader(lambda: np.zeros(RATE_HZ, np.float32), 1.0, None)
        try:
            async with self.dispatcher.admit(record) as handle:
                transcriber = self._services.transcriber
                await Transcription(transcriber, reader, handle, Options(attributes), record).transcript()
            record.outcome = Outcome.COMPLETED
        except RequestError as error:
            record.outcome = error.outcome
        finally:
            self.dispatcher.bypass(record, is_poll=True)  # which ends its span, and is no run of the job
        return record.served_windows > 0

    async def _try(self, run: _Run) -> None:
        weights = self.dispatcher.fleet.weights
        assert weights
        if (started := await self.store.start(run.id, weights)) is None:
            return
        record = self._record(run, started.spec.options.attributes, started.job.audio_s)
        try:
            transcript = await self._transcribe(run, started, record)
            run.advance(started.job.audio_s)
            if await self.store.complete(run.id, transcript, record.model):
                self.ended[JobStatus.COMPLETED] += 1
            record.outcome = Outcome.COMPLETED
        except Exception as error:
            details = self._describe(error)
            record.outcome = error.outcome if isinstance(error, RequestError) else Outcome.FAILED
            record.code, record.param = details["code"], details["param"]
            record.cause = None if record.outcome is Outcome.INVALID else details["message"]
            raise
        finally:
            record.audio_s = started.job.audio_s
            self.dispatcher.bypass(record)

    async def _transcribe(self, run: _Run, started: Started, record: RequestRecord) -> Transcript:
        transcriber = self._services.transcriber
        options = transcriber.fitted(replace(started.spec.options, attributes=record.attributes), record)
        if (file := await self.store.open_audio(run.id)) is None:
            raise RequestError(
                Outcome.INVALID, "The job's audio is no longer in the store.", code="audio_lost"
            )
        recording = Recording.in_file(file, Lease(self._services.intake, record), PLACE)
        with closing(transcriber.open(recording, options, started.spec.rules)) as reader:
            async with self.dispatcher.admit(record) as handle:
                handle.on_close, handle.weights = recording.space.stop_waiting, started.weights
                checkpoint = run.begin(handle, started)
                try:
                    return await Transcription(
                        transcriber, reader, run, options, record, checkpoint
                    ).transcript()
                finally:
                    run.handle = None

    def _record(self, run: _Run, attributes: Attributes, audio_s: float) -> RequestRecord:
        record = RequestRecord(
            audio_s=min(audio_s, _VISIBLE_AUDIO_S),
            attributes=replace(attributes, model=self.dispatcher.name),
            due_s=run.due_s,
            frontend=Frontend.HTTP,
            route="job",
            id=run.id,
        )
        record.uploaded()
        return record
