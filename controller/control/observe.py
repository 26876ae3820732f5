"""Observe: always on, at O(1) an event. It watches arrival rate, duration drift and tail latency."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice

from controller.control.regimes import Regimes
from controller.core.request import Outcome, Request
from controller.core.scheduler import Scheduler
from controller.core.slo import Objective

MOST_REPLAYED = 600  # windows of the newest that wait, and as many of the forecast. It bounds a plan's time.
_WAITING_COUNTED = 32
_SLOW_SHARE_OF_ALLOWANCE = 0.5


@dataclass(frozen=True, slots=True)
class Observation:
    """What a decision was made on."""

    regime: int
    regime_age_s: float
    arrival_rate_per_s: float
    mean_audio_s: float
    duration_drift: float  # mean audio over the previous regime's
    queued_requests: int
    tight_requests: int  # of the newest that wait, those with the tightest objective's deadline
    oldest_wait_s: float
    backlog_s: float
    slow_shares: dict[str, float]  # by objective: requests, ended or waiting, past half their allowance
    prediction_error: float  # measured over predicted latency, less 1, on the replica where it is worst


class _Tail:
    """Decayed counts of the requests that an objective covers, and of the slow ones among them."""

    def __init__(self, objective: Objective, memory_s: float) -> None:
        self.objective = objective
        self._memory_s = memory_s
        self._at_s = -math.inf
        self._ended = self._slow = 0.0

    def is_slow(self, request: Request, now: float) -> bool:
        allowance_s = self.objective.allowance_s(request.audio_s)
        return now - request.arrived_s > _SLOW_SHARE_OF_ALLOWANCE * allowance_s

    def ended(self, request: Request) -> None:
        slow = self.is_slow(request, request.ended_s)
        if slow or request.outcome is not Outcome.CANCELLED:
            self._decay(request.ended_s)
            self._ended += 1
            self._slow += slow or request.outcome is not Outcome.COMPLETED

    def slow_share(self, slow_waiting: int, now: float) -> float:
        self._decay(now)
        return (self._slow + slow_waiting) / (self._ended + slow_waiting + 1)

    def _decay(self, now: float) -> None:
        kept = math.exp(min(0.0, self._at_s - now) / self._memory_s)
        self._ended, self._slow, self._at_s = self._ended * kept, self._slow * kept, now


class Observer:
    def __init__(self, scheduler: Scheduler, now: float) -> None:
        settings = scheduler.settings
        self.regimes = Regimes(settings.gate_sensitivity, now)
        self.arrivals: deque[Request] = deque(maxlen=MOST_REPLAYED)
        self._scheduler = scheduler
        self.reconfigure()

    def reconfigure(self) -> None:
        settings = self._scheduler.settings
        self.regimes.sensitivity = settings.gate_sensitivity
        self._tails = [_Tail(objective, settings.loosest_within_s) for objective in settings.objectives]

    def arrived(self, request: Request, now: float) -> None:
        self.arrivals.append(request)
        self.regimes.arrived(request.audio_s, now)

    def ended(self, request: Request) -> None:
        if request.outcome is not Outcome.INVALID and not request.over_quota:
            for tail in self._tails:
                if tail.objective.covers(request):
                    tail.ended(request)

    def observe(self, now: float) -> Observation:
        scheduler, regime, previous = self._scheduler, self.regimes.current, self.regimes.previous
        waiting = scheduler.queue.waiting_since_s
        # Finished requests hide starvation: under SJF the slow ones are still queued.
        oldest, newest = list(islice(waiting, _WAITING_COUNTED)), scheduler.queue.newest(_WAITING_COUNTED)
        slow_shares = {}
        for tail in self._tails:
            slow = sum(tail.is_slow(each, now) and tail.objective.covers(each) for each in oldest)
            slow_shares[tail.objective.name] = tail.slow_share(slow, now)
        log_errors = (replica.samples.log_error for replica in scheduler.replicas if replica.up)
        drift = regime.mean_audio_s / previous.mean_audio_s if previous and previous.audio_s else 1.0
        return Observation(
            regime=self.regimes.edges,
            regime_age_s=now - regime.started_s,
            arrival_rate_per_s=regime.rate_per_s(now),
            mean_audio_s=regime.mean_audio_s,
            duration_drift=drift,
            queued_requests=len(waiting),
            tight_requests=sum(each.is_tight for each in newest),
            oldest_wait_s=now - waiting[oldest[0]] if oldest else 0.0,
            backlog_s=scheduler.backlog_s,
            slow_shares=slow_shares,
            prediction_error=math.expm1(max(log_errors, key=abs, default=0.0)),
        )
