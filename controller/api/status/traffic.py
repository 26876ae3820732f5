"""Counts the requests of the last minutes, second by second, at O(1) an event. It is told the time."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from controller.core.jobs import Request
from controller.core.objectives import Objective
from controller.core.outcome import Outcome
from controller.core.scheduler import Scheduler
from controller.service.accounts.entry import Entry

KEPT_S = 600
MOST_SCANNED = 1000  # open requests, so that a look at a full queue does not hold up the event loop


@dataclass(slots=True)
class Second:
    start_s: int
    arrivals: int = 0
    missed: int = 0  # requests, however many objectives each one missed
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    outcomes_by_tenant: Counter[tuple[str, Outcome]] = field(default_factory=Counter)
    # Keyed by the whole objective, so that one which a reload has changed starts afresh.
    met_by_objective: Counter[Objective] = field(default_factory=Counter)
    missed_by_objective: Counter[Objective] = field(default_factory=Counter)
    latencies_s: list[float] = field(default_factory=list)  # emptied once it has been summed up


@dataclass(frozen=True, slots=True)
class Attainment:
    objective: Objective
    met: int
    missed: int
    late_open: int  # not ended, but past their allowance: misses, whatever happens next

    @property
    def share(self) -> float | None:
        judged = self.met + self.missed + self.late_open
        return self.met / judged if judged else None

    @property
    def holds(self) -> bool | None:
        if (share := self.share) is None:
            return None
        wanted = self.objective.percentile / 100
        return share >= wanted or math.isclose(share, wanted)


class Traffic:
    def __init__(self, scheduler: Scheduler) -> None:
        self.open: dict[Request, str] = {}  # with each one's tenant
        self._scheduler = scheduler
        self._seconds: deque[Second] = deque(maxlen=KEPT_S + 1)

    def arrived(self, request: Request, now: float) -> None:
        self.open[request] = request.traits.tenant
        self.second_at(now).arrivals += 1

    def ended(self, request: Request) -> None:
        self.open.pop(request, None)

    def answered(self, entry: Entry, now: float) -> None:
        """The ledger also knows of those refused before the queue, and it is what the metrics count."""
        second = self.second_at(now)
        second.outcomes[entry.outcome] += 1
        second.outcomes_by_tenant[entry.traits.tenant, entry.outcome] += 1
        missed_any = False
        for objective in self._scheduler.settings.objectives:
            if (missed := entry.missed(objective)) is not None:
                (second.missed_by_objective if missed else second.met_by_objective)[objective] += 1
                missed_any |= missed
        second.missed += missed_any
        if entry.outcome is Outcome.COMPLETED:
            second.latencies_s.append(entry.latency_s)

    def second_at(self, now: float) -> Second:
        """The second that is being counted. Time does not go back, so an earlier `now` gets the newest."""
        if not self._seconds or self._seconds[-1].start_s < math.floor(now):
            self._seconds.append(Second(math.floor(now)))
        return self._seconds[-1]

    def since(self, start_s: float) -> Iterator[Second]:
        """Newest first. Idle seconds are left out."""
        return takewhile(lambda second: second.start_s >= start_s, reversed(self._seconds))

    def verdicts(self, objective: Objective, start_s: float) -> tuple[int, int]:
        """How many of the requests that ended since then met it, and how many missed it."""
        seconds = list(self.since(start_s))
        return (
            sum(second.met_by_objective.get(objective, 0) for second in seconds),
            sum(second.missed_by_objective.get(objective, 0) for second in seconds),
        )

    def attainment(self, objective: Objective, span_s: float, now: float) -> Attainment:
        """Ended requests alone would hide starvation: under SJF the late ones are still queued."""

        def count_late(requests: list[Request]) -> int:
            return sum(
                now - each.arrived_s > objective.allowance_s(each.audio_s)
                and objective.match.covers(each.traits, each.audio_s)
                for each in requests
            )

        # The newest are all counted, since a few commands may wait among thousands of files.
        requests, half = list(self.open), MOST_SCANNED // 2
        late_open = count_late(requests[-half:])
        if older := requests[:-half]:
            sample = older[:: math.ceil(len(older) / half)]
            late_open += round(count_late(sample) * len(older) / len(sample))
        return Attainment(objective, *self.verdicts(objective, now - span_s), late_open)
