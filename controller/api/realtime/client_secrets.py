"""Short-lived keys that an application's server hands to a browser, which must not see the real one.

A secret opens only /v1/realtime, as the caller that made it, and dies with that caller's key. Secrets are
random and kept in memory. Signed ones would suit a fleet, but all that its daemons share to sign with is the
digests of the keys, which a policy may show.
"""

import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from controller.api.body import read_whole
from controller.api.exchange import record_of
from controller.api.realtime.events import Event, SessionConfig, new_session_id, update_of
from controller.core.request import Outcome
from controller.policy.access import digest_of
from controller.service.access import CLASS_HEADER, KEY_HEADERS, OVERFLOW_HEADER, UnknownCallerError, keys_in
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.live import ROUTE
from controller.service.services import Services

_PREFIX = "ek_shortcue_"  # OpenAI's browser SDKs insist on ek_
_LEAST_LIFE_S, _USUAL_LIFE_S, _MOST_LIFE_S = 10, 600, 7200  # as at OpenAI
_MAX_SECRETS = 2000  # of one tenant, unexpired
_MAX_BODY_BYTES = 2**14


@dataclass(frozen=True, slots=True)
class Grant:
    credentials: Mapping[str, str]  # the headers by which its maker was identified
    config: SessionConfig
    expires_at: int


GRANT = web.RequestKey("grant", Grant)
_GRANTS = web.AppKey("grants", dict[str, dict[bytes, Grant]])  # by tenant, and the secret's digest


def install(app: web.Application, services: Services) -> None:
    app[_GRANTS] = {}
    app.router.add_post("/v1/realtime/client_secrets", partial(_create, services))


def redeem(request: web.Request) -> Grant | None:
    """None unless this opens a live session with a secret. Raises UnknownCallerError for a stale one."""
    if record_of(request).route != ROUTE:
        return None
    secret = next((key for key in keys_in(request.headers, basic=False) if key.startswith(_PREFIX)), None)
    if secret is None:
        return None
    for grants in request.app[_GRANTS].values():
        if (grant := grants.get(digest_of(secret))) and time.time() < grant.expires_at:
            request[GRANT] = grant
            return grant
    raise UnknownCallerError("The client secret has expired, or another daemon made it.", None)


async def _create(services: Services, request: web.Request) -> web.Response:
    body = _parse(await read_whole(request, services.policy.current, _MAX_BODY_BYTES))
    config, life_s = SessionConfig.usual(services), _life_s(body.get("expires_after"))
    if body.get("session") is not None:
        config = config.updated(update_of(body), services)
    names = (
        *KEY_HEADERS,
        CLASS_HEADER,
        OVERFLOW_HEADER,
        (services.policy.current.access.tenant_header or "").lower(),
    )
    credentials = {name: request.headers[name] for name in names if name in request.headers}
    grant, secret = Grant(credentials, config, int(time.time()) + life_s), _PREFIX + secrets.token_hex(24)
    grants = request.app[_GRANTS].setdefault(record_of(request).attributes.tenant, {})
    _make_room(grants)
    grants[digest_of(secret)] = grant
    reply = {"value": secret, "expires_at": grant.expires_at, "session": config.as_json(new_session_id())}
    return web.json_response(reply, headers={"Cache-Control": "no-store"})


def _parse(content: bytearray) -> Event:
    try:
        body = json.loads(content or b"{}")
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise InvalidRequestError("The body must be a JSON object.", code="invalid_json")
    return body


def _life_s(expires_after: object) -> int:
    given = {} if expires_after is None else expires_after
    life_s = given.get("seconds", _USUAL_LIFE_S) if isinstance(given, dict) else None
    if not isinstance(life_s, int) or not _LEAST_LIFE_S <= life_s <= _MOST_LIFE_S:
        message = f"expires_after.seconds must be a whole number from {_LEAST_LIFE_S} to {_MOST_LIFE_S}."
        raise InvalidRequestError(message, param="expires_after.seconds")
    return life_s


def _make_room(grants: dict[bytes, Grant]) -> None:
    if len(grants) < _MAX_SECRETS:
        return
    now = time.time()
    for digest in [digest for digest, grant in grants.items() if grant.expires_at <= now]:
        del grants[digest]
    if len(grants) >= _MAX_SECRETS:
        message = f"This tenant has {_MAX_SECRETS:,} client secrets. Ask for ones that expire sooner."
        raise RequestError(Outcome.REJECTED, message, retry_after_s=_LEAST_LIFE_S, code="too_many_secrets")
