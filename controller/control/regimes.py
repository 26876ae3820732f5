"""Cuts time into regimes where the arrival rate or the mix of durations changes.

Four CUSUM tests (Page, 1954) run on every arrival: has the rate, or the typical duration, doubled or
halved? Each adds up the log-likelihood ratio of that change against the regime so far, never falling
below zero. One that passes the threshold ends the regime, and the next is dated from the moment at
which its sum last left zero. The time between false alarms grows as e^threshold, and the delay in
seeing a real change only in proportion.
"""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    """Why the order was reconsidered."""

    RATE_ROSE = "rate_rose"
    RATE_FELL = "rate_fell"
    CLIPS_LONGER = "clips_longer"
    CLIPS_SHORTER = "clips_shorter"
    BACKLOG = "backlog"
    OBJECTIVE_AT_RISK = "objective_at_risk"
    POLICY = "policy"


class Trigger(NamedTuple):
    cause: Cause
    words: str


_THRESHOLD = 9.0
_LOG_2 = math.log(2)
_MOST_SIGMAS = 3.0  # so that one long file is not a regime
_FINDINGS = (
    Trigger(Cause.RATE_ROSE, "arrival rate rose"),
    Trigger(Cause.RATE_FELL, "arrival rate fell"),
    Trigger(Cause.CLIPS_LONGER, "clips got longer"),
    Trigger(Cause.CLIPS_SHORTER, "clips got shorter"),
)


@dataclass(slots=True)
class Regime:
    """The arrivals since `started_s`."""

    started_s: float
    arrivals: int = 0
    audio_s: float = 0.0
    log_sum: float = 0.0
    log_square_sum: float = 0.0

    def add(self, audio_s: float, log_audio: float) -> None:
        self.arrivals += 1
        self.audio_s += audio_s
        self.log_sum += log_audio
        self.log_square_sum += log_audio * log_audio

    def rate_per_s(self, now: float) -> float:
        return self.arrivals / max(now - self.started_s, 1e-3)

    @property
    def mean_audio_s(self) -> float:
        return self.audio_s / max(1, self.arrivals)


@dataclass(slots=True)
class _Test:
    finding: Trigger
    evidence: float = 0.0
    suspect: Regime = field(default_factory=lambda: Regime(0.0))  # the arrivals that the evidence is from


class Regimes:
    def __init__(self, sensitivity: float, now: float) -> None:
        self.current = Regime(now)
        self.previous: Regime | None = None
        self.edges = 0
        self.last_edge: Trigger | None = None
        self.sensitivity = sensitivity
        self._tests = [_Test(finding) for finding in _FINDINGS]
        self._last_arrival_s = now

    def arrived(self, audio_s: float, now: float) -> None:
        log_audio = math.log(max(audio_s, 0.01))
        ratios = (*self._rate_ratios(now), *self._duration_ratios(log_audio))
        self.current.add(audio_s, log_audio)
        for test, ratio in zip(self._tests, ratios, strict=True):
            if not test.evidence and ratio > 0:
                test.suspect = Regime(self._last_arrival_s)
            test.evidence = max(0.0, test.evidence + ratio)
            if test.evidence:
                test.suspect.add(audio_s, log_audio)
            if test.evidence > _THRESHOLD / self.sensitivity:
                self._begin(test)
                break
        self._last_arrival_s = now

    def _rate_ratios(self, now: float) -> tuple[float, float]:
        """For exponential gaps. A young regime's rate is uncertain, and gets the benefit of the doubt."""
        arrivals, doubt = self.current.arrivals, math.sqrt(self.current.arrivals + 1)
        gap_share = (now - self._last_arrival_s) / max(self._last_arrival_s - self.current.started_s, 1e-3)
        return _LOG_2 - (arrivals + doubt) * gap_share, max(0.0, arrivals - doubt) * gap_share / 2 - _LOG_2

    def _duration_ratios(self, log_audio: float) -> tuple[float, float]:
        """For log-normal durations. A young regime's spread gets the benefit of the doubt, too."""
        regime = self.current
        if not regime.arrivals:
            return 0.0, 0.0
        mean = regime.log_sum / regime.arrivals
        # Never under half the change that is sought, or among like clips every small one would be a regime.
        variance = max((_LOG_2 / 2) ** 2, regime.log_square_sum / regime.arrivals - mean * mean)
        spread = math.sqrt(variance) * (1 + 1 / math.sqrt(regime.arrivals))
        sigmas = max(-_MOST_SIGMAS, min(_MOST_SIGMAS, (log_audio - mean) / spread))
        shift = _LOG_2 / spread
        return shift * (sigmas - shift / 2), shift * (-sigmas - shift / 2)

    def _begin(self, test: _Test) -> None:
        self.previous, self.current = self.current, test.suspect
        self.edges += 1
        self.last_edge = test.finding
        for each in self._tests:
            each.evidence = 0.0
