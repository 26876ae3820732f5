"""Generates docs/results.md. The text here holds no measured figure: all come from the results."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks.catalog import BENCHMARKS
from benchmarks.results import LEVEL_WITHIN, ROOT, Result

PAGE = ROOT / "docs" / "results.md"
_SUFFIXES = ("", "%", "/s")  # any other unit stands once, in the name of its row

INTRODUCTION = f"""
`python -m benchmarks run NAME` repeats a measurement. `python -m benchmarks page` generates this from
[the results](../benchmarks/results).

Each method ends with its benchmark's name, engine and commit. *Simulated* is the daemon's scheduler on
virtual time, *modelled* is real Triton with timers in place of Whisper, and *real* is Whisper. A request
*misses* if it is refused, fails, or is later than its latency objective (SLO).

The last column compares shortcue with the best alternative, where *level* means within
{LEVEL_WITHIN:.0%}, and gives our own target. **Losses and missed targets are in bold.**
"""

# By the benchmarks' folder: the heading, which other pages link to, and the text under it.
SECTIONS = {
    "scheduling": (
        "Scheduling",
        """FCFS, SJF and HRRN are [fixed orders](scheduling.md#the-orders).""",
    ),
    "rivals": (
        "Against the alternatives",
        """HAProxy queues uploads by size, and Triton by priority. Both were tuned for each load.""",
    ),
    "overload": ("Overload and faults", ""),
    "models": ("Several models", ""),
    "transcripts": (
        "Transcripts",
        "Release cb09dd7 predates the checks. The speech is from LibriSpeech, FLEURS and LJ Speech.",
    ),
    "short_windows": ("Short windows", "Single words are from the Free Spoken Digit Dataset."),
    "live": ("Live transcription", "An utterance ends after a pause of 500 ms, which its latency includes."),
    "jobs": ("Stored jobs", ""),
    "overhead": ("Overhead", "These runs send a 10 s clip to a real Triton whose model answers at once."),
    "fuzz": ("Fuzzing", ""),
    "gpu": ("The GPU path", ""),
}


def render_page(results: Mapping[str, Result]) -> str:
    machines = [name for name, _ in Counter(each["machine"] for each in results.values()).most_common()]
    blocks = ["# Results", *INTRODUCTION.strip().split("\n\n")]
    if machines:
        others = (f" Machine {number} is {name}." for number, name in enumerate(machines[1:], 2))
        blocks.append(f"Unless a result says otherwise, everything shared {machines[0]}.{''.join(others)}")
    blocks = [_wrapped(block) for block in blocks]
    for subject, (heading, text) in SECTIONS.items():
        members = [each for each in BENCHMARKS.values() if each.subject == subject]
        blocks += [f"## {heading}", _wrapped(text)]
        for each in members:
            if each.name in results:
                blocks += [f"### {each.title}", render_result(results[each.name], machines)]
        if never_run := [f"`{each.name}`" for each in members if each.name not in results]:
            blocks.append(_wrapped(f"**Never run, so there are no figures yet:** {', '.join(never_run)}."))
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_result(result: Result, machines: Sequence[str] = ()) -> str:
    """`machines` are those that the page has named, with the usual one first."""
    parts = [f"`{result['name']}`", result["engine"], result["commit"], result["machine"]]
    if machines:
        parts[-1] = f"machine {place + 1}" if (place := machines.index(result["machine"])) else "none"
    source = f"({', '.join(part for part in parts if part != 'none')})"
    return "\n\n".join([_wrapped(f"{result['method']} {source}"), "\n".join(_table(result["figures"]))])


def _table(figures: list[dict[str, Any]]) -> Iterator[str]:
    baselines = list(dict.fromkeys(name for figure in figures for name in figure["baselines"]))
    verdicts = [_verdict(figure) for figure in figures]
    rows = [["", "shortcue", *baselines, ""], ["---"] * (len(baselines) + 3)]
    for figure, verdict in zip(figures, verdicts, strict=True):
        theirs = (
            _quantity(figure["baselines"][name], figure["unit"]) if name in figure["baselines"] else ""
            for name in baselines
        )
        name = figure["name"] if figure["unit"] in _SUFFIXES else f"{figure['name']} ({figure['unit']})"
        rows.append([name, _quantity(figure["value"], figure["unit"]), *theirs, verdict])
    for row in rows:
        yield f"|{'|'.join(row if any(verdicts) else row[:-1])}|"


def _verdict(figure: dict[str, Any]) -> str:
    parts = []
    if comparison := figure["comparison"]:
        parts.append("**worse**" if comparison == "worse" else comparison)
    if figure["verdict"]:
        target = ("≤" if figure["better"] == "lower" else "≥") + _quantity(figure["target"], figure["unit"])
        parts.append(target if figure["verdict"] == "met" else f"**misses {target}**")
    return "; ".join(parts)


def _quantity(value: float | None, unit: str) -> str:
    """To about three digits."""
    if value is None:
        return "no answer"
    if abs(value) >= 100 or value == round(value):
        decimals = 0
    else:
        decimals = 1 if abs(value) >= 10 or unit == "%" else 2
    return f"{value:,.{decimals}f}{unit if unit in _SUFFIXES else ''}"


def _wrapped(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)
