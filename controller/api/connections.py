"""Bounds HTTP connections outside their requests: those that idle, stall in their headers, or do not read.

It also accepts the connections, so that it can keep descriptors free: the event loop's own listener hides
those in a TLS handshake, and hangs up on everyone once descriptors run out. The kernel gives out the lowest
free number, so a new connection's number says how many are in use, by files and by gRPC too.
"""

import asyncio
import logging
import os
import socket
import ssl
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong
from aiohttp.typedefs import Handler

from controller.api.exchange import Problem, is_kserve, record_of
from controller.core.request import Outcome
from controller.service.errors import RequestError
from controller.service.events import Draining
from controller.service.services import Services
from controller.tls import Tls

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 2**16  # of a request's line and headers, while they are incomplete
_BACKLOG = 4096  # a burst must reach the queue, not be refused by the kernel
_FIRST_PASSED = 3
_ACCEPTS_AT_ONCE = 16
_ACCEPT_RETRY_S = 0.05
# Shares of the limit on descriptors.
_CLOSE_IDLE_PAST = 3 / 4
_REFUSE_PAST = 7 / 8
_IDLE_KEPT = 1 / 16  # the newest, which may be about to send their requests
_SPARE_DESCRIPTORS = 4  # for probes, when uploads' files have taken all the others
_OPTIONS: dict[str, Any] = {
    "access_log": None,
    "max_headers": 128,
    "max_field_size": 8190,
    "max_line_size": 8190,
    "read_bufsize": 2**16,
    "auto_decompress": False,  # a few bytes of gzip can stand for gigabytes
    # A refused body is read and dropped. Closing on it would reset the connection, and lose the refusal.
    "lingering_time": 60.0,
    "keepalive_timeout": 365 * 86400.0,  # `api.idle_timeout` does this, and follows reloads
}
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@dataclass(slots=True)
class Listening:
    """A port of 0 is replaced by the free one that was taken."""

    host: str = "127.0.0.1"
    port: int = 0
    grpc_port: int | None = None
    tls: Tls | None = None
    passed: Sequence[socket.socket] = ()  # in place of `host` and `port`

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


LISTENING = web.AppKey("listening", Listening)


def passed_sockets() -> list[socket.socket]:
    """Those that a supervisor listens on for this process, as in sd_listen_fds(3). Raises OSError."""
    count = os.environ.get("LISTEN_FDS", "")
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or not count.isdecimal():
        return []
    passed = [socket.socket(fileno=_FIRST_PASSED + index) for index in range(int(count))]
    for each in passed:
        if each.family not in (socket.AF_INET, socket.AF_INET6) or each.type != socket.SOCK_STREAM:
            raise OSError("only TCP sockets can be passed")
        each.set_inheritable(False)
    return passed


def descriptor_limit() -> int:
    limit = 0 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
    return limit if limit > 0 else sys.maxsize


class Runner(web.AppRunner):
    """Serves an application. A client that hangs up cancels its request."""

    def __init__(self, app: web.Application, services: Services, *, shutdown_timeout: float) -> None:
        app.middlewares.append(self._admit)
        app.on_response_prepare.append(self._end_keep_alive)
        super().__init__(app, shutdown_timeout=shutdown_timeout, handler_cancellation=True)
        self.policy = services.policy
        self._models = services.models
        self.idle: dict[_Connection, asyncio.TimerHandle] = {}  # the longest idle first
        self._listeners: dict[socket.socket, asyncio.Task[None]] = {}
        self._spares: list[socket.socket] = []
        self._bodies: set[StreamReader] = set()  # of the requests that a drain waits for

    async def listen(self) -> None:
        """Start the application, and listen on the sockets that were passed, or the host's addresses."""
        await self.setup()
        assert self.server is not None
        self.server.request_factory = partial(_begin_request, self.server.request_factory)
        self.server.request_handler = partial(_handle_request, self.server.request_handler)
        listening = self.app[LISTENING]
        context = _renewing_context(listening.tls) if listening.tls else None
        if listening.passed:
            self._models.events.subscribe(Draining, self._leave_to_successor)
        for listener in listening.passed or await _bind(listening):
            listener.setblocking(False)
            listener.listen(_BACKLOG)
            self._listeners[listener] = asyncio.create_task(self._accept(listener, context))
        self.restock_spares()
        listening.port = next(iter(self._listeners)).getsockname()[1]

    def _leave_to_successor(self, _: Draining) -> None:
        """The port stays open, so a new connection can wait for the next daemon instead of being refused."""
        for accepting in self._listeners.values():
            accepting.cancel()

    async def cleanup(self) -> None:
        for body in self._bodies:
            if not body.is_eof():  # its client gets a 503 instead of a broken connection
                body.set_exception(self._models.unready())
        while self._listeners:
            listener, accepting = self._listeners.popitem()
            accepting.cancel()
            await asyncio.wait([accepting])
            listener.close()
        while self._spares:
            self._spares.pop().close()
        for connection in [each for each in self.idle if not each.is_open]:
            connection.drop()
        await super().cleanup()

    def restock_spares(self) -> bool:
        with suppress(OSError):
            while self._listeners and len(self._spares) < _SPARE_DESCRIPTORS:
                self._spares.append(socket.socket())
        return len(self._spares) == _SPARE_DESCRIPTORS

    def drop_idle(self, keep: int) -> None:
        """Refusing the newest instead would let idle connections lock everyone out, the probes too."""
        while len(self.idle) > keep:
            next(iter(self.idle)).drop()

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # A request that waits in the queue would hold its descriptor. Probes and scrapes give theirs back.
        if _is_overloaded(request) and (request.path.startswith("/v1/") or is_kserve(request)):
            message = f"The server is near its limit of {descriptor_limit():,} open files (ulimit -n)."
            raise RequestError(Outcome.REJECTED, message, retry_after_s=1.0, code="too_many_connections")
        if self._models.draining or not request.body_exists:
            return await handler(request)
        self._bodies.add(request.content)
        try:
            with self._models.holding_drain(record_of(request)):  # an upload is not in the queue yet
                return await handler(request)
        finally:
            self._bodies.discard(request.content)

    async def _end_keep_alive(self, request: web.Request, response: web.StreamResponse) -> None:
        """A balancer chooses a server for each connection, so a retry must come on a new one."""
        is_leaving = self._models.draining and response.status != HTTPStatus.SWITCHING_PROTOCOLS
        if is_leaving or _is_overloaded(request):
            response.force_close()
            response.headers["Connection"] = "close"

    async def _accept(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        while True:
            try:
                self._open((await asyncio.get_running_loop().sock_accept(listener))[0], context)
                with suppress(BlockingIOError):
                    for _ in range(_ACCEPTS_AT_ONCE - 1):
                        self._open(listener.accept()[0], context)
                await asyncio.sleep(0)  # for those that were dropped to close
            except ConnectionError:  # its client has left already
                pass
            except OSError:  # no descriptor is left
                self.drop_idle(keep=len(self.idle) // 2 + 1)
                if self._spares:
                    self._spares.pop().close()
                    with suppress(OSError):
                        self._open(listener.accept()[0], context)
                    self.restock_spares()
                await asyncio.sleep(_ACCEPT_RETRY_S)

    def _open(self, accepted: socket.socket, context: ssl.SSLContext | None) -> None:
        limit = descriptor_limit()
        in_use = accepted.fileno() if self.restock_spares() else limit
        excess = in_use - int(_CLOSE_IDLE_PAST * limit)
        self.drop_idle(keep=max(len(self.idle) - excess, int(_IDLE_KEPT * limit)))
        _Connection(self, accepted, context, is_overloaded=in_use >= _REFUSE_PAST * limit).start_idling()


class _Connection(web.RequestHandler):
    """Idle from being accepted, TLS handshake included, whenever none of its requests is being handled."""

    def __init__(
        self, runner: Runner, accepted: socket.socket, context: ssl.SSLContext | None, *, is_overloaded: bool
    ) -> None:
        assert runner.server is not None
        loop = asyncio.get_running_loop()
        super().__init__(runner.server, loop=loop, **_OPTIONS)
        self.is_overloaded = is_overloaded  # it has one of the last descriptors, which are for probes
        self.body: StreamReader | None = None  # of its latest request
        self.head_bytes = 0  # received since that body ended
        self._runner = runner
        self._socket = accepted
        self._open_transport: asyncio.Transport | None = None  # aiohttp forgets its own before it has flushed
        self._write_timeout: asyncio.TimerHandle | None = None
        self._handshake = loop.create_task(loop.connect_accepted_socket(lambda: self, accepted, ssl=context))
        self._handshake.add_done_callback(self._forget_if_failed)

    @property
    def is_open(self) -> bool:
        return self._open_transport is not None

    def start_idling(self) -> None:
        if self not in self._runner.idle:
            self._runner.idle[self] = self._drop_later()
            self._runner.drop_idle(keep=self._runner.policy.current.api.max_idle_connections)

    def stop_idling(self) -> None:
        if timer := self._runner.idle.pop(self, None):
            timer.cancel()

    def drop(self) -> None:
        self.stop_idling()
        if self._open_transport is not None:
            self._open_transport.abort()
        elif not self._handshake.done():
            with suppress(OSError):  # the event loop owns the socket, and closes it on seeing this
                self._socket.shutdown(socket.SHUT_RDWR)

    def _drop_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._runner.policy.current.api.idle_timeout, self.drop)

    def _forget_if_failed(self, handshake: asyncio.Task[Any]) -> None:
        if handshake.cancelled() or handshake.exception():
            self.stop_idling()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._open_transport = self.transport
        self.start_idling()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._open_transport = self.body = None
        self.stop_idling()
        self._cancel_write_timeout()
        super().connection_lost(exc)
        if self.is_overloaded:  # before a file takes its descriptor
            asyncio.get_running_loop().call_soon(self._runner.restock_spares)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timeout = self._drop_later()

    def resume_writing(self) -> None:
        self._cancel_write_timeout()
        super().resume_writing()

    def _cancel_write_timeout(self) -> None:
        if self._write_timeout:
            self._write_timeout.cancel()
        self._write_timeout = None

    def data_received(self, data: bytes) -> None:
        is_between_bodies = self.body is None or self.body.is_eof()
        if self in self._runner.idle and not self._write_timeout and is_between_bodies:
            self.head_bytes += len(data)
        super().data_received(data)
        if self.head_bytes > MAX_HEAD_BYTES:
            # If the head has ended, aiohttp has woken its task, which resets the count before this runs.
            asyncio.get_running_loop().call_soon(self._refuse_long_head)

    def _refuse_long_head(self) -> None:
        if self.head_bytes > MAX_HEAD_BYTES and self in self._runner.idle and self.transport:
            self.transport.write(_TOO_LARGE)
            self.force_close()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log and echo the line that it could not parse, which may hold a key."""
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong) or "Too many headers" in exc.message:
            words = "The request has more than 128 headers, or a line over 8,190 bytes."
            problem = Problem(Outcome.INVALID, 431, "headers_too_large", words)
        else:
            problem = Problem(Outcome.INVALID, 400, "invalid_http", "The request is not valid HTTP/1.1.")
        log.debug("refused a request that could not be parsed: %s", problem.code)
        response = problem.response()
        response.force_close()
        return response


async def _bind(listening: Listening) -> list[socket.socket]:
    loop = asyncio.get_running_loop()
    bound = await loop.create_server(asyncio.Protocol, listening.host, listening.port, start_serving=False)
    with closing(bound):
        return [socket.socket(fileno=socket.dup(each.fileno())) for each in bound.sockets]


def _begin_request(make: Any, head: Any, body: StreamReader, connection: Any, *rest: Any) -> Any:
    """More of the body can arrive before the handler's task starts."""
    connection.body, connection.head_bytes = body, 0
    return make(head, body, connection, *rest)


async def _handle_request(route: Any, request: Any) -> Any:
    connection: _Connection = request.protocol
    connection.stop_idling()
    try:
        return await route(request)
    finally:
        if connection.is_open:
            connection.start_idling()


def _renewing_context(tls: Tls) -> ssl.SSLContext:
    """Each new connection gets the certificates that were read last."""

    def use_the_latest(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _first: object) -> None:
        connection.context = tls.context

    tls.context.sni_callback = use_the_latest  # called in every handshake, with a name or without
    return tls.context


def _is_overloaded(request: web.Request) -> bool:
    return isinstance(request.protocol, _Connection) and request.protocol.is_overloaded
