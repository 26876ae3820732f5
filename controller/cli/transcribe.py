"""`shortcue transcribe`: uploads files to a running daemon, and prints their transcripts."""

import asyncio
import io
import json
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from controller.api.openai import ResponseFormat as Format
from controller.cli import client
from controller.cli.client import Request, unreachable
from controller.cli.exits import ExitCode, checking
from controller.client import CONNECT_TIMEOUT_S, json_object, why

if TYPE_CHECKING:
    import aiohttp

_RETRIES = 3
_LONGEST_RETRY_WAIT_S = 120.0
_BUSY_STATUSES = (429, 503)


@dataclass(frozen=True, slots=True)
class _Result:
    code: ExitCode
    text: str  # the reply, or what went wrong
    retry_after_s: float | None = None
    warnings: Sequence[str] = ()


def transcribe(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Audio files; - is standard input. With --out, folders too."),
    ],
    url: client.Url = client.DEFAULT_URL,
    language: Annotated[str | None, typer.Option(help="The language spoken, such as en or French.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Translate into English.")] = False,
    response_format: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="What to print.")
    ] = Format.TEXT,
    prompt: Annotated[str | None, typer.Option(help="Names and spellings to expect.")] = None,
    model: Annotated[str, typer.Option(help="The model to ask for.")] = "whisper-1",
    allow_damaged: Annotated[
        bool, typer.Option("--allow-damaged", help="Transcribe the rest of a file that has lost audio.")
    ] = False,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="How many files to send at once.")] = 4,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Submit stored jobs, and write a file here for each recording."),
    ] = None,
    due: Annotated[
        str | None, typer.Option(metavar="6h|06:00", help="With --out, when they are needed.")
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Stream one file in real time, or 16-bit PCM from standard input.")
    ] = False,
    rate: Annotated[
        int | None, typer.Option(min=8000, max=192_000, help="Of raw PCM on standard input; 24000 if unset.")
    ] = None,
) -> None:
    """Send audio files to a running daemon and print their transcripts, in the order given.

    With --out it waits for a daemon that is away, and if stopped and run again it does no work twice.
    Exits with 1 if a file failed, 3 if the daemon stayed busy, and 4 if it could not be reached.
    A key is taken from SHORTCUE_API_KEY, and a private certificate authority from SSL_CERT_FILE.
    """
    if rate and not (live and files == ["-"]):
        raise typer.BadParameter("is only for `--live -`", param_hint="--rate")
    if live and (len(files) > 1 or translate or response_format not in (Format.TEXT, Format.JSON)):
        raise typer.BadParameter("transcribes one file, to text or json", param_hint="--live")
    if due and not out:
        raise typer.BadParameter("is only for stored jobs; add --out FOLDER", param_hint="--due")
    if out and (live or "-" in files):
        raise typer.BadParameter("takes files and folders, not a stream", param_hint="--out")
    fields = {"model": model, "language": language, "prompt": prompt}
    if not live:
        fields["response_format"] = response_format.value
        fields["allow_damaged"] = "true" if allow_damaged else None
    wants_json = response_format in (Format.JSON, Format.VERBOSE_JSON)
    request = Request(client.checked_url(url), client.key_headers(), fields, wants_json, translate)
    if live:
        from controller.cli.live import transcribe_live

        raise typer.Exit(int(asyncio.run(transcribe_live(request, files[0], rate))))
    if out:
        from controller.cli.folder import due_time, transcribe_tree

        with checking("--due", ValueError):
            due_at = due_time(due, datetime.now()) if due else None
        raise typer.Exit(int(transcribe_tree(request, files, out, due_at, jobs)))
    raise typer.Exit(int(asyncio.run(_transcribe_all(files, request, jobs))))


async def _transcribe_all(files: list[str], request: Request, jobs: int) -> ExitCode:
    import aiohttp

    slots = asyncio.Semaphore(jobs)
    gone: _Result | None = None

    async def in_turn(file: str) -> _Result:
        nonlocal gone
        async with slots:
            # With the daemon gone, each file that is left would only wait out the same failure.
            result = gone or await _transcribe_file(session, request, file)
            if result.code is ExitCode.UNREACHABLE:
                gone = result
            return result

    # A long recording takes as long as it takes, so only connecting has a time limit.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S)
    async with aiohttp.ClientSession(timeout=timeout, headers=request.headers) as session:
        tasks = [asyncio.create_task(in_turn(file)) for file in files]
        try:
            return await _print_in_order(files, tasks, request)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _print_in_order(files: list[str], tasks: list[asyncio.Task[_Result]], request: Request) -> ExitCode:
    worst, done = ExitCode.OK, 0
    for file, task in zip(files, tasks, strict=True):
        result = await task
        if result.code is ExitCode.OK:
            text = _named(file, result.text, request) if len(files) > 1 else result.text
            # UTF-8 whatever the locale: the output is often redirected into a subtitle file.
            typer.echo(text.encode(errors="replace"), nl=not text.endswith("\n"))
            for warning in result.warnings:
                _tell(file, f"warning: {warning}")
            done += 1
        elif result.code is not ExitCode.UNREACHABLE:
            _tell(file, result.text)
        elif worst is not ExitCode.UNREACHABLE:
            typer.echo(result.text, err=True)
        worst = max(worst, result.code)
    if len(files) > 1 and done < len(files):
        typer.echo(f"{done} of {len(files)} files were transcribed", err=True)
    return worst


def _named(file: str, reply: str, request: Request) -> str:
    name = typer.format_filename(file)
    if request.wants_json:  # one object a line, as jq reads it
        return json.dumps({"file": name} | json.loads(reply), ensure_ascii=False)
    return f"==> {name} <==\n{reply.rstrip()}\n\n"


def _tell(file: str, message: str) -> None:
    typer.echo(f"{typer.format_filename(file)}: {message}", err=True)


async def _transcribe_file(session: "aiohttp.ClientSession", request: Request, file: str) -> _Result:
    try:
        open_audio = await asyncio.to_thread(_opener, file)
        for retries_left in range(_RETRIES, -1, -1):
            with open_audio() as audio:
                result = await _post(session, request, audio, Path(file).name)
            wait_s = result.retry_after_s
            if wait_s is None or wait_s > _LONGEST_RETRY_WAIT_S or not retries_left:
                break
            _tell(file, f"{result.text}; trying again in {wait_s:.3g} s")
            await asyncio.sleep(wait_s)
    except OSError as error:
        advice = "; for a folder, add --out FOLDER" if isinstance(error, IsADirectoryError) else ""
        return _Result(ExitCode.FAILED, f"cannot be read: {error.strerror}{advice}")
    return result


def _opener(file: str) -> Callable[[], BinaryIO]:
    """A file is streamed from disk at each try. A pipe can be read only once, so it is kept in memory."""
    path = Path(file)
    if file != "-" and path.is_file():
        return lambda: path.open("rb")
    content = sys.stdin.buffer.read() if file == "-" else path.read_bytes()
    return lambda: io.BytesIO(content)


async def _post(session: "aiohttp.ClientSession", request: Request, audio: BinaryIO, name: str) -> _Result:
    import aiohttp

    url = f"{request.base_url}/v1/audio/{'translations' if request.translate else 'transcriptions'}"
    form = aiohttp.FormData({key: value for key, value in request.fields.items() if value is not None})
    # Given the bare file, aiohttp would also encode its name, which need not be UTF-8.
    filename = typer.format_filename(name)
    form.add_field("file", aiohttp.get_payload(audio, filename=filename), filename=filename)
    try:
        async with session.post(url, data=form, allow_redirects=False) as reply:
            return _interpret(reply, (await reply.read()).decode(errors="replace"), request)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL) as error:
        return _Result(ExitCode.UNREACHABLE, unreachable(request.base_url, error))
    except aiohttp.ClientError as error:
        return _Result(ExitCode.FAILED, f"the connection broke before a full reply came ({why(error)})")


def _interpret(reply: "aiohttp.ClientResponse", body: str, request: Request) -> _Result:
    document = json_object(body)
    if reply.status == 200:
        if reply.content_type == "text/html" or (request.wants_json and "text" not in document):
            return _Result(ExitCode.FAILED, "the reply is not a transcript; is --url right?")
        warnings = [each.partition(": ")[2] for each in reply.headers.getall("x-shortcue-warning", ())]
        return _Result(ExitCode.OK, body, warnings=warnings)
    error = document.get("error")
    cause = error.get("message") if isinstance(error, dict) else error
    if not cause:  # not shortcue's own refusal, but a proxy's or some other server's
        cause = f"{reply.reason}; is --url right?" if reply.status < 406 else reply.reason
    message = f"{cause} (HTTP {reply.status})"
    if reply.status in _BUSY_STATUSES:
        return _Result(ExitCode.BUSY, message, _retry_after_s(reply.headers))
    return _Result(ExitCode.FAILED, message)


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    """`Retry-After` is seconds or a date. The other two headers are the ones that OpenAI's clients obey."""
    if headers.get("x-should-retry") == "false":
        return None
    for name, unit_s in (("retry-after-ms", 0.001), ("Retry-After", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * unit_s
    date = parsedate_tz(headers.get("Retry-After", ""))
    return max(0.0, mktime_tz(date) - time.time()) if date else None
