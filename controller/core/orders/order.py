"""What an order is, the heap on which most are built, and the two whose ranks never change."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Protocol

from controller.core.cost.latency import ServiceRate
from controller.core.request import Request


class Estimates(Protocol):
    """Predictions, for an order that reasons in seconds."""

    @property
    def service_rate(self) -> ServiceRate: ...

    @property
    def backlog_s(self) -> float: ...

    def tight_load(self, now: float) -> float:
        """The share of the pool that requests with the tightest deadline are asking for."""


class Order(ABC):
    """Holds requests that have a window ready. Ties go to the earlier arrival.

    A request's size does not change while it is held: the queue takes it out and adds it again.
    """

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates

    @abstractmethod
    def add(self, request: Request, now: float) -> None: ...

    @abstractmethod
    def remove(self, request: Request) -> None: ...

    @abstractmethod
    def pop(self, now: float) -> Request:
        """Take out the request that goes next. There is at least one."""

    def pop_tight(self, now: float) -> Request | None:
        """Take out one that may use room which was refused to the request that goes next, if there is any."""
        return None

    @staticmethod
    def surely_precedes(waiting: Request, newcomer: Request, now: float) -> bool:
        """Admission refuses on this answer, so in doubt it is no."""
        return waiting.tokens <= newcomer.tokens


_Entry = tuple[float, int, Request]


class RequestHeap:
    """Least rank first, then earliest arrival. Removed entries are skipped when they surface."""

    def __init__(self) -> None:
        self._heap: list[_Entry] = []
        self._live: dict[Request, _Entry] = {}

    def __len__(self) -> int:
        return len(self._live)

    def push(self, request: Request, rank: float) -> None:
        entry = self._live[request] = (rank, request.serial, request)
        heapq.heappush(self._heap, entry)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._live)

    @property
    def least_rank(self) -> float:
        self._drop_removed()
        return self._heap[0][0] if self._heap else math.inf

    @property
    def first(self) -> Request:
        """There is at least one."""
        self._drop_removed()
        return self._heap[0][2]

    def discard(self, request: Request) -> None:
        if self._live.pop(request, None) and len(self._heap) > 2 * len(self._live) + 64:
            self._heap = list(self._live.values())
            heapq.heapify(self._heap)

    def pop(self) -> tuple[float, Request]:
        while True:
            entry = heapq.heappop(self._heap)
            rank, _, request = entry
            if self._live.get(request) is entry:
                del self._live[request]
                return rank, request

    def pop_first(self, count: int) -> list[tuple[float, Request]]:
        return [self.pop() for _ in range(min(count, len(self)))]

    def ranked(self) -> list[tuple[float, Request]]:
        return [(rank, request) for rank, _, request in sorted(self._live.values())]

    def _drop_removed(self) -> None:
        while self._heap and self._live.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)


class Fcfs(Order):
    """First come, first served."""

    def __init__(self, estimates: Estimates) -> None:
        self._heap = RequestHeap()

    def add(self, request: Request, now: float) -> None:
        self._heap.push(request, request.arrived_s)

    def remove(self, request: Request) -> None:
        self._heap.discard(request)

    def pop(self, now: float) -> Request:
        return self._heap.pop()[1]

    @staticmethod
    def surely_precedes(waiting: Request, newcomer: Request, now: float) -> bool:
        return True


class Sjf(Fcfs):
    """Shortest job first: the fewest predicted tokens still to go."""

    def add(self, request: Request, now: float) -> None:
        self._heap.push(request, request.tokens)

    @staticmethod
    def surely_precedes(waiting: Request, newcomer: Request, now: float) -> bool:
        return waiting.tokens <= newcomer.tokens
