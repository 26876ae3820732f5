"""Decides who is calling, and whether they may."""

import base64
import hmac
from collections.abc import Mapping
from dataclasses import dataclass, replace

from controller.core.request import Attributes
from controller.policy import Policy
from controller.policy.access import DEFAULT_TENANT, Right, TenantPolicy, digest_of
from controller.policy.values import parse_boolean
from controller.service.errors import InvalidRequestError
from controller.service.live_policy import LivePolicy

CLASS_HEADER = "x-shortcue-class"
OVERFLOW_HEADER = "x-shortcue-overflow"
KEY_HEADERS = ("authorization", "x-api-key", "api-key")
LIVE_CLASS = "live"
_KEY_PROTOCOL = "openai-insecure-api-key."  # a browser's WebSocket can set no header but its subprotocols


class UnknownCallerError(InvalidRequestError):
    def __init__(self, message: str, right: Right | None) -> None:
        super().__init__(message, code="invalid_api_key", status=401)
        # Basic makes a browser ask for the key.
        self.challenge = 'Basic realm="shortcue", charset="UTF-8"' if right is Right.MONITOR else "Bearer"


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = DEFAULT_TENANT
    request_class: str = "default"
    live_class: str = LIVE_CLASS  # of its realtime utterances
    rights: frozenset[Right] = frozenset(Right)

    def attributes(self, attributes: Attributes | None = None, *, live: bool = False) -> Attributes:
        """`attributes`, as this caller's."""
        request_class = self.live_class if live else self.request_class
        return replace(attributes or Attributes(), tenant=self.tenant, request_class=request_class)

    def require(self, right: Right) -> None:
        if right not in self.rights:
            raise _forbidden(f"This needs a key whose tenant has `{right}` in its `may` list.")


class Authenticator:
    def __init__(self, policy: LivePolicy) -> None:
        self._policy = policy
        self._was_shared = False
        self._adopt(policy.current)
        policy.on_change(self._adopt)

    @property
    def needs_keys(self) -> bool:
        return bool(self._owners)

    def identify(self, headers: Mapping[str, str], right: Right | None = Right.TRANSCRIBE) -> Caller:
        """`headers` must answer to names in lower case. Raises InvalidRequestError, with 401, 403 or 400."""
        tenant = self._owner(headers, right) if self._owners else self._tenants[DEFAULT_TENANT]
        rights = self._rights[tenant.name]
        if right is not None:
            Caller(rights=rights).require(right)
        if self._header and Right.DELEGATE in rights:
            # A name that the policy lacks makes no new tenant, so labels and shares stay bounded.
            named = headers.get(self._header, "").strip()
            tenant = self._tenants[named] if named in self._listed else tenant
        asked = headers.get(CLASS_HEADER, "").strip()
        if asked:
            self._check_class(tenant, asked)
            return Caller(tenant.name, asked, asked, rights)
        may_be_live = tenant.classes is None or LIVE_CLASS in tenant.classes
        live_class = LIVE_CLASS if may_be_live else tenant.default_class
        return Caller(tenant.name, tenant.default_class, live_class, rights)

    def _owner(self, headers: Mapping[str, str], right: Right | None) -> TenantPolicy:
        keys = keys_in(headers, basic=right is Right.MONITOR)
        for digest in map(digest_of, keys):
            # Every key is compared, so the time tells nothing of which one came close.
            owners = [owner for known, owner in self._owners.items() if hmac.compare_digest(known, digest)]
            if owners:
                return owners[0]
        cause = "The API key is not valid." if keys else "Send an API key, as `Authorization: Bearer KEY`."
        raise UnknownCallerError(cause, right)

    def _check_class(self, tenant: TenantPolicy, asked: str) -> None:
        ranked = self._classes
        allowed = tenant.allowed_classes(ranked)
        if asked in allowed:
            return
        choices = f"The tenant {tenant.name!r} may ask for {', '.join(allowed)}"
        if asked not in ranked:
            raise InvalidRequestError(f"{choices}, but not {asked[:40]!r}.", param=CLASS_HEADER)
        raise _forbidden(f"{choices}, but not {asked} (access.tenants[].classes).")

    def _adopt(self, policy: Policy) -> None:
        access = policy.access
        self._owners = self._policy.keys
        self._header = (access.tenant_header or "").lower()
        self._classes = tuple(policy.classes)
        self._listed = access.weights().keys()
        self._tenants = {each.name: each for each in (TenantPolicy(name=DEFAULT_TENANT), *access.tenants)}
        # A tenant that a reload leaves alone gains nothing by it: the status still shows the others.
        self._was_shared |= access.needs_keys and len(access.tenants) > 1
        self._rights = {name: access.rights(each, self._was_shared) for name, each in self._tenants.items()}


def keys_in(headers: Mapping[str, str], *, basic: bool) -> list[str]:
    """A browser repeats Basic credentials for any site's form or socket, so they open only what is read."""
    scheme, _, credentials = headers.get("authorization", "").strip().partition(" ")
    keys = [headers.get(name, "") for name in KEY_HEADERS[1:]]
    if scheme.lower() == "bearer":
        keys.append(credentials)
    elif scheme.lower() == "basic" and basic:
        keys.append(_password(credentials))
    protocols = (each.strip() for each in headers.get("sec-websocket-protocol", "").split(","))
    keys += [each.removeprefix(_KEY_PROTOCOL) for each in protocols if each.startswith(_KEY_PROTOCOL)][:1]
    return [key.strip() for key in keys if key.strip()]


def allows_overflow(headers: Mapping[str, str]) -> bool:
    """A word that is not understood is refused, since it may have been meant as a no."""
    try:
        return parse_boolean(stated) if (stated := headers.get(OVERFLOW_HEADER, "").strip()) else True
    except ValueError:
        message = f"X-Shortcue-Overflow must be true or false, not {stated[:40]!r}."
        raise InvalidRequestError(message, param=OVERFLOW_HEADER) from None


def _password(credentials: str) -> str:
    try:
        user, _, password = base64.b64decode(credentials).decode().partition(":")
    except ValueError:
        return ""
    return password or user  # `curl -u KEY:`


def _forbidden(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, code="permission_denied", status=403)
