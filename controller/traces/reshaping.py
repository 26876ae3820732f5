"""A trace made ready for planning: its busiest stretches, at full resolution, and with more traffic."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from controller.core.request import WINDOW_AUDIO_S
from controller.core.slo import Objective
from controller.traces.format import Table, by_time

_Floats = NDArray[np.float64]
_PEAK_SPANS_S = (3600.0, 600.0, 60.0, 10.0)
_SPAN_RATIO = 1.25
_TICKS_S = (3600.0, 60.0, 1.0)
_LONGEST_BLOCK = 1500  # requests; it bounds the search, and a longer steady spell is just several blocks
_SHORTEST_BLOCK_S = 1e-3
_LEVELLED_OVER_S = 60.0


def coarse_tick_s(requests: Table) -> float | None:
    """The unit to which its times were rounded, if that piled requests up in bursts that never were."""
    gaps_s = np.diff(requests["at_s"])
    if not gaps_s.any() or gaps_s.all():
        return None
    return next((tick_s for tick_s in _TICKS_S if _ticks_in(gaps_s, tick_s)), None)


def _ticks_in(gaps_s: _Floats, tick_s: float) -> bool:
    """Bursts that really come on the minute, from a scheduled job, leave most minutes empty."""
    ticks = gaps_s[gaps_s > 0] / tick_s
    whole = bool(np.abs(ticks - ticks.round()).max() * tick_s < 1e-4)
    return whole and (tick_s <= 1 or (len(ticks) >= 3 and float(np.median(ticks)) < 1.5))


def spread_within(requests: Table, tick_s: float) -> Table:
    spread = requests.copy()
    spread["at_s"] += np.random.default_rng(0).uniform(0, tick_s, len(spread))
    return by_time(spread)


def busiest(requests: Table, most: int) -> Table:
    """At most this many of a longer trace: around the busiest hour, ten minutes, minute and ten seconds.

    The stretches are laid end to end, so that a backlog which lasts is not forgiven between them.
    """
    at_s, each = requests["at_s"], most // len(_PEAK_SPANS_S)
    work = _work(requests, requests)
    chosen = np.zeros(len(requests), dtype=np.bool_)
    for span_s in _PEAK_SPANS_S:
        total = np.concatenate([[0.0], np.cumsum(np.where(chosen, 0.0, work))])
        ends = np.searchsorted(at_s, at_s + span_s)
        first = int(np.argmax(total[ends] - total[:-1]))
        free = np.flatnonzero(~chosen)
        middle = int(np.searchsorted(free, (first + ends[first]) // 2))
        start = max(0, min(middle - each // 2, len(free) - each))
        chosen[free[start : start + each]] = True
    kept = requests[chosen]
    kept["at_s"] = np.cumsum(np.diff(at_s, prepend=at_s[0])[chosen])
    return kept


def sustained_rate(requests: Table, sample: Table, objectives: Iterable[Objective]) -> float:
    """The work to do each second, in samples, to end each spell that outlasts the sample in good time.

    A sample can hide a lack of capacity: it may end before the backlog has grown enough to be late.
    """
    if len(sample) == len(requests):
        return 0.0
    slack_s = max(objective.allowance_s(float(sample["audio_s"].mean())) for objective in objectives)
    at_s, work = requests["at_s"], _work(requests, sample)
    total = np.concatenate([[0.0], np.cumsum(work)]) / len(sample)
    rate, span_s = 0.0, float(np.ptp(at_s))
    while span_s >= min(_PEAK_SPANS_S):
        samples = float(np.max(total[np.searchsorted(at_s, at_s + span_s, side="right")] - total[:-1]))
        if samples < 1 / len(_PEAK_SPANS_S):
            break
        rate, span_s = max(rate, samples / (span_s + slack_s)), span_s / _SPAN_RATIO
    return rate


def _work(requests: Table, usual: Table) -> _Floats:
    """In mean requests of the usual ones: half by its windows, and half by its audio."""
    windows, usual_windows = (np.ceil(each["audio_s"] / WINDOW_AUDIO_S) for each in (requests, usual))
    return np.asarray((windows / usual_windows.mean() + requests["audio_s"] / usual["audio_s"].mean()) / 2)


def levelled(requests: Table, count: int) -> Table:
    """So many of them, repeated if need be, at one a second. Bursts stay, but not slower swings of the rate.

    Each new time is the mean, over the minute around the old one, of the number that had arrived.
    """
    at_s = requests["at_s"] - requests["at_s"][0]
    half_s = min(_LEVELLED_OVER_S / 2, max(at_s[-1], _SHORTEST_BLOCK_S))
    mirrored_s = np.concatenate([-at_s[::-1], at_s, 2 * at_s[-1] - at_s[::-1]])  # or the ends would look calm
    sums_s = np.append(0.0, np.cumsum(mirrored_s))

    def integral(until_s: _Floats) -> _Floats:
        arrived = np.searchsorted(mirrored_s, until_s)
        return np.asarray(arrived * until_s - sums_s[arrived])

    gaps = np.maximum(0.0, np.diff(integral(at_s + half_s) - integral(at_s - half_s))) / (2 * half_s)
    repeated = np.resize(requests, count)
    repeated["at_s"] = np.cumsum(np.resize(np.append(1.0, gaps), count))
    repeated["at_s"] *= count / repeated["at_s"][-1]
    return repeated


def grown(requests: Table, factor: float) -> Table:
    """As if more clients kept the same hours: each request gains twins, at random moments of its own spell.

    A spell is a stretch of one steady rate. So a burst stays as long, and is `factor` times as high, while
    steady traffic stays steady. A faster clock would shorten the bursts, twins at the same moment would
    invent some, and a shifted copy would put them where there were none.
    """
    rng = np.random.default_rng(0)
    twins = np.floor(factor - 1 + rng.random(len(requests))).astype(int)
    starts_s, ends_s = _spells(requests["at_s"])
    added = np.repeat(requests, twins)
    added["at_s"] = rng.uniform(np.repeat(starts_s, twins), np.repeat(ends_s, twins))
    return by_time(np.concatenate([requests, added]))


def _spells(at_s: _Floats) -> tuple[_Floats, _Floats]:
    """When each request's spell starts and ends, by Bayesian blocks (Scargle and others, 2013)."""
    edges_s = np.concatenate([at_s[:1], (at_s[1:] + at_s[:-1]) / 2, at_s[-1:]])
    penalty = 4 - math.log(73.53 * 0.05 * len(at_s) ** -0.478)  # for a 5% chance of a false edge
    best, firsts = np.zeros(len(at_s) + 1), np.zeros(len(at_s) + 1, dtype=int)
    counts = np.arange(_LONGEST_BLOCK, 0, -1)
    for stop in range(1, len(at_s) + 1):
        earliest = max(0, stop - _LONGEST_BLOCK)
        within = counts[earliest - stop :]
        spans_s = np.maximum(edges_s[stop] - edges_s[earliest:stop], _SHORTEST_BLOCK_S)
        scores = best[earliest:stop] + within * np.log(within / spans_s) - penalty
        firsts[stop] = earliest + scores.argmax()
        best[stop] = scores[firsts[stop] - earliest]

    stops = [len(at_s)]
    while stops[-1]:
        stops.append(firsts[stops[-1]])
    stops.reverse()
    return np.repeat(edges_s[stops[:-1]], np.diff(stops)), np.repeat(edges_s[stops[1:]], np.diff(stops))
