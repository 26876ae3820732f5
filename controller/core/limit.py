"""The in-flight limit: enough windows to keep the engine full, and no more.

Too many move the queue into the engine, where no order applies. Too few starve its batch. Laws that follow
latency alone (gradient, Vegas, BBR) each suit one kind of engine, so this one reads the fitted latency
model. It has no state of its own, and is the least of:

    knee       a little over the most windows that the engine runs at once; past that they only queue
    ceiling    a window costs `serial + shared / batch`, so 50 · shared / serial gives 98% of any throughput
    reach      a few times the concurrency that the model rests on, since it says little of what lies beyond

Entering overload, the reach grows with each fit. Leaving it, nothing changes, because the fit keeps samples
of every concurrency. The objectives have no say here: see fill.py.
"""

from controller.core.cost.latency import LatencyModel

STARTING_LIMIT, MAX_LIMIT = 20, 1024
KNEE_MARGIN = 1.3  # so that the next window is there when one ends, and a knee that is too low is found out
_CEILING_ODDS = 50.0
_REACH = 3.0


def limit_for(model: LatencyModel, mean_tokens: float, fitted_up_to: float) -> int:
    shared_s = model.shared_s(mean_tokens)
    serial_s = max(1e-9, model.cost_s(mean_tokens, 1) - shared_s)
    knee = KNEE_MARGIN * model.most_running(mean_tokens) + 0.5
    return max(2, round(min(knee, _CEILING_ODDS * shared_s / serial_s, reach(fitted_up_to), MAX_LIMIT)))


def reach(fitted_up_to: float) -> int:
    return max(STARTING_LIMIT, round(_REACH * fitted_up_to))
