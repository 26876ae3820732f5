"""Measures the traffic on a replica that is not ours: a second daemon, or clients that go around us.

Latency cannot tell a shared engine from a wide one, so two daemons that each trusted it would outbid
each other without end. The engine's own counts can. Where it says how many windows it holds, the rest are
not ours. Otherwise its count of answers tells what share of them we got. Others' windows take as long as
ours, so by Little's law they are that share of what is in flight, too.
"""

import math

_MEMORY_S, _MEMORY_WINDOWS = 3.0, 20  # whichever is longer
_NOISE_SHARE, _NOISE_WINDOWS = 0.1, 2  # the engine's count and ours are not read at the same instant
_MOST_CROWDING = 20.0


class ExternalLoad:
    def __init__(self) -> None:
        self.crowding = 1.0  # all windows on the replica, over ours
        self._ours = self._theirs = 0.0  # decayed sums
        self._at_s = -math.inf
        self._totals = math.inf, 0

    def count_in_flight(self, held: int, ours: int, now: float) -> None:
        """Take how many windows the engine holds, and how many of ours are in flight."""
        self._add(ours, held - ours, now, 0)

    def count_served(self, served: int, ours: int, in_flight: int, now: float) -> None:
        """Take the server's running total, and that of our windows that it has let go of."""
        (served_before, ours_before), self._totals = self._totals, (served, ours)
        if served < served_before:  # it has restarted
            self._ours, self._theirs, self.crowding, self._at_s = 0.0, 0.0, 1.0, now
            return
        # A streaming model may count a window when it starts, and so be ahead by all that are in flight.
        doubtful = in_flight if self.crowding == 1 else 0
        self._add(ours - ours_before, served - served_before - (ours - ours_before), now, doubtful)

    def _add(self, ours: float, theirs: float, now: float, doubtful: int) -> None:
        kept = math.exp(-min((now - self._at_s) / _MEMORY_S, max(ours + theirs, 1) / _MEMORY_WINDOWS))
        self._ours, self._theirs, self._at_s = self._ours * kept + ours, self._theirs * kept + theirs, now
        shared = self._theirs > _NOISE_SHARE * self._ours + _NOISE_WINDOWS + doubtful and self._ours >= 0.5
        self.crowding = min(1 + self._theirs / self._ours, _MOST_CROWDING) if shared else 1.0
