"""`shortcue status`. What the daemon sent is only ever shown as text: no markup, no escapes."""

import asyncio
import io
import json
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from controller.cli.client import (
    DEFAULT_URL,
    KEY_VARIABLE,
    Url,
    checked_url,
    key_headers,
    printable,
    unreachable,
)
from controller.cli.exits import ExitCode
from controller.cli.jobs import local_time
from controller.client import json_object

if TYPE_CHECKING:
    import aiohttp

_TIMEOUT_S = 5.0
_WATCH_EVERY_S = 1.0
_STYLES = {"holding": "bold green", "idle": "bold", "missing": "bold yellow", "draining": "bold yellow"}
_HOLDS = {True: "holds", False: "MISSED", None: "no requests"}
_SWITCHES_SHOWN = 5

_Json = dict[str, Any]


class _Failure(NamedTuple):
    code: ExitCode
    message: str


def status(
    url: Url = DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON of /status.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Ask every second, until Ctrl-C.")] = False,
) -> None:
    """Show a running daemon's SLO attainment, queue and replicas. If it needs a key, set SHORTCUE_API_KEY.

    Exits with 1 if the daemon refused, and 4 if it could not be reached.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name may not fit the terminal's encoding
    with suppress(KeyboardInterrupt) if watch else nullcontext():
        raise typer.Exit(int(asyncio.run(_show(checked_url(url), key_headers(), as_json, watch))))


async def _show(url: str, headers: dict[str, str], as_json: bool, watch: bool) -> ExitCode:
    import aiohttp

    if urlsplit(url).username is not None:
        headers = {}  # a request has one Authorization header, and the address has given it
    redraws = watch and sys.stdout.isatty() and not as_json
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session:
        with Live(screen=True, auto_refresh=False) if redraws else nullcontext() as screen:
            while True:
                answer = await _fetch(session, url)
                if screen:
                    shown = Text(answer.message) if isinstance(answer, _Failure) else _render(answer)
                    screen.update(shown, refresh=True)
                elif isinstance(answer, _Failure):
                    typer.echo(answer.message, err=True)
                elif as_json:
                    typer.echo(json.dumps(answer, indent=None if watch else 2))
                else:
                    Console().print(_render(answer))
                if not watch:
                    return answer.code if isinstance(answer, _Failure) else ExitCode.OK
                await asyncio.sleep(_WATCH_EVERY_S)


async def _fetch(session: "aiohttp.ClientSession", url: str) -> _Json | _Failure:
    import aiohttp

    try:
        async with session.get(f"{url}/status?history=0", allow_redirects=False) as reply:
            document = json_object(await reply.read())
    except (TimeoutError, aiohttp.ClientError) as error:
        reason = TimeoutError(f"no answer in {_TIMEOUT_S:g} s") if isinstance(error, TimeoutError) else error
        return _Failure(ExitCode.UNREACHABLE, unreachable(url, reason))
    if reply.status in (401, 403):
        sent = "Authorization" in reply.request_info.headers
        cause = "the key was refused" if sent else "the daemon wants a key"
        advice = f"Set {KEY_VARIABLE} to one that may `monitor`."
        return _Failure(ExitCode.FAILED, f"{cause} (HTTP {reply.status}). {advice}")
    if reply.status == 200 and {"headline", "order"} <= document.keys():
        return document
    cause = f"the reply is not shortcue's status (HTTP {reply.status})"
    return _Failure(ExitCode.FAILED, f"{cause}; is --url right?")


def _render(status: _Json) -> Group:
    return Group(*(each for part in _parts(status) for each in (part, Text())))


def _parts(status: _Json) -> Iterator[RenderableType]:
    yield Group(
        _text(status["headline"], _STYLES.get(status["state"], "bold red")),
        _text(status["detail"]),
        *(_text(f"! {' '.join(notice.splitlines())}", "yellow") for notice in status["notices"]),
    )
    headings = ("Objective", "Last minute", "On time", "Late, open", "Target")
    yield _table(headings, map(_objective, status["objectives"]))
    yield _glance(status)
    if status["shadow"]:
        yield from _shadow(status["shadow"])
    if switches := status["history"]["switches"][-_SWITCHES_SHOWN:]:
        yield _table(("Switched", "Order", "Why"), map(_switch, reversed(switches)))
    replicas = (_replica(each, status["mode"] == "enforce") for each in status["replicas"])
    yield _table(("Replica", "State", "In flight", "Limit", "Ejections"), replicas)
    if status["tenants"]:
        yield _table(("Tenant", "Weight", "Waiting", "Completed", "Refused"), map(_tenant, status["tenants"]))


def _glance(status: _Json) -> Table:
    limit = sum(replica["in_flight_limit"] for replica in status["replicas"] if replica["up"])
    in_flight = f"{status['in_flight']} of {limit}" if status["mode"] == "enforce" else status["in_flight"]
    load = "-" if status["load"] is None else f"{status['load']:.0%}"
    kappas = ", ".join(f"{language} {kappa:.2f}" for language, kappa in status["kappa"].items())
    rows = {
        "Model": f"{status['model']}, in {status['mode']} mode",
        "Engines": f"load {load}, {in_flight} in flight, capacity {_capacity(status)}",
        "Queue": f"{status['queued_requests']} waiting with {_seconds(status['queued_audio_s'])} of audio, "
        f"{_seconds(status['backlog_s'])} to clear, longest wait {_seconds(status['oldest_wait_s'])}",
        "Regime": f"{status['arrival_rate_per_s']:.1f} requests/s with {_seconds(status['mean_audio_s'])} "
        f"of audio each, for {_seconds(status['regime_age_s'])}",
        "Order": f"{status['order']}, with {status['fill']} fill. {status['order_reason']}",
        "Kappa": kappas or "-",
    }
    if (jobs := status.get("jobs")) and jobs["stored"]:
        rows["Jobs"] = (
            f"{jobs['open']} open with {_seconds(jobs['audio_s'])} of audio, {jobs['late']} late, "
            f"expected by {local_time(jobs['expected_at'])}"
        )
    grid = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        grid.add_row(_text(name, "bold"), _text(value))
    return grid


def _capacity(status: _Json) -> str:
    least, most = status["capacity_range_per_s"]
    if most is None:
        doubt = f"at least {least:.1f}" if least else "a guess so far"
    else:
        doubt = f"{least:.1f} to {most:.1f}"
    return f"{status['capacity_per_s']:.1f} windows/s ({doubt})"


def _shadow(shadow: _Json) -> Iterator[RenderableType]:
    if shadow["trouble"]:
        yield _text(f"Observe mode: {shadow['trouble']}")
    if report := shadow["report"]:
        sides = report["observed"], report["predicted"]
        rows = [
            (f"{p.upper()} latency", *(_seconds(s[f"{p}_s"]) for s in sides)) for p in ("p50", "p95", "p99")
        ]
        for pair in zip(*(side["objectives"] for side in sides), strict=True):
            rows.append((f"{pair[0]['name']}, on time", *(_share(each["attainment"]) for each in pair)))
        rows.append(("Refused", *(f"{side['refused']:.0f}" for side in sides)))
        yield _table((f"Of {report['requests']} requests", "Measured", "Predicted if enforced"), rows)


def _objective(row: _Json) -> Sequence[object]:
    return row["name"], _HOLDS[row["holds"]], _share(row["attainment"]), row["late_open"], row["description"]


def _switch(row: _Json) -> Sequence[object]:
    at = time.strftime("%H:%M:%S", time.localtime(row["time"]))
    return at, f"{row['from']} -> {row['to']}", f"{row['trigger']}; {row['reason']}"


def _replica(row: _Json, limited: bool) -> Sequence[object]:
    state = "leaving" if row["retiring"] else "up" if row["up"] else "DOWN"
    limit = row["in_flight_limit"] if limited else "-"
    return row["address"], state, row["in_flight"], limit, row["ejections"]


def _tenant(row: _Json) -> Sequence[object]:
    return row["name"], f"{row['weight']:g}", row["queued_requests"], row["completed"], row["refused"]


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(_text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if 0 < value < 10 else 0}f} s"


def _share(share: float | None) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return "-" if share is None else f"{math.floor(1000 * share + 1e-6) / 10:g}%"
