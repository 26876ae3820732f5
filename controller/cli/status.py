"""`shortcue status`."""

import asyncio
import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Annotated
from urllib.parse import quote

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from controller.cli.client import DEFAULT_URL, Url, checked_url
from controller.cli.exits import ExitCode
from controller.cli.jobs import local_time
from controller.cli.monitor import Failure, Json, fetch, seconds, session_for, table, text, tolerate_any_name

_WATCH_EVERY_S = 1.0
_STYLES = {
    "holding": "bold green",
    "idle": "bold",
    **dict.fromkeys(("missing", "uncovered", "draining"), "bold yellow"),
}
_HOLDS = {True: "holds", False: "MISSED", None: "no requests"}
_SWITCHES_SHOWN = 5


def status(
    url: Url = DEFAULT_URL,
    model: Annotated[
        str, typer.Option(metavar="NAME", help="Show this model's engines, and not the default's.")
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON of /status.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Ask every second, until Ctrl-C.")] = False,
) -> None:
    """Show a running daemon's SLO attainment, queue and replicas. If it needs a key, set SHORTCUE_API_KEY.

    Exits with 1 if the daemon refused, and 4 if it could not be reached.
    """
    tolerate_any_name()
    with suppress(KeyboardInterrupt) if watch else nullcontext():
        raise typer.Exit(int(asyncio.run(_show(checked_url(url), model, as_json, watch))))


async def _show(url: str, model: str, as_json: bool, watch: bool) -> ExitCode:
    path = f"/status?history=0&model={quote(model, safe='', errors='replace')}"
    redraws = watch and sys.stdout.isatty() and not as_json
    async with session_for(url) as session:
        with Live(screen=True, auto_refresh=False) if redraws else nullcontext() as screen:
            while True:
                answer = await fetch(session, url, path, {"headline", "order"})
                if screen:
                    shown = Text(answer.message) if isinstance(answer, Failure) else _render(answer)
                    screen.update(shown, refresh=True)
                elif isinstance(answer, Failure):
                    typer.echo(answer.message, err=True)
                elif as_json:
                    typer.echo(json.dumps(answer, indent=None if watch else 2))
                else:
                    Console().print(_render(answer))
                if not watch:
                    return answer.code if isinstance(answer, Failure) else ExitCode.OK
                await asyncio.sleep(_WATCH_EVERY_S)


def _render(status: Json) -> Group:
    return Group(*(each for part in _parts(status) for each in (part, Text())))


def _parts(status: Json) -> Iterator[RenderableType]:
    yield Group(
        text(status["headline"], _STYLES.get(status["state"], "bold red")),
        text(status["detail"]),
        *(text(f"! {' '.join(notice.splitlines())}", "yellow") for notice in status["notices"]),
    )
    headings: Sequence[str] = ("Objective", "Last minute", "On time", "Late, open", "Target")
    yield table(headings, map(_objective, status["objectives"]))
    if len(status["models"]) > 1:
        headings = ("Model", "Replicas up", "Load", "Waiting", "Completed", "Overflowed")
        yield table(headings, map(_model, status["models"]))
    yield _glance(status)
    if status["errors"]:
        rows = ((each["code"], each["outcome"], each["count"]) for each in status["errors"])
        yield table(("Refused or failed", "Outcome", "Last minute"), rows)
    if status["recent_misses"]:
        yield table(
            ("For `shortcue explain`", "Ended", "Latency", "Missed"), map(_miss, status["recent_misses"])
        )
    if status["shadow"]:
        yield from _shadow(status["shadow"])
    if switches := status["history"]["switches"][-_SWITCHES_SHOWN:]:
        yield table(("Switched", "Order", "Why"), map(_switch, reversed(switches)))
    replicas = (_replica(each, status["mode"] == "enforce") for each in status["replicas"])
    yield table(("Replica", "State", "In flight", "Limit", "Ejections"), replicas)
    if status["tenants"]:
        yield table(("Tenant", "Weight", "Waiting", "Completed", "Refused"), map(_tenant, status["tenants"]))


def _glance(status: Json) -> Table:
    up = [replica for replica in status["replicas"] if replica["up"]]
    limit = sum(replica["in_flight_limit"] for replica in up)
    in_flight = f"{status['in_flight']} of {limit}" if status["mode"] == "enforce" else status["in_flight"]
    kappas = ", ".join(f"{language} {kappa:.2f}" for language, kappa in status["kappa"].items())
    rows = {
        "Model": f"{status['model']}, in {status['mode']} mode",
        "Engines": f"load {_per_cent(status['load'])}, {in_flight} in flight, capacity {_capacity(status)}",
        "Replicas": f"{len(up)} up, {status['replicas_needed']:.1f} needed",
        "Queue": f"{status['queued_requests']} waiting with {seconds(status['queued_audio_s'])} of audio, "
        f"{seconds(status['backlog_s'])} to clear, longest wait {seconds(status['oldest_wait_s'])}",
        "Regime": f"{status['arrival_rate_per_s']:.1f} requests/s with {seconds(status['mean_audio_s'])} "
        f"of audio each, for {seconds(status['regime_age_s'])}",
        "Order": f"{status['order']}, with {status['fill']} fill. {status['order_reason']}",
        "Kappa": kappas or "-",
    }
    if (jobs := status.get("jobs")) and jobs["stored"]:
        rows["Jobs"] = (
            f"{jobs['open']} open with {seconds(jobs['audio_s'])} of audio, {jobs['late']} late, "
            f"expected by {local_time(jobs['expected_at'])}"
        )
    grid = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        grid.add_row(text(name, "bold"), text(value))
    return grid


def _capacity(status: Json) -> str:
    least, most = status["capacity_range_per_s"]
    if most is None:
        doubt = f"at least {least:.1f}" if least else "a guess so far"
    else:
        doubt = f"{least:.1f} to {most:.1f}"
    return f"{status['capacity_per_s']:.1f} windows/s ({doubt})"


def _shadow(shadow: Json) -> Iterator[RenderableType]:
    if shadow["trouble"]:
        yield text(f"Observe mode: {shadow['trouble']}")
    if report := shadow["report"]:
        sides = report["observed"], report["predicted"]
        rows = [
            (f"{p.upper()} latency", *(seconds(s[f"{p}_s"]) for s in sides)) for p in ("p50", "p95", "p99")
        ]
        for pair in zip(*(side["objectives"] for side in sides), strict=True):
            rows.append((f"{pair[0]['name']}, on time", *(_share(each["attainment"]) for each in pair)))
        rows.append(("Refused", *(f"{side['refused']:.0f}" for side in sides)))
        yield table((f"Of {report['requests']} requests", "Measured", "Predicted if enforced"), rows)


def _objective(row: Json) -> Sequence[object]:
    return row["name"], _HOLDS[row["holds"]], _share(row["attainment"]), row["late_open"], row["description"]


def _model(row: Json) -> Sequence[object]:
    moved = f"{_per_cent(row['overflowed'] or 0)} to {row['overflows_to']}" if row["overflows_to"] else "-"
    return (
        row["name"],
        row["replicas_up"],
        _per_cent(row["load"]),
        row["queued_requests"],
        row["completed"],
        moved,
    )


def _per_cent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _miss(row: Json) -> Sequence[object]:
    return row["id"], _clock(row["time"]), row["code"] or seconds(row["latency_s"]), ", ".join(row["missed"])


def _clock(unix_s: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(unix_s))


def _switch(row: Json) -> Sequence[object]:
    return _clock(row["time"]), f"{row['from']} -> {row['to']}", f"{row['trigger']}; {row['reason']}"


def _replica(row: Json, limited: bool) -> Sequence[object]:
    state = "leaving" if row["retiring"] else "up" if row["up"] else "DOWN"
    limit = row["in_flight_limit"] if limited else "-"
    return row["address"], state, row["in_flight"], limit, row["ejections"]


def _tenant(row: Json) -> Sequence[object]:
    return row["name"], f"{row['weight']:g}", row["queued_requests"], row["completed"], row["refused"]


def _share(share: float | None) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return "-" if share is None else f"{math.floor(1000 * share + 1e-6) / 10:g}%"
