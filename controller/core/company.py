"""Measures the traffic on a replica that is not ours: a second daemon, or clients that go around us.

Latency cannot tell a shared engine from a wide one, so two daemons that each trusted it would outbid
each other without end. The server's own count of answers can: what we did not get, someone else did.
Their windows take as long as ours, so by Little's law they are that share of what is in flight, too.
"""

import math

_MEMORY_S = 3.0
_NOISE_SHARE, _NOISE_WINDOWS = 0.1, 2  # the two counts are not read at the same instant
_MOST_CROWDING = 20.0


class Company:
    def __init__(self) -> None:
        self.crowding = 1.0  # all windows on the replica, over ours
        self._last: tuple[int, int, float] | None = None
        self._ours = self._theirs = 0.0

    def count(self, served: int, ours: int, running: int, now: float) -> None:
        """`served` is the server's running total, and `ours` that of our windows that it has let go of."""
        last, self._last = self._last, (served, ours, now)
        if last is None or served < last[0]:  # it has restarted
            self._ours, self._theirs, self.crowding = 0.0, 0.0, 1.0
            return
        kept = math.exp((last[2] - now) / _MEMORY_S)
        self._ours = self._ours * kept + ours - last[1]
        self._theirs = self._theirs * kept + (served - last[0]) - (ours - last[1])
        # A streaming model may count a window when it starts, and so be ahead by all that are running.
        noise = _NOISE_SHARE * self._ours + _NOISE_WINDOWS + (running if self.crowding == 1 else 0)
        shared = self._theirs > noise and self._ours >= 1
        self.crowding = min(1 + self._theirs / self._ours, _MOST_CROWDING) if shared else 1.0
