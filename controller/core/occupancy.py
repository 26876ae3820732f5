"""The open requests, against the queue's bounds, and who gives way when one is reached.

Under every `when_full`, a tenant is let in at the expense of the one that holds most of the queue for its
weight, down to what it would then hold itself, or one flood would shut everyone out. Under `shed`, class
comes before that, and a request also displaces longer ones of its own. No request that has begun gives way.

Beside the policy's two bounds there is a learned one, `servable`: more requests than that could only expire,
and hold memory meanwhile. It moves with capacity, so there it is one in, one out, and never a mass eviction.
Background requests have the time to wait, and do not count toward it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from controller.core.orders import OrderName
from controller.core.request import Request
from controller.core.settings import Settings, WhenFull

_MOST_SCANNED = 256  # the newest of each tenant and class, so that no arrival takes long


@dataclass(slots=True)
class _Holding:
    requests: int = 0
    audio_s: float = 0.0
    by_class: defaultdict[str, dict[Request, None]] = field(default_factory=lambda: defaultdict(dict))


class _Group(NamedTuple):
    rank: int  # of its class; 0 is the most important
    tenant: str
    requests: dict[Request, None]


class Occupancy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.requests = 0
        self.audio_s = 0.0
        self.servable = math.inf
        self.foreground_requests = 0
        self._tenants: defaultdict[str, _Holding] = defaultdict(_Holding)

    def __contains__(self, request: Request) -> bool:
        holding = self._tenants.get(request.attributes.tenant)
        return holding is not None and request in holding.by_class[request.attributes.request_class]

    def __iter__(self) -> Iterator[Request]:
        for holding in self._tenants.values():
            for requests in holding.by_class.values():
                yield from requests

    def has_room(self, request: Request) -> bool:
        is_servable = request.is_background or self.foreground_requests < self.servable
        return is_servable and self._policy_allows(request.audio_s)

    def add(self, request: Request) -> None:
        self._count(request, +1)[request] = None

    def remove(self, request: Request) -> None:
        del self._count(request, -1)[request]

    def resize(self, request: Request, audio_s: float) -> None:
        self.audio_s += audio_s - request.audio_s
        self._tenants[request.attributes.tenant].audio_s += audio_s - request.audio_s

    def giving_way_to(self, newcomer: Request) -> list[Request]:
        """The requests to put out so that this one fits. None, if it fits already or cannot be made to."""
        if self._policy_allows(newcomer.audio_s):
            counted = (request for request in self._exchangeable_for(newcomer) if not request.is_background)
            return [] if self.has_room(newcomer) else list(islice(counted, 1))
        requests, audio_s, chosen = self.requests, self.audio_s + newcomer.audio_s, []
        for request in self._displaceable_by(newcomer, sheds=self.settings.when_full is WhenFull.SHED):
            chosen.append(request)
            requests, audio_s = requests - 1, audio_s - request.audio_s
            if self._fits(requests, audio_s):
                return chosen
        return []

    def holds_more(self, tenant: str, newcomer: Request) -> bool:
        """Than the newcomer's tenant would with it, for their weights."""
        return self._share(tenant) > self._share(newcomer.attributes.tenant, 1, newcomer.audio_s)

    def _policy_allows(self, audio_s: float) -> bool:
        return self._fits(self.requests, self.audio_s + audio_s)

    def _fits(self, others: int, audio_s: float) -> bool:
        """A recording longer than the whole bound is taken alone, or it could never be served."""
        max_requests, max_audio_s = self.settings.queue_bounds
        return not others or (others < max_requests and audio_s <= max_audio_s)

    def _exchangeable_for(self, newcomer: Request) -> Iterator[Request]:
        """Under `reject` a tenant sheds its own, or its short requests would be refused with its long."""
        settings = self.settings
        yield from self._displaceable_by(newcomer, sheds=settings.when_full is WhenFull.SHED)
        if settings.when_full is WhenFull.REJECT and settings.pinned_order is not OrderName.FCFS:
            shed = self._displaceable_by(newcomer, sheds=True)
            yield from (
                request for request in shed if request.attributes.tenant == newcomer.attributes.tenant
            )

    def _displaceable_by(self, newcomer: Request, *, sheds: bool) -> Iterator[Request]:
        attributes = newcomer.attributes
        rank = self.settings.unimportance(attributes.request_class)
        unbegun = _longest_unbegun if sheds else _newest_unbegun
        own_share = self._share(attributes.tenant, 1, newcomer.audio_s)
        taken = {tenant: _Holding() for tenant in self._tenants}
        for its_rank, tenant, requests in self._groups(class_first=sheds):
            if sheds and its_rank < rank:
                return
            if sheds and its_rank > rank:
                yield from unbegun(requests)
            elif sheds and tenant == attributes.tenant:
                yield from (it for it in unbegun(requests) if it.audio_s > newcomer.audio_s)
            elif self._share(tenant) > own_share:
                gone = taken[tenant]
                for request in unbegun(requests):
                    if self._share(tenant, -gone.requests, -gone.audio_s) <= own_share:
                        break
                    gone.requests, gone.audio_s = gone.requests + 1, gone.audio_s + request.audio_s
                    yield request

    def _groups(self, *, class_first: bool) -> list[_Group]:
        """In the order in which they give way."""
        groups = [
            _Group(self.settings.unimportance(name), tenant, requests)
            for tenant, holding in self._tenants.items()
            for name, requests in holding.by_class.items()
        ]
        groups.sort(key=lambda group: (self._share(group.tenant), group.rank), reverse=True)
        return sorted(groups, key=lambda group: group.rank, reverse=True) if class_first else groups

    def _share(self, tenant: str, more_requests: int = 0, more_audio_s: float = 0.0) -> float:
        """Of whichever bound it holds more of, for its weight."""
        holding, settings = self._tenants.get(tenant) or _Holding(), self.settings
        requests, audio_s = holding.requests + more_requests, holding.audio_s + more_audio_s
        share = max(requests / settings.max_requests, audio_s / settings.max_audio_s)
        return share / settings.tenant_weights.get(tenant, 1.0)

    def _count(self, request: Request, sign: int) -> dict[Request, None]:
        holding = self._tenants[request.attributes.tenant]
        self.foreground_requests += sign * (not request.is_background)
        for total in (self, holding):
            total.requests += sign
            total.audio_s = total.audio_s + sign * request.audio_s if total.requests else 0.0
        return holding.by_class[request.attributes.request_class]


def _newest_unbegun(requests: dict[Request, None]) -> Iterable[Request]:
    return (it for it in islice(reversed(requests), _MOST_SCANNED) if not it.dispatched_audio_s)


def _longest_unbegun(requests: dict[Request, None]) -> Iterable[Request]:
    return sorted(_newest_unbegun(requests), key=lambda it: it.audio_s, reverse=True)
