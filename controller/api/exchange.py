"""What every HTTP request gets: an id, a Server-Timing header, OpenAI's error body and one log line."""

import asyncio
import logging
import random
import re
import time
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from controller.api.errors import Problem, describe
from controller.core.outcome import Outcome
from controller.service.services import Services
from controller.service.transcription import Transcription

log = logging.getLogger(__name__)

_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


@dataclass(slots=True)
class Exchange:
    id: str
    started: float = field(default_factory=time.perf_counter)
    uploaded: float | None = None
    transcription: Transcription | None = None
    problem: Problem | None = None

    def stages_ms(self) -> dict[str, float]:
        """`total` runs from the end of the upload. A long file's decoding overlaps its other stages."""
        stages_s = {}
        if self.uploaded is not None:
            stages_s["upload"] = self.uploaded - self.started
        if self.transcription:
            stages_s["decode"] = self.transcription.decode_s
            stages_s["queue"] = self.transcription.ticket.queue_s
            stages_s["inference"] = self.transcription.ticket.inference_s
        stages_s["total"] = time.perf_counter() - (self.uploaded or self.started)
        return {stage: 1000 * seconds for stage, seconds in stages_s.items()}

    def fail(self, error: Exception, request: web.Request) -> Problem:
        self.problem = describe(error, request)
        if self.problem.code == "internal_error":
            log.error("id=%s went wrong", self.id, exc_info=error)
        return self.problem


_KEY = web.RequestKey("exchange", Exchange)


def exchange_of(request: web.Request) -> Exchange:
    exchange = request.get(_KEY)
    if exchange is None:
        offered = request.headers.get("x-request-id", "")
        request_id = offered if _SANE_ID.fullmatch(offered) else f"req_{random.getrandbits(96):024x}"
        exchange = request[_KEY] = Exchange(request_id)
    return exchange


def install(app: web.Application, services: Services) -> None:
    app.middlewares.append(account)
    app.on_response_prepare.append(add_headers)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    exchange = exchange_of(request)
    response.headers["x-request-id"] = exchange.id
    response.headers["Server-Timing"] = ", ".join(
        f"{stage};dur={ms:.2f}" for stage, ms in exchange.stages_ms().items()
    )


@web.middleware
async def account(request: web.Request, handler: Handler) -> web.StreamResponse:
    exchange = exchange_of(request)
    status, outcome = 499, Outcome.CANCELLED
    try:
        try:
            response = await handler(request)
        except web.HTTPRedirection as redirection:
            status, outcome = redirection.status, Outcome.COMPLETED
            raise
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            response = exchange.fail(error, request).response()
        status, outcome = response.status, exchange.problem.outcome if exchange.problem else Outcome.COMPLETED
        return response
    finally:
        _log(request, exchange, status, outcome)


def _log(request: web.Request, exchange: Exchange, status: int, outcome: Outcome) -> None:
    is_poll = request.method in ("GET", "HEAD") and outcome is Outcome.COMPLETED
    level = logging.DEBUG if is_poll else logging.INFO
    if not log.isEnabledFor(level):
        return
    # The path stays percent-encoded and the query is left out, so a client cannot forge a line or leak a key.
    path = request.rel_url.raw_path[:200]
    fields = [f"{request.method} {path} {status} id={exchange.id} outcome={outcome}"]
    if done := exchange.transcription:
        fields.append(
            f"audio_s={done.duration_s:.2f} language={done.language or '-'} calls={done.backend_calls}"
        )
    fields += [f"{stage}_ms={ms:.1f}" for stage, ms in exchange.stages_ms().items()]
    if problem := exchange.problem:
        # A message about a client's mistake may quote what it sent.
        fields.append(f"code={problem.code}" + (f" param={problem.param}" if problem.param else ""))
        if problem.status >= 500:
            fields.append(f"cause={problem.message!r}")
    log.log(level, " ".join(fields))
