"""`shortcue status`."""

import asyncio
import io
import json
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import typer

from controller.cli.client import DEFAULT_URL, KEY_VARIABLE, base_url, key_headers, unreachable

if TYPE_CHECKING:
    import aiohttp

_TIMEOUT_S = 5.0
_WATCH_EVERY_S = 1.0
_FAILED, _UNREACHABLE = 1, 4  # as for `shortcue transcribe`


class _Trouble(NamedTuple):
    exit_code: int
    message: str


_Answer = dict[str, Any] | _Trouble
_Answers = AsyncGenerator[_Answer, None]


def status(
    url: Annotated[str, typer.Option(help="Where the daemon listens.")] = DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON of /status.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Ask every second, until Ctrl-C.")] = False,
) -> None:
    """Show what a running daemon is doing. If it needs a key, set SHORTCUE_API_KEY.

    Exits with 1 if the daemon refused, and 4 if it could not be reached.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name may not fit the terminal's encoding
    answers = _answers(base_url(url), key_headers())
    if not watch:
        raise typer.Exit(asyncio.run(_print_once(answers, as_json)))
    with suppress(KeyboardInterrupt):
        asyncio.run(
            _redraw(answers) if sys.stdout.isatty() and not as_json else _print_each(answers, as_json)
        )


async def _print_once(answers: _Answers, as_json: bool) -> int:
    async with aclosing(answers):
        answer = await anext(answers)
    _print(answer, as_json, indent=2)
    return answer.exit_code if isinstance(answer, _Trouble) else 0


async def _print_each(answers: _Answers, as_json: bool) -> None:
    async for answer in answers:
        _print(answer, as_json, indent=None)


async def _redraw(answers: _Answers) -> None:
    from rich.live import Live
    from rich.text import Text

    from controller.cli.status_view import render

    with Live(screen=True, auto_refresh=False) as screen:
        async for answer in answers:
            screen.update(
                Text(answer.message) if isinstance(answer, _Trouble) else render(answer), refresh=True
            )


def _print(answer: _Answer, as_json: bool, indent: int | None) -> None:
    if isinstance(answer, _Trouble):
        typer.echo(answer.message, err=True)
    elif as_json:
        typer.echo(json.dumps(answer, indent=indent))
    else:
        from rich.console import Console

        from controller.cli.status_view import render

        Console().print(render(answer))


async def _answers(url: str, headers: dict[str, str]) -> _Answers:
    import aiohttp

    if urlsplit(url).username is not None:
        headers = {}  # a request has one Authorization header, and the address has given it
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session:
        while True:
            try:
                async with session.get(f"{url}/status?history=0", allow_redirects=False) as reply:
                    answer = await _interpret(reply)
            except TimeoutError:
                answer = _Trouble(
                    _UNREACHABLE, unreachable(url, TimeoutError(f"no answer in {_TIMEOUT_S:g} s"))
                )
            except aiohttp.ClientError as error:
                answer = _Trouble(_UNREACHABLE, unreachable(url, error))
            yield answer
            await asyncio.sleep(_WATCH_EVERY_S)


async def _interpret(reply: "aiohttp.ClientResponse") -> _Answer:
    if reply.status in (401, 403):
        sent = "Authorization" in reply.request_info.headers
        cause = "the key was refused" if sent else "the daemon wants a key"
        return _Trouble(
            _FAILED, f"{cause} (HTTP {reply.status}). Set {KEY_VARIABLE} to one that may `monitor`."
        )
    with suppress(ValueError):
        document = json.loads(await reply.read())
        if reply.status == 200 and isinstance(document, dict) and {"headline", "order"} <= document.keys():
            return document
    return _Trouble(_FAILED, f"the reply is not shortcue's status (HTTP {reply.status}); is --url right?")
