"""Lets an HTTP request in only if its caller may make it, and leaves the caller on the request."""

from aiohttp import web
from aiohttp.typedefs import Handler

from controller.policy.access import Right
from controller.service.access import Caller
from controller.service.failure import RequestError
from controller.service.services import Services

_PROBES = ("/healthz", "/readyz")
_CALLER = web.RequestKey("caller", Caller)


def caller_of(request: web.BaseRequest) -> Caller | None:
    """None for a probe, and for a request that was not let in."""
    return request.get(_CALLER)


def admitted_caller(request: web.BaseRequest) -> Caller:
    """For a route's handler, which runs only for those let in."""
    return request[_CALLER]


def right_for(request: web.Request) -> Right:
    """Whatever is added outside /v1 is for operators, without having to say so."""
    return Right.TRANSCRIBE if request.path.startswith("/v1/") or request.method == "POST" else Right.MONITOR


def install(app: web.Application, services: Services) -> None:
    gatekeeper = services.gatekeeper

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in _PROBES:
            request[_CALLER] = gatekeeper.identify(request.headers, right_for(request))
            return await handler(request)
        try:
            return await handler(request)
        except RequestError as error:
            if not gatekeeper.needs_keys:
                raise
            message = "The server is not ready. /status has the cause."  # which names backends
            raise RequestError(error.outcome, message) from None

    app.middlewares.append(guard)
