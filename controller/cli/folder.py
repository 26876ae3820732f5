"""`shortcue transcribe FOLDER --out FOLDER`: submits a tree of recordings as jobs, and writes their files.

It keeps no state of its own. A recording whose file exists is done, and one whose job exists is found again
by an idempotency key that is made from its bytes and the options.
"""

import asyncio
import hashlib
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import aiohttp
import typer

from controller.cli.client import Request, printable
from controller.cli.exits import ExitCode, fail
from controller.cli.jobs import (
    PAGE_JOBS,
    CallError,
    GoneError,
    JobsClient,
    Json,
    connected,
    local_time,
    path_of,
)
from controller.policy.values import parse_duration_s

_RECORDING = re.compile(
    r"\.(3g[2ap]|aac|e?ac3|aif[cf]?|amr|ape|asf|au|avi|awb|caf|flac|flv|m2?ts|m4[abv]|mk[av]|mov|mp[234g]|mpeg"
    r"|mpga|mxf|og[agv]|opus|rf64|sph|spx|ts|w64|wave?|web[am]|wm[av]|wv)",
    re.IGNORECASE,
)
_SUFFIXES = {"text": ".txt", "verbose_json": ".json"}
_POLL_S = 1.0
_LONGEST_WAIT_S = 10.0
_LINE_EVERY_S = 30.0  # where progress cannot be redrawn
_CHANGED = "changed while it was being transcribed; run this again"

_T = TypeVar("_T")


class _File(NamedTuple):
    recording: Path
    output: Path
    stamp: tuple[int, int] | None = None  # the recording's, from before it was read

    @property
    def has_changed(self) -> bool:
        """One that was only moved away still has the transcript that was asked for."""
        try:
            return _stamp_of(self.recording) != self.stamp
        except OSError:
            return False


def due_time(text: str, now: datetime) -> datetime:
    """Read `6h`, an ISO time, or `06:00`, which is the next such time here. `now` is naive and local."""
    text = text.strip()
    with suppress(ValueError, OverflowError):
        if clock := re.fullmatch(r"(\d{1,2}):(\d\d)", text):
            today = now.replace(hour=int(clock[1]), minute=int(clock[2]), second=0, microsecond=0)
            # The day is added before the zone, or a change to summer time would move it by an hour.
            return (today if today > now else today + timedelta(days=1)).astimezone(UTC)
        if re.match(r"\d{4}-", text):
            return datetime.fromisoformat(text).astimezone(UTC)
        return now.astimezone(UTC) + timedelta(seconds=parse_duration_s(text))
    raise ValueError(f"{text!r} is not a duration such as 6h, a time of day such as 06:00, or an ISO time")


def transcribe_tree(
    request: Request, sources: Sequence[str], out: Path, due: datetime | None, at_once: int
) -> ExitCode:
    response_format = str(request.fields["response_format"])
    try:
        files = _plan(
            [Path(each) for each in sources], out, _SUFFIXES.get(response_format, f".{response_format}")
        )
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()  # now, and not after a night's work
        wanted = [file for file in files if not _is_done(file)]
    except OSError as error:
        fail(printable(f"{error.filename}: {error.strerror}"))

    async def run() -> ExitCode:
        async with connected(request.base_url, request.headers) as client:
            return await _Batch(client, request, due, len(files), wanted).run(at_once)

    try:
        return asyncio.run(run())
    except KeyboardInterrupt:
        typer.echo(
            "\nStopped. The jobs go on: run this again for their files, or see `shortcue jobs`.", err=True
        )
        raise


def _plan(sources: Sequence[Path], out: Path, suffix: str) -> list[_File]:
    """`a.wav` gives `a.srt`, but beside `a.mp3` it gives `a.wav.srt`."""
    found = dict(pair for source in sources for pair in _recordings_in(source))
    if not found:
        fail("There are no recordings there. Files are chosen by their ending, such as .wav or .mp3.")
    names = {path: relative.with_suffix(suffix) for path, relative in found.items()}
    while True:
        # Many file systems are blind to case.
        counts = Counter(str(name).casefold() for name in names.values())
        clashing = [path for path, name in names.items() if counts[str(name).casefold()] > 1]
        if not clashing:
            return [_File(path, out / name) for path, name in names.items()]
        longer = {path: Path(f"{found[path]}{suffix}") for path in clashing}
        if longer.items() <= names.items():
            fail(printable(f"{clashing[0]} and another would both be written to {out / names[clashing[0]]}."))
        names |= longer


def _recordings_in(source: Path) -> Iterator[tuple[Path, Path]]:
    """Each with its path below the source. Hidden files are left out, such as macOS's `._a.wav`."""

    def refuse(error: OSError) -> None:
        raise error

    if source.is_file():
        yield source, Path(source.name)
        return
    others = Counter[str]()
    for folder, folders, names in os.walk(source, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        others.update("links to folders" for name in folders if Path(folder, name).is_symlink())
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if _RECORDING.fullmatch(path.suffix):
                yield path, path.relative_to(source)
            else:
                others[path.suffix.lower() or "with no ending"] += 1
    if others:
        kinds = ", ".join(f"{count} {kind}" for kind, count in others.most_common())
        typer.echo(printable(f"{source}: not taken for recordings: {kinds}"), err=True)


def _is_done(file: _File) -> bool:
    """A file that exists is never replaced, since someone may have written or corrected it."""
    if not file.output.is_file():
        return False
    with suppress(OSError):
        if file.output.stat().st_mtime < file.recording.stat().st_mtime:
            typer.echo(
                printable(f"{file.output}: is older than its recording; delete it to do it again"), err=True
            )
    return True


class _Batch:
    def __init__(
        self, client: JobsClient, request: Request, due: datetime | None, total: int, wanted: list[_File]
    ) -> None:
        self._client = client
        self._format = str(request.fields["response_format"])
        # The format is chosen when a result is fetched, so asking for another costs no work.
        asked = {key: value for key, value in request.fields.items() if value and key != "response_format"}
        self._fields = asked | {"task": "translate" if request.translate else "transcribe"}
        self._due = {"due": due.isoformat()} if due else {}
        self._total, self._written, self._failed = total, total - len(wanted), 0
        self._unsent = asyncio.Queue[_File]()
        for file in wanted:
            self._unsent.put_nowait(file)
        self._files: dict[str, list[_File]] = {}  # by job, since copies of a recording share one
        self._jobs: dict[str, Json] = {}  # as last seen
        self._trouble = ""
        self._shown_s = -_LINE_EVERY_S

    async def run(self, at_once: int) -> ExitCode:
        if self._written:
            self._say(f"{self._written} of {self._total} files exist already")
        code = ExitCode.OK
        try:
            async with asyncio.TaskGroup() as tasks:
                senders = [tasks.create_task(self._send_all()) for _ in range(at_once)]
                while self._written + self._failed < self._total:
                    if not await self._collect():
                        await asyncio.sleep(_POLL_S)
                    self._show_progress()
                for sender in senders:
                    sender.cancel()
        except* CallError as errors:  # such as a wrong key, which every other file would meet too
            self._say(str(errors.exceptions[0]))
            code = ExitCode.FAILED
        self._say(f"{self._written} of {self._total} files were transcribed")
        return ExitCode.FAILED if self._failed else code

    async def _send_all(self) -> None:
        while True:
            file = await self._unsent.get()
            try:
                file = file._replace(stamp=_stamp_of(file.recording))
                job = await self._job_for(file.recording)
            except OSError as error:
                self._give_up([file], f"cannot be read: {error.strerror}")
            except CallError as error:
                if error.error.get("param") != "file" and error.error.get("status") not in (408, 413, 422):
                    raise
                self._give_up([file], str(error))
            else:
                await self._follow(file, job)

    async def _follow(self, file: _File, job: Json) -> None:
        if not file.has_changed:
            self._files.setdefault(job["id"], []).append(file)
            self._jobs[job["id"]] = job
            return
        with suppress(GoneError):  # its key may stand for other bytes than were sent
            await self._patiently(lambda: self._client.json("DELETE", path_of(job["id"])))
        self._give_up([file], _CHANGED)

    async def _job_for(self, recording: Path) -> Json:
        key = await asyncio.to_thread(_key_of, recording, self._fields)

        async def find_or_send() -> Json:
            for job in (await self._client.json("GET", "jobs", params={"idempotency_key": key}))["data"]:
                if job["status"] not in ("failed", "cancelled") or job["id"] in self._files:
                    return dict(job)
                with suppress(GoneError):  # running again asks for another try
                    await self._client.json("DELETE", path_of(job["id"]))
            with recording.open("rb") as audio:
                form = aiohttp.FormData(self._fields | self._due)
                # Given the bare file, aiohttp would also encode its name, which need not be UTF-8.
                part = aiohttp.BufferedReaderPayload(audio, filename="audio")
                form.add_field("file", part, filename="audio")
                return await self._client.json("POST", "jobs", data=form, headers={"Idempotency-Key": key})

        return await self._patiently(find_or_send)

    async def _collect(self) -> bool:
        """Look at the jobs that are next, and at the last for the expected end. True if any had ended."""
        ids = list(dict.fromkeys([*islice(self._jobs, PAGE_JOBS - 1), *islice(reversed(self._jobs), 1)]))
        if not ids:
            return False
        page = await self._patiently(lambda: self._client.json("GET", "jobs", params={"id": ids}))
        seen, has_ended = {job["id"]: job for job in page["data"]}, False
        for job_id in ids:
            job = seen.get(job_id)
            if job and not job["ended_at"]:
                self._jobs[job_id] = job
                continue
            del self._jobs[job_id]
            files, has_ended = self._files.pop(job_id), True
            if job and job["status"] != "completed":
                self._give_up(files, job["error"]["message"] if job["error"] else "its job was cancelled")
            elif not (job and await self._fetch(job_id, files)):
                for file in files:
                    self._say(f"{file.recording}: the daemon no longer has its job; sending it again")
                    self._unsent.put_nowait(file)
        return has_ended

    async def _fetch(self, job_id: str, files: list[_File]) -> bool:
        try:
            body, warnings = await self._patiently(lambda: self._client.result(job_id, self._format))
        except GoneError:
            return False
        for file in files:
            if file.has_changed:  # its file would be newer than it, and so pass for whole ever after
                self._give_up([file], _CHANGED)
                continue
            try:
                if not _is_done(file):
                    await asyncio.to_thread(_write_atomically, file.output, body)
            except OSError as error:
                self._give_up([file], f"cannot write {file.output}: {error.strerror}")
                continue
            self._written += 1
            for warning in warnings:
                self._say(f"{file.recording}: warning: {warning}")
        return True

    async def _patiently(self, call: Callable[[], Awaitable[_T]]) -> _T:
        while True:
            try:
                answer = await call()
            except CallError as error:
                if error.exit_code is ExitCode.FAILED:
                    raise
                trouble = "away" if error.exit_code is ExitCode.UNREACHABLE else str(error)
                if trouble != self._trouble:
                    self._say(f"waiting: {error}")
                self._trouble = trouble
                await asyncio.sleep(min(max(error.retry_after_s, _POLL_S), _LONGEST_WAIT_S))
            else:
                self._trouble = "" if self._trouble == "away" else self._trouble
                return answer

    def _give_up(self, files: list[_File], cause: str) -> None:
        self._failed += len(files)
        for file in files:
            self._say(f"{file.recording}: {cause}")

    def _show_progress(self) -> None:
        redraws, jobs = sys.stderr.isatty(), self._jobs.values()
        if not jobs or not (redraws or time.monotonic() >= self._shown_s + _LINE_EVERY_S):
            return
        self._shown_s = time.monotonic()
        left_s = sum(job["duration"] * (1 - job["progress"]) for job in jobs)
        facts = [f"{self._written} of {self._total} files", f"{left_s / 60:,.1f} min of audio left"]
        last = next(reversed(jobs))
        if unsent := self._total - self._written - self._failed - sum(map(len, self._files.values())):
            facts.append(f"{unsent} to send")
        elif last["expected_at"]:
            facts.append(f"{'LATE, ' * last['late']}expected by {local_time(last['expected_at'])}")
        typer.echo(f"\r\x1b[K{', '.join(facts)}" if redraws else ", ".join(facts), err=True, nl=not redraws)

    def _say(self, line: str) -> None:
        typer.echo("\r\x1b[K" * sys.stderr.isatty() + printable(line), err=True)


def _stamp_of(recording: Path) -> tuple[int, int]:
    status = recording.stat()
    return status.st_size, status.st_mtime_ns


def _key_of(recording: Path, fields: dict[str, str]) -> str:
    with recording.open("rb") as audio:
        digest = hashlib.file_digest(audio, "sha256")
    digest.update(ascii(sorted(fields.items())).encode())
    return digest.hexdigest()


def _write_atomically(path: Path, content: bytes) -> None:
    """The same temporary name is used each time, so one that a kill leaves behind is taken up again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
