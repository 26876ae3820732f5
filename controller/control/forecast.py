"""Forecasts arrivals: the last `lag` seconds of real ones, repeated.

The lag is the one at which the recent load best matches itself, in requests and in audio, with the newest
seconds counting most. In a steady regime or a first burst, the best match lies within the regime, so it is
taken to go on. Where bursts recur, the match is the previous burst, so this one is expected to end as that
one did.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from controller.simulation.driver import Arrival

_BINS_PER_HORIZON = 30
_LONGEST_LAG_HORIZONS = 4


def forecast(
    arrivals: Sequence[Arrival], regime_age_s: float, horizon_s: float, now: float
) -> Iterator[Arrival]:
    """`arrivals` are in order of time, and so is the result."""
    if not arrivals:
        return
    lag_s = _best_lag_s(arrivals, regime_age_s, horizon_s, now)
    stretch = [arrival for arrival in arrivals if arrival.at_s > now - lag_s]
    for repeat in range(1, math.ceil(horizon_s / lag_s) + 1):
        for arrival in stretch:
            at_s = arrival.at_s + repeat * lag_s
            if at_s > now + horizon_s:
                return
            yield arrival._replace(at_s=at_s)


def _best_lag_s(arrivals: Sequence[Arrival], regime_age_s: float, horizon_s: float, now: float) -> float:
    times_s = np.array([arrival.at_s for arrival in arrivals])
    audio_s = np.array([arrival.audio_s for arrival in arrivals])
    bin_s = horizon_s / _BINS_PER_HORIZON
    # Repeating a short stretch of a long regime would only repeat its noise.
    shortest_s = max(bin_s, min(regime_age_s, horizon_s) / 2)
    longest_s = min(now - times_s[0], _LONGEST_LAG_HORIZONS * horizon_s)
    if longest_s <= shortest_s:
        return max(bin_s, float(now - times_s[0]) * 1.001)
    lags_s = np.arange(shortest_s, longest_s, bin_s)

    ages = np.arange(_BINS_PER_HORIZON + 1)
    edges_s = now - np.append(0.0, lags_s)[:, np.newaxis] - ages * bin_s  # the first row is the present
    arrived = np.searchsorted(times_s, edges_s, side="right")
    audio_in_clips = np.append(0.0, np.cumsum(audio_s)) / max(audio_s.mean(), 1e-9)
    mismatch = np.zeros(len(lags_s))
    for total in (arrived, audio_in_clips[arrived]):
        load = np.sqrt(total[:, :-1] - total[:, 1:])  # the root of a count has the same noise at any rate
        mismatch += (load[1:] - load[0]) ** 2 @ np.exp(-ages[:-1] * _LONGEST_LAG_HORIZONS / _BINS_PER_HORIZON)
    return float(lags_s[mismatch.argmin()])
