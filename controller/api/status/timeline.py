"""The last minutes as a page draws them: a row for each busy second, the regimes, and the switches."""

import math
import time
from collections import deque
from dataclasses import dataclass, replace

from controller.api.status.traffic import KEPT_S, Second, Traffic
from controller.control.loop import Decision
from controller.control.regimes import Regime
from controller.core.outcome import Outcome
from controller.core.scheduler import Scheduler
from controller.service.learning.steering import Steering

Json = dict[str, object]

_REGIMES_KEPT = 100
_SWITCHES_KEPT = 50


def unix_time(at_s: float) -> float:
    """A monotonic time on the reader's clock."""
    return round(time.time() - time.monotonic() + at_s, 3)


def load_of(scheduler: Scheduler, now: float) -> float | None:
    """With no replica up there is no capacity to compare the work with."""
    return round(scheduler.load(now), 3) if scheduler.capacity_per_s else None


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
    def __init__(self, scheduler: Scheduler, steering: Steering, traffic: Traffic) -> None:
        self._scheduler = scheduler
        self._steering = steering
        self._traffic = traffic
        # Kept here, since decisions to hold crowd them out of the control loop's own list.
        self._switches: deque[tuple[int, Decision]] = deque(maxlen=_SWITCHES_KEPT)
        self._rows: deque[tuple[int, Json]] = deque(maxlen=KEPT_S)
        self._regimes = deque([_Span(steering.loop.observer.regimes.current, None)], maxlen=_REGIMES_KEPT)

    @property
    def last_switch(self) -> Decision | None:
        return self._switches[-1][1] if self._switches else None

    def follow_regime(self) -> None:
        """Call after each arrival, since any of them can end a regime."""
        regimes, last = self._steering.loop.observer.regimes, self._regimes[-1]
        if (current := regimes.current) is last.regime:
            return
        if regimes.previous is last.regime:
            # A regime is dated back from when it was noticed, so the old one counted its first arrivals.
            arrivals, audio_s = last.regime.arrivals - current.arrivals, last.regime.audio_s - current.audio_s
            last.regime = replace(last.regime, arrivals=max(0, arrivals), audio_s=max(0.0, audio_s))
        last.ended_s = current.started_s
        self._regimes.append(_Span(current, regimes.last_change or None))

    def follow_switches(self) -> None:
        known_s = self.last_switch.at_s if self.last_switch else -math.inf
        for decision in self._steering.loop.decisions:
            if decision.at_s > known_s and decision.after is not decision.before:
                self._switches.append((self._switches[-1][0] + 1 if self._switches else 1, decision))

    def sample(self, now: float) -> None:
        """Write a row for each second that has ended since the last call."""
        unwritten = list(self._traffic.since(self._rows[-1][0] + 1 if self._rows else -math.inf))
        for second in reversed(unwritten):
            if second.start_s + 1 <= now:
                self._rows.append((second.start_s, self._row(second, now)))
                second.latencies_s.clear()
        self.follow_switches()

    def as_json(self, span_s: float, now: float) -> Json:
        """`span_s` limits only the seconds. The rest is short, and a regime's figures go on changing."""
        start_s = now - min(span_s, KEPT_S)
        return {
            "seconds": [{"time": unix_time(at_s), **row} for at_s, row in self._rows if at_s >= start_s],
            "regimes": [span.as_json(now) for span in self._regimes if span.ended_s > now - KEPT_S],
            "switches": [
                {"number": number, **switch.as_json(unix_time(switch.at_s))}
                for number, switch in self._switches
                if switch.at_s > now - KEPT_S
            ],
        }

    def _row(self, second: Second, now: float) -> Json:
        scheduler, latencies_s = self._scheduler, sorted(second.latencies_s)
        return {
            "arrivals": second.arrivals,
            "completed": second.outcomes[Outcome.COMPLETED],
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
