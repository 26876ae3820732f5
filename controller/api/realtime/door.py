"""Decides whether a socket may open. A refusal is plain HTTP, like those of the other routes."""

from aiohttp import hdrs, web

from controller.api.guard import admitted_caller
from controller.api.realtime.connection import Connection
from controller.core.outcome import Outcome
from controller.service.entrance.allowance import Claim
from controller.service.failure import RequestError
from controller.service.invalid import InvalidRequestError
from controller.service.services import Services

_PROTOCOL = "realtime"
_MAX_MESSAGE_BYTES = 21 * 2**20  # the protocol allows 15 MiB of audio in an event, which base64 makes 20
_RETRY_AFTER_S = 5.0


class RealtimeDoor:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._connections: set[Connection] = set()
        services.dispatcher.on_drain.append(self._drain)

    def table(self) -> list[web.RouteDef]:
        return [web.get("/v1/realtime", self._open, allow_head=False)]

    async def _open(self, request: web.Request) -> web.StreamResponse:
        # Audio does not deflate enough to repay the CPU.
        socket = web.WebSocketResponse(
            protocols=_chosen_protocol(request), compress=False, max_msg_size=_MAX_MESSAGE_BYTES
        )
        self._check(request, socket)
        connection = Connection(self._services, request, socket)
        place = self._take_place(admitted_caller(request).tenant)
        self._connections.add(connection)
        self._services.live_sessions.add(connection)
        try:
            with self._services.dispatcher.holding_drain():
                await connection.serve()
        finally:
            place.hold(0)
            self._connections.remove(connection)
            self._services.live_sessions.remove(connection)
        return socket

    def _check(self, request: web.Request, socket: web.WebSocketResponse) -> None:
        if not socket.can_prepare(request):
            message = "/v1/realtime is a WebSocket. Files go to /v1/audio/transcriptions."
            raise InvalidRequestError(message, code="websocket_required")
        if request.query.get("intent", "transcription") != "transcription":
            message = "This server only transcribes. Connect with intent=transcription."
            raise InvalidRequestError(message, param="intent", code="unsupported_value")
        if not self._services.dispatcher.ready:
            raise self._services.dispatcher.unready()

    def _take_place(self, tenant: str) -> Claim:
        place = Claim(self._services.intake.live_connections, tenant)
        if not place.try_to_hold(1):
            message = "All live connections open to this tenant are in use (realtime.max_connections)."
            raise RequestError(
                Outcome.REJECTED, message, retry_after_s=_RETRY_AFTER_S, code="too_many_connections"
            )
        return place

    def _drain(self) -> None:
        for connection in self._connections:
            connection.drain()


def _chosen_protocol(request: web.Request) -> list[str]:
    """One that was offered. With none in common a browser hangs up, and aiohttp logs the offered key."""
    offered = [name.strip() for name in request.headers.get(hdrs.SEC_WEBSOCKET_PROTOCOL, "").split(",")]
    return [_PROTOCOL] if _PROTOCOL in offered else offered[:1]
