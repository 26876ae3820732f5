"""What the HTTP door does while the daemon drains."""

from http import HTTPStatus

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from controller.service.dispatch.dispatcher import Dispatcher


class Parting:
    def __init__(self, app: web.Application, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._bodies: set[StreamReader] = set()
        app.middlewares.append(self._hold_drain)
        app.on_response_prepare.append(self._end_keep_alive)

    def refuse_unfinished_uploads(self) -> None:
        """Once the time is up. Their clients get a 503 instead of a broken connection."""
        for body in self._bodies:
            if not body.is_eof():
                body.set_exception(self._dispatcher.unready())

    @web.middleware
    async def _hold_drain(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """An upload is not in the queue yet, so the queue alone would not wait for it."""
        if self._dispatcher.draining or not request.body_exists:
            return await handler(request)
        body = request.content
        self._bodies.add(body)
        try:
            with self._dispatcher.holding_drain():
                return await handler(request)
        finally:
            self._bodies.discard(body)

    async def _end_keep_alive(self, _: web.Request, response: web.StreamResponse) -> None:
        """A balancer chooses a server for each connection, so a retry must come on a new one."""
        if self._dispatcher.draining and response.status != HTTPStatus.SWITCHING_PROTOCOLS:
            response.force_close()
            response.headers["Connection"] = "close"
