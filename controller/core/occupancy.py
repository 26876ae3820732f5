"""The open requests, against the queue's bounds, and who gives way when one is reached.

Under every `when_full`, a tenant that holds less than its weighted share of the queue is let in at the
expense of the tenant most over its share, or one flood would shut everyone out. Under `shed`, a request
also displaces those of a less important class, and then longer ones. No request that has begun gives way.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from controller.core.jobs import Request
from controller.core.settings import Settings, WhenFull

_MOST_SCANNED = 256  # the newest of each tenant and class, so that no arrival takes long


@dataclass(slots=True)
class _Holding:
    requests: int = 0
    audio_s: float = 0.0
    by_class: defaultdict[str, dict[Request, None]] = field(default_factory=lambda: defaultdict(dict))


class Occupancy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.requests = 0
        self.audio_s = 0.0
        self._tenants: defaultdict[str, _Holding] = defaultdict(_Holding)

    def has_room(self, audio_s: float) -> bool:
        return self._fits(self.requests, self.audio_s + audio_s)

    def add(self, request: Request) -> None:
        self._count(request, +1)[request] = None

    def remove(self, request: Request) -> None:
        del self._count(request, -1)[request]

    def resize(self, request: Request, audio_s: float) -> None:
        self.audio_s += audio_s - request.audio_s
        self._tenants[request.traits.tenant].audio_s += audio_s - request.audio_s

    def giving_way_to(self, newcomer: Request) -> list[Request]:
        """The requests to put out so that this one fits. None, if it fits already or cannot be made to."""
        requests, audio_s, chosen = self.requests, self.audio_s + newcomer.audio_s, []
        if self._fits(requests, audio_s):
            return []
        for request in self._displaceable_by(newcomer):
            chosen.append(request)
            requests, audio_s = requests - 1, audio_s - request.audio_s
            if self._fits(requests, audio_s):
                return chosen
        return []

    def _fits(self, others: int, audio_s: float) -> bool:
        """A recording longer than the whole bound is taken alone, or it could never be served."""
        return not others or (others < self.settings.max_requests and audio_s <= self.settings.max_audio_s)

    def _displaceable_by(self, newcomer: Request) -> Iterator[Request]:
        settings, traits = self.settings, newcomer.traits
        sheds, rank = settings.when_full is WhenFull.SHED, settings.unimportance(traits.request_class)
        own_share = self._share(traits.tenant, newcomer)
        groups = [
            (settings.unimportance(name), self._share(tenant), tenant, requests)
            for tenant, holding in self._tenants.items()
            for name, requests in holding.by_class.items()
        ]
        for its_rank, share, tenant, requests in sorted(groups, key=lambda group: group[:2], reverse=True):
            outranked = share > own_share or (sheds and its_rank > rank)
            if not outranked and not (sheds and its_rank == rank and tenant == traits.tenant):
                continue
            if its_rank < rank and sheds:
                return
            unbegun = (it for it in islice(reversed(requests), _MOST_SCANNED) if not it.dispatched_audio_s)
            if sheds:
                longest_first = sorted(unbegun, key=lambda it: it.audio_s, reverse=True)
                yield from (it for it in longest_first if outranked or it.audio_s > newcomer.audio_s)
            else:
                yield from unbegun

    def _share(self, tenant: str, newcomer: Request | None = None) -> float:
        """Of whichever bound it holds more of, for its weight."""
        holding, settings = self._tenants.get(tenant) or _Holding(), self.settings
        requests = holding.requests + (newcomer is not None)
        audio_s = holding.audio_s + (newcomer.audio_s if newcomer else 0.0)
        share = max(requests / settings.max_requests, audio_s / settings.max_audio_s)
        return share / settings.tenant_weights.get(tenant, 1.0)

    def _count(self, request: Request, sign: int) -> dict[Request, None]:
        holding = self._tenants[request.traits.tenant]
        for total in (self, holding):
            total.requests += sign
            total.audio_s = total.audio_s + sign * request.audio_s if total.requests else 0.0
        return holding.by_class[request.traits.request_class]
