"""The ways in which a request can end."""

from enum import StrEnum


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
