"""A request and its windows, as the core sees them, and the ways in which it can end."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

WINDOW_AUDIO_S = 30.0
_LEAST_TOKENS = 1e-3
_SLACK_TO_WAIT = 4.0  # the time that a request must have left, over the time that the backlog would take


class Outcome(StrEnum):
    """A request ends exactly once, with one of these. It sets the status, metric label and log line."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"  # its client hung up
    INVALID = "invalid"  # the client's fault, such as audio that cannot be decoded
    REJECTED = "rejected"  # the queue was full
    SHED = "shed"  # put out of a full queue to make room
    EXPIRED = "expired"  # its next window waited `max_wait`
    UNAVAILABLE = "unavailable"  # no backend is up, or the daemon is stopping
    FAILED = "failed"  # the backend or the daemon went wrong


REFUSALS = (Outcome.REJECTED, Outcome.SHED, Outcome.EXPIRED, Outcome.UNAVAILABLE)


class Task(StrEnum):
    TRANSCRIBE = "transcribe"
    TRANSLATE = "translate"


@dataclass(frozen=True, slots=True)
class Attributes:
    """Everything but its length that objectives match on and that costs depend on."""

    task: Task = Task.TRANSCRIBE
    language: str | None = None  # a Whisper code; None until it is detected
    tenant: str = "default"
    request_class: str = "default"
    model: str = ""  # that was asked for, even if it overflows; empty if the policy lists none


class Deadline(NamedTuple):
    at_s: float
    tight: bool  # it comes from one of the tightest objectives that have traffic
    allowed_miss_share: float = 0.0  # of its objective
    window_allowance_s: float = math.inf  # the same, by which tightness is judged


@dataclass(slots=True, eq=False)
class Request:
    """What one client sent. It hands out its windows as they are decoded."""

    arrived_s: float
    audio_s: float  # provisional until decoding ends, and NaN until the audio is looked at
    attributes: Attributes = field(default_factory=Attributes)
    client_deadline_s: float = math.inf  # past this its client no longer wants the answer
    due_s: float | None = None  # only a stored job has one. It matches no objective, and never expires.
    best_effort: bool = False  # it is at another model, and takes only what that can spare

    spent_s: float = 0.0  # of its allowance when it was admitted, such as a live utterance's hangover
    serial: int = 0  # order of arrival, which breaks every tie
    max_wait_s: float = math.inf  # for room in the queue, and then for each of its windows' turns
    within_s: float = math.inf  # of the tightest objective that it matches, or else `max_wait_s`
    is_background: bool = False  # that is longer than the policy's `max_wait`, so it may wait in a crowd
    ready: deque[Window] = field(default_factory=deque)
    dispatched_audio_s: float = 0.0
    skipped_audio_s: float = 0.0  # passed over as silence; below 0 when several channels cover one time
    tokens: float = 0.0  # its size: those predicted for the audio not yet dispatched
    windows_left: int = 0
    sized_audio_s: float = 0.0  # what those two were worked out from
    deadlines: tuple[Deadline, ...] | None = None  # earliest first; None until it first queues
    met_standing_queue: bool = False  # see orders/deadline.py
    outcome: Outcome | None = None
    ended_s: float = math.inf
    over_quota: bool = False  # quotas protect the objectives, so running into one does not count against them

    @property
    def is_job(self) -> bool:
        return self.due_s is not None

    @property
    def latency_s(self) -> float:
        return self.ended_s - self.arrived_s

    @property
    def is_tight(self) -> bool:
        return any(deadline.tight for deadline in self.deadlines or ())

    @property
    def window_tokens(self) -> float:
        return self.tokens / self.windows_left

    @property
    def remaining_audio_s(self) -> float:
        # A provisional length can be too short, and audio that is sent again is not in it.
        unsent_s = self.audio_s - self.skipped_audio_s - self.dispatched_audio_s
        return max(unsent_s, self.ready[0].audio_s if self.ready else 0.0)

    def next_deadline(self, now: float) -> Deadline | None:
        for deadline in self.deadlines or ():
            if now < deadline.at_s:
                return deadline
        return None

    def size_at(self, kappa: float) -> None:
        audio_s = self.sized_audio_s = self.remaining_audio_s
        self.tokens = max(_LEAST_TOKENS, audio_s * kappa)
        self.windows_left = math.ceil(audio_s / WINDOW_AUDIO_S) or 1

    def can_wait(self, backlog_s: float, now: float) -> bool:
        """Whether it would be well on time even behind such a backlog."""
        due_s = self.deadlines[0].at_s if self.deadlines else self.arrived_s + self.max_wait_s
        return now + _SLACK_TO_WAIT * backlog_s < due_s


@dataclass(slots=True, eq=False)
class Window:
    """At most 30 s of a request: the unit that is dispatched."""

    request: Request
    audio_s: float
    payload: Any = None  # the driver's own; the core never looks inside
    again: bool = False  # its audio was sent before

    tokens: float = 0.0  # predicted, at dispatch
    replica: int = 0
