"""The routes for operators and their machines: health, metrics, the status, and the page that shows it."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from controller.api.exchange import fail, record_of
from controller.service.access import UnknownCallerError
from controller.service.errors import InvalidRequestError
from controller.service.models import Models
from controller.telemetry.explain import MISSES_KEPT, REQUESTS_KEPT
from controller.telemetry.metrics.collector import Metrics
from controller.telemetry.status import Status

_PAGE = Path(__file__).with_name("page")
_INDEX = _PAGE / "index.html"
_KEY_REFUSALS = ("invalid_api_key", "permission_denied")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def install_monitoring(app: web.Application, models: Models, metrics: Metrics, status: Status) -> None:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        if not models.ready:
            raise models.unready()
        return web.Response(text="ok\n")

    async def scrape(_: web.Request) -> web.Response:
        body = await metrics.exposition()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def report(request: web.Request) -> web.Response:
        history_s = _history_s(request.query["history"]) if "history" in request.query else None
        return _json_response(status.report(models.choose(request.query.get("model")), history_s))

    async def explain(request: web.Request) -> web.Response:
        if not (request_id := request.query.get("id", "").strip()):
            raise InvalidRequestError("Give a reply's x-request-id, as /explain?id=ID.", param="id")
        if not (found := status.explainer.explain(request_id)):
            message = (
                f"This daemon does not remember a request {request_id[:128]!r}. It keeps its last "
                f"{REQUESTS_KEPT:,}, and its last {MISSES_KEPT:,} misses, until it stops. Look in the log, "
                "or ask the other daemons. For a job, use `shortcue jobs show`."
            )
            raise InvalidRequestError(message, param="id", code="request_not_found", status=404)
        return _json_response({"requests": found})

    page = _page_handlers()
    app.add_routes(
        [
            web.get("/healthz", alive),
            web.get("/readyz", ready),
            web.get("/metrics", scrape),
            web.get("/status", report),
            web.get("/explain", explain),
            *(web.get(path, handler) for path, handler in page.items()),
        ]
    )
    app.middlewares.insert(1, _asking_for_a_key(page))  # inside the exchange, and around the guard


def _json_response(document: object) -> web.Response:
    # A browser refuses a whole document that holds a NaN or an infinity.
    finite = json.loads(json.dumps(document), parse_constant=lambda _: None)
    return web.json_response(finite, headers={"Cache-Control": "no-store"})


def _asking_for_a_key(page: Mapping[str, Handler]) -> Middleware:
    """A browser whose key is refused still gets the page, which holds no data, and can ask for another."""

    @web.middleware
    async def ask(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except InvalidRequestError as error:
            if error.code not in _KEY_REFUSALS or request.method != hdrs.METH_GET:
                raise
            if request.path == "/" and "text/html" in request.headers.get(hdrs.ACCEPT, ""):
                problem, response = fail(record_of(request), error), await page["/"](request)
                response.set_status(problem.status)
                response.headers.update(problem.headers)
                return response
            if request.path != "/" and request.path in page:
                return await page[request.path](request)
            if isinstance(error, UnknownCallerError) and "x-requested-with" in request.headers:
                error.challenge = "Bearer"  # with Basic, the browser would hold the reply behind its dialog
            raise

    return ask


def _history_s(text: str) -> float:
    history_s = math.nan
    with suppress(ValueError):
        history_s = float(text)
    if not history_s >= 0:
        raise InvalidRequestError("history is a number of seconds, such as 600.", param="history")
    return history_s


def _page_handlers() -> dict[str, Handler]:
    headers = {
        "Content-Security-Policy": _security_policy(_INDEX.read_text("utf-8")),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }

    async def serve(text: str, content_type: str, _: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=headers)

    files = {f"/page/{it.name}": it for it in _PAGE.iterdir() if it.suffix in _TYPES and it != _INDEX}
    files["/"] = _INDEX
    return {path: partial(serve, it.read_text("utf-8"), _TYPES[it.suffix]) for path, it in files.items()}


def _security_policy(html: str) -> str:
    """It lets a browser load nothing but the page's own files."""
    scripts = re.findall("<script>(.*?)</script>", html, re.DOTALL)
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    inline = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'none'; script-src 'self' {inline}; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
