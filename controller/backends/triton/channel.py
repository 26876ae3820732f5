"""The gRPC connection to one Triton server, with its failures put in words that a client may see."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from ipaddress import ip_address
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from controller.backends.backend import (
    AddressError,
    BackendError,
    BackendOverloadedError,
    BackendUnavailableError,
    InvalidWindowError,
    WindowQuery,
    at_ip,
    without_paths,
)
from controller.backends.triton.tensors import Layout
from controller.tls import Pem, Tls, TlsFiles

Headers = tuple[tuple[str, str | bytes], ...]

IS_FINAL = "triton_final_response"
WANTS_FINAL_MARKER = "triton_enable_empty_final_response"

_READY_TIMEOUT_S = 3.0  # Triton answers this beside its queue, so silence means frozen, not busy
_QUESTION_TIMEOUT_S = 5.0
_MAX_MESSAGE_BYTES = 2**31 - 1
_ADDRESS = re.compile(r"(?:(?P<scheme>grpcs?)://)?(?P<host>\[[\w:.%]+\]|[\w.-]+):(?P<port>\d{1,5})/*")
_LOOPBACK = ("127.", "localhost:", "[::1]:")
_CONNECTION_FAILURE = re.compile(r"failed to connect|ipv[46]:|DNS resolution|errors resolving")
_EXCEPTION = re.compile(r"\w+: |Failed to process|Traceback")  # our models word a client's mistake otherwise
# Known only by their text: a dead model process is INTERNAL, and a stream's errors have no status.
_OVERLOADED_TEXTS = ("Exceeds maximum queue size", "Request timeout expired")
_UNAVAILABLE_TEXTS = (
    *_OVERLOADED_TEXTS,
    "Request for unknown model",
    "is not healthy",
    "Server is stopping",
    "Server not ready",
    "the engine has stopped",  # this and the next are our models' own
    "the request was cancelled",
)
_UNAVAILABLE_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.NOT_FOUND,  # the model was unloaded
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,  # by a server that is shutting down; our own cancelling raises CancelledError
)
# gRPC's status or words for a call that got no answer, and ours. The first that matches is used.
_CONNECTION_REASONS = {
    r"(?i)http1|Expected SETTINGS": "its port does not speak gRPC (Triton's gRPC port is usually 8001)",
    r"DNS resolution|errors resolving": "its name does not resolve",
    r"WRONG_VERSION_NUMBER": "its port does not speak TLS",
    r"Hostname Verification|not in peer certificate": "its certificate is for another name",
    r"CERTIFICATE_VERIFY_FAILED": "its certificate has expired, or is not signed by --backend-ca",
    r"failed to connect.*(?i:closed|reset|ssl|tls)": (
        "it closed the connection; it may want TLS, or a client certificate"
    ),
    r"failed to connect": "no connection could be made",
    r"^DEADLINE_EXCEEDED": "it does not answer",
    r"^UNIMPLEMENTED": "the server at its address is not Triton",
}
_OPTIONS = {
    "grpc.max_send_message_length": _MAX_MESSAGE_BYTES,
    "grpc.max_receive_message_length": _MAX_MESSAGE_BYTES,
    # The default backoff grows to two minutes, long after a restarted server is back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
    # Triton hangs up on a client that pings more often than every five minutes, so probes do that work.
    # The timeout also becomes TCP_USER_TIMEOUT, which drops the connection to a host that has vanished.
    "grpc.keepalive_time_ms": 600_000,
    "grpc.keepalive_timeout_ms": 10_000,
}
_system_tls = cache(partial(Tls, TlsFiles(), server=False))  # its authorities are slow to load


@dataclass(frozen=True, slots=True)
class Status:
    """How Triton ended a call that failed, in its own words."""

    code: Any  # a grpc.StatusCode
    details: str


@dataclass(slots=True, eq=False)
class Relay:
    """One ModelInferRequest, which may be a Triton client's own, and what came of it."""

    request: Any
    audio_s: float = 0.0
    headers: Headers = ()
    # Only if its text is not checked. It stands in for a count that cannot be read, as in shared memory.
    predicted_tokens: int | None = None
    on_partial: Callable[[Any], None] = lambda _: None  # a decoupled model's responses, but for the final one

    answer: Any = None  # the last response that has outputs
    final: Any = None  # the response that ended the call: `answer` itself, or an empty marker
    failure: Status | None = None  # of the last time that it was sent
    partials: list[Any] = field(default_factory=list)  # once there are any, it cannot be sent again

    def with_outputs(self) -> list[Any]:
        """Only a decoupled model may give several such responses, or none."""
        return [response for response in (*self.partials, self.final) if response.outputs]


@dataclass(frozen=True, slots=True, kw_only=True)
class RelayedQuery(WindowQuery):
    """Queues a client's request as a window, for a TritonBackend. Its `samples` are empty."""

    relay: Relay

    @property
    def audio_s(self) -> float:
        return self.relay.audio_s

    @property
    def repeatable(self) -> bool:
        return not self.relay.partials


class TritonChannel:
    """Uses tritonclient's generated stubs, as its aio client cannot ask for a stream's final marker."""

    def __init__(self, address: str, tls: Tls | None = None, ip: str | None = None) -> None:
        match = _ADDRESS.fullmatch(address.strip())
        if not match or not 0 < int(match["port"]) < 65536 or not _is_host(match["host"]):
            raise AddressError(
                f"--triton {address!r} is not HOST:PORT. Give Triton's gRPC address, such as localhost:8001."
            )
        if match["scheme"] == "grpc" and tls:
            raise AddressError("--backend-ca and --backend-cert are for TLS. Write grpcs://, not grpc://.")
        self._name = f"{match['host']}:{match['port']}"
        self.address = at_ip(self._name, ip)
        self._tls = (tls or _system_tls()) if match["scheme"] == "grpcs" else tls
        self._ip = ip
        self._pem: Pem | None = None  # what the channel was opened with
        self._channel: Any = None  # opened on first use, as a channel belongs to the loop that opens it

    async def model_ready(self, model: str) -> bool:
        """Asks about the one model: a server calls itself not ready when any of its models is not."""
        try:
            return bool((await self._ask("ModelReady", _READY_TIMEOUT_S, name=model)).ready)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.NOT_FOUND:
                return False
            raise _unavailable(error) from None

    async def models(self) -> dict[str, bool] | None:
        """Whether each model is ready, or None if the server will not list them."""
        try:
            index = await self._ask("RepositoryIndex", _QUESTION_TIMEOUT_S)
        except grpc.RpcError as error:
            refused = error.code() in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.PERMISSION_DENIED)
            if refused or "restricted" in (error.details() or ""):
                return None
            raise _unavailable(error) from None
        ready = {model.name for model in index.models if model.state == "READY"}
        return {model.name: model.name in ready for model in index.models}

    async def metadata_and_config(self, model: str) -> tuple[Any, Any]:
        try:
            metadata = await self._ask("ModelMetadata", _QUESTION_TIMEOUT_S, name=model)
            reply = await self._ask("ModelConfig", _QUESTION_TIMEOUT_S, name=model)
        except grpc.RpcError as error:
            raise _unavailable(error) from None
        return metadata, reply.config

    async def answered_calls(self, model: str) -> int | None:
        """Over all of the model's versions and clients. None if the server keeps or gives no statistics."""
        try:
            reply = await self._ask("ModelStatistics", _READY_TIMEOUT_S, name=model)
        except grpc.RpcError:
            return None
        return sum(version.inference_stats.success.count for version in reply.model_stats)

    async def infer(
        self, request: Any, layout: Layout, timeout_s: float | None = None, headers: Headers = ()
    ) -> list[Any]:
        """Return the responses that have outputs."""
        relay = Relay(request, headers=headers)
        try:
            await self._send(relay, layout, timeout_s)
        except grpc.RpcError as error:
            raise _error(error) from None
        return relay.with_outputs()

    async def relay(self, relay: Relay, layout: Layout) -> None:
        """Send a client's own request, and note in `relay` what Triton answered."""
        relay.failure = None
        try:
            await self._send(relay, layout, None)
        except grpc.RpcError as error:
            relay.failure = status_of(error)
            if _is_clients_doing(relay.failure, relay.request):
                reason = without_paths(relay.failure.details)
                raise InvalidWindowError(f"Triton refused the request: {reason}.") from None
            raise _error(error) from None

    def connection(self) -> Any:
        """The gRPC channel itself, for calls that are only passed on."""
        if self._channel is None:
            # A proxy's exceptions are listed by name, and would not cover the name's addresses.
            is_direct = self._ip is not None or self._name.startswith(_LOOPBACK)
            options: list[Any] = [*_OPTIONS.items(), ("grpc.enable_http_proxy", int(not is_direct))]
            if self._ip:  # the authority is also the name that the server's certificate must have
                options.append(("grpc.default_authority", self._name))
            if self._tls:
                self._pem = pem = self._tls.pem
                credentials = grpc.ssl_channel_credentials(pem.ca, pem.key, pem.chain)
                self._channel = grpc.aio.secure_channel(self.address, credentials, options)
            else:
                self._channel = grpc.aio.insecure_channel(self.address, options)
            self._service = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        return self._channel

    async def take_up_renewed_certificates(self) -> None:
        """A channel keeps its first ones. Closing it ends its calls, so only while the server is down."""
        if self._tls and self._pem is not self._tls.pem:
            await self.close()

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close()

    async def _ask(self, method: str, timeout_s: float, **fields: str) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        self.connection()
        return await getattr(self._service, method)(request, timeout=timeout_s)

    async def _send(self, relay: Relay, layout: Layout, timeout_s: float | None) -> None:
        channel, request = self.connection(), relay.request
        if not layout.decoupled:
            response = await self._service.ModelInfer(request, timeout=timeout_s, metadata=relay.headers)
            relay.answer = relay.final = response
            return
        request.parameters[WANTS_FINAL_MARKER].bool_param = True
        # Each window has a stream of its own, because cancelling hits a whole stream. On the wire this is
        # the stub's ModelStreamInfer, which needs more hops to gRPC's thread and back.
        stream_of_one = channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            service_pb2.ModelInferRequest.SerializeToString,
            service_pb2.ModelStreamInferResponse.FromString,
        )
        call = stream_of_one(request, timeout=timeout_s, metadata=relay.headers)
        answer, final, failure = service_pb2.ModelInferResponse(), None, None
        try:
            async for message in call:
                response = message.infer_response
                answer = response if response.outputs else answer
                if message.error_message:
                    failure = failure or _stream_error(message, layout)
                elif response.parameters[IS_FINAL].bool_param:
                    final = response
                else:
                    relay.partials.append(response)
                    relay.on_partial(response)
        finally:
            call.cancel()
        if failure is not None:
            raise failure
        if final is None:
            raise BackendUnavailableError("Triton ended the stream before the transcript was complete.")
        relay.answer, relay.final = answer, final


def _is_host(host: str) -> bool:
    try:
        return bool(ip_address(host[1:-1]) if host.startswith("[") else host.encode("idna"))
    except ValueError:
        return False


def _error(error: Any) -> BackendError:
    details = error.details() or error.code().name
    if error.code() in _UNAVAILABLE_CODES or any(text in details for text in _UNAVAILABLE_TEXTS):
        return _unavailable(error)
    return BackendError(f"The model failed: {without_paths(details)}.")


def _unavailable(error: Any) -> BackendUnavailableError:
    code, details = error.code(), error.details() or ""
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED or any(text in details for text in _OVERLOADED_TEXTS):
        return BackendOverloadedError(f"Triton is overloaded: {without_paths(details)}.")
    said = f"{code.name} {details}"
    known = (reason for words, reason in _CONNECTION_REASONS.items() if re.search(words, said))
    reason = next(known, without_paths(details) or code.name)
    return BackendUnavailableError(f"Triton is unavailable: {reason}.")


def status_of(error: Any) -> Status:
    """Triton's own status. That of a failed connection is reworded, as it names the replica."""
    details = error.details() or ""
    if error.code() is grpc.StatusCode.UNAVAILABLE and _CONNECTION_FAILURE.search(details):
        details = "Triton is unavailable: no connection could be made."
    return Status(error.code(), details)


def _stream_error(message: Any, layout: Layout) -> Any:
    """Infer the status that a unary call would have had.

    The header `triton_grpc_error` would give it, but Triton 2.51 sometimes crashes while honouring that.
    """
    text = message.error_message
    reached_model = IS_FINAL in message.infer_response.parameters
    unquoted = re.sub(r"'.*'", "", text)  # Triton quotes the names that a client gave
    if "Request for unknown model" in unquoted:
        code = grpc.StatusCode.NOT_FOUND
    elif any(known in unquoted for known in _UNAVAILABLE_TEXTS):
        code = grpc.StatusCode.UNAVAILABLE
    elif not reached_model or (layout.extended and not _EXCEPTION.match(text)):
        code = grpc.StatusCode.INVALID_ARGUMENT
    else:
        code = grpc.StatusCode.INTERNAL
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), text)


def _is_clients_doing(status: Status, request: Any) -> bool:
    """A client's mistake, or its own queue timeout, says nothing about the replica's health."""
    return (
        status.code is grpc.StatusCode.INVALID_ARGUMENT
        or (status.code is grpc.StatusCode.NOT_FOUND and bool(request.model_version))
        or ("Request timeout expired" in status.details and "timeout" in request.parameters)
    )
