"""The one record of a request, from its first byte to its reply, and its time by stage.

Stages overlap: a long file is decoded, and its text sent, while its windows wait and run. The rule is:

1. While a window is in flight, it is inference. While windows wait and none is in flight, it is queueing.
2. Otherwise it is the latest stage of those under way (`during`).
3. Otherwise it is the stage that the request last entered (`enter`).

Time is booked between consecutive readings of one clock, so the stages sum to the total and none is a
remainder.
"""

import math
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from typing import Protocol

from controller.core.request import Outcome, Request
from controller.core.slo import Objective
from controller.service.errors import QUOTA_EXCEEDED


class Stage(StrEnum):
    CAPTURE = "capture"  # the upload, or the speaking of an utterance
    ENDPOINTING = "endpointing"  # live only: from the end of speech until that is noticed
    PREPROCESSING_QUEUE = "preprocessing_queue"  # waiting for a decode thread
    PREPROCESSING = "preprocessing"
    QUEUEING = "queueing"
    INFERENCE = "inference"
    POSTPROCESSING = "postprocessing"
    SENDING = "sending"


_PLACES = {stage: place for place, stage in enumerate(Stage)}
_NO_TIME = dict.fromkeys(Stage, 0.0)
_MAX_SPELLS = 128  # a long recording goes back and forth between stages for hours
_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


class Decoding(Protocol):
    """Running totals of a window reader."""

    waited_s: float
    worked_s: float


class StageClock:
    """It starts in capture. `seconds` and `booked_s` are as of the last call."""

    def __init__(self, started_s: float | None = None, *, now: Callable[[], float] | None = None) -> None:
        now = now or time.monotonic
        self.started_s = self.booked_s = now() if started_s is None else started_s
        self.seconds = _NO_TIME.copy()
        self.spells: list[tuple[Stage, float, float]] = []  # each stay in a stage, with its start and end
        self._now = now
        self._entered = Stage.CAPTURE
        self._under_way: list[Stage] = []
        self._of_windows: Stage | None = None

    @property
    def total_s(self) -> float:
        return self.booked_s - self.started_s

    @property
    def captured_s(self) -> float:
        """When capture ended. Objectives count latency from here."""
        return self.started_s + self.seconds[Stage.CAPTURE]

    def enter(self, stage: Stage, at_s: float | None = None) -> None:
        """Move on to a stage. `at_s` may date that in the past."""
        self.book(at_s)
        self._entered = stage

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        """For work that may overlap the request's other work."""
        self.book()
        self._under_way.append(stage)
        try:
            yield
        finally:
            self.book()
            self._under_way.remove(stage)

    def follow_windows(self, stage: Stage | None) -> None:
        """Say what its windows are doing: inference, queueing, or nothing."""
        self.book()
        self._of_windows = stage

    @contextmanager
    def decoding(self, reader: Decoding) -> Iterator[None]:
        """One step of preprocessing. Its time is divided as the reader's was, between waiting and working."""
        waited_s, worked_s = reader.waited_s, reader.worked_s
        with self.during(Stage.PREPROCESSING):
            before_s = self.seconds[Stage.PREPROCESSING]
            try:
                yield
            finally:
                if (waited_s := reader.waited_s - waited_s) > 0:
                    self.book()
                    share = waited_s / (waited_s + reader.worked_s - worked_s)
                    moved_s = share * (self.seconds[Stage.PREPROCESSING] - before_s)
                    self.seconds[Stage.PREPROCESSING] -= moved_s
                    self.seconds[Stage.PREPROCESSING_QUEUE] += moved_s

    def book(self, at_s: float | None = None) -> None:
        """Bring the stages up to now."""
        at_s = max(self._now() if at_s is None else at_s, self.booked_s)
        stage = self._of_windows or max(self._under_way, key=_PLACES.__getitem__, default=self._entered)
        self.seconds[stage] += at_s - self.booked_s
        if self.spells and (last := self.spells[-1])[0] is stage and last[2] == self.booked_s:
            self.spells[-1] = stage, last[1], at_s
        elif len(self.spells) < _MAX_SPELLS:
            self.spells.append((stage, self.booked_s, at_s))
        self.booked_s = at_s

    def server_timing(self) -> str:
        """The stages up to now, as the value of that header. What has headers is never live."""
        self.book()
        timings: dict[str, float] = dict([*self.seconds.items(), ("total", self.total_s)])
        del timings[Stage.ENDPOINTING]
        return ", ".join([f"{name};dur={1000 * seconds:.3f}" for name, seconds in timings.items()])


class Frontend(StrEnum):
    HTTP = "http"
    GRPC = "grpc"
    WEBSOCKET = "websocket"


def request_id(offered: str = "") -> str:
    """The client's own id if it is harmless in a header and a log, or else a new one."""
    return offered if _SANE_ID.fullmatch(offered) else f"req_{random.getrandbits(96):024x}"


def trace_headers_in(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """The caller's W3C trace context."""
    if "traceparent" not in headers:
        return ()
    return tuple((name, headers[name][:512]) for name in ("traceparent", "tracestate") if name in headers)


@dataclass(slots=True, eq=False)
class RequestRecord(Request):
    """Its frontend opens it, says what became of it, and ends it with `Models.end`.

    It never holds a transcript, a prompt, a file name or a key.
    """

    arrived_s: float = math.nan  # the end of its capture
    audio_s: float = math.nan
    _: KW_ONLY
    frontend: Frontend
    route: str
    id: str = field(default_factory=request_id)
    stages: StageClock = field(default_factory=StageClock)
    trace_headers: tuple[tuple[str, str], ...] = ()
    may_overflow: bool = True

    model: str | None = None  # that serves it, by the name that clients see; None until one is chosen
    prepare_s: float = math.nan  # until its first window was ready
    calls: int = 0  # windows queued
    retries: int = 0  # times that one was sent again after a fault
    replicas: tuple[str, ...] = ()  # the addresses to which they were sent
    served_windows: int = 0
    served_audio_s: float = 0.0
    output_tokens: int = 0
    short_passes: int = 0  # served windows that a short encoder pass was enough for
    redone_passes: int = 0  # those that then had the full one

    status: int | str | None = None  # HTTP's number, or gRPC's name
    code: str | None = None  # of its error. It becomes a label, so it is one of our own words.
    param: str | None = None
    cause: str | None = None  # only of the server's faults: a message about a client's may quote it
    objectives: tuple[Objective, ...] = ()  # those in force when it ended

    @property
    def missed(self) -> list[str]:
        return [each.name for each in self.objectives if each.missed_by(self)]

    @property
    def overflowed_from(self) -> str | None:
        asked = self.attributes.model
        return asked if asked and self.model not in (None, asked) else None

    def ask_for(self, name: str, public_name: str) -> None:
        self.attributes, self.model = replace(self.attributes, model=name), public_name

    def uploaded(self) -> None:
        self.stages.enter(Stage.PREPROCESSING)

    def close(self) -> None:
        """With no word of its outcome, its client has hung up."""
        self.stages.book()
        self.arrived_s, self.ended_s = self.stages.captured_s, self.stages.booked_s
        self.outcome = self.outcome or Outcome.CANCELLED
        self.over_quota = self.code == QUOTA_EXCEEDED
