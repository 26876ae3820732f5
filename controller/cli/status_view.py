"""Lays out the status for a terminal. What the daemon sent is only ever text: no markup, no escapes."""

import math
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

_Json = dict[str, Any]

_STYLES = {"holding": "bold green", "idle": "bold", "missing": "bold yellow", "draining": "bold yellow"}
_HOLDS = {True: "holds", False: "MISSED", None: "no requests"}
_SWITCHES_SHOWN = 5
_BIDI_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def render(status: _Json) -> Group:
    parts = [
        _verdict(status),
        _objectives(status["objectives"]),
        _glance(status),
        *_shadow(status["shadow"]),
        *_switches(status["history"]["switches"]),
        _replicas(status),
        *([_tenants(status["tenants"])] if status["tenants"] else []),
    ]
    return Group(*(each for part in parts for each in (part, Text())))


def _verdict(status: _Json) -> Group:
    return Group(
        _text(status["headline"], _STYLES.get(status["state"], "bold red")),
        _text(status["detail"]),
        *(_text(f"! {' '.join(notice.splitlines())}", "yellow") for notice in status["notices"]),
    )


def _objectives(objectives: list[_Json]) -> Table:
    rows = (
        (o["name"], _HOLDS[o["holds"]], _share(o["attainment"]), o["late_open"], o["description"])
        for o in objectives
    )
    return _table(("Objective", "Last minute", "On time", "Late, open", "Target"), rows)


def _glance(status: _Json) -> Table:
    limit = sum(replica["in_flight_limit"] for replica in status["replicas"] if replica["up"])
    in_flight = f"{status['in_flight']} of {limit}" if status["mode"] == "enforce" else status["in_flight"]
    load = _figure(status["load"], ".0%")
    kappas = ", ".join(f"{language} {kappa:.2f}" for language, kappa in status["kappa"].items())
    rows = {
        "Model": f"{status['model']}, in {status['mode']} mode",
        "Engines": f"load {load}, {in_flight} in flight, capacity {status['capacity_per_s']:.1f} windows/s",
        "Queue": f"{status['queued_requests']} waiting with {_seconds(status['queued_audio_s'])} of audio, "
        f"{_seconds(status['backlog_s'])} to clear, longest wait {_seconds(status['oldest_wait_s'])}",
        "Regime": f"{status['arrival_rate_per_s']:.1f} requests/s with {_seconds(status['mean_audio_s'])} "
        f"of audio each, for {_seconds(status['regime_age_s'])}",
        "Order": f"{status['order']}. {status['order_reason']}",
        "Kappa": kappas or "-",
    }
    grid = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        grid.add_row(_text(name, "bold"), _text(value))
    return grid


def _shadow(shadow: _Json | None) -> Iterator[RenderableType]:
    if shadow and shadow["trouble"]:
        yield _text(f"Observe mode: {shadow['trouble']}")
    if shadow and (report := shadow["report"]):
        sides = report["observed"], report["predicted"]
        rows = [
            (f"{p.upper()} latency", *(_seconds(s[f"{p}_s"]) for s in sides)) for p in ("p50", "p95", "p99")
        ]
        for pair in zip(*(side["objectives"] for side in sides), strict=True):
            rows.append((f"{pair[0]['name']}, on time", *(_share(each["attainment"]) for each in pair)))
        rows.append(("Refused", *(f"{side['refused']:.0f}" for side in sides)))
        yield _table((f"Of {report['requests']} requests", "Measured", "Predicted if enforced"), rows)


def _switches(switches: list[_Json]) -> Iterator[Table]:
    rows = [
        (
            time.strftime("%H:%M:%S", time.localtime(each["time"])),
            f"{each['from']} -> {each['to']}",
            f"{each['trigger']}; {each['reason']}",
        )
        for each in reversed(switches[-_SWITCHES_SHOWN:])
    ]
    if rows:
        yield _table(("Switched", "Order", "Why"), rows)


def _replicas(status: _Json) -> Table:
    limited = status["mode"] == "enforce"
    rows = (
        (
            r["address"],
            "leaving" if r["retiring"] else "up" if r["up"] else "DOWN",
            r["in_flight"],
            r["in_flight_limit"] if limited else "-",
            r["ejections"],
        )
        for r in status["replicas"]
    )
    return _table(("Replica", "State", "In flight", "Limit", "Ejections"), rows)


def _tenants(tenants: list[_Json]) -> Table:
    rows = (
        (t["name"], f"{t['weight']:g}", t["queued_requests"], t["completed"], t["refused"]) for t in tenants
    )
    return _table(("Tenant", "Weight", "Waiting", "Completed", "Refused"), rows)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(_text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(value: object, style: str = "") -> Text:
    return Text("".join(ascii(c)[1:-1] if _steers_a_terminal(c) else c for c in str(value)), style)


def _steers_a_terminal(character: str) -> bool:
    return unicodedata.category(character) == "Cc" or unicodedata.bidirectional(character) in _BIDI_CONTROLS


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if 0 < value < 10 else 0}f} s"


def _share(share: float | None) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return "-" if share is None else f"{math.floor(1000 * share + 1e-6) / 10:g}%"
