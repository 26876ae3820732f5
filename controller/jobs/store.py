"""The jobs on disk: one SQLite file, and a file of audio for each job that has not ended.

A file and a row cannot change in one step. So audio waits in `unsettled/` while its row is being written,
on the way in and on the way out, and is otherwise in `audio/`. After a crash, each unsettled file is kept if
its job is open, and erased if not. Starting therefore reads only what was in flight, however much is stored.

All I/O runs on one thread, in the order of the calls. A call that was made is carried out even if its
caller is cancelled.
"""

import asyncio
import base64
import errno
import json
import os
import secrets
import shutil
import sqlite3
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from functools import wraps
from pathlib import Path
from typing import Any, BinaryIO, Concatenate, NamedTuple, ParamSpec, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from controller.core.request import WINDOW_AUDIO_S, Outcome
from controller.jobs.job import CallbackStatus, Job, JobStatus, Spec
from controller.service.errors import RequestError
from controller.service.fleet import Weights
from controller.service.segments import TimedSegment
from controller.service.transcription import Passage, Transcript

PLACE = "job store"
# Left free, so that jobs can still end and be deleted when no more can be taken.
_RESERVE_BYTES, _MOST_RESERVE_SHARE = 256 * 2**20, 0.05
_ROW_BYTES = 1000  # about what a job takes without its audio and text
_EXPIRED_AT_ONCE = 200
_RETRY_AFTER_S = 10.0

_FIRST_SCHEMA = """
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, status TEXT NOT NULL, task TEXT NOT NULL,
    created_at REAL NOT NULL, due_at REAL NOT NULL, ended_at REAL,
    audio_s REAL NOT NULL, done_audio_s REAL NOT NULL, error TEXT,
    response_format TEXT NOT NULL, wants_words INTEGER NOT NULL, split_channels INTEGER NOT NULL,
    wants_logprobs INTEGER NOT NULL, names_language INTEGER NOT NULL,
    idempotency_key TEXT, digest TEXT,
    callback_url TEXT, callback_status TEXT, callback_attempts INTEGER NOT NULL, callback_at REAL,
    size_bytes INTEGER NOT NULL,
    rank TEXT, spec TEXT  -- only while it is open
);
CREATE INDEX by_age ON jobs (tenant, id);
CREATE INDEX by_status ON jobs (tenant, status, id);
CREATE INDEX by_rank ON jobs (tenant, rank, audio_s, done_audio_s) WHERE rank IS NOT NULL;
CREATE INDEX by_end ON jobs (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX by_callback ON jobs (tenant, callback_at) WHERE callback_at IS NOT NULL;
CREATE UNIQUE INDEX by_key ON jobs (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;

CREATE TABLE passages (job TEXT NOT NULL, weights TEXT NOT NULL, passage TEXT NOT NULL);
CREATE INDEX by_job ON passages (job);
CREATE TABLE transcripts (job TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, lines TEXT NOT NULL);
CREATE TABLE secrets (tenant TEXT PRIMARY KEY, secret TEXT NOT NULL);

CREATE TABLE usage (
    tenant TEXT PRIMARY KEY, jobs INTEGER DEFAULT 0, open_jobs INTEGER DEFAULT 0, size_bytes INTEGER DEFAULT 0
);
CREATE TRIGGER added AFTER INSERT ON jobs BEGIN
    INSERT OR IGNORE INTO usage (tenant) VALUES (new.tenant);
    UPDATE usage SET jobs = jobs + 1, open_jobs = open_jobs + 1, size_bytes = size_bytes + new.size_bytes
    WHERE tenant = new.tenant;
END;
CREATE TRIGGER ended AFTER UPDATE OF ended_at ON jobs BEGIN
    UPDATE usage SET open_jobs = open_jobs - 1, size_bytes = size_bytes - old.size_bytes + new.size_bytes
    WHERE tenant = new.tenant;
    DELETE FROM passages WHERE job = new.id;
END;
CREATE TRIGGER erased AFTER DELETE ON jobs BEGIN
    UPDATE usage SET jobs = jobs - 1, size_bytes = size_bytes - old.size_bytes WHERE tenant = old.tenant;
END;
"""
_ADD_MODELS = """
ALTER TABLE jobs ADD COLUMN model TEXT NOT NULL DEFAULT '';
ALTER TABLE jobs ADD COLUMN served_by TEXT;
DROP INDEX by_rank;
CREATE INDEX by_rank ON jobs (model, tenant, rank, audio_s, done_audio_s) WHERE rank IS NOT NULL;

CREATE TABLE lines (model TEXT, tenant TEXT, open_jobs INTEGER DEFAULT 0, PRIMARY KEY (model, tenant));
INSERT INTO lines SELECT '', tenant, open_jobs FROM usage;
CREATE TRIGGER lined_up AFTER INSERT ON jobs BEGIN
    INSERT OR IGNORE INTO lines (model, tenant) VALUES (new.model, new.tenant);
    UPDATE lines SET open_jobs = open_jobs + 1 WHERE model = new.model AND tenant = new.tenant;
END;
CREATE TRIGGER left_line AFTER UPDATE OF ended_at, model ON jobs BEGIN
    UPDATE lines SET open_jobs = open_jobs - 1 WHERE model = old.model AND tenant = old.tenant;
    INSERT OR IGNORE INTO lines (model, tenant) VALUES (new.model, new.tenant);
    UPDATE lines SET open_jobs = open_jobs + (new.ended_at IS NULL)
    WHERE model = new.model AND tenant = new.tenant;
END;
"""
_MIGRATIONS = (_FIRST_SCHEMA, _ADD_MODELS)  # each makes the next format
FORMAT_VERSION = len(_MIGRATIONS)
_COLUMNS = [field.name for field in fields(Job)]
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM jobs"
_NEXT_IN_LINE = "WHERE model = ? AND tenant = ? AND rank > ? ORDER BY rank LIMIT ?"
_LEFT_S = "max(0, audio_s - done_audio_s)"

_P = ParamSpec("_P")
_T = TypeVar("_T")
_JOB, _SPEC, _PASSAGE = TypeAdapter(Job), TypeAdapter(Spec), TypeAdapter(Passage)
_SEGMENT, _TRANSCRIPT = TypeAdapter(TimedSegment), TypeAdapter(Transcript)


class StoreError(RequestError):
    """The store cannot be used, for now. The message names no path, so it is safe to show to a client."""

    def __init__(self, message: str, code: str = "job_store_unavailable") -> None:
        super().__init__(Outcome.UNAVAILABLE, message, retry_after_s=_RETRY_AFTER_S, code=code)


class Usage(NamedTuple):
    jobs: int
    open_jobs: int
    size_bytes: int


class Line(NamedTuple):
    """The open jobs of one tenant for one model, which run earliest due first."""

    model: str
    tenant: str


class Waiting(NamedTuple):
    id: str
    rank: str
    left_audio_s: float


class Stretch(NamedTuple):
    """Jobs of one line that are next to each other in rank."""

    last_rank: str
    jobs: int
    windows: float
    audio_s: float


class Started(NamedTuple):
    job: Job
    spec: Spec
    passages: list[Passage]
    weights: Weights  # that made them, and must make the rest


def _on_thread(
    method: Callable[Concatenate["Store", _P], _T],
) -> Callable[Concatenate["Store", _P], Awaitable[_T]]:
    @wraps(method)
    def call(store: "Store", /, *args: _P.args, **kwargs: _P.kwargs) -> Awaitable[_T]:
        def work() -> _T:
            with _store_errors():
                return method(store, *args, **kwargs)

        return asyncio.shield(asyncio.wrap_future(store.thread.submit(work)))

    return call


class Store:
    def __init__(self, folder: Path, on_usage: Callable[[dict[str, Usage], dict[Line, int]], None]) -> None:
        """`on_usage` gets each tenant's and each line's, on the loop, before the call that made it ends."""
        self.folder = folder
        self.thread = ThreadPoolExecutor(1, "job-store")
        self._audio, self._unsettled = folder / "audio", folder / "unsettled"
        self._loop = asyncio.get_running_loop()
        self._on_usage = on_usage
        self._lock: FileLock | None = None
        self._db: sqlite3.Connection

    @_on_thread
    def open(self) -> None:
        """It may be tried again after a failure."""
        if self._lock:
            return
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(self.folder / "jobs.lock", mode=0o600, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            message = "Another daemon owns the job store. Stop that one, or give each its own jobs.folder."
            raise StoreError(message) from None
        except NotImplementedError:
            raise StoreError("The job store's file system has no locks. Use a local disk.") from None
        try:
            self._connect()
        except BaseException:
            lock.release()
            raise
        self._lock = lock

    async def close(self) -> None:
        await self._close()
        self.thread.shutdown()

    @_on_thread
    def create_audio(self, job_id: str, expected_bytes: int) -> BinaryIO:
        """An empty file for an upload. Follow it with `settle`, whatever happens."""
        self._check_disk(expected_bytes)
        return open(self._unsettled / job_id, "xb+", opener=_private)

    @_on_thread
    def settle(self, job_id: str) -> None:
        self._settle(self._unsettled / job_id)

    @_on_thread
    def open_audio(self, job_id: str) -> BinaryIO | None:
        """None if it is gone."""
        for folder in (self._audio, self._unsettled):
            with suppress(FileNotFoundError):
                return (folder / job_id).open("rb")
        return None

    async def add(self, job: Job, spec: Spec) -> Job:
        """Once this returns, it outlasts a power cut. If its key is taken, that job is returned instead."""
        with _store_errors():  # on another thread, since gigabytes would hold up every other call
            for path in (self._unsettled / job.id, self._unsettled):
                await asyncio.to_thread(_sync, path)
        return await self._add(job, spec)

    @_on_thread
    def find(
        self,
        tenant: str,
        *,
        ids: Sequence[str] = (),
        key: str | None = None,
        status: JobStatus | None = None,
        before: str | None = None,
        limit: int = 1,
    ) -> list[Job]:
        """The newest first."""
        terms = {"idempotency_key = ?": key, "status = ?": status, "id < ?": before}
        given = {"tenant = ?": tenant} | {term: value for term, value in terms.items() if value is not None}
        where = " AND ".join([*given, *([f"id IN ({', '.join('?' * len(ids))})"] if ids else [])])
        return self._select(f"{where} ORDER BY id DESC LIMIT ?", *given.values(), *ids, limit)

    @_on_thread
    def earliest_due(self, line: Line, limit: int) -> list[Waiting]:
        query = f"SELECT id, rank, {_LEFT_S} FROM jobs {_NEXT_IN_LINE}"
        return [Waiting(*row) for row in self._db.execute(query, (*line, "", limit))]

    @_on_thread
    def reassign(self, model: str, other: str) -> None:
        """Give a model's open jobs to another."""
        with self._transaction():
            self._db.execute("UPDATE jobs SET model = ? WHERE model = ? AND rank IS NOT NULL", (other, model))
        self._report_usage()

    @_on_thread
    def stretches(self, line: Line, after_rank: str, jobs_each: int, count: int) -> list[Stretch]:
        """A recording ends in half a window, on average."""
        query = f"""
            SELECT max(rank), count(*), sum(max(1, left_s / {WINDOW_AUDIO_S} + 0.5)), sum(left_s) FROM (
                SELECT rank, {_LEFT_S} AS left_s FROM jobs {_NEXT_IN_LINE}
            )"""
        found: list[Stretch] = []
        while len(found) < count:
            stretch = Stretch(*self._db.execute(query, (*line, after_rank, jobs_each)).fetchone())
            if not stretch.jobs:
                break
            found.append(stretch)
            after_rank = stretch.last_rank
        return found

    @_on_thread
    def start(self, job_id: str, weights: Weights) -> Started | None:
        """None if it has ended. It begins afresh on other weights, so that no transcript mixes two models."""
        if not (jobs := self._select("id = ? AND ended_at IS NULL", job_id)):
            return None
        [job], [(spec,)] = jobs, self._db.execute("SELECT spec FROM jobs WHERE id = ?", (job_id,))
        rows = self._db.execute("SELECT weights, passage FROM passages WHERE job = ?", (job_id,)).fetchall()
        with self._transaction(synced=False):
            if not all(weights.same_as(Weights(**json.loads(made_by))) for made_by, _ in rows):
                self._db.execute("DELETE FROM passages WHERE job = ?", (job_id,))
                rows, job = [], replace(job, done_audio_s=0.0)
            change = "UPDATE jobs SET status = ?, done_audio_s = ? WHERE id = ?"
            self._db.execute(change, (JobStatus.RUNNING, job.done_audio_s, job_id))
        passages = sorted((_load(_PASSAGE, text) for _, text in rows), key=lambda passage: passage.start)
        return Started(job, _load(_SPEC, spec), passages, weights)

    @_on_thread
    def save(self, job_id: str, passage: Passage, weights: Weights, done_audio_s: float) -> None:
        """It outlasts the process at once. A power cut may lose it, which costs only the window again."""
        with self._transaction(synced=False):
            change = "UPDATE jobs SET done_audio_s = ? WHERE id = ? AND ended_at IS NULL"
            if self._db.execute(change, (done_audio_s, job_id)).rowcount:
                row = (job_id, json.dumps(asdict(weights)), _dump(_PASSAGE, passage))
                self._db.execute("INSERT INTO passages VALUES (?, ?, ?)", row)

    async def complete(self, job_id: str, transcript: Transcript, served_by: str | None) -> bool:
        """This and the other two endings return False if the job had ended already."""
        lines = await asyncio.to_thread(_to_lines, transcript)
        return await self._end(
            job_id, JobStatus.COMPLETED, lines=lines, audio_s=transcript.duration_s, served_by=served_by
        )

    async def fail(self, job_id: str, error: dict[str, Any]) -> bool:
        return await self._end(job_id, JobStatus.FAILED, error=json.dumps(error))

    async def cancel(self, job_id: str) -> bool:
        return await self._end(job_id, JobStatus.CANCELLED)

    async def transcript(self, job_id: str) -> Transcript | None:
        lines = await self._lines(job_id)
        return None if lines is None else await asyncio.to_thread(_from_lines, lines)

    @_on_thread
    def erase(self, job_id: str) -> None:
        """Only if it has ended."""
        self._erase([job_id])

    @_on_thread
    def expire(self, ended_before: float) -> bool:
        """Erase some of the jobs that ended before then. False if there were none."""
        query = "SELECT id FROM jobs WHERE ended_at < ? LIMIT ?"
        if ids := [job_id for (job_id,) in self._db.execute(query, (ended_before, _EXPIRED_AT_ONCE))]:
            self._erase(ids)
        return bool(ids)

    @_on_thread
    def owed_callbacks(self, tenant: str, now: float, limit: int) -> list[Job]:
        return self._select(
            "tenant = ? AND callback_at <= ? ORDER BY callback_at LIMIT ?", tenant, now, limit
        )

    @_on_thread
    def note_callback(self, job_id: str, status: CallbackStatus, again_at: float | None) -> None:
        with self._transaction(synced=False):
            change = "callback_status = ?, callback_at = ?, callback_attempts = callback_attempts + 1"
            self._db.execute(f"UPDATE jobs SET {change} WHERE id = ?", (status, again_at, job_id))

    @_on_thread
    def secret(self, tenant: str, *, renew: bool = False) -> str:
        """The key that signs its callbacks, in the form that Standard Webhooks gives one."""
        row = self._db.execute("SELECT secret FROM secrets WHERE tenant = ?", (tenant,)).fetchone()
        if row and not renew:
            return str(row[0])
        secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
        with self._transaction():
            self._db.execute("INSERT OR REPLACE INTO secrets VALUES (?, ?)", (tenant, secret))
        return secret

    def _connect(self) -> None:
        path = self.folder / "jobs.sqlite"
        open(path, "ab", opener=_private).close()  # SQLite gives its log the same mode
        db = self._db = sqlite3.connect(path)
        try:
            [(version,)] = db.execute("PRAGMA user_version")
            if version > FORMAT_VERSION:
                raise StoreError(
                    f"The job store has the format {version}, and this shortcue reads {FORMAT_VERSION}. "
                    "It was left as it is; upgrade shortcue."
                )
            if not version:
                db.execute("PRAGMA auto_vacuum = FULL")  # so that erased text gives its disk back
            for pragma in ("journal_mode = WAL", "secure_delete = ON", "foreign_keys = ON"):
                db.execute(f"PRAGMA {pragma}")
            if steps := "".join(_MIGRATIONS[version:]):
                db.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
            for folder in (self._audio, self._unsettled):
                folder.mkdir(0o700, exist_ok=True)
            _sync(self.folder)
            for file in self._unsettled.glob("job_*"):
                self._settle(file)
            self._empty_log()
            self._report_usage()
        except BaseException:
            db.close()
            raise

    @_on_thread
    def _close(self) -> None:
        if self._lock:
            self._db.close()
            self._lock.release()

    @_on_thread
    def _add(self, job: Job, spec: Spec) -> Job:
        if taken := self._select("tenant = ? AND idempotency_key = ?", job.tenant, job.idempotency_key):
            return taken[0]
        self._check_disk(0)
        text = _dump(_SPEC, spec)
        size_bytes = _ROW_BYTES + len(text) + (self._unsettled / job.id).stat().st_size
        row = asdict(job) | {"size_bytes": size_bytes, "rank": job.rank, "spec": text}
        with self._transaction():
            self._db.execute(f"INSERT INTO jobs ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)
        self._report_usage()
        return job

    @_on_thread
    def _end(
        self,
        job_id: str,
        status: JobStatus,
        *,
        lines: str = "",
        audio_s: float | None = None,
        error: str | None = None,
        served_by: str | None = None,
    ) -> bool:
        if not (jobs := self._select("id = ? AND ended_at IS NULL", job_id)):
            return False
        now, calls_back = time.time(), jobs[0].callback_url and status is not JobStatus.CANCELLED
        row = {
            "status": status,
            "ended_at": now,
            "audio_s": audio_s or jobs[0].audio_s,
            "error": error,
            "served_by": served_by,
            "size_bytes": _ROW_BYTES + len(lines),
            "callback_at": now if calls_back else None,
            "callback_status": CallbackStatus.PENDING if calls_back else None,
            "rank": None,
            "spec": None,
        }
        with suppress(FileNotFoundError):
            (self._audio / job_id).rename(self._unsettled / job_id)
        try:
            _sync(self._unsettled)
            with self._transaction():
                change = ", ".join(f"{column} = ?" for column in row)
                self._db.execute(f"UPDATE jobs SET {change} WHERE id = ?", (*row.values(), job_id))
                if lines:
                    self._db.execute("INSERT INTO transcripts VALUES (?, ?)", (job_id, lines))
        finally:
            self._settle(self._unsettled / job_id)
        if status is not JobStatus.COMPLETED:
            self._empty_log()
        self._report_usage()
        return True

    @_on_thread
    def _lines(self, job_id: str) -> str | None:
        row = self._db.execute("SELECT lines FROM transcripts WHERE job = ?", (job_id,)).fetchone()
        return str(row[0]) if row else None

    def _select(self, where: str, *values: object) -> list[Job]:
        rows = self._db.execute(f"{_SELECT} WHERE {where}", values)
        named = (dict(zip(_COLUMNS, row, strict=True)) for row in rows)
        return [_JOB.validate_python(row | {"error": json.loads(row["error"] or "null")}) for row in named]

    def _erase(self, ids: Iterable[str]) -> None:
        with self._transaction():
            self._db.executemany("DELETE FROM jobs WHERE id = ? AND ended_at IS NOT NULL", zip(ids))
        self._empty_log()
        self._report_usage()

    def _settle(self, file: Path) -> None:
        with suppress(FileNotFoundError):
            if self._select("id = ? AND ended_at IS NULL", file.name):
                file.rename(self._audio / file.name)
            else:
                file.unlink()

    @contextmanager
    def _transaction(self, *, synced: bool = True) -> Iterator[None]:
        self._db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
        with self._db:
            yield

    def _empty_log(self) -> None:
        """SQLite's write-ahead log still holds the text that was deleted."""
        with suppress(sqlite3.OperationalError):  # on a full disk, the next call does it
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _report_usage(self) -> None:
        rows = self._db.execute("SELECT tenant, jobs, open_jobs, size_bytes FROM usage")
        by_tenant = {name: Usage(*usage) for name, *usage in rows}
        rows = self._db.execute("SELECT model, tenant, open_jobs FROM lines WHERE open_jobs")
        by_line = {Line(model, tenant): count for model, tenant, count in rows}
        self._loop.call_soon_threadsafe(self._on_usage, by_tenant, by_line)

    def _check_disk(self, more_bytes: int) -> None:
        disk = shutil.disk_usage(self.folder)
        if disk.free - more_bytes < min(_RESERVE_BYTES, _MOST_RESERVE_SHARE * disk.total):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        if is_full or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise StoreError("The server has no disk space left for jobs.", "disk_full") from None
        raise StoreError(f"The job store cannot be used: {getattr(error, 'strerror', error)}.") from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sync(path: Path) -> None:
    """A new name lasts only once its folder is synced too. Windows has no way to do that, and no need."""
    is_folder = path.is_dir()
    if not (is_folder and sys.platform == "win32"):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _dump(adapter: TypeAdapter[_T], value: _T) -> str:
    """Through the standard library, which also writes infinities and lone surrogates."""
    return json.dumps(adapter.dump_python(value), separators=(",", ":"))


def _load(adapter: TypeAdapter[_T], text: str) -> _T:
    return adapter.validate_python(json.loads(text))


def _to_lines(transcript: Transcript) -> str:
    """A line for each segment: one call to convert hours of words would keep the GIL from the event loop."""
    head = _dump(_TRANSCRIPT, replace(transcript, segments=[]))
    return "\n".join([head, *(_dump(_SEGMENT, segment) for segment in transcript.segments)])


def _from_lines(lines: str) -> Transcript:
    head, *segments = lines.split("\n")
    return replace(_load(_TRANSCRIPT, head), segments=[_load(_SEGMENT, line) for line in segments])
