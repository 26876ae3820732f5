"""What the API and telemetry see of jobs: taking one in within the bounds, finding it, and deleting it.

It also keeps the store's background work going: running jobs, the forecast, callbacks and expiry.
"""

import asyncio
import hashlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from controller.audio.recording import Recording
from controller.core.request import Outcome
from controller.jobs.callbacks import Callbacks
from controller.jobs.forecast import Forecast, survey
from controller.jobs.job import Job, JobStatus, Spec, new_id
from controller.jobs.runner import Describe, Runner
from controller.jobs.store import PLACE, Line, Store, StoreError, Usage
from controller.service.dispatcher import Dispatcher
from controller.service.errors import MOST_RETRY_AFTER_S, InvalidRequestError, RequestError
from controller.service.intake import Claim, Intake, Lease
from controller.service.options import fit
from controller.service.record import RequestRecord
from controller.service.services import Services

log = logging.getLogger(__name__)

_SCHEDULE_S, _FORECAST_S, _UPKEEP_S = 0.1, 0.5, 1.0  # how often, at the least
_REST_PER_WORK, _LONGEST_REST_S = 30, 10.0  # a long queue is surveyed less often
_HASHED_BYTES = 2**20


class FolderError(Exception):
    """The store that the policy names cannot be used. The message is for the operator."""


class Upload(NamedTuple):
    """A job on its way in. Fill `recording`."""

    id: str
    recording: Recording
    lease: Lease
    earlier: Job | None  # that has its key


class _StoreLease(Lease):
    """The file counts toward `jobs.max_size`, and not `uploads.max_spool`."""

    def __init__(self, intake: Intake, record: RequestRecord, disk: Claim) -> None:
        super().__init__(intake, record)
        self._disk = disk

    def expect(self, encoded_bytes: int) -> None:
        semaphore = self._intake.job_bytes
        if encoded_bytes > (reach := semaphore.reach(self.owner)):
            message = f"The file is larger than the {reach / 2**20:,.1f} MiB it may use of jobs.max_size."
            raise InvalidRequestError(message, param="file", code="file_too_large", status=413)
        if not semaphore.fits(self.owner, encoded_bytes - self._disk.amount):
            raise _full("audio", "jobs.max_size", "job_store_full")

    def spool(self, encoded_bytes: int) -> None:
        if not self._disk.try_to_hold(encoded_bytes):
            self.expect(encoded_bytes)


class Jobs:
    def __init__(self, services: Services, state_folder: Path, describe: Describe, *, enabled: bool) -> None:
        named = services.policy.current.jobs.folder
        self.store = Store(Path(named).expanduser() if named else state_folder / "jobs", self._follow_usage)
        self.ended = Counter[JobStatus]()
        self.callbacks = Callbacks(self.store, services.policy)
        self.trouble: str | None = None  # why the store cannot be used
        self._is_enabled = enabled
        self._services = services
        self._describe = describe
        self._runners: dict[Dispatcher, Runner] = {}
        self._is_named = named is not None
        self._is_open = False
        self._usage: dict[str, Usage] = {}
        self._lines: dict[Line, int] = {}  # those that have open jobs, and how many
        self._claims: dict[str, tuple[Claim, Claim]] = {}
        self._changes = [asyncio.Event() for _ in range(3)]
        services.policy.on_change(lambda _: self._wake())

    @property
    def total(self) -> Usage:
        return Usage(*map(sum, zip(Usage(0, 0, 0), *self._usage.values(), strict=True)))

    @property
    def forecast(self) -> Forecast:
        """Of all the models."""
        return Forecast.together([self.forecast_of(each) for each in self._runners])

    @property
    def stranded(self) -> Counter[str]:
        """The open jobs of each model that the policy no longer has. Failing them would erase their audio."""
        counts = Counter[str]()
        for line, count in self._lines.items():
            if not self._services.models.find(line.model):
                counts[line.model] += count
        return counts

    @property
    def can_all_run(self) -> bool:
        models = (self._services.models.find(line.model) for line in self._lines)
        return all(model and model.scheduler.pool.any_up for model in models)

    def runner(self, model: Dispatcher) -> Runner:
        if model not in self._runners:
            self._runners[model] = Runner(self._services, model, self.store, self._describe, self.ended)
        return self._runners[model]

    def forecast_of(self, model: Dispatcher) -> Forecast:
        return (
            self._runners[model].forecast if model in self._runners and self._lines_of(model) else Forecast()
        )

    def backlog_s(self, model: Dispatcher) -> float:
        """The jobs' part of its scheduler's backlog."""
        return self._runners[model].backlog_s if model in self._runners else 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The default store may be another daemon's, or read-only. This one then serves everything else."""
        tasks = []
        try:
            try:
                if self._is_enabled:
                    await self.open()
            except StoreError as error:
                if self._is_named:
                    raise FolderError(f"jobs.folder {self.store.folder}: {error}") from None
                log.warning("taking no jobs, which would go in %s. %s", self.store.folder, error)
            chores = (self._schedule, self._forecast, self._keep_up)
            tasks = [
                asyncio.create_task(self._repeat(*each)) for each in zip(chores, self._changes, strict=True)
            ]
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(runner.close() for runner in self._runners.values()))
            await self.callbacks.close()
            await self.store.close()

    async def open(self) -> Store:
        """Each request tries again, so a daemon takes over the store once the one before it has stopped."""
        if not self._is_enabled:
            raise InvalidRequestError(
                "This daemon takes no jobs (--no-jobs). Call the one that has the store.",
                code="jobs_disabled",
                status=404,
            )
        if not self._is_open:
            try:
                await self.store.open()
            except StoreError as error:
                self.trouble = str(error)
                raise
            self._is_open, self.trouble = True, None
        return self.store

    def as_json(self, job: Job) -> dict[str, Any]:
        model = self._services.models.find(job.model)
        if job.ended_at or not (model and model.scheduler.pool.any_up):
            return job.as_json()
        runner = self.runner(model)
        return job.as_json(max(time.time(), runner.forecast.expected_at(job, runner.share)))

    @asynccontextmanager
    async def receiving(
        self, record: RequestRecord, key: str | None, expected_bytes: int
    ) -> AsyncIterator[Upload]:
        """Unless `submit` succeeds within the block, nothing of the upload is left."""
        store, intake, tenant = await self.open(), self._services.intake, record.attributes.tenant
        if self._services.models.draining:
            raise self._services.models.unready()
        job_id, lease = new_id(), Lease(intake, record)
        if earlier := key and await store.find(tenant, key=key):  # it is only compared, and needs no room
            with closing(Recording(space=lease)) as recording:
                yield Upload(job_id, recording, lease, earlier[0])
            return
        intake.quotas.check(tenant)
        with Claim(intake.jobs, tenant) as place, Claim(intake.job_bytes, tenant) as disk:
            if not place.try_to_hold(1):
                raise _full("jobs", "jobs.max_jobs", "too_many_jobs")
            lease = _StoreLease(intake, record, disk)
            try:
                file = await store.create_audio(job_id, expected_bytes)
                with closing(Recording.in_file(file, lease, PLACE)) as recording:
                    yield Upload(job_id, recording, lease, None)
            finally:
                with suppress(StoreError):  # then the next start does it
                    await store.settle(job_id)

    async def submit(self, upload: Upload, job: Job, spec: Spec) -> Job:
        """Store it, or return the job that was stored for its key."""
        services, model = self._services, self._services.models.named(job.model)
        if job.idempotency_key:
            other = () if model is services.models.default else (job.model,)
            job = replace(job, digest=await asyncio.to_thread(_digest, upload.recording, job, spec, *other))
        if upload.earlier:
            return _same(upload.earlier, job)
        if capabilities := model.fleet.capabilities:  # or else it is checked when it runs
            fit(spec.options, capabilities, services.policy.current.backend.default_language)
        bad_audio = None
        try:
            audio_s = await services.transcriber.measure(upload.recording, spec.options, spec.rules)
        except InvalidRequestError as error:
            audio_s, bad_audio = 0.0, error
        stored = await self.store.add(replace(job, audio_s=audio_s, created_at=time.time()), spec)
        if stored.id != job.id:
            return _same(stored, job)
        services.intake.quotas.charge(job.tenant, audio_s)
        if bad_audio:  # now, and not after hours in the queue
            await self.runner(model).fail(job.id, bad_audio)
            return next(iter(await self.store.find(job.tenant, ids=[job.id])), stored)
        return stored

    async def delete(self, job: Job) -> bool:
        """Cancel an open job, or erase one that has ended. True if it was erased."""
        try:
            if await self.store.cancel(job.id):
                self.ended[JobStatus.CANCELLED] += 1
                return False
        finally:
            for runner in self._runners.values():
                runner.stop(job.id)
        await self.store.erase(job.id)
        return True

    def _follow_usage(self, usage: dict[str, Usage], lines: dict[Line, int]) -> None:
        self._usage, self._lines, intake = usage, lines, self._services.intake
        for tenant, each in usage.items():
            if tenant not in self._claims:
                self._claims[tenant] = Claim(intake.jobs, tenant), Claim(intake.job_bytes, tenant)
            places, disk = self._claims[tenant]
            places.hold(each.jobs)
            disk.hold(each.size_bytes)
        self._wake()

    def _wake(self) -> None:
        for change in self._changes:
            change.set()

    async def _repeat(
        self, chore: Callable[[asyncio.Event], Awaitable[None]], changed: asyncio.Event
    ) -> None:
        """A chore ends with its own wait. With nothing stored, none runs."""
        while True:
            if not self.total.jobs:
                await changed.wait()
            changed.clear()
            try:
                await chore(changed)
            except StoreError as error:
                self.trouble = str(error)
                await asyncio.sleep(_UPKEEP_S)
                self.trouble = None
            except Exception:  # if this loop ended, no job would ever run again
                log.exception("the upkeep of the jobs went wrong")
                await asyncio.sleep(_LONGEST_REST_S)

    def _lines_of(self, model: Dispatcher) -> list[Line]:
        return [line for line in self._lines if line.model == model.name]

    async def _schedule(self, changed: asyncio.Event) -> None:
        await self._follow_models()
        for model in self._services.models.serving.values():
            await self.runner(model).schedule([line.tenant for line in self._lines_of(model)])
        with suppress(TimeoutError):
            async with asyncio.timeout(_SCHEDULE_S if self._lines else None):
                await changed.wait()

    async def _follow_models(self) -> None:
        """A removed model's jobs stop where they are. They go on with whichever model has its name."""
        models = self._services.models
        for model in [each for each in self._runners if each not in models.serving.values()]:
            await self._runners[model].close()
            del self._runners[model]
        for name in {line.model for line in self._lines} - models.serving.keys():
            if heir := models.find(name):
                await self.store.reassign(name, heir.name)

    async def _forecast(self, changed: asyncio.Event) -> None:
        started_s = now = time.monotonic()
        for model in self._services.models.serving.values():
            runner, made_at = self.runner(model), time.time()
            queues, now = await survey(self.store, self._lines_of(model)), time.monotonic()
            runner.adopt(Forecast.of(queues, model.scheduler, runner.share, now, made_at))
        if self._lines:
            await asyncio.sleep(max(_FORECAST_S, min(_REST_PER_WORK * (now - started_s), _LONGEST_REST_S)))
        else:
            await changed.wait()

    async def _keep_up(self, changed: asyncio.Event) -> None:
        self.callbacks.send_owed(tenant for tenant, usage in self._usage.items() if usage.jobs)
        if not await self.store.expire(time.time() - self._services.policy.current.jobs.keep):
            await asyncio.sleep(_UPKEEP_S)


def _full(what: str, key: str, code: str) -> RequestError:
    message = (
        f"The job store has no room for more {what} of this tenant ({key}). Wait for jobs to end, or delete "
        "those that have."
    )
    return RequestError(Outcome.REJECTED, message, retry_after_s=MOST_RETRY_AFTER_S, code=code)


def _digest(recording: Recording, job: Job, spec: Spec, *model: str) -> str:
    """Of what decides the transcript and where it goes. A retry may well give another due time."""
    options = spec.options
    asked = (job.task, options.attributes.language, options.prompt, options.temperature, job.callback_url)
    among = () if options.attributes.language else options.languages
    digest = hashlib.sha256(
        ascii((*asked, options.split_channels, options.allow_damaged, *among, *model)).encode()
    )
    for offset in range(0, recording.size_bytes, _HASHED_BYTES):
        digest.update(recording.read_at(offset, _HASHED_BYTES))
    return digest.hexdigest()


def _same(earlier: Job, job: Job) -> Job:
    if earlier.digest != job.digest:
        message = f"This Idempotency-Key was used for {earlier.id}, which has other audio or other fields."
        raise InvalidRequestError(message, param="Idempotency-Key", code="idempotency_key_reused", status=422)
    return earlier
