"""The in-flight limit: enough windows to keep the engine full, and no more.

Too many move the queue into the engine, where no order applies. Too few starve its batch. Laws that follow
latency alone (gradient, Vegas, BBR) each suit one kind of engine, so this one reads the fitted latency
model. It is a little above the least concurrency that gives nearly all of the engine's throughput, whether
that is a hard knee or a batch that has little more to gain. But the model says little of what lies far beyond
its samples, so the limit reaches only a few times past them.

Entering overload, the reach grows with each fit. Leaving it, nothing changes, because the fit keeps samples
of every concurrency. The objectives have no say here: see fill.py.

A limit that is never left would never be found wrong. So, ever more rarely, a few windows probe: past a hard
knee, whatever the price, or else below the limit, if the gain of a batch is in doubt.
"""

import math

from controller.core.cost.fit import Fit
from controller.core.cost.latency import LatencyModel

STARTING_LIMIT, MAX_LIMIT = 12, 1024
KNEE_MARGIN = 1.15  # so that the next window is there when one ends, and a knee that is too low is found out
_ENOUGH_THROUGHPUT = 0.995
_REACH = 5.0
_DOUBT_SIGMAS = 4.0
PROBE_WINDOWS, _PROBE_BACKOFF = 10, 4


def limit_for(model: LatencyModel, mean_tokens: float, fitted_up_to: float) -> int:
    knee = model.least_concurrency(_ENOUGH_THROUGHPUT, MAX_LIMIT, mean_tokens)
    # Chance delays look like stalls, for more windows start during a slow one. So a fit can see no gain in
    # a batch that has much, and a limit of 2 would then never show it to be wrong.
    knee = max(knee, int(min(model.knee, STARTING_LIMIT)))
    return min(round(KNEE_MARGIN * knee + 1), reach(fitted_up_to), MAX_LIMIT)


def reach(fitted_up_to: float) -> int:
    return max(STARTING_LIMIT, round(_REACH * fitted_up_to))


def is_probe(answered: int, draining: float = 0.0) -> bool:
    """Whether a replica that has answered so many is being probed. A probe below must first drain it."""
    start = PROBE_WINDOWS * _PROBE_BACKOFF
    while start * _PROBE_BACKOFF <= answered:
        start *= _PROBE_BACKOFF
    windows = max(PROBE_WINDOWS, draining + PROBE_WINDOWS / 2)
    # A large batch waits for a later probe, which is a smaller part of its life.
    return start <= answered < start + windows and 2 * draining < start


def is_batch_gain_in_doubt(fit: Fit, mean_tokens: float) -> bool:
    """Little of a window's time is then shared, so running a few alone loses little."""
    is_small = fit.model.shared_s(mean_tokens) < _DOUBT_SIGMAS * fit.shared_error_s(mean_tokens)
    return is_small and fit.model.knee == math.inf
