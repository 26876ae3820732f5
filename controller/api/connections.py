"""Bounds HTTP connections outside their requests: those that idle, stall in their headers, or do not read.

aiohttp has no hook for these, so this extends its server and its protocol, through three private names:
`_make_server`, `_request_count` and `_messages`. tests/api/test_backpressure.py fails if one of them goes.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from controller.api.errors import Problem
from controller.core.outcome import Outcome
from controller.service.live_policy import LivePolicy

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 2**16  # of a request's line and headers, while they are incomplete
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


class Runner(web.AppRunner):
    """A client that hangs up cancels its request."""

    def __init__(self, app: web.Application, policy: LivePolicy, *, shutdown_timeout: float) -> None:
        super().__init__(app, shutdown_timeout=shutdown_timeout)
        self._policy = policy

    async def _make_server(self) -> web.Server:
        return _Server(await super()._make_server(), self._policy)


class _Server(web.Server):
    def __init__(self, plain: web.Server, policy: LivePolicy) -> None:
        super().__init__(self._handle, request_factory=self._begin, handler_cancellation=True)
        self.policy = policy
        self._route: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]] = plain.request_handler
        self._make = plain.request_factory
        self._idle: dict[_Connection, asyncio.TimerHandle] = {}  # the longest idle first

    def __call__(self) -> web.RequestHandler:
        return _Connection(self)

    def is_idle(self, connection: "_Connection") -> bool:
        return connection in self._idle

    def rest(self, connection: "_Connection") -> None:
        self._idle[connection] = connection.drop_in_time()
        # Refusing the newest instead would let idle connections lock everyone out, the probes too.
        while len(self._idle) > self.policy.current.api.max_idle_connections:
            oldest = next(iter(self._idle))
            self.rouse(oldest)
            oldest.drop()

    def rouse(self, connection: "_Connection") -> None:
        if timer := self._idle.pop(connection, None):
            timer.cancel()

    def _begin(self, message: Any, body: StreamReader, connection: Any, *rest: Any) -> web.BaseRequest:
        connection.body = body  # more of it can arrive before the handler's task starts
        return self._make(message, body, connection, *rest)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        assert isinstance(connection, _Connection)
        self.rouse(connection)
        try:
            return await self._route(request)
        finally:
            if connection.is_open:
                self.rest(connection)


class _Connection(web.RequestHandler):
    def __init__(self, server: _Server) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **_OPTIONS)
        self.body: StreamReader | None = None  # of the last request that began to be handled
        self._server = server
        self._socket: asyncio.Transport | None = None  # aiohttp forgets its own while that still flushes
        self._unread: asyncio.TimerHandle | None = None
        self._head_bytes = 0

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def drop(self) -> None:
        if self._socket is not None:
            self._socket.abort()

    def drop_in_time(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._server.policy.current.api.idle_timeout, self.drop)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = self.transport
        self._server.rest(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._socket = self.body = None
        self._server.rouse(self)
        self._stop_waiting_for_reader()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread = self.drop_in_time()

    def resume_writing(self) -> None:
        self._stop_waiting_for_reader()
        super().resume_writing()

    def _stop_waiting_for_reader(self) -> None:
        if self._unread:
            self._unread.cancel()

    def data_received(self, data: bytes) -> None:
        requests = self._request_count
        is_head = (
            self._server.is_idle(self) and not self._messages and (self.body is None or self.body.is_eof())
        )
        super().data_received(data)
        self._head_bytes = self._head_bytes + len(data) if is_head and requests == self._request_count else 0
        if self._head_bytes > MAX_HEAD_BYTES and self.transport:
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
