"""What `status` and `explain` share. What the daemon sent is shown only as text: no markup, no escapes."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from rich.table import Table
from rich.text import Text

from controller.cli.client import KEY_VARIABLE, key_headers, printable, unreachable
from controller.cli.exits import ExitCode
from controller.client import json_object

if TYPE_CHECKING:
    import aiohttp

_TIMEOUT_S = 5.0

Json = dict[str, Any]


class Failure(NamedTuple):
    code: ExitCode
    message: str


def tolerate_any_name() -> None:
    """One may not fit the terminal's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def session_for(url: str) -> "aiohttp.ClientSession":
    import aiohttp

    # A request has one Authorization header, and the address may have given it.
    headers = key_headers() if urlsplit(url).username is None else {}
    return aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(_TIMEOUT_S))


async def fetch(session: "aiohttp.ClientSession", url: str, path: str, keys: set[str]) -> Json | Failure:
    """The document is known by its `keys`."""
    import aiohttp

    try:
        async with session.get(url + path, allow_redirects=False) as reply:
            document = json_object(await reply.read())
    except (TimeoutError, aiohttp.ClientError) as error:
        reason = TimeoutError(f"no answer in {_TIMEOUT_S:g} s") if isinstance(error, TimeoutError) else error
        return Failure(ExitCode.UNREACHABLE, unreachable(url, reason))
    problem = document["error"] if isinstance(document.get("error"), dict) else {}
    if problem.get("code") in (
        "request_not_found",
        "invalid_value",
        "host_not_allowed",
        "certificate_required",
    ):
        return Failure(ExitCode.FAILED, printable(str(problem.get("message"))))
    if reply.status in (401, 403):
        sent = "Authorization" in reply.request_info.headers
        cause = "the key was refused" if sent else "the daemon wants a key"
        advice = f"Set {KEY_VARIABLE} to one that may `monitor`."
        return Failure(ExitCode.FAILED, f"{cause} (HTTP {reply.status}). {advice}")
    if reply.status == 200 and keys <= document.keys():
        return document
    return Failure(ExitCode.FAILED, f"the reply is not shortcue's (HTTP {reply.status}); is --url right?")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    shown = Table(box=None, pad_edge=False)
    for heading in headings:
        shown.add_column(text(heading), overflow="fold")
    for row in rows:
        shown.add_row(*map(text, row))
    return shown


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if 0 < value < 10 else 0}f} s"
