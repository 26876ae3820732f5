"""How a call ends when it fails: as Triton itself would have ended it."""

import math
from collections.abc import Iterable

import grpc

from controller.backends.redaction import without_paths
from controller.backends.triton_relay import Status
from controller.core.outcome import Outcome
from controller.service.entrance.quotas import QUOTA_EXCEEDED
from controller.service.failure import RequestError

# Triton gives UNAVAILABLE for a full queue and for a wait that expired, so clients go by its words.
_STATUSES = {
    Outcome.INVALID: (grpc.StatusCode.INVALID_ARGUMENT, ""),
    Outcome.REJECTED: (grpc.StatusCode.UNAVAILABLE, "Exceeds maximum queue size. "),
    Outcome.SHED: (grpc.StatusCode.UNAVAILABLE, "Exceeds maximum queue size. "),
    Outcome.EXPIRED: (grpc.StatusCode.UNAVAILABLE, "Request timeout expired. "),
    Outcome.UNAVAILABLE: (grpc.StatusCode.UNAVAILABLE, ""),
    Outcome.CANCELLED: (grpc.StatusCode.CANCELLED, ""),
}
_BY_CODE = {
    "invalid_api_key": grpc.StatusCode.UNAUTHENTICATED,
    "permission_denied": grpc.StatusCode.PERMISSION_DENIED,
    "upload_stalled": grpc.StatusCode.DEADLINE_EXCEEDED,
    "deadline_exceeded": grpc.StatusCode.DEADLINE_EXCEEDED,
    "deadline_unreachable": grpc.StatusCode.DEADLINE_EXCEEDED,
    QUOTA_EXCEEDED: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


class CallError(Exception):
    def __init__(
        self, status: Status, trailers: tuple[tuple[str, str], ...] = (), reason: RequestError | None = None
    ) -> None:
        super().__init__(status.code.name)
        self.status = status
        self.trailers = trailers
        self.reason = reason


def from_triton(status: Status, reason: RequestError | None = None) -> CallError:
    return CallError(Status(status.code, fit_to_show(status.details)), reason=reason)


def fit_to_show(details: str) -> str:
    """Triton's words as they are, unless they may have a path or a traceback in them."""
    return without_paths(details) if "/" in details else details


def ended_by(error: RequestError, failures: Iterable[Status] = ()) -> CallError:
    """`failures` are Triton's. One stands for the call only if it is what ended it, and was not retried."""
    if error.outcome in (Outcome.INVALID, Outcome.FAILED) and error.code is None:
        for failure in failures:
            if failure.code is not grpc.StatusCode.UNAVAILABLE:
                return from_triton(failure, error)
    code, opening = _STATUSES.get(error.outcome, (grpc.StatusCode.INTERNAL, ""))
    if error.code in _BY_CODE:
        code, opening = _BY_CODE[error.code], ""
    pushback_ms = None if error.retry_after_s is None else math.ceil(1000 * error.retry_after_s)
    trailers = () if pushback_ms is None else (("grpc-retry-pushback-ms", str(pushback_ms)),)
    return CallError(Status(code, f"{opening}{error}"), trailers, error)


def not_allowed(what: str, key: str) -> CallError:
    details = f"shortcue does not pass on {what} unless its policy sets grpc.{key}."
    return ended_by(RequestError(Outcome.INVALID, details, code="permission_denied"))
