"""The gRPC server. Its handlers take and give bytes, so what is only passed on is never decoded."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from controller.api.kserve.passthrough import INFERENCE, METHODS, Passthrough
from controller.api.kserve.routing import Router
from controller.api.kserve.status import CallError
from controller.api.kserve.stream import Stream
from controller.backends.triton_channel import IS_FINAL
from controller.service.services import Services

log = logging.getLogger(__name__)

_GRPC_MAX_BYTES = 2**31 - 1
_MAX_PENDING_CALLS = 100_000  # a burst must reach the queue; gRPC would start to refuse it at 1,000
_MAX_DETAILS_BYTES = 2000  # percent-encoded, they must fit the 8 KiB that a client accepts in headers


class KServeDoor:
    def __init__(self, services: Services) -> None:
        dispatcher, policy = services.dispatcher, services.policy.current.grpc
        self._passthrough = Passthrough(dispatcher, policy)
        self._router = Router(dispatcher, policy, self._passthrough)
        options = {
            "grpc.max_receive_message_length": min(policy.max_message, _GRPC_MAX_BYTES),
            "grpc.max_send_message_length": _GRPC_MAX_BYTES,
            "grpc.server.max_pending_requests": _MAX_PENDING_CALLS,
            "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_CALLS,
            "grpc.so_reuseport": 0,  # or it would share a port that is in use, with Triton itself perhaps
        }
        self._server = grpc.aio.server(options=list(options.items()))
        handlers = {
            **{method: _unary(partial(self._pass_on, method)) for method in METHODS},
            f"{INFERENCE}ModelInfer": _unary(self._infer),
            f"{INFERENCE}ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream_infer),
        }
        for method, handler in handlers.items():
            _, service, name = method.split("/")
            generic = grpc.method_handlers_generic_handler(service, {name: handler})
            self._server.add_generic_rpc_handlers([generic])

    async def open(self, host: str, port: int, credentials: Any = None) -> int:
        """Start to listen, over TLS if given gRPC's server credentials, and return the port."""
        address = f"[{host or '::'}]:{port}" if ":" in host or not host else f"{host}:{port}"
        if credentials is None:
            bound_port = int(self._server.add_insecure_port(address))
        else:
            bound_port = int(self._server.add_secure_port(address, credentials))
        await self._server.start()
        return bound_port

    async def close(self, grace_s: float) -> None:
        await self._server.stop(grace_s)

    async def _pass_on(self, method: str, content: bytes, context: Any) -> bytes:
        async with _ending_in_status(context):
            return await self._passthrough.answer(method, content, context)

    async def _infer(self, content: bytes, context: Any) -> bytes:
        """Unlike Triton, this also serves a Whisper that is decoupled, with its last response."""
        async with _ending_in_status(context):
            call = self._router.whisper_call(service_pb2.ModelInferRequest.FromString(content), context)
            if call is None:
                return await self._passthrough.answer(f"{INFERENCE}ModelInfer", content, context)
            await call.run(context.time_remaining())
            call.answer.parameters.pop(IS_FINAL, None)
            return bytes(call.answer.SerializeToString())

    async def _stream_infer(self, _: object, context: Any) -> None:
        async with _ending_in_status(context):
            with suppress(grpc.aio.InternalError):  # how a write fails when its client has just gone
                await Stream(self._router, context).serve()


def _unary(handler: Any) -> Any:
    return grpc.unary_unary_rpc_method_handler(handler)


@asynccontextmanager
async def _ending_in_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except CallError as error:
        details = error.status.details.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore")
        await context.abort(error.status.code, details, error.trailers)
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The request is not a message of this method.")
    except Exception:
        log.exception("a gRPC call went wrong")
        await context.abort(grpc.StatusCode.INTERNAL, "The server went wrong. Its log has the cause.")
