"""The requests that have a window ready, and the choice of which goes next.

Two questions, in turn. Which tenant is owed service: the one that has had the least predicted engine
time for its weight. Which of its requests: the order's answer. The starvation guard can overrule both.
Best-effort work has no share: a tenant with nothing else goes after those whose work cannot wait.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, takewhile

from controller.core.cost.latency import ServiceRate
from controller.core.orders import ORDERS, OrderName
from controller.core.orders.order import Estimates, Order
from controller.core.request import Request
from controller.core.settings import Settings

_LEAST_DISPATCHES_BETWEEN = 10
_EARLY_THRIFT = 4.0
_OVERDUE_CONSIDERED = 256
_COST_MEMORY_DISPATCHES = 20


class StarvationGuard:
    """It sits outside the orders.

    A request whose next window has waited past the policy's patience is served next, whatever the order
    says. But in a long overload every request is old, and unlimited rescue would turn any order back into
    FCFS. And each rescue makes a request late that would have been on time. So rescues are rationed:

        dispatches between rescues = 10 · max(1, cost / mean cost · 4 · (1 − waited / max_wait))

    That is never more than a tenth of the dispatches. It starts near 3% of the engine's time, and rises
    as the oldest request nears `max_wait`. Rescues go in turn to the oldest of the overdue and to the
    longest, which every order passes over first and which a crowd of late short clips would otherwise bury.
    """

    def __init__(self, settings: Settings) -> None:
        self._patience_s = settings.patience_s
        self._max_wait_s = settings.max_wait_s
        self._dispatches = 0  # since the last rescue
        self._next_look = float(_LEAST_DISPATCHES_BETWEEN)
        self._mean_cost_s = 0.0
        self._longest_is_next = False

    def count(self, cost_s: float) -> None:
        self._dispatches += 1
        self._mean_cost_s += (cost_s - self._mean_cost_s) / _COST_MEMORY_DISPATCHES

    def choose(
        self, waiting_since_s: OrderedDict[Request, float], service_rate: ServiceRate, now: float
    ) -> Request | None:
        """The request to rescue with this dispatch, if any. The longest wait comes first in the mapping."""
        if self._dispatches < self._next_look or not waiting_since_s:
            return None
        request, since_s = next(iter(waiting_since_s.items()))
        if now - since_s < self._patience_s:
            return None
        if self._longest_is_next:
            overdue = takewhile(lambda each: now - waiting_since_s[each] >= self._patience_s, waiting_since_s)
            request = max(islice(overdue, _OVERDUE_CONSIDERED), key=lambda each: each.window_tokens)
        thrift = _EARLY_THRIFT * (1 - (now - since_s) / self._max_wait_s)
        cost_s = service_rate.cost_s(1, request.window_tokens)
        due = _LEAST_DISPATCHES_BETWEEN * thrift * cost_s / self._mean_cost_s
        if self._dispatches < due:
            # The search for the longest is too dear to repeat at every dispatch.
            self._next_look = min(due, self._dispatches + _LEAST_DISPATCHES_BETWEEN)
            return None
        return request

    def rescued(self) -> None:
        self._dispatches, self._next_look = 0, _LEAST_DISPATCHES_BETWEEN
        self._longest_is_next = not self._longest_is_next


@dataclass(slots=True)
class _Tenant:
    order: Order
    weight: float
    waiting: int = 0
    served_s: float = 0.0  # predicted engine seconds, over its weight
    best_effort: set[Request] = field(default_factory=set)  # of its rescuable requests


class Queue:
    def __init__(self, settings: Settings, estimates: Estimates) -> None:
        self.order = settings.first_order
        self.waiting_since_s: OrderedDict[Request, float] = OrderedDict()  # longest wait first
        self.windows = 0  # still to go for the waiting requests, decoded or not
        self.tokens = self.audio_s = 0.0
        self._estimates = estimates
        self._tenant_weights = settings.tenant_weights
        self._starvation = StarvationGuard(settings)
        self._rescuable: OrderedDict[Request, float] = OrderedDict()  # the same, without background work
        self._tenants: dict[str, _Tenant] = {}
        self._served_s = 0.0  # where the tenant that was served last stood

    def __len__(self) -> int:
        return len(self.waiting_since_s)

    @property
    def foreground_requests(self) -> int:
        return len(self._rescuable)

    def reconfigure(self, settings: Settings, now: float) -> None:
        self._tenant_weights, self._starvation = settings.tenant_weights, StarvationGuard(settings)
        for name, tenant in self._tenants.items():
            tenant.weight = settings.tenant_weights.get(name, 1.0)
        if self.order not in settings.orders:
            self.reorder(settings.first_order, now)

    def add(self, request: Request, now: float) -> None:
        """Queue a request. One that was taken out by `lift` keeps the time that it has waited."""
        name = request.attributes.tenant
        tenant = self._tenants.get(name)
        if tenant is None:
            order = ORDERS[self.order](self._estimates)
            tenant = self._tenants[name] = _Tenant(order, self._tenant_weights.get(name, 1.0))
        if not tenant.waiting:
            tenant.served_s = max(tenant.served_s, self._served_s)  # idle time earns no credit
        tenant.order.add(request, now)
        self._count(tenant, request, +1)
        since_s = self.waiting_since_s.setdefault(request, now)
        if not request.is_background:
            self._rescuable[request] = since_s
            if request.best_effort:
                tenant.best_effort.add(request)

    def lift(self, request: Request) -> None:
        """Take a request out so that its size can be changed. `add` must follow."""
        tenant = self._tenants[request.attributes.tenant]
        tenant.order.remove(request)
        self._count(tenant, request, -1)

    def remove(self, request: Request) -> None:
        self.lift(request)
        self._forget(request)

    def pop(self, now: float, place: Callable[[Request, bool], int | None]) -> tuple[Request, int] | None:
        """The next request that `place` finds a replica for, and that replica.

        `place` is also told whether this is a rescue.
        """
        request = self._starvation.choose(self._rescuable, self._estimates.service_rate, now)
        if request and (replica := place(request, True)) is not None:
            self._starvation.rescued()
            self._tenants[request.attributes.tenant].order.remove(request)
            return self._serve(request), replica
        for tenant in self._tenants_in_turn():
            request = tenant.order.pop(now)
            if (replica := place(request, False)) is None:
                tenant.order.add(request, now)
                if (tight := tenant.order.pop_tight(now)) is None:
                    continue
                if (replica := place(request := tight, False)) is None:
                    tenant.order.add(request, now)
                    continue
            # Time for which it was held back earns no credit.
            self._served_s = tenant.served_s = max(self._served_s, tenant.served_s)
            return self._serve(request), replica
        return None

    def newest(self, count: int) -> list[Request]:
        return list(islice(reversed(self.waiting_since_s), count))

    def reorder(self, order: OrderName, now: float) -> None:
        self.order = order
        for tenant in self._tenants.values():
            tenant.order = ORDERS[order](self._estimates)
        for request in self.waiting_since_s:
            self._tenants[request.attributes.tenant].order.add(request, now)

    def _tenants_in_turn(self) -> list[_Tenant]:
        waiting = sorted((it for it in self._tenants.values() if it.waiting), key=lambda it: it.served_s)
        if len(waiting) > 1 and 0 < sum(len(it.best_effort) for it in waiting) < len(self._rescuable):
            waiting.sort(key=lambda it: len(it.best_effort) == it.waiting)
        return waiting

    def _serve(self, request: Request) -> Request:
        tenant = self._tenants[request.attributes.tenant]
        self._count(tenant, request, -1)
        self._forget(request)
        cost_s = self._estimates.service_rate.cost_s(1, request.window_tokens)
        tenant.served_s += cost_s / tenant.weight
        self._starvation.count(cost_s)
        return request

    def _forget(self, request: Request) -> None:
        del self.waiting_since_s[request]
        self._rescuable.pop(request, None)
        self._tenants[request.attributes.tenant].best_effort.discard(request)

    def _count(self, tenant: _Tenant, request: Request, sign: int) -> None:
        tenant.waiting += sign
        self.windows += sign * request.windows_left
        self.tokens = self.tokens + sign * request.tokens if self.windows else 0.0
        self.audio_s = self.audio_s + sign * request.sized_audio_s if self.windows else 0.0
