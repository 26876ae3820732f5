"""How many replicas the objectives need at the present load. It does no I/O, and is told the time.

    needed = max(load + β·√load, (load + overdue) / 0.9)

`load` is the work that is being offered, in fully busy replicas, and the first term is the square-root
staffing rule of queueing theory. β comes from the highest load at which about the present number of replicas
hold the objectives. That is found as `plan` finds its counts, by replaying the recent requests through the
scheduler on an engine fitted to the recent windows. It takes seconds, but changes slowly, so a driver has it
done elsewhere now and then, and the figure still follows the load at once.

`overdue` is the rate that would end all waiting work and stored jobs in their time. So work that can wait
adds nothing for as long as the room that the objectives leave is enough for it.

The figure is not rounded up, so that those of several daemons can be added. It is never 0, which would let an
autoscaler take away the last replica, and never more than `plan` would try.
"""

import math
from collections import deque
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from controller.capacity.engine_fit import TracedEngine, refit_engine
from controller.capacity.plan import fewest, missed_objectives
from controller.capacity.replay import Replay
from controller.capacity.scenario import MOST_REPLICAS
from controller.core.offered import Rate
from controller.core.request import WINDOW_AUDIO_S, Outcome
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.traces import reshaping
from controller.traces.format import RequestRow, Traffic, WindowRow

CATCH_UP_S = 120.0  # for work that is late already; a new replica takes most of that to start
_MOST_UTILISATION = 0.9  # above it, a replay is too short to show the queue that builds
_STEP, _STEPS = 0.94, 40  # utilisations are tried down to 8%
_LEAST_LOAD = _MOST_UTILISATION * _STEP**_STEPS  # below it, no replay could ask for a second replica
_LEAST_NEEDED = 0.001
_FIRST_UTILISATION = 0.7  # until the first replay
_SAMPLE_WINDOWS, _LEAST_SAMPLE = 3000, 50
_MOST_REPLAYED_REPLICAS = 16
_SHORTEST_MEAN_S = 20  # a shorter burst is what the queue is for
_STALE_S, _STALE_RATIO = 1800.0, 1.5
_MOST_SCANNED = 500


class Sizing(NamedTuple):
    engine: TracedEngine
    window_s: float  # of a fully busy replica's time
    token_s: float
    replicas: int = _MOST_REPLAYED_REPLICAS
    utilisation: float = _FIRST_UTILISATION  # the highest at which so many hold the objectives

    def needed(self, load: float) -> float:
        """Far past the largest pool that is replayed, bursts may grow with the load, and so does the room."""
        held = self.replicas * self.utilisation
        power = 1.0 if self.replicas == _MOST_REPLAYED_REPLICAS else 0.5
        return load + (self.replicas - held) * math.pow(load / held, power)

    def load(self, rate: Rate) -> float:
        return self.window_s * rate.windows_per_s + self.token_s * rate.tokens_per_s


class Question(NamedTuple):
    traffic: Traffic
    settings: Settings
    rate: Rate
    last: Sizing | None


def _utilisation(step: int) -> float:
    return _MOST_UTILISATION * _STEP**step


def size(question: Question) -> Sizing:
    """The slow part. Like `plan`, it leaves out the objectives that no number of replicas can meet."""
    traffic, settings, rate, last = question
    engine = refit_engine(traffic.windows, last.engine if last else None)
    requests = traffic.requests
    windows = np.cumsum(np.ceil(requests["audio_s"][::-1] / WINDOW_AUDIO_S))
    requests = requests[-1 - np.searchsorted(windows[:-1], _SAMPLE_WINDOWS) :]
    sample = reshaping.levelled(requests, round(len(requests) * _SAMPLE_WINDOWS / windows[len(requests) - 1]))
    replay = Replay.of(sample, settings, engine.model)

    tokens, busy_s = replay.window_tokens(), replay.busy_s()
    lone_s = replace(replay, arrivals=[it._replace(tokens_per_s=0.0) for it in replay.arrivals]).busy_s()
    token_s = max(0.0, busy_s - lone_s) / sum(tokens)
    sizing = Sizing(engine, min(busy_s, lone_s) / len(tokens), token_s)
    load = max(sizing.load(rate), _LEAST_LOAD)
    expected = (last or sizing).needed(load)
    replicas = min(math.ceil(expected), _MOST_REPLAYED_REPLICAS)
    guess = max(0, min(round(math.log(load / expected / _MOST_UTILISATION, _STEP)), _STEPS))
    hopeless = missed_objectives(replay.alone(), ())

    def holds_at(step: int) -> bool:
        gap_s = busy_s / len(sample) / replicas / _utilisation(step)
        arrivals = [it._replace(at_s=it.at_s * gap_s) for it in replay.arrivals]
        return not missed_objectives(replace(replay, arrivals=arrivals).with_shortcue(replicas), hopeless)

    step = fewest(holds_at, 0, guess, _STEPS)
    return sizing._replace(replicas=replicas, utilisation=_utilisation(_STEPS if step is None else step))


class ReplicasNeeded:
    def __init__(self, scheduler: Scheduler) -> None:
        self.sizing: Sizing | None = None
        self._scheduler = scheduler
        self._requests: deque[RequestRow] = deque(maxlen=_SAMPLE_WINDOWS)
        self._windows: deque[WindowRow] = deque(maxlen=_SAMPLE_WINDOWS)
        self._new_requests = self._asked_requests = 0
        self._asked_s, self._asked_rate = -math.inf, Rate(0.0, 0.0)
        self._asked_settings = scheduler.settings
        self._last_value = 0.0

    def keep(self, row: RequestRow | WindowRow) -> None:
        """Give it no background request. Those are not replayed, and count by their due times as jobs do."""
        if isinstance(row, WindowRow):
            self._windows.append(row)
        elif row.outcome is Outcome.COMPLETED and row.windows:
            self._requests.append(row)
            self._new_requests += 1

    def value(self, now: float, job_load: float = 0.0) -> float:
        """`job_load` is how many busy replicas would end the stored jobs in time."""
        load = self._load(self._rate(now))
        steady = self.sizing.needed(load) if self.sizing else load / _FIRST_UTILISATION
        overdue = self._load(self._overdue(now)) + job_load
        needed = min(max(_LEAST_NEEDED, steady, (load + overdue) / _MOST_UTILISATION), MOST_REPLICAS)
        # With no replica up, requests are refused uncounted or never come. That is no reason to scale down.
        self._last_value = needed if self._scheduler.pool.any_up else max(needed, self._last_value)
        return self._last_value

    def question(self, now: float) -> Question | None:
        """One for `size`, if its answer may have changed. That goes in `sizing`."""
        rate, settings = self._rate(now), self._scheduler.settings
        less, more = sorted(max(1.0, self._load(each)) for each in (rate, self._asked_rate))
        has_changed = more > _STALE_RATIO * less or settings is not self._asked_settings
        has_doubled = self._asked_requests < min(self._new_requests, _SAMPLE_WINDOWS / 2)
        is_old = self._new_requests >= _LEAST_SAMPLE and now > self._asked_s + _STALE_S
        is_enough = min(len(self._requests), len(self._windows)) >= _LEAST_SAMPLE
        if not (is_enough and self._load(rate) > _LEAST_LOAD and (has_changed or has_doubled or is_old)):
            return None
        self._new_requests, self._asked_requests = 0, len(self._requests)
        self._asked_s, self._asked_rate, self._asked_settings = now, rate, settings
        return Question(Traffic.of(self._requests, self._windows), settings, rate, self.sizing)

    def _rate(self, now: float) -> Rate:
        return self._scheduler.demand.foreground.rate(now, _SHORTEST_MEAN_S)

    def _load(self, rate: Rate) -> float:
        if self.sizing:
            return self.sizing.load(rate)
        return self._scheduler.service_rate.cost_s(*rate) * self._scheduler.pool.serving

    def _overdue(self, now: float) -> Rate:
        waiting = self._scheduler.queue.waiting_since_s
        stride, windows_per_s, tokens_per_s = 1 + len(waiting) // _MOST_SCANNED, 0.0, 0.0
        for request in islice(waiting, 0, None, stride):
            if not request.is_job:
                left_s = max(CATCH_UP_S, request.arrived_s + request.within_s - now)
                windows_per_s += stride * request.windows_left / left_s
                tokens_per_s += stride * request.tokens / left_s
        return Rate(windows_per_s, tokens_per_s)
