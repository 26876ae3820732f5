"""A gRPC request's record, its metadata, and how it fails: as Triton itself would have failed it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import grpc

from controller.api.exchange import fail
from controller.backends.backend import without_paths
from controller.backends.triton.channel import Headers, Status
from controller.core.request import Outcome, Request
from controller.policy.access import Right
from controller.service.access import KEY_HEADERS, Caller, allows_overflow
from controller.service.errors import QUOTA_EXCEEDED, RequestError
from controller.service.record import Frontend, RequestRecord, Stage, request_id, trace_headers_in
from controller.service.services import Services

INFERENCE = "/inference.GRPCInferenceService/"
INFER, STREAM_INFER = "ModelInfer", "ModelStreamInfer"
ERRORS_AS_STATUS = "triton_grpc_error"
_KEPT_BACK = frozenset({"user-agent", *KEY_HEADERS})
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


class CallError(RequestError):
    """An error with its gRPC status. With no `reason` of ours, it is Triton's refusal."""

    def __init__(self, status: Status, reason: RequestError | None = None) -> None:
        reason = reason or RequestError(Outcome.INVALID, status.details)
        super().__init__(reason.outcome, str(reason), retry_after_s=reason.retry_after_s, code=reason.code)
        self.status = status


class Call:
    """One request, alone or on a stream. It ends once, and then gives back all that is `held`."""

    def __init__(
        self, services: Services, context: Any, method: str, record: RequestRecord | None = None
    ) -> None:
        """One that came by REST already has a `record`, which is also ended there."""
        self.services = services
        self.context = context
        self.headers = {
            key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)
        }
        self.record = record or RequestRecord(
            frontend=Frontend.GRPC,
            route=method,
            id=request_id(self.headers.get("x-request-id", "")),
            status=grpc.StatusCode.CANCELLED.name,
            trace_headers=trace_headers_in(self.headers),
        )
        self.held = ExitStack()
        self.is_for_whisper = self._is_inference = method in (INFER, STREAM_INFER)  # until its model is known
        self._has_ended = False

    def identify(self, right: Right | None = Right.TRANSCRIBE) -> Caller:
        caller = self.services.authenticator.identify(self.headers, right)
        self.record.attributes = caller.attributes()
        self.record.may_overflow = allows_overflow(self.headers)
        return caller

    def skip_queue(self, audio_s: float) -> None:
        """Inference on another model still counts toward its tenant's quotas."""
        request = Request(0.0, audio_s, self.record.attributes)
        self.held.enter_context(self.services.intake.quotas.metering(request))
        self.record.stages.enter(Stage.INFERENCE)

    @contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise

    def end(self, error: BaseException | None = None) -> None:
        """Only Whisper's requests count in the metrics, the objectives and the trace. The rest are logged."""
        if self._has_ended:
            return
        self._has_ended, record = True, self.record
        self.held.close()
        if error is None:
            record.outcome, record.status = Outcome.COMPLETED, grpc.StatusCode.OK.name
        elif isinstance(error, RequestError):
            failure = ended_by(error)
            fail(record, failure)
            record.status = failure.status.code.name
        elif isinstance(error, Exception):
            record.outcome, record.status, record.code = Outcome.FAILED, "INTERNAL", "internal_error"
        if self.is_for_whisper:
            self.services.models.end(record)
        else:
            self.services.models.bypass(record, is_poll=not self._is_inference and not record.code)


def headers_for_triton(context: Any) -> Headers:
    """The client's own, such as a restricted protocol's key or a trace's parent, but never its API key."""
    sent = context.invocation_metadata() or ()
    return tuple(
        (key, value)
        for key, value in sent
        if key not in _KEPT_BACK and not key.startswith(("grpc-", "sec-websocket-"))
    )


def from_triton(status: Status, reason: RequestError | None = None) -> CallError:
    return CallError(Status(status.code, fit_to_show(status.details)), reason)


def fit_to_show(details: str) -> str:
    """Triton's words as they are, unless they may have a path or a traceback in them."""
    return without_paths(details) if "/" in details else details


def ended_by(error: RequestError, failures: Iterable[Status] = ()) -> CallError:
    """`failures` are Triton's. One stands for the call only if it is what ended it, and was not retried."""
    if isinstance(error, CallError):
        return CallError(error.status, error)
    if error.outcome in (Outcome.INVALID, Outcome.FAILED) and error.code is None:
        for failure in failures:
            if failure.code is not grpc.StatusCode.UNAVAILABLE:
                return from_triton(failure, error)
    code, opening = _STATUSES.get(error.outcome, (grpc.StatusCode.INTERNAL, ""))
    if error.code in _BY_CODE:
        code, opening = _BY_CODE[error.code], ""
    return CallError(Status(code, f"{opening}{error}"), error)


def not_allowed(what: str, key: str) -> RequestError:
    details = f"shortcue does not pass on {what} unless its policy sets grpc.{key}."
    return RequestError(Outcome.INVALID, details, code="permission_denied")
