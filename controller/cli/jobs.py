"""`shortcue jobs`: lists, shows and cancels the stored jobs of a running daemon."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple
from urllib.parse import quote

import typer

from controller.api.openai import ResponseFormat as Format
from controller.cli.client import DEFAULT_URL, Url, checked_url, key_headers, printable, unreachable
from controller.cli.exits import ExitCode, fail
from controller.client import CONNECT_TIMEOUT_S, json_object

if TYPE_CHECKING:
    import aiohttp

PAGE_JOBS = 100  # the most that the daemon lists at once
_SILENCE_S = 300.0  # the daemon measures a recording before it answers
_BUSY_STATUSES = (429, 502, 503, 504)  # the daemon's, and those of a proxy before it
_ROW = "{:32}  {:9}  {:>8}  {:>8}  {:19}  {}"

Json = dict[str, Any]


class CallError(Exception):
    """`exit_code` is BUSY or UNREACHABLE if the same call may succeed later."""

    def __init__(
        self, message: str, exit_code: ExitCode, error: Json | None = None, retry_after_s: float = 0.0
    ) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code
        self.error = error or {}  # the daemon's own
        self.retry_after_s = retry_after_s


class GoneError(CallError):
    """The daemon has no such job."""


class Reply(NamedTuple):
    body: bytes
    warnings: list[str]


class JobsClient:
    def __init__(self, session: "aiohttp.ClientSession", base_url: str) -> None:
        self._session = session
        self._base_url = base_url

    async def json(self, method: str, path: str, **options: Any) -> Json:
        document = json_object((await self._call(method, path, **options)).body)
        if not document.keys() & {"object", "secret"}:
            raise CallError("the reply is not shortcue's; is --url right?", ExitCode.FAILED)
        return document

    async def result(self, job_id: str, response_format: str) -> Reply:
        return await self._call(
            "GET", f"{path_of(job_id)}/result", params={"response_format": response_format}
        )

    async def _call(self, method: str, path: str, **options: Any) -> Reply:
        import aiohttp

        url = f"{self._base_url}/v1/audio/{path}"
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as reply:
                body = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            is_final = isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL)
            code = ExitCode.FAILED if is_final else ExitCode.UNREACHABLE
            raise CallError(unreachable(self._base_url, error), code) from None
        if reply.status in (200, 202):
            return Reply(
                body, [each.partition(": ")[2] for each in reply.headers.getall("x-shortcue-warning", ())]
            )
        details = json_object(body).get("error")
        details = details if isinstance(details, dict) else {}
        message = f"{details.get('message') or reply.reason} (HTTP {reply.status})"
        code = ExitCode.BUSY if reply.status in _BUSY_STATUSES else ExitCode.FAILED
        if details.get("code") == "job_not_found":
            raise GoneError(message, code)
        wait = reply.headers.get("Retry-After", "")
        raise CallError(
            message, code, {"status": reply.status} | details, float(wait) if wait.isdecimal() else 0
        )


@asynccontextmanager
async def connected(base_url: str, headers: Mapping[str, str]) -> AsyncIterator[JobsClient]:
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S, sock_read=_SILENCE_S)
    async with aiohttp.ClientSession(timeout=timeout, headers=headers) as session:
        yield JobsClient(session, base_url)


def path_of(job_id: str) -> str:
    return f"jobs/{quote(job_id, safe='', errors='replace')}"


def local_time(unix_time: float | None) -> str:
    return "-" if unix_time is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


class Action(StrEnum):
    LIST = "list"
    SHOW = "show"
    CANCEL = "cancel"
    SECRET = "secret"


def jobs(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="To show or cancel.")] = None,
    url: Url = DEFAULT_URL,
    everything: Annotated[
        bool, typer.Option("--all", help="List every job, or cancel every one that has not ended.")
    ] = False,
    response_format: Annotated[
        Format | None, typer.Option("--format", case_sensitive=False, help="Show the transcript instead.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="List one JSON object on each line.")] = False,
) -> None:
    """List, show or cancel your stored jobs, or print the secret that signs their callbacks.

    Cancelling erases a job's audio and text, even if it has completed. A key is taken from SHORTCUE_API_KEY.
    Exits with 1 if the daemon refused, 3 if it was busy, and 4 if it could not be reached.
    """
    takes_ids = action is Action.SHOW or (action is Action.CANCEL and not everything)
    if takes_ids != bool(ids):
        raise typer.BadParameter(f"{action} needs a job's id" if takes_ids else "no id is expected here")
    if response_format and action is not Action.SHOW:
        raise typer.BadParameter("is only for `show`", param_hint="--format")
    base_url, headers = checked_url(url), key_headers()

    async def run() -> ExitCode:
        async with connected(base_url, headers) as client:
            if action is Action.SECRET:
                typer.echo((await client.json("GET", "callback_secret"))["secret"])
            elif action is Action.LIST:
                await _list(client, everything, as_json)
            else:
                chosen = ids or await _open_ids(client)
                return max([ExitCode.OK, *[await _act(client, action, it, response_format) for it in chosen]])
        return ExitCode.OK

    try:
        raise typer.Exit(int(asyncio.run(run())))
    except CallError as error:
        fail(str(error), error.exit_code)


async def _pages(client: JobsClient, **query: str) -> AsyncIterator[Json]:
    while True:
        page = await client.json("GET", "jobs", params={"limit": PAGE_JOBS, **query})
        yield page
        if not page["has_more"]:
            return
        query["after"] = page["last_id"]


async def _open_ids(client: JobsClient) -> list[str]:
    """The queued come first, or each would start as the one before it was cancelled."""
    pages = [page for status in ("queued", "running") async for page in _pages(client, status=status)]
    return list(dict.fromkeys(job["id"] for page in pages for job in page["data"]))


async def _list(client: JobsClient, everything: bool, as_json: bool) -> None:
    heading = "" if as_json else _ROW.format("ID", "STATUS", "AUDIO", "PROGRESS", "DUE", "ENDS") + "\n"
    async for page in _pages(client):
        rows = "".join(f"{json.dumps(job) if as_json else _row(job)}\n" for job in page["data"])
        typer.echo(heading + rows, nl=False)
        heading = ""
        if page["has_more"] and not everything:
            typer.echo(f"These are the newest {PAGE_JOBS}. --all lists the rest.", err=True)
            return


def _row(job: Json) -> str:
    minutes, seconds = divmod(round(job["duration"]), 60)
    ends = local_time(job["ended_at"] or job["expected_at"]) + (" late" if job["late"] else "")
    audio, progress = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}", f"{job['progress']:.0%}"
    return printable(_ROW.format(job["id"], job["status"], audio, progress, local_time(job["due_at"]), ends))


async def _act(client: JobsClient, action: Action, job_id: str, response_format: Format | None) -> ExitCode:
    try:
        if action is Action.CANCEL:
            job = await client.json("DELETE", path_of(job_id))
            typer.echo(printable(f"{job['id']}: {'erased' if job['deleted'] else 'cancelled'}"))
        elif response_format:
            body, warnings = await client.result(job_id, response_format)
            typer.echo(body, nl=not body.endswith(b"\n"))
            for warning in warnings:
                typer.echo(printable(f"{job_id}: warning: {warning}"), err=True)
        else:
            typer.echo(json.dumps(await client.json("GET", path_of(job_id)), indent=2))
    except CallError as error:
        if error.exit_code is not ExitCode.FAILED:
            raise
        typer.echo(f"{printable(job_id)}: {error}", err=True)
        return error.exit_code
    return ExitCode.OK
