"""What every HTTP request gets: a record, an id, a Server-Timing header and OpenAI's error body."""

import asyncio
import logging
import math
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import quote

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from controller.core.request import Attributes, Outcome, Task
from controller.service.access import UnknownCallerError
from controller.service.errors import QUOTA_EXCEEDED, InvalidRequestError, RequestError
from controller.service.models import MODEL_HEADER
from controller.service.record import Frontend, RequestRecord, Stage, request_id, trace_headers_in
from controller.service.services import Services

log = logging.getLogger(__name__)

# A protocol lists its routes for audio here, as "METHOD /path", so that even their refusals are counted.
AUDIO_ROUTES = web.AppKey("audio_routes", dict[str, tuple[Frontend, Task]])
KSERVE_ROOT = "/v2"
_RECORD = web.RequestKey("record", RequestRecord)
_HUNG_UP = 499  # nginx's number for it
_STATUSES = {
    Outcome.INVALID: (400, "invalid_value"),
    Outcome.REJECTED: (429, "queue_full"),
    Outcome.SHED: (429, "shed"),
    Outcome.CANCELLED: (499, "cancelled"),
    Outcome.FAILED: (502, "backend_failed"),
    Outcome.EXPIRED: (503, "queue_timeout"),
    Outcome.UNAVAILABLE: (503, "unavailable"),
}
_MAX_RETRY_AFTER_S = 120  # told to wait any longer, OpenAI's Python SDK does not retry at all
_MAX_NODE_RETRY_AFTER_S = 60  # and its Node SDK retries at once


@dataclass(frozen=True, slots=True)
class Problem:
    outcome: Outcome
    status: int
    code: str
    message: str
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def details(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}

    def response(self, request: web.Request | None = None) -> web.Response:
        """Triton's clients can print an error only if it is a string."""
        error = self.message if request is not None and is_kserve(request) else self.details()
        return web.json_response({"error": error}, status=self.status, headers=self.headers)


def is_kserve(request: web.Request) -> bool:
    return request.path == KSERVE_ROOT or request.path.startswith(f"{KSERVE_ROOT}/")


def describe(error: Exception, request: web.Request | None = None) -> Problem:
    if isinstance(error, InvalidRequestError):
        challenge = {"WWW-Authenticate": error.challenge} if isinstance(error, UnknownCallerError) else {}
        return Problem(error.outcome, error.status, error.code, str(error), error.param, challenge)
    if isinstance(error, RequestError):
        status, code = _STATUSES[error.outcome]
        headers = _retry_after(error) if error.retry_after_s is not None or status == 429 else {}
        is_node = request is not None and request.headers.get("x-stainless-lang") == "js"
        longest_wait_s = _MAX_NODE_RETRY_AFTER_S if is_node else _MAX_RETRY_AFTER_S
        is_hopeless = error.code in ("backend_crashed", "speech_not_transcribed")
        if is_hopeless or int(headers.get("Retry-After", 0)) > longest_wait_s:
            headers["x-should-retry"] = "false"  # or OpenAI's SDKs would have the same happen twice more
        return Problem(error.outcome, status, error.code or code, str(error), headers=headers)
    if request is not None and isinstance(error, web.HTTPMethodNotAllowed):
        allowed = ", ".join(sorted(error.allowed_methods))
        message = f"{request.path} takes {allowed}, not {request.method}."
        return Problem(Outcome.INVALID, 405, "method_not_allowed", message, headers={"Allow": allowed})
    if request is not None and isinstance(error, web.HTTPNotFound):
        message = f"There is no route {request.path[:200]}. Audio goes to /v1/audio/transcriptions."
        return Problem(Outcome.INVALID, 404, "unknown_url", message)
    message = "The server went wrong. Its log has the cause, under this reply's x-request-id."
    return Problem(Outcome.FAILED, 500, "internal_error", message)


def _retry_after(error: RequestError) -> dict[str, str]:
    """A backlog's length is a guess, and worth another try. A quota's is known."""
    wait_s = max(error.retry_after_s or 1, 1)
    if error.code != QUOTA_EXCEEDED:
        wait_s = min(wait_s, _MAX_RETRY_AFTER_S)
    return {"Retry-After": str(math.ceil(wait_s))}


def fail(record: RequestRecord, error: Exception, request: web.Request | None = None) -> Problem:
    """Write in the record what ended it, whatever its protocol."""
    problem = describe(error, request)
    record.outcome, record.code, record.param = problem.outcome, problem.code, problem.param
    record.cause = problem.message if problem.status >= 500 else None
    if problem.code == "internal_error":
        log.error("request %s went wrong", record.id, exc_info=error)
    return problem


def record_of(request: web.Request) -> RequestRecord:
    if _RECORD not in request:
        route = f"{request.method} {request.path[:200]}"  # without the query, which may hold a key
        resource = request.match_info.route.resource
        if resource and (pattern := f"{request.method} {resource.canonical}") in request.app[AUDIO_ROUTES]:
            route = pattern
        frontend, task = request.app[AUDIO_ROUTES].get(route, (Frontend.HTTP, Task.TRANSCRIBE))
        record = request[_RECORD] = RequestRecord(
            frontend=frontend,
            route=route,
            id=request_id(request.headers.get("x-request-id", "")),
            attributes=Attributes(task),
            status=_HUNG_UP,
            trace_headers=trace_headers_in(request.headers),
        )
        if not _is_upload(request, record):  # there is only a reply to make
            record.stages.enter(Stage.POSTPROCESSING, record.stages.started_s)
    return request[_RECORD]


def header_value(name: str) -> str:
    """A server's name for its model may be any text."""
    return quote(name, safe="/:@+", errors="replace")


def _is_upload(request: web.Request, record: RequestRecord) -> bool:
    return record.frontend is Frontend.HTTP and record.route in request.app[AUDIO_ROUTES]


def install(app: web.Application, services: Services) -> None:
    @web.middleware
    async def account(request: web.Request, handler: Handler) -> web.StreamResponse:
        record = record_of(request)
        try:
            return await _answer(request, handler, record)
        except ConnectionError:
            raise asyncio.CancelledError from None
        finally:
            is_socket = record.frontend is Frontend.WEBSOCKET
            has_failed = record.code is not None and record.outcome is not Outcome.COMPLETED
            # A socket that did open has a record for each of its utterances.
            if _is_upload(request, record) or (is_socket and has_failed):
                services.models.end(record)
            else:
                changes = request.method in (hdrs.METH_POST, hdrs.METH_DELETE)
                services.models.bypass(record, is_poll=not (is_socket or has_failed or changes))

    app[AUDIO_ROUTES] = {}
    app.middlewares.append(account)
    app.on_response_prepare.append(_add_headers)


async def _answer(request: web.Request, handler: Handler, record: RequestRecord) -> web.StreamResponse:
    try:
        response = await handler(request)
    except ConnectionError:
        raise
    except Exception as error:
        response = fail(record, error, request).response(request)
    # aiohttp would send it after the middlewares have returned, where that could not be timed.
    record.stages.enter(Stage.SENDING)
    if isinstance(response, web.Response):
        await response.prepare(request)
        await response.write_eof()
    record.status = response.status
    if record.code is None:
        record.outcome = Outcome.COMPLETED
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    record = record_of(request)
    response.headers["x-request-id"] = record.id
    if record.model:
        response.headers[MODEL_HEADER] = header_value(record.model)
    if record.retries:
        response.headers["x-shortcue-retries"] = str(record.retries)
    if record.short_passes or record.redone_passes:
        response.headers["x-shortcue-passes"] = f"short={record.short_passes}, redone={record.redone_passes}"
    response.headers["Server-Timing"] = record.stages.server_timing()
    if response.status == HTTPStatus.SWITCHING_PROTOCOLS:  # hanging up is how a socket usually ends
        record.status, record.outcome = response.status, Outcome.COMPLETED
        record.stages.enter(Stage.CAPTURE)
