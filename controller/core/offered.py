"""The rate at which work is offered now. It is only reported, and decides nothing about the queue.

A mean over a fixed time is either noisy or late. This one is over the longest recent stretch that had one
rate: of the ways to cut the stretch in two, the one that best explains the arrivals as two Poisson rates is
taken, if it is far likelier than a single rate. A tripled load of 3 requests a second shows in about 2 s.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

_KEPT_S = 120
_EVIDENCE = 5.0  # a log-likelihood ratio that steady traffic reaches about once in a hundred looks


class Rate(NamedTuple):
    windows_per_s: float
    tokens_per_s: float


@dataclass(slots=True)
class _Second:
    start_s: int
    arrivals: int = 0
    windows: float = 0.0
    tokens: float = 0.0


class Offered:
    def __init__(self) -> None:
        self._seconds: deque[_Second] = deque(maxlen=_KEPT_S + 1)

    def add(self, windows: float, tokens: float, now: float) -> None:
        if not self._seconds or self._seconds[-1].start_s + 1 <= now:
            self._seconds.append(_Second(math.floor(now)))
        second = self._seconds[-1]
        second.arrivals += 1
        second.windows += windows
        second.tokens += tokens

    def rate(self, now: float, shortest_s: int, longest_s: int = _KEPT_S) -> Rate:
        """Over a stretch of between these lengths, and the part of a second that has passed."""
        whole_s, part_s = divmod(now, 1)
        recent = takewhile(lambda it: it.start_s >= whole_s - longest_s, reversed(self._seconds))
        by_age = {max(0, int(whole_s) - it.start_s): it for it in recent}
        arrived = [0] * (longest_s + 1)  # in the seconds up to each age
        for age in range(longest_s + 1):
            arrived[age] = arrived[age - 1] + (by_age[age].arrivals if age in by_age else 0)

        def likelihood(arrivals: int, span_s: float) -> float:
            return arrivals * math.log(arrivals / span_s) if arrivals else 0.0

        def split_at(age: int) -> float:
            return likelihood(arrived[age], age + part_s) + likelihood(
                arrived[-1] - arrived[age], longest_s - age
            )

        span_s = max(range(shortest_s, longest_s), key=split_at)
        if split_at(span_s) < likelihood(arrived[-1], longest_s + part_s) + _EVIDENCE:
            span_s = longest_s
        stretch = [it for age, it in by_age.items() if age <= span_s]
        windows, tokens = sum(it.windows for it in stretch), sum(it.tokens for it in stretch)
        return Rate(windows / (span_s + part_s), tokens / (span_s + part_s))
