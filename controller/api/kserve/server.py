"""The gRPC server. Its handlers take and give bytes, so what is only passed on is never decoded."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from aiohttp import web

from controller.api.connections import LISTENING, Listening, descriptor_limit
from controller.api.exchange import header_value
from controller.api.kserve import passthrough, tensors
from controller.api.kserve.calls import INFER, INFERENCE, STREAM_INFER, Call, ended_by
from controller.api.kserve.stream import Stream
from controller.api.kserve.whisper import whisper_call
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.models import MODEL_HEADER
from controller.service.services import Services
from controller.tls import Pem, Tls

log = logging.getLogger(__name__)

_LAST_REPLIES_S = 2.0
_GRPC_MAX_INT = 2**31 - 1
_MAX_PENDING_CALLS = 100_000  # a burst must reach the queue; gRPC would start to refuse it at 1,000
_MAX_DETAILS_BYTES = 2000  # percent-encoded, they must fit the 8 KiB that a client accepts in headers

_Handler = Callable[[Call], Awaitable[bytes | None]]


def install(app: web.Application, services: Services) -> None:
    async def run(_: web.Application) -> AsyncIterator[None]:
        server = await start_server(services, app[LISTENING])
        yield
        await server.stop(_LAST_REPLIES_S)

    if app[LISTENING].grpc_port is not None:
        app.cleanup_ctx.append(run)


async def start_server(services: Services, listening: Listening) -> Any:
    if (
        not passthrough.tritons(first := passthrough.first_on_triton(services.models))
        and first.fleet.endpoints
    ):
        raise ValueError("The gRPC API needs backends that are Triton servers.")
    policy = services.policy.current
    options = {
        "grpc.max_receive_message_length": min(policy.grpc.max_message, _GRPC_MAX_INT),
        "grpc.max_send_message_length": _GRPC_MAX_INT,
        "grpc.max_connection_idle_ms": min(math.ceil(1000 * policy.api.idle_timeout), _GRPC_MAX_INT),
        "grpc.server.max_pending_requests": _MAX_PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_CALLS,
        # gRPC cannot close its idlest, and must leave descriptors for HTTP and its probes.
        "grpc.max_allowed_incoming_connections": min(descriptor_limit() // 2, _GRPC_MAX_INT),
        "grpc.so_reuseport": 0,  # or it would share a port that is in use, with Triton itself perhaps
    }
    server = grpc.aio.server(options=list(options.items()))
    handlers: dict[str, _Handler] = {method: partial(_pass_on, method) for method in passthrough.METHODS}
    handlers |= {INFERENCE + INFER: _infer, INFERENCE + STREAM_INFER: _stream_infer}
    # On the wire all but one are unary. But each handler reads its request, once it knows the caller.
    unary, streaming = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    for method, serve in handlers.items():
        _, service, name = method.split("/")
        handler = (streaming if name == STREAM_INFER else unary)(partial(_handle, serve, services, name))
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {name: handler})])
    address = listening.address(listening.grpc_port or 0) if listening.host else f"[::]:{listening.grpc_port}"
    if listening.tls:
        listening.grpc_port = server.add_secure_port(address, _renewing_credentials(listening.tls))
    else:
        listening.grpc_port = server.add_insecure_port(address)
    await server.start()
    return server


def _renewing_credentials(tls: Tls) -> Any:
    """Each new connection gets the certificates that were read last."""
    given: Pem | None = None

    def renewed() -> Any:
        nonlocal given
        if given is tls.pem:
            return None
        given = tls.pem
        return grpc.ssl_server_certificate_configuration([(given.key, given.chain)], given.ca)

    has_authority = tls.pem.ca is not None
    return grpc.dynamic_ssl_server_credentials(
        renewed(), renewed, require_client_authentication=has_authority
    )


async def _handle(serve: _Handler, services: Services, method: str, _: object, context: Any) -> Any:
    call = Call(services, context, method)
    try:
        return await serve(call)
    except RequestError as error:
        status, wait_s = ended_by(error).status, error.retry_after_s
        details = status.details.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore")
        trailers = () if wait_s is None else (("grpc-retry-pushback-ms", str(math.ceil(1000 * wait_s))),)
        named = ((MODEL_HEADER, header_value(call.record.model)),) if call.record.model else ()
        await context.abort(status.code, details, trailers + named)
    except Exception:
        log.exception("a gRPC call went wrong")
        await context.abort(grpc.StatusCode.INTERNAL, "The server went wrong. Its log has the cause.")


async def _pass_on(method: str, call: Call) -> bytes:
    if method == passthrough.HEALTH_CHECK and call.services.authenticator.needs_keys:  # a probe has no key
        return passthrough.SERVING if call.services.models.ready else passthrough.NOT_SERVING
    with call.ending_on_failure():
        caller = call.identify(None)
        content = await _receive(call)
        caller.require(passthrough.right_for(method, content))
        reply = await passthrough.answer(call, method, content)
    call.end()
    return reply


async def _infer(call: Call) -> bytes:
    with call.ending_on_failure():
        tenant = call.identify().tenant
        content = await _receive(call)
        call.held.enter_context(call.services.intake.holding_message(tenant, len(content)))
        request = tensors.parse_request(content)
        if whisper := whisper_call(call, request):
            del content  # or it would wait in the queue twice
            reply = bytes((await whisper.only_response()).SerializeToString())
            await call.context.send_initial_metadata([(MODEL_HEADER, header_value(call.record.model or ""))])
        else:
            call.skip_queue(tensors.audio_s_of(request))
            reply = await passthrough.answer(call, INFERENCE + INFER, content)
    call.end()
    return reply


async def _stream_infer(call: Call) -> None:
    """The stream itself is recorded only if it is refused."""
    with call.ending_on_failure():
        call.identify()
    with suppress(grpc.aio.InternalError):  # how a write fails when its client has just gone
        await Stream(call).serve()


async def _receive(call: Call) -> bytes:
    stall_s = call.services.policy.current.api.upload_stall
    try:
        with call.services.intake.uploading(call.record.attributes.tenant):
            async with asyncio.timeout(stall_s):
                content = await call.context.read()
    except TimeoutError:
        message = f"The request did not arrive within {stall_s:g} s (api.upload_stall)."
        raise InvalidRequestError(message, code="upload_stalled", status=408) from None
    if content is grpc.aio.EOF:
        raise InvalidRequestError("The call has no request, or one larger than grpc.max_message.")
    call.record.uploaded()
    return bytes(content)
