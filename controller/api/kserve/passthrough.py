"""Calls that are not the queue's business. They go on to Triton as bytes."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from controller.api.kserve.headers import headers_for_triton
from controller.api.kserve.status import from_triton, not_allowed
from controller.api.kserve.tensors import parse_request
from controller.backends.triton import TritonBackend
from controller.backends.triton_channel import status_of
from controller.policy.access import Right
from controller.service.dispatch.dispatcher import Dispatcher
from controller.service.live_policy import LivePolicy

INFERENCE = "/inference.GRPCInferenceService/"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"

_QUESTIONS = ("ServerLive", "ServerReady", "ModelReady", "ServerMetadata", "ModelMetadata", "ModelConfig")
_ADMIN = ("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload", "LogSettings", "TraceSetting")
_SHARED_MEMORY = tuple(
    f"{kind}SharedMemory{verb}"
    for kind in ("System", "Cuda")
    for verb in ("Status", "Register", "Unregister")
)
METHODS = (
    HEALTH_CHECK,
    *(INFERENCE + name for name in (*_QUESTIONS, "ModelStatistics", *_ADMIN, *_SHARED_MEMORY)),
)
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
# `ready: false` is protobuf's default, so it is no bytes at all.
_NOT_READY = {f"{INFERENCE}ServerReady": b"", f"{INFERENCE}ModelReady": b"", HEALTH_CHECK: _NOT_SERVING}


def right_for(method: str, content: bytes) -> Right:
    name = method.rpartition("/")[2]
    return Right.ADMINISTER if name in _SHARED_MEMORY or _is_admin(name, content) else Right.TRANSCRIBE


class Passthrough:
    def __init__(self, dispatcher: Dispatcher, policy: LivePolicy) -> None:
        self._dispatcher = dispatcher
        self._policy = policy
        if len(self._tritons()) != len(dispatcher.health):
            raise ValueError("The gRPC door needs backends that are Triton servers.")

    def replicas(self) -> Sequence[TritonBackend]:
        """Those that are up, in the operator's order, so that a model with state keeps to the first.

        With none up it is the first of all, where only Whisper may be missing. With none at all, it raises.
        """
        if replicas := self._tritons(only_up=True) or self._tritons()[:1]:
            return replicas
        raise self._dispatcher.unready()

    def _tritons(self, *, only_up: bool = False) -> list[TritonBackend]:
        backends = (health.backend for health in self._dispatcher.health if health.up or not only_up)
        return [backend for backend in backends if isinstance(backend, TritonBackend)]

    def own_health(self) -> bytes:
        """For a probe, which has no key."""
        return _SERVING if self._dispatcher.ready else _NOT_SERVING

    async def answer(self, method: str, content: bytes, context: Any) -> bytes:
        """Raises CallError. What changes a server goes to every replica; the first one's reply is given."""
        name = method.rpartition("/")[2]
        if method in _NOT_READY and (self._dispatcher.draining or not self._dispatcher.health):
            return _NOT_READY[method]
        policy = self._policy.current.grpc
        replicas = self.replicas()[:1]
        if name in _SHARED_MEMORY:
            if not policy.allow_shared_memory:
                raise not_allowed(name, "allow_shared_memory")
            replicas = self.replicas()
        elif _is_admin(name, content):
            if not policy.allow_admin:
                raise not_allowed(name, "allow_admin")
            replicas = self._tritons()  # one whose Whisper was unloaded is down, and must hear the load
        calls = (_call(replica, method, content, context) for replica in replicas)
        results = await asyncio.gather(*calls, return_exceptions=True)
        replies = []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            replies.append(result)
        return replies[0]

    def open_stream(self, context: Any) -> Any:
        """A ModelStreamInfer call that takes and gives bytes."""
        method = self.replicas()[0].channel.connection().stream_stream(f"{INFERENCE}ModelStreamInfer")
        return method(timeout=context.time_remaining(), metadata=headers_for_triton(context))


async def _call(replica: TritonBackend, method: str, content: bytes, context: Any) -> bytes:
    send = replica.channel.connection().unary_unary(method)
    try:
        return bytes(
            await send(content, timeout=context.time_remaining(), metadata=headers_for_triton(context))
        )
    except grpc.RpcError as error:
        raise from_triton(status_of(error)) from None


def _is_admin(name: str, content: bytes) -> bool:
    if name == "TraceSetting":  # which also reads
        return bool(parse_request(content, service_pb2.TraceSettingRequest).settings)
    return name in _ADMIN
