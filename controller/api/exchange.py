"""What every HTTP request gets: an id, a Server-Timing header, OpenAI's error body and a ledger entry."""

import asyncio
import logging
from dataclasses import dataclass
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from controller.api.errors import Problem, describe
from controller.core.outcome import Outcome
from controller.core.traits import Task, Traits
from controller.service.accounts.entry import Door, Entry, request_id
from controller.service.accounts.ledger import Ledger
from controller.service.accounts.stages import Stage
from controller.service.live.session import ROUTE as LIVE_ROUTE
from controller.service.services import Services

log = logging.getLogger(__name__)

_HUNG_UP = 499  # nginx's number for it
_AUDIO_ROUTES = {
    "POST /v1/audio/transcriptions": Traits(Task.TRANSCRIBE),
    "POST /v1/audio/translations": Traits(Task.TRANSLATE),
}


@dataclass(slots=True)
class Exchange:
    entry: Entry
    problem: Problem | None = None

    @property
    def id(self) -> str:
        return self.entry.id

    def fail(self, error: Exception, request: web.Request) -> Problem:
        problem = self.problem = describe(error, request)
        entry = self.entry
        entry.outcome, entry.code, entry.param = problem.outcome, problem.code, problem.param
        entry.cause = problem.message if problem.status >= 500 else None
        if problem.code == "internal_error":
            log.error("request %s went wrong", self.id, exc_info=error)
        return problem


_KEY = web.RequestKey("exchange", Exchange)


def exchange_of(request: web.Request) -> Exchange:
    exchange = request.get(_KEY)
    if exchange is None:
        route = f"{request.method} {request.path[:200]}"  # without the query, which may hold a key
        entry = Entry(
            Door.WEBSOCKET if route == LIVE_ROUTE else Door.HTTP,
            route,
            request_id(request.headers.get("x-request-id", "")),
            traits=_AUDIO_ROUTES.get(route) or Traits(),
        )
        if route not in _AUDIO_ROUTES:
            entry.stages.enter(Stage.POSTPROCESSING, entry.stages.started_s)  # there is only a reply to make
        exchange = request[_KEY] = Exchange(entry)
    return exchange


def install(app: web.Application, services: Services) -> None:
    """Install it before any other middleware, so that it sees their refusals."""

    @web.middleware
    async def account(request: web.Request, handler: Handler) -> web.StreamResponse:
        exchange = exchange_of(request)
        exchange.entry.status = _HUNG_UP
        try:
            return await _answer(request, handler, exchange)
        except ConnectionError:
            raise asyncio.CancelledError from None
        finally:
            _record(exchange, services.ledger)

    app.middlewares.append(account)
    app.on_response_prepare.append(_add_headers)


async def _answer(request: web.Request, handler: Handler, exchange: Exchange) -> web.StreamResponse:
    entry = exchange.entry
    try:
        response = await handler(request)
    except web.HTTPRedirection as redirection:
        entry.status, entry.outcome = redirection.status, Outcome.COMPLETED
        raise
    except ConnectionError:
        raise
    except Exception as error:
        response = exchange.fail(error, request).response()
    # aiohttp would send it after the middlewares have returned, where that could not be timed.
    entry.stages.enter(Stage.SENDING)
    if isinstance(response, web.Response):
        await response.prepare(request)
        await response.write_eof()
    entry.status = response.status
    if exchange.problem is None:
        entry.outcome = Outcome.COMPLETED
    return response


def _record(exchange: Exchange, ledger: Ledger) -> None:
    entry = exchange.entry
    # An open socket records each of its utterances itself.
    if entry.route in _AUDIO_ROUTES or (entry.door is Door.WEBSOCKET and exchange.problem):
        ledger.record(entry)
    else:
        is_poll = entry.door is Door.HTTP and exchange.problem is None
        ledger.mention(entry, logging.DEBUG if is_poll else logging.INFO)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    entry = exchange_of(request).entry
    response.headers["x-request-id"] = entry.id
    if entry.retries:
        response.headers["x-shortcue-retries"] = str(entry.retries)
    response.headers["Server-Timing"] = entry.stages.server_timing()
    if response.status == HTTPStatus.SWITCHING_PROTOCOLS:  # hanging up is how a socket usually ends
        entry.status, entry.outcome = response.status, Outcome.COMPLETED
        entry.stages.enter(Stage.CAPTURE)
