"""Calls that are not the queue's business, as to Triton's other models. They go on to Triton as bytes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from controller.api.kserve import tensors
from controller.api.kserve.calls import (
    INFER,
    INFERENCE,
    STREAM_INFER,
    Call,
    CallError,
    fit_to_show,
    from_triton,
    headers_for_triton,
    not_allowed,
)
from controller.backends.triton.backend import TritonBackend
from controller.backends.triton.channel import IS_FINAL, WANTS_FINAL_MARKER, Status, status_of
from controller.policy.access import Right
from controller.service.dispatcher import Dispatcher
from controller.service.errors import InvalidRequestError
from controller.service.models import Models

HEALTH_CHECK = "/grpc.health.v1.Health/Check"

_QUESTIONS = ("ServerLive", "ServerReady", "ModelReady", "ServerMetadata", "ModelMetadata", "ModelConfig")
_ADMIN = ("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload", "LogSettings", "TraceSetting")
_SHARED_MEMORY = tuple(
    f"{kind}SharedMemory{verb}"
    for kind in ("System", "Cuda")
    for verb in ("Status", "Register", "Unregister")
)
_ABOUT_A_MODEL = {  # and the field that names it
    **dict.fromkeys(("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"), "name"),
    **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload", INFER), "model_name"),
}
METHODS = (
    HEALTH_CHECK,
    *(INFERENCE + name for name in (*_QUESTIONS, "ModelStatistics", *_ADMIN, *_SHARED_MEMORY)),
)
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
# `ready: false` is protobuf's default, so it is no bytes at all.
_NOT_READY = {f"{INFERENCE}ServerReady": b"", f"{INFERENCE}ModelReady": b"", HEALTH_CHECK: NOT_SERVING}
# Appended to a serialised request, it sets that one parameter.
_ASK_FOR_MARKER = service_pb2.ModelInferRequest(
    parameters={WANTS_FINAL_MARKER: service_pb2.InferParameter(bool_param=True)}
).SerializeToString()


def right_for(method: str, content: bytes) -> Right:
    name = method.rpartition("/")[2]
    return Right.ADMINISTER if name in _SHARED_MEMORY or _is_admin(name, content) else Right.TRANSCRIBE


def tritons(dispatcher: Dispatcher, *, only_up: bool = False) -> list[TritonBackend]:
    backends = (each.backend for each in dispatcher.fleet.endpoints if each.up or not only_up)
    return [backend for backend in backends if isinstance(backend, TritonBackend)]


def replicas(dispatcher: Dispatcher) -> list[TritonBackend]:
    """Those that are up, in the operator's order, so that a model with state keeps to the first.

    With none up it is the first of all, where only Whisper may be missing. With none at all, it raises.
    """
    if found := tritons(dispatcher, only_up=True) or tritons(dispatcher)[:1]:
        return found
    raise dispatcher.unready()


def whisper_named(models: Models, name: str) -> Dispatcher | None:
    """By its name in the policy, or else at its servers. `api.aliases` could hide a server's other models."""
    if model := models.serving.get(models.own_aliases.get(name, name)) if name else None:
        if model.fleet.endpoints and not tritons(model):
            raise InvalidRequestError(
                f"The model {model.name} is not on Triton, so it takes only OpenAI's APIs."
            )
        return model
    return next(
        (it for it in models.serving.values() if any(name == each.model for each in tritons(it))), None
    )


def first_on_triton(models: Models) -> Dispatcher:
    """Its servers answer for all that is not a Whisper. One that is up is preferred."""
    on_triton = [each for each in models.serving.values() if tritons(each)] or [models.default]
    return next((each for each in on_triton if each.scheduler.pool.any_up), on_triton[0])


def _addressed(call: Call, name: str, content: bytes) -> tuple[Dispatcher, bytes]:
    """The model whose servers a call is for, and the call with their name for it."""
    models = call.services.models
    if name in _ABOUT_A_MODEL and (name != INFER or call.record.model):  # or it is known to be no Whisper
        request = tensors.parse_request(content, getattr(service_pb2, f"{name}Request"))
        if model := whisper_named(models, getattr(request, key := _ABOUT_A_MODEL[name])):
            setattr(request, key, model.model or getattr(request, key))
            return model, request.SerializeToString()
    return first_on_triton(models), content


async def answer(call: Call, method: str, content: bytes) -> bytes:
    """What changes a server goes to every replica; the first one's reply is given."""
    models, policy = call.services.models, call.services.policy.current.grpc
    name = method.rpartition("/")[2]
    dispatcher, content = _addressed(call, name, content)
    if method in _NOT_READY and (dispatcher.draining or not dispatcher.fleet.endpoints):
        return _NOT_READY[method]
    targets = replicas(dispatcher)[:1]
    if name in _SHARED_MEMORY:
        if not policy.allow_shared_memory:
            raise not_allowed(name, "allow_shared_memory")
        up = {it.address: it for each in models.serving.values() for it in tritons(each, only_up=True)}
        targets = list(up.values()) or targets
    elif _is_admin(name, content):
        if not policy.allow_admin:
            raise not_allowed(name, "allow_admin")
        targets = tritons(dispatcher)  # one whose Whisper was unloaded is down, and must hear the load
    sent = [asyncio.create_task(_send(replica, method, content, call.context)) for replica in targets]
    await asyncio.gather(*sent, return_exceptions=True)  # one's failure must not cut the others short
    replies = [task.result() for task in sent]
    return replies[0]


async def _send(replica: TritonBackend, method: str, content: bytes, context: Any) -> bytes:
    send = replica.channel.connection().unary_unary(method)
    try:
        reply = await send(content, timeout=context.time_remaining(), metadata=headers_for_triton(context))
    except grpc.RpcError as error:
        raise from_triton(status_of(error)) from None
    return bytes(reply)


def _is_admin(name: str, content: bytes) -> bool:
    if name == "TraceSetting":  # which also reads
        return bool(tensors.parse_request(content, service_pb2.TraceSettingRequest).settings)
    return name in _ADMIN


@dataclass(slots=True)
class _Pending:
    id: str
    call: Call
    hides_marker: bool
    failure: CallError | None = None


class Upstream:
    """One stream to Triton for all of a client's other models, which keeps their sequences in order."""

    def __init__(self, call: Call, max_open: int) -> None:
        connection = replicas(first_on_triton(call.services.models))[0].channel.connection()
        method = connection.stream_stream(INFERENCE + STREAM_INFER)
        self.stream = method(timeout=call.context.time_remaining(), metadata=headers_for_triton(call.context))
        self._pending: list[_Pending] = []
        self._room = asyncio.Semaphore(max_open)
        self._decoupled: dict[str, bool] = {}

    async def send(self, call: Call, request: Any, content: bytes) -> None:
        """Raises RequestError if a quota refuses it."""
        # Only its marker tells when a decoupled model has finished, so one is asked for in any case.
        hides_marker = not tensors.wants_marker(request) and await self._is_decoupled(
            call, request.model_name
        )
        await self._room.acquire()
        call.held.callback(self._room.release)
        call.skip_queue(tensors.audio_s_of(request))
        self._pending.append(_Pending(request.id, call, hides_marker))
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # it has ended, and `responses` says why
            await self.stream.write(content + _ASK_FOR_MARKER if hides_marker else content)

    async def responses(self) -> AsyncIterator[bytes]:
        """Raises CallError."""
        try:
            async for content in self.stream:
                message = service_pb2.ModelStreamInferResponse.FromString(content)
                if message.error_message:
                    message.error_message = fit_to_show(message.error_message)
                    content = message.SerializeToString()
                if self._is_for_client(message):
                    yield content
        except grpc.RpcError as error:
            failure = from_triton(status_of(error))
            self._end_all(failure)
            raise failure from None
        self._end_all(None)

    def close(self) -> None:
        self.stream.cancel()
        self._end_all(asyncio.CancelledError())

    def _is_for_client(self, message: Any) -> bool:
        """Also ends the request, if this is its last response."""
        if not self._pending:
            return True
        response, error = message.infer_response, message.error_message
        # Ids may repeat, and Triton leaves the id out of a model's error. The count comes out right anyway.
        pending = next((each for each in self._pending if each.id == response.id), self._pending[0])
        if error:
            pending.failure = CallError(Status(grpc.StatusCode.UNKNOWN, error))
        if IS_FINAL in response.parameters and not response.parameters[IS_FINAL].bool_param:
            return True
        self._pending.remove(pending)
        pending.call.end(pending.failure)
        return bool(error or response.outputs or not pending.hides_marker)

    def _end_all(self, failure: BaseException | None) -> None:
        while self._pending:
            self._pending.pop(0).call.end(failure)

    async def _is_decoupled(self, call: Call, model: str) -> bool:
        if model not in self._decoupled:
            question = service_pb2.ModelConfigRequest(name=model).SerializeToString()
            try:
                reply = await answer(call, f"{INFERENCE}ModelConfig", question)
            except CallError:  # the request itself will get Triton's error
                return False
            config = service_pb2.ModelConfigResponse.FromString(reply).config
            self._decoupled[model] = config.model_transaction_policy.decoupled
        return self._decoupled[model]
