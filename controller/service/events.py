"""The daemon's one stream of events. The log, metrics, status, trace, quotas and control loop all read it."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from controller.backends.backend import Backend, EncoderPass
from controller.core.request import Attributes
from controller.service.record import RequestRecord

log = logging.getLogger(__name__)


class Arrived(NamedTuple):
    """A request's first window is ready, so its length is known; or it was refused a place."""

    record: RequestRecord
    now: float


class Served(NamedTuple):
    """A replica has answered a window."""

    address: str
    audio_s: float
    tokens: int
    sent_s: float
    latency_s: float
    encoder_pass: EncoderPass
    model: str  # its name in the policy


class Returned(NamedTuple):
    """A window is no longer in flight, answered or not."""

    serial: int  # its request's
    attributes: Attributes
    audio_s: float
    address: str
    sent_s: float
    returned_s: float
    model: str  # as in a record


class Moved(NamedTuple):
    """A request has left this model's queue for another's, where it arrives again."""

    record: RequestRecord


class Ended(NamedTuple):
    """Exactly once for each request for a transcript, whether or not it arrived."""

    record: RequestRecord


class Bypassed(NamedTuple):
    """A call that was never meant for the queue has ended. It is logged, and not counted."""

    record: RequestRecord
    is_poll: bool = False


class NewWeights(NamedTuple):
    """They are about to go into service."""

    backend: Backend


class Draining(NamedTuple):
    """The daemon has begun to stop."""


Event = Arrived | Served | Returned | Moved | Ended | Bypassed | NewWeights | Draining
_Kind = TypeVar("_Kind", bound=Event)


class Events:
    def __init__(self) -> None:
        self.parent: Events | None = None  # a model's events are also the daemon's
        self._readers: defaultdict[type, list[Callable[[Any], object]]] = defaultdict(list)

    def subscribe(self, kind: type[_Kind], reader: Callable[[_Kind], object]) -> None:
        self._readers[kind].append(reader)

    def publish(self, event: Event) -> None:
        for reader in self._readers[type(event)]:
            try:
                reader(event)
            except Exception:  # the queue must go on, and the other readers are still owed the event
                log.exception("a reader of %s went wrong", type(event).__name__)
        if self.parent:
            self.parent.publish(event)
