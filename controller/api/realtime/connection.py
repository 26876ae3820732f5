"""A socket: whether it may open, events in, events out, and the ways in which it ends.

Reading, writing and transcribing never wait for each other. When the server is the one to end it, the speech
already heard is transcribed, and the socket closes with the reason. Voice frameworks take an error event as
fatal and reconnect after a plain close, so one is sent only if the client is at fault.
"""

import asyncio
import json
import logging
import secrets
import socket as sockets
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from aiohttp import WSCloseCode, WSMsgType, hdrs, web

from controller.api.exchange import AUDIO_ROUTES, describe, record_of
from controller.api.realtime import client_secrets, events
from controller.api.realtime.events import Event, Session, SessionConfig
from controller.core.request import Outcome, Task
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.events import Draining
from controller.service.intake import Claim
from controller.service.live import ROUTE, LiveSession, Note
from controller.service.record import Frontend
from controller.service.services import Services

log = logging.getLogger(__name__)

_PROTOCOL = "realtime"
_MAX_MESSAGE_BYTES = 21 * 2**20  # the protocol allows 15 MiB of audio in an event, which base64 makes 20
_MAX_UNSENT_BYTES = 2**20
_REVIEW_EVERY_S = 1.0  # the key and the idle time
_GOODBYE_S = 20.0  # for the client to read the last events, and to answer the close
_SEND_BUFFER_BYTES = 2**16  # the kernel would grow it to megabytes, and so hide a client that does not read

_Ending = tuple[RequestError, WSCloseCode]


def install(app: web.Application, services: Services) -> None:
    def drain(_: Draining) -> None:
        error = RequestError(Outcome.UNAVAILABLE, "The server is stopping.", code="server_stopping")
        for session in services.live_sessions:
            if isinstance(session, Connection):
                session.end(error, WSCloseCode.GOING_AWAY)

    method, path = ROUTE.split()
    app.router.add_route(method, path, partial(_open, services))
    app[AUDIO_ROUTES][ROUTE] = Frontend.WEBSOCKET, Task.TRANSCRIBE
    services.events.subscribe(Draining, drain)
    client_secrets.install(app, services)


async def _open(services: Services, request: web.Request) -> web.StreamResponse:
    """A refusal is plain HTTP, like those of the other routes."""
    # Audio does not deflate enough to repay the CPU.
    socket = web.WebSocketResponse(
        protocols=_chosen_protocol(request), compress=False, max_msg_size=_MAX_MESSAGE_BYTES
    )
    if not socket.can_prepare(request):
        message = "/v1/realtime is a WebSocket. Files go to /v1/audio/transcriptions."
        raise InvalidRequestError(message, code="websocket_required")
    if request.query.get("intent", "transcription") != "transcription":
        message = "This server only transcribes. Connect with intent=transcription."
        raise InvalidRequestError(message, param="intent", code="unsupported_value")
    if not services.models.ready:
        raise services.models.unready()
    connection = Connection(services, request, socket)
    place = Claim(services.intake.live_connections, record_of(request).attributes.tenant)
    if not place.try_to_hold(1):
        message = "All live connections open to this tenant are in use (realtime.max_connections)."
        raise RequestError(Outcome.REJECTED, message, retry_after_s=5.0, code="too_many_connections")
    services.live_sessions.add(connection)
    try:
        with place, services.models.holding_drain(record_of(request)):
            await connection.serve()
    finally:
        services.live_sessions.remove(connection)
    return socket


def _chosen_protocol(request: web.Request) -> list[str]:
    """One that was offered. With none in common a browser hangs up, and aiohttp logs the offered key."""
    offered = [name.strip() for name in request.headers.get(hdrs.SEC_WEBSOCKET_PROTOCOL, "").split(",")]
    return [_PROTOCOL] if _PROTOCOL in offered else offered[:1]


class Connection:
    """Whoever has an event to send never waits for the client to read."""

    def __init__(self, services: Services, request: web.Request, socket: web.WebSocketResponse) -> None:
        self._services = services
        self._request = request
        self._socket = socket
        self._id = events.new_session_id()
        self._policy = services.policy.current  # under which the caller was last identified
        self._attributes = record_of(request).attributes
        grant = request.get(client_secrets.GRANT)
        self._credentials = grant.credentials if grant else request.headers
        self._config = grant.config if grant else SessionConfig.usual(services, request.query.get("model"))
        self._config = self._still_served(self._config)
        self._outbox: asyncio.Queue[str | None] = asyncio.Queue()  # None follows the last
        self._unsent_bytes = 0
        self._overflowed = False
        options, rules = self._config.options(self._attributes), self._config.rules(self._policy)
        self._session = LiveSession(services, self._config.encoding, options, rules, self._tell)
        self._session.trace_headers = record_of(request).trace_headers
        self._session.may_overflow = record_of(request).may_overflow
        self._ending: asyncio.Future[_Ending] = asyncio.get_running_loop().create_future()
        self._acting = asyncio.Lock()  # a long append is heard in steps, and must be heard whole
        self._active_s = time.monotonic()

    async def serve(self) -> None:
        await self._socket.prepare(self._request)
        if raw := self._socket.get_extra_info("socket"):
            raw.setsockopt(sockets.SOL_SOCKET, sockets.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._send({"type": "session.created", "session": self._config.as_json(self._id)})
        reading = asyncio.create_task(self._read())
        writing = asyncio.create_task(self._write())
        finishing = asyncio.create_task(self._finish())
        try:
            done, _ = await asyncio.wait([reading, writing, finishing], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            if finishing in done:
                self._session.items.cancel()  # any that are left are those of a client that does not read
                await self._say_goodbye(reading, writing)
        except ConnectionError:
            raise
        except Exception:
            log.exception("live connection %s went wrong", record_of(self._request).id)
            await self._socket.close(code=WSCloseCode.INTERNAL_ERROR, drain=False)
        finally:
            self._session.items.cancel()
            for task in (reading, writing, finishing):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # the socket has already ended for another reason

    def end(self, error: RequestError, close_code: WSCloseCode) -> None:
        if not self._ending.done():
            self._ending.set_result((error, close_code))

    def _send(self, event: Event, *, last: bool = False) -> None:
        """After an overflow only the last is taken, so what the client does get has no gaps."""
        if self._overflowed and not last:
            return
        message = json.dumps({**event, "event_id": f"event_{secrets.token_hex(10)}"}, separators=(",", ":"))
        self._unsent_bytes += len(message)  # it is ASCII
        self._outbox.put_nowait(message)
        if not last and self._unsent_bytes > _MAX_UNSENT_BYTES:
            self._overflowed = True
            self.end(*_slow_reader())

    async def _write(self) -> None:
        while message := await self._outbox.get():
            await self._socket.send_str(message)
            self._unsent_bytes -= len(message)

    async def _read(self) -> None:
        """Once it is ending, events are read and dropped: pings still need their answers."""
        async for message in self._socket:
            if message.type is WSMsgType.ERROR:  # aiohttp has closed it, with the code for the fault
                return
            self._active_s = time.monotonic()
            if not self._ending.done():
                async with self._acting:
                    await self._answer(message.data)
            await asyncio.sleep(0)  # messages already received would otherwise be read without a pause

    async def _answer(self, message: object) -> None:
        event: Event = {}
        try:
            event = events.parse_event(message)
            match event.get("type"):
                case "input_audio_buffer.append":
                    await self._session.append(events.audio_of(event))
                case "input_audio_buffer.commit":
                    self._session.commit()
                case "input_audio_buffer.clear":
                    self._session.clear()
                    self._send({"type": "input_audio_buffer.cleared"})
                case "session.update":
                    await self._update(events.update_of(event))
                case other:
                    raise events.unknown_type(other)
        except RequestError as error:
            self._send(events.error_event(describe(error), event.get("event_id")))

    async def _update(self, update: Session) -> None:
        """All of it applies, or none."""
        config = self._config.updated(update, self._services)
        rules = config.rules(self._services.policy.current)
        await self._session.configure(config.encoding, rules, config.options(self._attributes))
        self._config = config
        self._note_model(config)
        self._send({"type": "session.updated", "session": config.as_json(self._id)})

    def _follow_policy(self) -> None:
        """A socket can stay open for days, and must not outlive its key or its model."""
        if self._policy is self._services.policy.current:
            return
        self._policy = self._services.policy.current
        try:
            caller = self._services.authenticator.identify(self._credentials)
            self._attributes = caller.attributes(live=True)
        except RequestError as error:
            self.end(error, WSCloseCode.POLICY_VIOLATION)
        try:
            self._config = self._still_served(self._config)
            self._session.options = self._config.options(self._attributes)
        except RequestError as error:  # what it has heard still goes to the model that is leaving
            self.end(error, WSCloseCode.GOING_AWAY)

    def _still_served(self, config: SessionConfig) -> SessionConfig:
        """If its model has been removed, another may have its name as an alias. Raises RequestError."""
        if config.served_by not in (models := self._services.models).serving:
            config = replace(config, served_by=models.choose(config.served_by and config.model).name)
        self._note_model(config)
        return config

    def _note_model(self, config: SessionConfig) -> None:
        """A model that is removed stays until the sockets that use it have closed."""
        model = self._services.models.named(config.served_by)
        record_of(self._request).ask_for(model.name, model.public_name)

    def _end_if_idle(self) -> None:
        idle_s = self._policy.realtime.idle_timeout
        if time.monotonic() - self._active_s >= idle_s and self._session.items.settled.is_set():
            message = f"Nothing came for {idle_s:g} s (realtime.idle_timeout)."
            self.end(InvalidRequestError(message, code="idle_timeout"), WSCloseCode.OK)

    def _tell(self, note: Note) -> None:
        self._active_s = time.monotonic()
        for event in events.events_for(note):
            self._send(event)

    async def _finish(self) -> None:
        """Wait for a reason to end, and then for the text of all that was heard."""
        while not self._ending.done():
            await asyncio.wait([self._ending], timeout=_REVIEW_EVERY_S)
            self._follow_policy()
            self._end_if_idle()
        if not self._overflowed:
            async with self._acting:
                self._session.flush()
            await self._session.items.settled.wait()

    async def _say_goodbye(self, reading: asyncio.Task[None], writing: asyncio.Task[None]) -> None:
        error, close_code = _slow_reader() if self._overflowed else self._ending.result()
        problem = describe(error)
        record_of(self._request).code = problem.code
        if close_code is WSCloseCode.POLICY_VIOLATION:
            message = f"{problem.message} Audio was heard up to {self._session.position_ms} ms."
            self._send(events.error_event(replace(problem, message=message)), last=True)
        self._outbox.put_nowait(None)
        with suppress(TimeoutError):
            async with asyncio.timeout(_GOODBYE_S):
                await writing
                # With a reader at work, aiohttp hangs up without waiting for the client's own close. If the
                # client is still sending, that resets the connection and can cost it the last events.
                reading.cancel()
                await asyncio.wait([reading])
                await self._socket.close(code=close_code, message=problem.code.encode())
                return
        if transport := self._request.transport:
            transport.abort()


def _slow_reader() -> _Ending:
    waited = f"{_MAX_UNSENT_BYTES >> 20} MiB of events waited"
    message = f"The client reads too slowly: {waited}. Later ones are lost."
    return InvalidRequestError(message, code="slow_reader"), WSCloseCode.POLICY_VIOLATION
