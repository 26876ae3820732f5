"""Service level objectives (SLOs): which requests each one covers, and whether it holds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from controller.core.request import Attributes, Outcome, Request, Task


@dataclass(frozen=True, slots=True)
class Match:
    """Selects requests. Both audio bounds are inclusive, and None matches anything."""

    min_audio_s: float = 0.0
    max_audio_s: float = math.inf
    request_class: str | None = None
    tenant: str | None = None
    language: str | None = None
    task: Task | None = None
    model: str | None = None  # the one that was asked for, whichever serves

    def covers(self, attributes: Attributes, audio_s: float) -> bool:
        return (
            self.min_audio_s <= audio_s <= self.max_audio_s
            and self.request_class in (None, attributes.request_class)
            and self.tenant in (None, attributes.tenant)
            and self.language in (None, attributes.language)
            and self.task in (None, attributes.task)
            and self.model in (None, attributes.model)
        )


@dataclass(frozen=True, slots=True)
class Objective:
    """`percentile` per cent of the matching requests end within their allowance."""

    name: str
    percentile: float
    within_s: float
    per_audio_second_s: float = 0.0
    match: Match = Match()
    max_wait_s: float | None = None  # in place of the policy's

    def covers(self, request: Request) -> bool:
        return not request.is_job and self.match.covers(request.attributes, request.audio_s)

    def allowance_s(self, audio_s: float) -> float:
        return self.within_s + self.per_audio_second_s * audio_s

    def missed_by(self, request: Request) -> bool | None:
        """Whether a request that has ended is a miss. None if it does not count.

        One that was refused unread misses every objective that it may have matched. Otherwise an objective
        for short clips would look best just when they are all being turned away.
        """
        attributes, audio_s = request.attributes, request.audio_s
        if math.isnan(audio_s):
            language, model = attributes.language or self.match.language, attributes.model or self.match.model
            attributes = replace(attributes, language=language, model=model or "")
            audio_s = self.match.min_audio_s
        is_excused = request.outcome is Outcome.INVALID or request.over_quota or request.is_job
        if is_excused or not self.match.covers(attributes, audio_s):
            return None
        if request.latency_s > self.allowance_s(audio_s):
            return True
        return None if request.outcome is Outcome.CANCELLED else request.outcome is not Outcome.COMPLETED

    @property
    def allowed_miss_share(self) -> float:
        return 1 - self.percentile / 100

    def attainment(self, requests: Iterable[Request]) -> "Attainment":
        verdicts = [self.missed_by(request) for request in requests]
        return Attainment(self, met=verdicts.count(False), missed=verdicts.count(True))


@dataclass(frozen=True, slots=True)
class Attainment:
    """How an objective fared. Every report of whether one holds comes from here."""

    objective: Objective
    met: int
    missed: int

    @property
    def requests(self) -> int:
        return self.met + self.missed

    @property
    def on_time(self) -> float | None:
        """A share, or None if no request counted."""
        return self.met / self.requests if self.requests else None

    @property
    def holds(self) -> bool:
        return self.missed <= self.objective.allowed_miss_share * self.requests + 1e-9  # 1 − 0.9 is not 0.1


# For a policy that states none.
BUILT_IN_OBJECTIVES = (
    Objective("commands", percentile=95, within_s=2.0, match=Match(max_audio_s=5.0)),
    Objective("live", percentile=95, within_s=2.0, match=Match(request_class="live")),
    Objective("everything", percentile=99, within_s=10.0, per_audio_second_s=0.05),
)
