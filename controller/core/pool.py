"""The replicas behind the queue: which takes the next window, and what becomes of one that failed.

A window that is sent again has had its turn, so it goes ahead of the queue, and to another replica
where one is up. One that has lost its replica on all attempts but the last runs alone on that one. So a
window that crashes the model takes no other request with it.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.core.replicas import Fault, Replica, service_rate_of
from controller.core.request import Request, Window
from controller.core.settings import Settings

_RESERVE_RETRIES = 100  # beside one for each slot, which covers the loss of every replica at once
_RETRIES_PER_S = 1.0  # refill the budget even while nothing succeeds
# An unused replica looks this much faster for each round of dispatches, so a wrong idea of it gets corrected.
_CURIOSITY = 0.05


class Verdict(NamedTuple):
    resent: bool
    eject_s: float


@dataclass(slots=True)
class _Resend:
    since_s: float  # its first fault, from which `max_wait` counts
    faults: int = 0
    avoided: list[Replica] = field(default_factory=list)
    alone: bool = False


class Pool:
    def __init__(self, replicas: list[Replica], settings: Settings) -> None:
        self.replicas = replicas
        self.settings = settings
        self.service_rate = service_rate_of(replicas)
        self.waiting: dict[Window, _Resend] = {}
        self._resent: dict[Window, _Resend] = {}  # in flight again
        self._reserved: dict[Window, Replica] = {}  # emptying for, or running, a window that goes alone
        self._dispatches = 0
        self._retries_owed = 0.0
        self._owed_at_s = -math.inf

    @property
    def any_up(self) -> bool:
        return any(replica.up for replica in self.replicas)

    @property
    def serving(self) -> int:
        """How many replicas `service_rate` is of."""
        return sum(replica.up for replica in self.replicas) or len(self.replicas) or 1

    @property
    def capacity_per_s(self) -> float:
        """Windows of the recent size that the replicas can serve."""
        return sum(1 / replica.window_cost_s for replica in self.replicas if replica.up)

    @property
    def capacity_range_per_s(self) -> tuple[float, float]:
        """Replicas are alike, so their errors are too, and add up. The upper end may be infinite."""
        ranges = [replica.capacity_range_per_s for replica in self.replicas if replica.up]
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)

    def with_room(self, now: float, avoided: Collection[Replica] = ()) -> list[int]:
        """The replicas that may take a window. The first would soonest be through its own and one more."""
        reserved, busy_s = self._reserved.values(), {}
        for index, replica in enumerate(self.replicas):
            if replica.has_room(now) and replica not in reserved and replica not in avoided:
                curiosity = _CURIOSITY * (self._dispatches - replica.last_dispatch) / len(self.replicas)
                busy_s[index] = (len(replica.running) + 1) * replica.window_cost_s / (1 + curiosity)
        return sorted(busy_s, key=busy_s.__getitem__)

    def start(self, window: Window, index: int, now: float) -> None:
        self._dispatches += 1
        window.replica = index
        self.replicas[index].last_dispatch = self._dispatches
        self.replicas[index].start(window, now)

    def start_resends(self, now: float) -> Iterator[Window]:
        for window, resend in list(self.waiting.items()):
            if not any(replica.has_room(now) for replica in self.replicas):
                return  # thousands can wait here, when a backend has refused a burst
            avoided = resend.avoided if self._has_other_than(resend.avoided) else []
            if resend.alone:
                index = self._emptied_for(window, avoided, now)
            else:
                index = next(iter(self.with_room(now, avoided)), None)
            if index is not None:
                self._resent[window] = self.waiting.pop(window)
                self.start(window, index, now)
                yield window

    def release(self, window: Window, *, succeeded: bool) -> None:
        self._resent.pop(window, None)
        self._reserved.pop(window, None)
        if succeeded and self._retries_owed:
            self._retries_owed = max(0.0, self._retries_owed - self.settings.retry_budget)

    def fail(self, window: Window, fault: Fault, now: float, *, wanted: bool) -> Verdict:
        """Free the window's slot, and hold it for another attempt if it is `wanted` and has one."""
        replica = self.replicas[window.replica]
        resend = self._resent.get(window) or _Resend(now)
        self.release(window, succeeded=False)
        eject_s = replica.fail(window, fault, now, is_last_up=not self._has_other_than([replica]))
        if fault is not Fault.OVERLOADED:  # which cost the engine nothing, and is bounded by `max_wait`
            resend.faults += 1
            resend.avoided.append(replica)
            resend.alone = fault is Fault.LOST and resend.faults == self.settings.attempts - 1
            # A replica that went down may come back. One that failed or hung would only do so again.
            hopeful = fault is Fault.LOST or self._has_other_than(resend.avoided)
            wanted = wanted and hopeful and resend.faults < self.settings.attempts and self._borrow_retry(now)
        resent = wanted and self.settings.attempts > 1
        if resent:
            self.waiting[window] = resend
        return Verdict(resent, eject_s)

    def movable(self, stalled: Replica, now: float) -> list[Window]:
        """Its windows that have an attempt left, and an answering replica that they have not tried."""
        answering = {replica for replica in self.replicas if replica.up and not replica.is_stalled(now)}

        def can_move(window: Window) -> bool:
            past = self._resent.get(window) or _Resend(now)
            return past.faults + 1 < self.settings.attempts and not answering.issubset(past.avoided)

        return list(filter(can_move, stalled.running)) if answering else []

    def was_alone(self, window: Window) -> bool:
        return window in self._reserved

    def overdue(self, now: float) -> Request | None:
        for window, resend in self.waiting.items():
            if now >= resend.since_s + window.request.max_wait_s:
                return window.request
        return None

    def drop(self, request: Request) -> None:
        for window in [window for window in self.waiting if window.request is request]:
            del self.waiting[window]
            self._reserved.pop(window, None)

    def remove(self, index: int) -> None:
        assert not self.replicas[index].running, "a replica leaves only when it is empty"
        self.replicas.pop(index).up = False
        for index_now, replica in enumerate(self.replicas):
            for window in replica.running:
                window.replica = index_now

    def _has_other_than(self, replicas: list[Replica]) -> bool:
        return any(replica.up and replica not in replicas for replica in self.replicas)

    def _emptied_for(self, window: Window, avoided: list[Replica], now: float) -> int | None:
        """Such windows take turns, so that only one replica at a time stands idle for them."""
        replica = self._reserved.get(window)
        if replica is None or not replica.up:
            self._reserved.pop(window, None)
            candidates = [each for each in self.replicas if each.up and each not in avoided]
            if self._reserved or not candidates:
                return None
            replica = self._reserved[window] = min(candidates, key=lambda each: len(each.running))
        return self.replicas.index(replica) if replica.has_room(now) and not replica.running else None

    def _borrow_retry(self, now: float) -> bool:
        self._retries_owed = max(0.0, self._retries_owed - _RETRIES_PER_S * (now - self._owed_at_s))
        self._owed_at_s = now
        slots = sum(replica.settled_limit for replica in self.replicas)
        if self._retries_owed + 1 > _RESERVE_RETRIES + slots:
            return False
        self._retries_owed += 1
        return True
