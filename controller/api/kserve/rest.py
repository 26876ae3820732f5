"""KServe v2 over REST. Each request becomes the gRPC call that means the same, and goes that call's way."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from aiohttp import web
from tritonclient.grpc import service_pb2

from controller.api.body import read_whole, too_large
from controller.api.connections import LISTENING
from controller.api.exchange import AUDIO_ROUTES, KSERVE_ROOT, fail, record_of
from controller.api.kserve import passthrough, tensors
from controller.api.kserve.calls import INFER, INFERENCE, Call, ended_by
from controller.api.kserve.rest_messages import (
    JSON_LENGTH,
    Encoding,
    as_json,
    json_bytes_of,
    read_request,
    write_response,
)
from controller.api.kserve.whisper import whisper_call
from controller.api.openai.routes import patience_of
from controller.core.request import Task
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.record import Frontend
from controller.service.services import Services

_MODELS = ("/models/{name}", "/models/{name}/versions/{version}")
_QUESTIONS = {  # each route, and the gRPC method that answers it
    "": "ServerMetadata",
    "/health/live": "ServerLive",
    "/health/ready": "ServerReady",
    "/models/stats": "ModelStatistics",
    **dict.fromkeys(_MODELS, "ModelMetadata"),
    **{f"{model}/ready": "ModelReady" for model in _MODELS},
    **{f"{model}/config": "ModelConfig" for model in _MODELS},
    **{f"{model}/stats": "ModelStatistics" for model in _MODELS},
}
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNIMPLEMENTED: 501,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_METADATA = re.compile(r"[a-z0-9_.-]+(?<!-bin):[ -~]*")  # what gRPC can carry as text
_OF_HTTP = re.compile(  # they are about this connection or this body, or hold a browser's credentials
    r"host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|cookie"
    r"|(accept|content-|proxy-|inference-header-).*"
)
_MAX_JSON_BYTES_ON_LOOP = 2**16


def install(app: web.Application, services: Services) -> None:
    if app[LISTENING].grpc_port is not None:  # which is the operator's consent to showing Triton's models
        for path, method in _QUESTIONS.items():
            app.router.add_get(KSERVE_ROOT + path, partial(_handle, partial(_ask, method), services))
        for path in (f"{KSERVE_ROOT}{model}/infer" for model in _MODELS):
            app.router.add_post(path, partial(_handle, _infer, services))
            app[AUDIO_ROUTES][f"POST {path}"] = Frontend.HTTP, Task.TRANSCRIBE
    for path in (KSERVE_ROOT, KSERVE_ROOT + "/{rest:.*}"):
        app.router.add_route("*", path, _refuse)


class _Context:
    """What the calls read of a gRPC context."""

    def __init__(self, request: web.Request) -> None:
        self._headers = [(name.lower(), value) for name, value in request.headers.items()]
        self._deadline_s = record_of(request).stages.started_s + patience_of(request.headers).total_s

    def invocation_metadata(self) -> list[tuple[str, str]]:
        carried = (header for header in self._headers if _METADATA.fullmatch(":".join(header)))
        return [(name, value) for name, value in carried if not _OF_HTTP.fullmatch(name)]

    def time_remaining(self) -> float | None:
        return None if self._deadline_s == math.inf else self._deadline_s - time.monotonic()


async def _refuse(request: web.Request) -> web.Response:
    if (port := request.app[LISTENING].grpc_port) is None:
        message = (
            "Triton's protocols, REST and gRPC, are served only if shortcue is started with --grpc-port."
        )
    else:
        route = f"{request.method} {request.path[:200]}"
        message = f"shortcue does not serve {route}. Triton's other calls are on its gRPC port, {port}."
    raise InvalidRequestError(message, code="unknown_url", status=404)


async def _handle(
    serve: Callable[[Call, web.Request], Awaitable[web.Response]], services: Services, request: web.Request
) -> web.Response:
    """It fails in the words of the gRPC call, which are Triton's."""
    call = Call(services, _Context(request), request.path, record_of(request))
    try:
        with call.held:
            return await serve(call, request)
    except InvalidRequestError:  # it has an HTTP status of its own
        raise
    except RequestError as error:
        failure = ended_by(error)
        status = _STATUSES.get(failure.status.code, 500)
        problem = replace(fail(call.record, failure, request), status=status, message=failure.status.details)
        return problem.response(request)


async def _ask(method: str, call: Call, request: web.Request) -> web.Response:
    question = getattr(service_pb2, f"{method}Request")(**request.match_info)
    content = await passthrough.answer(call, INFERENCE + method, question.SerializeToString())
    reply = as_json(getattr(service_pb2, f"{method}Response").FromString(content))
    if method.endswith(("Live", "Ready")):  # the status is the answer
        return web.Response(status=200 if all(reply.values()) else 400)
    return web.json_response(reply["config"] if method == "ModelConfig" else reply)


async def _infer(call: Call, request: web.Request) -> web.Response:
    message, encoding = await _receive(call, request)
    if whisper := whisper_call(call, message):
        response = await whisper.only_response()
    else:
        call.skip_queue(tensors.audio_s_of(message))
        content = await passthrough.answer(call, INFERENCE + INFER, message.SerializeToString())
        response = service_pb2.ModelInferResponse.FromString(content)
    described, raw = write_response(response, encoding)
    if not raw:
        return web.Response(body=described, content_type="application/json")
    return web.Response(body=b"".join([described, *raw]), headers={JSON_LENGTH: str(len(described))})


async def _receive(call: Call, request: web.Request) -> tuple[Any, Encoding]:
    intake, policy = call.services.intake, call.services.policy.current
    tenant = call.record.attributes.tenant
    claim = call.held.enter_context(intake.holding_message(tenant, 0))

    def hold(size_bytes: int) -> None:
        if size_bytes > policy.grpc.max_message:
            raise too_large(policy.grpc.max_message)
        if not claim.try_to_hold(size_bytes):
            raise intake.full(intake.messages, "grpc.max_memory", "memory_full")

    with intake.uploading(tenant):
        body = await read_whole(request, policy, policy.grpc.max_message, hold)
    call.record.uploaded()
    json_bytes = json_bytes_of(body, request.headers.get(JSON_LENGTH))
    read = partial(read_request, body, json_bytes)
    message, encoding = read() if json_bytes <= _MAX_JSON_BYTES_ON_LOOP else await asyncio.to_thread(read)
    hold(message.ByteSize())  # a number may be larger as a tensor's than as text
    message.model_name = request.match_info["name"]
    message.model_version = request.match_info.get("version", "")
    return message, encoding
