"""`shortcue explain`: why one request took as long as it did."""

import asyncio
import json
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import quote

import typer
from rich.console import Console, Group, RenderableType

from controller.cli.client import DEFAULT_URL, Url, checked_url
from controller.cli.exits import fail
from controller.cli.jobs import local_time
from controller.cli.monitor import Failure, Json, fetch, seconds, session_for, table, text, tolerate_any_name

_NEIGHBOURS = {"ahead": "Ahead of it", "beside": "Beside it"}


def explain(
    request_id: Annotated[str, typer.Argument(help="A reply's x-request-id, or the id in a log line.")],
    url: Url = DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON of /explain.")] = False,
) -> None:
    """Say which SLOs a recent request missed, where its time went, and what it waited for.

    Exits with 1 if the daemon refused or does not remember it, and 4 if it could not be reached.
    """
    tolerate_any_name()
    answer = asyncio.run(_ask(checked_url(url), request_id))
    if isinstance(answer, Failure):
        fail(answer.message, answer.code)
    if as_json:
        typer.echo(json.dumps(answer, indent=2))
        return
    for request in answer["requests"]:
        for part in _parts(request):
            Console().print(Group(part, ""))


async def _ask(url: str, request_id: str) -> Json | Failure:
    async with session_for(url) as session:
        return await fetch(
            session, url, f"/explain?id={quote(request_id, safe='', errors='replace')}", {"requests"}
        )


def _parts(request: Json) -> Iterator[RenderableType]:
    title = text(f"{request['id']}, {request['route']}, at {local_time(request['time'])}", "bold")
    yield Group(title, *map(text, request["summary"]))
    stages = (
        (stage, f"{time_ms:,.1f}") for stage, time_ms in request["stages_ms"].items() if time_ms >= 0.05
    )
    yield table(("Stage", "ms"), stages)
    for key, heading in _NEIGHBOURS.items():
        if request[key]:
            rows = (
                (
                    it["tenant"],
                    it["class"],
                    it["requests"],
                    it["arrived_later"],
                    it["windows"],
                    seconds(it["audio_s"]),
                )
                for it in request[key]
            )
            yield table((heading, "Class", "Requests", "Arrived later", "Windows", "Audio"), rows)
