"""The work that clients offer, accepted or not, against what the replicas can do."""

import math

from controller.core.offered import Offered
from controller.core.pool import Pool
from controller.core.queue import Queue
from controller.core.request import Request

_MEMORY_S = 10.0
_OVERLOADED_AFTER_S = 30.0  # a shorter burst is what the queue is for
_CALM_LOAD = 0.9


class Demand:
    def __init__(self, pool: Pool, queue: Queue) -> None:
        self._pool, self._queue = pool, queue
        self._arrivals = self._windows = self._tokens = self._held_up = 0.0  # decayed sums
        self._at_s = -math.inf
        self._outrun_since_s = math.inf
        self.offered, self.foreground = Offered(), Offered()  # for reports; the second has no background work

    def count(self, request: Request | None, now: float, *, refused: bool) -> None:
        """Call once for each arrival. None is one that was refused unread, and is taken to be typical."""
        if request and request.is_job:  # it takes what is spare, so it says nothing of what is needed
            return
        if request:
            windows, tokens = float(request.windows_left), request.tokens
        else:
            windows, tokens = (
                (self._windows / self._arrivals, self._tokens / self._arrivals) if self._arrivals else (1, 0)
            )
        self.offered.add(windows, tokens, now)
        if not (request and request.is_background):
            self.foreground.add(windows, tokens, now)
        full = bool(self._queue) or all(len(it.running) >= it.limit for it in self._pool.replicas if it.up)
        held_up = refused or full
        if not self._outruns(now, _CALM_LOAD):
            self._outrun_since_s = math.inf
        kept = self._kept(now)
        self._arrivals = self._arrivals * kept + 1
        self._windows = self._windows * kept + windows
        self._tokens = self._tokens * kept + tokens
        self._held_up = self._held_up * kept + held_up
        self._at_s = now
        if self._outruns(now, 1.0):
            self._outrun_since_s = min(self._outrun_since_s, now)

    def rate_per_s(self, now: float) -> float:
        """Arrivals in the last seconds, those that found no room included."""
        return self._arrivals * self._kept(now) / _MEMORY_S

    def load(self, now: float) -> float:
        """The work offered in the last seconds, over capacity."""
        return self._pool.service_rate.cost_s(self._windows, self._tokens) * self._kept(now) / _MEMORY_S

    def present_load(self, now: float) -> float:
        """The same for a reader, who must see a burst as it begins and as it ends."""
        return self._pool.service_rate.cost_s(*self.offered.rate(now, 1, round(_MEMORY_S)))

    def overloaded_s(self, now: float) -> float:
        """For how long arrivals have outrun capacity; 0 unless that is longer than a burst."""
        outrun_s = now - self._outrun_since_s
        return outrun_s if outrun_s >= _OVERLOADED_AFTER_S and self._outruns(now, _CALM_LOAD) else 0.0

    def _outruns(self, now: float, load: float) -> bool:
        """Capacity is a prediction, so most arrivals must also have found the replicas full."""
        return 2 * self._held_up > self._arrivals and self.load(now) > load

    def _kept(self, now: float) -> float:
        return math.exp(min(0.0, self._at_s - now) / _MEMORY_S)
