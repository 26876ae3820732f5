"""A bounded resource that tenants share, and that cannot be taken back once it is in use.

Half of it is set aside, by weight, and each tenant's part is kept free for it. The other half goes to
whoever comes first. So a flood can take most of it, but never what another tenant needs to be served.
"""

import asyncio
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping
from itertools import count
from typing import NamedTuple


class _Waiter(NamedTuple):
    amount: int
    rank: float
    serial: int
    claim: "Claim"
    turn: asyncio.Future[None]


class Allowance:
    def __init__(self) -> None:
        self.total = 0
        self.used = 0
        self._used_by: Counter[str] = Counter()
        self._set_aside: dict[str, int] = {}
        self._waiters: dict[str, list[_Waiter]] = {}  # each tenant's, smallest first
        self._serials = count()

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiters.values()))

    def reconfigure(self, total: int, weights: Mapping[str, float]) -> None:
        self.total = total
        # Rounded down: a fraction of a place is no use to its tenant, and would keep another out.
        shares = 2 * sum(weights.values())
        self._set_aside = {tenant: int(total * weight / shares) for tenant, weight in weights.items()}
        self._wake()

    def reach(self, tenant: str) -> int:
        """The most that it could ever hold."""
        return self.total - sum(part for other, part in self._set_aside.items() if other != tenant)

    def fits(self, tenant: str, amount: int) -> bool:
        if amount <= 0 or self.used + amount <= self.total / 2:
            return True
        kept_free = sum(
            max(0, part - self._used_by[other]) for other, part in self._set_aside.items() if other != tenant
        )
        return self.used + amount + kept_free <= self.total

    def add(self, tenant: str, amount: int) -> None:
        self.used += amount
        self._used_by[tenant] += amount
        if amount < 0 and self._waiters:
            self._wake()

    def wait(self, claim: "Claim", amount: int, rank: float) -> asyncio.Future[None]:
        """Done once the claim, which was empty, holds `amount`. Ended any other way, it is given nothing."""
        waiter = _Waiter(amount, rank, next(self._serials), claim, asyncio.get_running_loop().create_future())
        insort(self._waiters.setdefault(claim.tenant, []), waiter)
        waiter.turn.add_done_callback(lambda _: self._forget(waiter))
        self._wake()
        return waiter.turn

    def _forget(self, waiter: _Waiter) -> None:
        line = self._waiters.get(waiter.claim.tenant, [])
        place = bisect_left(line, waiter)
        if line[place : place + 1] == [waiter]:
            del line[place]
            self._wake()

    def _wake(self) -> None:
        for tenant in sorted(self._waiters, key=self._fullness):
            line = self._waiters[tenant]
            while line and (line[0].turn.done() or line[0].claim.try_to_hold(line[0].amount)):
                if not (turn := line.pop(0).turn).done():
                    turn.set_result(None)
            if not line:
                del self._waiters[tenant]

    def _fullness(self, tenant: str) -> float:
        return self._used_by[tenant] / (self._set_aside.get(tenant) or 1)


class Claim:
    """What one request holds of an allowance."""

    __slots__ = ("_allowance", "amount", "tenant")

    def __init__(self, allowance: Allowance, tenant: str) -> None:
        self.tenant = tenant
        self.amount = 0
        self._allowance = allowance

    def try_to_hold(self, amount: int) -> bool:
        """`amount` is in place of what it holds."""
        fits = self._allowance.fits(self.tenant, amount - self.amount)
        if fits:
            self.hold(amount)
        return fits

    def hold(self, amount: int) -> None:
        """For what is already in use, whether it fits or not."""
        change, self.amount = amount - self.amount, amount
        self._allowance.add(self.tenant, change)
