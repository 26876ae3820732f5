"""The account of one request. Its door opens it, fills it in, and hands it to the ledger."""

import random
import re
from dataclasses import dataclass, field, replace
from enum import StrEnum

from controller.core.jobs import Request
from controller.core.objectives import Objective
from controller.core.outcome import Outcome
from controller.core.traits import Traits
from controller.service.accounts.stages import Stage, StageClock
from controller.service.dispatch.ticket import Ticket
from controller.service.entrance.quotas import QUOTA_EXCEEDED

_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


class Door(StrEnum):
    HTTP = "http"
    GRPC = "grpc"
    WEBSOCKET = "websocket"


def request_id(offered: str = "") -> str:
    """The client's own id if it is harmless in a header and a log, or else a new one."""
    return offered if _SANE_ID.fullmatch(offered) else f"req_{random.getrandbits(96):024x}"


@dataclass(slots=True)
class Entry:
    """It never holds a transcript, a prompt, a file name or a key."""

    door: Door
    route: str
    id: str = field(default_factory=request_id)
    stages: StageClock = field(default_factory=StageClock)
    traits: Traits = field(default_factory=Traits)  # as far as they are known
    audio_s: float | None = None  # None if it ended before its audio was looked at
    calls: int = 0  # windows queued
    outcome: Outcome = Outcome.CANCELLED  # until something else becomes of it
    status: int | str | None = None  # HTTP's number, or gRPC's name
    code: str | None = None  # of its error. It becomes a label, so it is one of our own words.
    param: str | None = None
    cause: str | None = None  # only of the server's faults: a message about a client's may quote it
    ticket: Ticket | None = None  # once it is admitted

    @property
    def request(self) -> Request | None:
        return self.ticket.request if self.ticket else None

    @property
    def retries(self) -> int:
        return self.ticket.retries if self.ticket else 0

    @property
    def latency_s(self) -> float:
        return self.stages.booked_s - self.stages.captured_s

    def uploaded(self) -> None:
        self.stages.enter(Stage.PREPROCESSING)

    def follow(self, ticket: Ticket) -> None:
        """Take queueing, inference, and the final length and language from its ticket."""
        self.ticket = ticket
        self.stages.follow(ticket)

    def close(self) -> None:
        self.stages.book()
        if request := self.request:
            self.traits, self.audio_s = request.traits, request.audio_s

    def missed(self, objective: Objective) -> bool | None:
        """Whether it missed the objective, or None if it does not count toward it.

        One that was refused unread misses every objective that it may have matched. Otherwise an objective
        for short clips would look best just when they are all being turned away. A quota is there to protect
        the objectives, so a tenant that runs into its own must not be able to break them.
        """
        if self.code == QUOTA_EXCEEDED:
            return None
        traits, audio_s = self.traits, self.audio_s
        if audio_s is None:
            traits = replace(traits, language=traits.language or objective.match.language)
            audio_s = objective.match.min_audio_s
        return objective.missed_by(
            Request(0.0, audio_s, traits, outcome=self.outcome, ended_s=self.latency_s)
        )
