"""Lets an HTTP request in only if its caller may make it, and writes the caller in its record.

A browser lets any page post a form or open a WebSocket to any address, loopback included, and says whose
page it is in `Origin`. A site can also point its own DNS name at the daemon (DNS rebinding). Its page is
then of the same origin, and only `Host` gives it away. No such page has a key, so keys need neither check.
"""

import socket
from contextlib import suppress
from ipaddress import ip_address

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from controller.api.connections import LISTENING
from controller.api.exchange import is_kserve, record_of
from controller.api.realtime import client_secrets
from controller.policy.access import ANY, Right
from controller.service.access import allows_overflow
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.record import Frontend
from controller.service.services import Services

# A kubelet or a balancer has no key or certificate, and names any host.
_PROBES = ("/healthz", "/readyz", "/health")
_PRIVATE_DOMAINS = (".localhost", ".internal", ".svc", ".local", ".home.arpa")  # none is in public DNS
_PAGE_FILES = "/page/"  # the status page's scripts, which are sent for with `Origin` and hold no data
_PREFLIGHT_AGE_S = 600


def install(app: web.Application, services: Services) -> None:
    tls, authenticator = app[LISTENING].tls, services.authenticator
    own_names = {socket.gethostname().lower(), app[LISTENING].host.lower()}

    def is_listed(request: web.Request) -> bool:
        origin, listed = request.headers.get(hdrs.ORIGIN), services.policy.current.access.origins
        return origin is not None and (origin in listed or ANY in listed)

    def knows_host(request: web.Request) -> bool:
        name, listed = _host_name(request), services.policy.current.access.hosts
        # Over TLS, the browser has checked the name against our certificate.
        return request.secure or _is_private(name) or name in own_names or name in listed or ANY in listed

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open, is_probe = not authenticator.needs_keys, request.path in _PROBES
        # A certificate that the authority did not sign has already failed the handshake.
        if tls and tls.files.ca and not is_probe and not request.get_extra_info("peercert"):
            raise _forbidden("This server needs a TLS client certificate.", "certificate_required")
        if is_open and not is_probe and not knows_host(request):
            message = f"This server has no keys, and access.hosts does not list {_host_name(request)[:200]}."
            raise _forbidden(message, "host_not_allowed")
        is_preflight = request.method == "OPTIONS" and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
        grant = client_secrets.redeem(request)  # a page's key, and so held to the list of pages
        if (is_open or is_preflight or grant) and not is_listed(request) and _is_cross_origin(request):
            message = f"access.origins does not list {request.headers[hdrs.ORIGIN][:200]}."
            raise _forbidden(message, "origin_not_allowed")
        if is_preflight and is_listed(request):  # it carries no key
            return _preflight(request)
        if not is_probe:
            credentials = grant.credentials if grant else request.headers
            caller, record = authenticator.identify(credentials, _right_for(request)), record_of(request)
            is_live = record.frontend is Frontend.WEBSOCKET
            record.attributes = caller.attributes(record.attributes, live=is_live)
            record.may_overflow = allows_overflow(request.headers) and allows_overflow(credentials)
        try:
            return await handler(request)
        except RequestError as error:
            if is_probe and not (is_open and knows_host(request)):
                message = "The server is not ready. /status has the cause."  # which names backends
                raise RequestError(error.outcome, message) from None
            raise

    async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
        if services.policy.current.access.origins:
            response.headers.add(hdrs.VARY, "Origin")
        if is_listed(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = request.headers[hdrs.ORIGIN]
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "*"

    app.middlewares.append(guard)
    app.on_response_prepare.append(add_cors_headers)


def _host_name(request: web.Request) -> str:
    host = request.headers.get(hdrs.HOST, "").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")


def _is_private(name: str) -> bool:
    """Whether no stranger could make it lead here: an address, or a name such as a container's."""
    with suppress(ValueError):
        return bool(ip_address(name))
    return "." not in name or name.endswith(_PRIVATE_DOMAINS)


def _is_cross_origin(request: web.Request) -> bool:
    """A proxy may have rewritten `Host`, but no page can forge `Sec-Fetch-Site`."""
    origin = request.headers.get(hdrs.ORIGIN)
    if origin is None or request.path.startswith(_PAGE_FILES):
        return False
    if site := request.headers.get("sec-fetch-site"):
        return site != "same-origin"
    return origin.lower().partition("://")[2] != request.headers.get(hdrs.HOST, "").lower()


def _preflight(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": request.headers[hdrs.ACCESS_CONTROL_REQUEST_METHOD],
        "Access-Control-Allow-Headers": request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": str(_PREFLIGHT_AGE_S),
    }
    return web.Response(status=204, headers=headers)


def _right_for(request: web.Request) -> Right:
    """Whatever is added outside /v1 and /v2 is for operators, without having to say so."""
    is_for_clients = request.path.startswith("/v1/") or is_kserve(request) or request.method == "POST"
    return Right.TRANSCRIBE if is_for_clients else Right.MONITOR


def _forbidden(message: str, code: str) -> InvalidRequestError:
    return InvalidRequestError(message, code=code, status=403)
