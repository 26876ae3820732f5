"""A histogram whose edges can change with the policy, which prometheus_client's cannot."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from prometheus_client.utils import floatToGoString


class Histogram:
    def __init__(self, edges: Iterable[float]) -> None:
        self.total = 0.0
        self._edges = [math.inf]
        self._counts = [0]
        self.set_edges(edges)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._edges, value)] += 1
        self.total += value

    def set_edges(self, edges: Iterable[float]) -> None:
        """An edge that stays keeps its count. A new one starts from the edge below it, so rates are right."""
        before = list(zip(self._edges, self._counts, strict=True))
        self._edges = sorted({*edges, math.inf})
        self._counts = [0] * len(self._edges)
        for edge, count in before:
            self._counts[bisect_left(self._edges, edge)] += count

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip(map(floatToGoString, self._edges), accumulate(self._counts), strict=True))
