"""The work that clients offer, accepted or not, against what the replicas can do."""

import math

from controller.core.pace import Pace

_MEMORY_S = 10.0
_OVERLOADED_AFTER_S = 30.0  # a shorter burst is what the queue is for
_CALM_LOAD = 0.9


class Demand:
    def __init__(self) -> None:
        self._arrivals = self._windows = self._tokens = self._held_up = 0.0  # decayed sums
        self._at_s = -math.inf
        self._outrun_since_s = math.inf

    @property
    def typical(self) -> tuple[float, float]:
        """The windows and tokens of a recent request, to stand in for one that was refused unread."""
        return (self._windows / self._arrivals, self._tokens / self._arrivals) if self._arrivals else (1, 0)

    def arrived(self, windows: float, tokens: float, pace: Pace, now: float, *, held_up: bool) -> None:
        if not self._outruns(pace, now, _CALM_LOAD):
            self._outrun_since_s = math.inf
        kept = self._kept(now)
        self._arrivals = self._arrivals * kept + 1
        self._windows = self._windows * kept + windows
        self._tokens = self._tokens * kept + tokens
        self._held_up = self._held_up * kept + held_up
        self._at_s = now
        if self._outruns(pace, now, 1.0):
            self._outrun_since_s = min(self._outrun_since_s, now)

    def rate_per_s(self, now: float) -> float:
        return self._arrivals * self._kept(now) / _MEMORY_S

    def load(self, pace: Pace, now: float) -> float:
        return pace.cost_s(self._windows, self._tokens) * self._kept(now) / _MEMORY_S

    def overloaded_s(self, pace: Pace, now: float) -> float:
        outrun_s = now - self._outrun_since_s
        return outrun_s if outrun_s >= _OVERLOADED_AFTER_S and self._outruns(pace, now, _CALM_LOAD) else 0.0

    def _outruns(self, pace: Pace, now: float, load: float) -> bool:
        """Capacity is a prediction, so most arrivals must also have found the replicas full."""
        return 2 * self._held_up > self._arrivals and self.load(pace, now) > load

    def _kept(self, now: float) -> float:
        return math.exp(min(0.0, self._at_s - now) / _MEMORY_S)
