"""The last ten minutes of traffic, second by second, at O(1) an event. It is told the time."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from controller.control.loop import ControlLoop
from controller.control.regimes import Regime
from controller.core.request import Outcome, Request
from controller.core.scheduler import Scheduler
from controller.core.slo import Attainment, Objective

KEPT_S = 600
MOST_SCANNED = 1000  # open requests, so that a look at a full queue does not hold up the event loop
_REGIMES_KEPT = 100

Json = dict[str, object]
Endings = Counter[tuple[str, Outcome]]  # by tenant and outcome


@dataclass(slots=True)
class Second:
    start_s: int
    arrivals: int = 0
    missed: int = 0  # requests, however many objectives each one missed
    uncovered: int = 0  # completed, and judged by no objective
    errors: Counter[tuple[str, Outcome]] = field(default_factory=Counter)  # by code and outcome
    bypassed: int = 0  # calls that succeeded outside the queue, such as a job's upload
    asked: int = 0  # ended requests that asked for this model, wherever they went
    overflowed: int = 0
    ended: Endings = field(default_factory=Endings)
    # Keyed by the whole objective, so that one which a reload has changed starts afresh.
    met_by_objective: Counter[Objective] = field(default_factory=Counter)
    missed_by_objective: Counter[Objective] = field(default_factory=Counter)
    latencies_s: list[float] = field(default_factory=list)  # emptied once it has been summed up


class Traffic:
    def __init__(self, scheduler: Scheduler) -> None:
        self.open: dict[Request, str] = {}  # with each one's tenant
        self._scheduler = scheduler
        self._seconds: deque[Second] = deque(maxlen=KEPT_S + 1)

    def arrived(self, request: Request, now: float) -> None:
        self.open[request] = request.attributes.tenant
        self.second_at(now).arrivals += 1

    def ended(self, request: Request) -> None:
        assert request.outcome is not None
        self.open.pop(request, None)
        second = self.second_at(request.ended_s)
        second.ended[request.attributes.tenant, request.outcome] += 1
        missed_any = is_covered = False
        for objective in self._scheduler.settings.objectives:
            if (missed := objective.missed_by(request)) is not None:
                (second.missed_by_objective if missed else second.met_by_objective)[objective] += 1
                missed_any, is_covered = missed_any or missed, True
        second.missed += missed_any
        if request.outcome is Outcome.COMPLETED:
            second.uncovered += not is_covered
            second.latencies_s.append(request.latency_s)

    def was_asked(self, now: float, *, overflowed: bool) -> None:
        second = self.second_at(now)
        second.asked += 1
        second.overflowed += overflowed

    def overflowed_share(self, start_s: float) -> float | None:
        """None if no request asked for this model."""
        seconds = list(self.since(start_s))
        asked = sum(second.asked for second in seconds)
        return sum(second.overflowed for second in seconds) / asked if asked else None

    def failed(self, code: str, outcome: Outcome, now: float) -> None:
        self.second_at(now).errors[code, outcome] += 1

    def uncovered(self, start_s: float) -> int:
        """The requests that no objective covers: those that have completed since then, and the open ones."""
        objectives = self._scheduler.settings.objectives
        still_open = self._count_open(lambda it: not any(each.covers(it) for each in objectives))
        return still_open + sum(second.uncovered for second in self.since(start_s))

    def second_at(self, now: float) -> Second:
        """The second that is being counted. Time does not go back, so an earlier `now` gets the newest."""
        if not self._seconds or self._seconds[-1].start_s < math.floor(now):
            self._seconds.append(Second(math.floor(now)))
        return self._seconds[-1]

    def since(self, start_s: float) -> Iterator[Second]:
        """Newest first. Idle seconds are left out."""
        return takewhile(lambda second: second.start_s >= start_s, reversed(self._seconds))

    def attainment(self, objective: Objective, start_s: float, late_open: int = 0) -> Attainment:
        """Ended requests alone would hide starvation: under SJF the late ones are still queued."""
        seconds = list(self.since(start_s))
        met = sum(second.met_by_objective.get(objective, 0) for second in seconds)
        missed = sum(second.missed_by_objective.get(objective, 0) for second in seconds)
        return Attainment(objective, met, missed + late_open)

    def late_open(self, objective: Objective, now: float) -> int:
        """The requests that have not ended, and are misses whatever happens next."""
        return self._count_open(
            lambda each: now - each.arrived_s > objective.allowance_s(each.audio_s) and objective.covers(each)
        )

    def _count_open(self, is_counted: Callable[[Request], bool]) -> int:
        # The newest are all counted, since a few commands may wait among thousands of files.
        requests, half = list(self.open), MOST_SCANNED // 2
        count = sum(map(is_counted, requests[-half:]))
        if older := requests[:-half]:
            sample = older[:: math.ceil(len(older) / half)]
            count += round(sum(map(is_counted, sample)) * len(older) / len(sample))
        return count


def count_of(ended: Endings, outcome: Outcome) -> int:
    return sum(count for (_, its_outcome), count in ended.items() if its_outcome is outcome)


def unix_time(at_s: float) -> float:
    """A monotonic time on the reader's clock."""
    return round(time.time() - time.monotonic() + at_s, 3)


def load_of(scheduler: Scheduler, now: float) -> float | None:
    """With no replica up there is no capacity to compare the work with."""
    return round(scheduler.demand.present_load(now), 3) if scheduler.pool.capacity_per_s else None


@dataclass(slots=True)
class _Span:
    regime: Regime
    cause: str | None  # None: the first
    ended_s: float = math.inf

    def as_json(self, now: float) -> Json:
        return {
            "time": unix_time(self.regime.started_s),
            "cause": self.cause,
            "arrival_rate_per_s": self.regime.rate_per_s(min(now, self.ended_s)),
            "mean_audio_s": self.regime.mean_audio_s,
        }


class Timeline:
    """What the status page draws: a row for each busy second, the regimes, and the switches."""

    def __init__(self, scheduler: Scheduler, loop: ControlLoop, traffic: Traffic) -> None:
        self._scheduler = scheduler
        self._loop = loop
        self._traffic = traffic
        self._rows: deque[tuple[int, Json]] = deque(maxlen=KEPT_S)
        self._regimes = deque([_Span(loop.observer.regimes.current, None)], maxlen=_REGIMES_KEPT)

    def follow_regime(self) -> None:
        """Call after each arrival, since any of them can end a regime."""
        regimes, last = self._loop.observer.regimes, self._regimes[-1]
        if (current := regimes.current) is last.regime:
            return
        if regimes.previous is last.regime:
            # A regime is dated back from when it was noticed, so the old one counted its first arrivals.
            arrivals, audio_s = last.regime.arrivals - current.arrivals, last.regime.audio_s - current.audio_s
            last.regime = replace(last.regime, arrivals=max(0, arrivals), audio_s=max(0.0, audio_s))
        last.ended_s = current.started_s
        self._regimes.append(_Span(current, regimes.last_edge.words if regimes.last_edge else None))

    def sample(self, now: float) -> None:
        """Write a row for each second that has ended since the last call."""
        unwritten = list(self._traffic.since(self._rows[-1][0] + 1 if self._rows else -math.inf))
        for second in reversed(unwritten):
            if second.start_s + 1 <= now:
                self._rows.append((second.start_s, self._row(second, now)))
                second.latencies_s.clear()

    def as_json(self, span_s: float, now: float) -> Json:
        """`span_s` limits only the seconds. The rest is short, and a regime's figures go on changing."""
        start_s, switches = now - min(span_s, KEPT_S), self._loop.last_switches
        return {
            "seconds": [{"time": unix_time(at_s), **row} for at_s, row in self._rows if at_s >= start_s],
            "regimes": [span.as_json(now) for span in self._regimes if span.ended_s > now - KEPT_S],
            "switches": [
                {"number": number, **switch.as_json(unix_time(switch.at_s))}
                for number, switch in enumerate(switches, 1 + self._loop.switches.total() - len(switches))
                if switch.at_s > now - KEPT_S
            ],
        }

    def _row(self, second: Second, now: float) -> Json:
        scheduler, latencies_s = self._scheduler, sorted(second.latencies_s)
        return {
            "arrivals": second.arrivals,
            "completed": count_of(second.ended, Outcome.COMPLETED),
            "missed": second.missed,
            "p50_s": _percentile(latencies_s, 50),
            "p95_s": _percentile(latencies_s, 95),
            "queued_requests": len(scheduler.queue),
            "backlog_s": round(scheduler.backlog_s, 3),
            "in_flight": sum(len(replica.running) for replica in scheduler.replicas),
            "in_flight_limit": sum(replica.limit for replica in scheduler.replicas if replica.up),
            "load": load_of(scheduler, now),
            "order": scheduler.order,
        }


def _percentile(ascending: list[float], percentile: float) -> float | None:
    return round(ascending[math.ceil(percentile / 100 * len(ascending)) - 1], 3) if ascending else None
