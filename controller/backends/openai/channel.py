"""The HTTP connection to one OpenAI-compatible server, with its failures in words that a client may see."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from controller.backends.backend import (
    AddressError,
    BackendError,
    BackendOverloadedError,
    BackendUnavailableError,
    EngineCounts,
    InvalidWindowError,
    at_ip,
    without_paths,
)
from controller.tls import Tls

API_KEY_VARIABLE = "SHORTCUE_BACKEND_API_KEY"  # OPENAI_API_KEY is usually set, and meant for OpenAI alone

_CONNECT_TIMEOUT_S = 5.0
# vLLM answers beside its engine, so silence means frozen. Simpler servers are deaf while they transcribe.
_PROBE_TIMEOUT_S, _DEAF_PROBE_TIMEOUT_S = 4.0, 30.0
_EMPTY_FORM_TIMEOUT_S = 10.0
_KEEP_ALIVE_S = 2.0  # below any server's own, so that a window is never sent down a closing connection
_MAX_REPLY_BYTES = 8 * 2**20
_UNAVAILABLE_STATUSES = (404, 408, 502, 503, 504)  # 404: the model was unloaded
_OVERLOAD = re.compile(r"overload|overflow|queue|busy|capacity|too many|rate.?limit", re.IGNORECASE)
# Each has a line for every engine of the server (vllm/v1/metrics/loggers.py).
_FINISHED, _RUNNING, _WAITING = (
    re.compile(rf"^vllm:{series} (\S+)$", re.MULTILINE)
    for series in (
        r'request_success_total\{.*finished_reason="(?:stop|length)".*\}',
        r"num_requests_running\{.*\}",
        r"num_requests_waiting\{.*\}",
    )
)
_NO_SUCH_ROUTE = (404, 405, 501)
_CLIENTS_FIELDS = re.compile(r"language|prompt|temperature", re.IGNORECASE)
_ROUTE = re.compile(r"/(audio/(transcriptions|translations)|models)$")
_CONNECTION_REASONS = {  # the first that matches is used
    aiohttp.ClientConnectorCertificateError: "its certificate has expired, or is not signed by --backend-ca",
    aiohttp.ClientSSLError: "TLS could not be set up; it may want a client certificate, or http://",
    aiohttp.ClientConnectorDNSError: "its name does not resolve",
    aiohttp.ClientConnectorError: "no connection could be made",
    TimeoutError: "it does not answer",
    aiohttp.ClientResponseError: "its port does not speak HTTP",
}

_Headers = Sequence[tuple[str, str]]


class KeyRefusedError(BackendUnavailableError):
    """The server wants an API key, or another one."""


class OpenAIChannel:
    def __init__(self, url: str, tls: Tls | None, ip: str | None, key_variable: str) -> None:
        self._named = urlsplit(_base_url(url, tls, key_variable))
        self.url = at_ip(self._named.geturl(), ip)
        self._root = self.url.removesuffix("/v1")
        self._tls = tls
        self._has_metrics = True
        self._key_variable = key_variable
        self._api_key = os.environ.get(key_variable, "").strip()  # one from a file may end in a newline
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise AddressError(f"{key_variable} holds characters that cannot be sent in a header.")
        self._session: aiohttp.ClientSession | None = None  # opened on first use, inside the event loop

    async def models(self, *, may_be_deaf: bool) -> list[dict[str, Any]]:
        """What the server lists, which is nothing if it has no such route."""
        timeout_s = _DEAF_PROBE_TIMEOUT_S if may_be_deaf else _PROBE_TIMEOUT_S
        status, body = await self._request("GET", f"{self.url}/models", timeout_s)
        if status not in (400, *_NO_SUCH_ROUTE):
            self._check(status, body)
            with suppress(KeyError, TypeError, ValueError):
                return [card for card in json.loads(body)["data"] if isinstance(card["id"], str)]
        return []

    async def card(self, model: str) -> dict[str, Any]:
        """What the server says of one model, which it may know under an alias. Empty if it has none."""
        return await self._json_object(f"{self.url}/models/{quote(model)}")

    async def version(self) -> str:
        """vLLM's. Empty if a proxy hides it."""
        return str((await self._json_object(f"{self._root}/version")).get("version", ""))

    async def has_route(self, route: str) -> bool:
        """Sends an empty form, which costs the engine nothing. Call it once the server has answered."""
        try:
            status, _ = await self._request("POST", f"{self.url}/{route}", _EMPTY_FORM_TIMEOUT_S)
        except BackendUnavailableError:
            return True  # a handler that expects a file may fail without a reply
        self._check_key(status)
        return status not in _NO_SUCH_ROUTE

    async def check_engine(self) -> None:
        """vLLM goes on listing its model after its engine has died."""
        status, _ = await self._request("GET", f"{self._root}/health", _PROBE_TIMEOUT_S)
        if status >= 500:
            raise _unavailable(f"its /health answers {status}")

    async def request_counts(self) -> EngineCounts:
        """By vLLM's own metrics."""
        if self._has_metrics:
            with suppress(BackendError):
                status, body = await self._request("GET", f"{self._root}/metrics", _PROBE_TIMEOUT_S)
                found = [series.findall(body) for series in (_FINISHED, _RUNNING, _WAITING)]
                self._has_metrics = any(found) or status == 429 or status >= 500
                return EngineCounts(*map(_total, found))
        return EngineCounts()

    async def post(self, route: str, wav: bytes, fields: Mapping[str, str], headers: _Headers) -> str:
        """Return the body of a successful reply. Cancelling closes the connection."""
        form = aiohttp.FormData(fields)
        form.add_field("file", wav, filename="window.wav", content_type="audio/wav")
        status, body = await self._request("POST", f"{self.url}/{route}", None, form, headers)
        self._check(status, body)
        return body

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None

    async def _json_object(self, url: str) -> dict[str, Any]:
        status, body = await self._request("GET", url, _PROBE_TIMEOUT_S)
        if status == 429 or status > 501:  # it may answer later
            self._check(status, body)
        with suppress(ValueError):
            if status == 200 and isinstance(given := json.loads(body), dict):
                return given
        return {}

    async def _request(
        self,
        method: str,
        url: str,
        timeout_s: float | None,
        form: aiohttp.FormData | None = None,
        headers: _Headers = (),
    ) -> tuple[int, str]:
        """Return the reply's status and body."""
        self._session = self._session or aiohttp.ClientSession(
            # The default pool of 100 would be a second queue, first come first served.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            async with self._session.request(
                method,
                url,
                data=form,
                timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_TIMEOUT_S),
                allow_redirects=False,
                headers=[("Host", self._named.netloc), *headers],
                ssl=self._tls.context if self._tls else True,
                server_hostname=self._named.hostname if self._named.scheme == "https" else None,
            ) as response:
                return response.status, await _read(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            if "mismatch" in str(getattr(error, "certificate_error", "")):
                raise _unavailable("its certificate is for another name") from None
            known = (reason for kind, reason in _CONNECTION_REASONS.items() if isinstance(error, kind))
            hint = "; it may want a client certificate" if self._named.scheme == "https" else ""
            closed = f"it closed the connection before its reply was complete{hint}"
            raise _unavailable(next(known, closed)) from None

    def _check_key(self, status: int) -> None:
        if status in (401, 403):  # its own message may quote the key
            cause = "refuses the key in" if self._api_key else "wants an API key; set"
            raise KeyRefusedError(f"The backend {cause} {self._key_variable}.")

    def _check(self, status: int, body: str) -> None:
        if status == 200:
            return
        self._check_key(status)
        if 300 <= status < 400:
            raise _unavailable("it redirects; give the address that it redirects to")
        reason = _message(body.replace(self._api_key, "<key>") if self._api_key else body)
        if status == 429 or (status == 503 and _OVERLOAD.search(body)):
            raise BackendOverloadedError(f"The backend is overloaded: {status} {reason}.")
        if status in _UNAVAILABLE_STATUSES:
            raise _unavailable(f"{status} {reason}")
        if status >= 500:
            raise BackendError(f"The backend failed: {status} {reason}.")
        # The audio and the other fields are the daemon's own work.
        refusal = InvalidWindowError if _CLIENTS_FIELDS.search(reason) else BackendError
        raise refusal(f"The backend refused the window: {reason}.")


def _base_url(text: str, tls: Tls | None, key_variable: str) -> str:
    """Read `localhost:8000`, `http://host/v1` or a whole route as the API's base."""
    given = text.strip()
    try:
        parts = urlsplit(given if "://" in given else f"{'https' if tls else 'http'}://{given}")
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http or " " in given:  # the text is not quoted, as it may hold a password
        raise AddressError("The URL after --openai is not an HTTP address, such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query:  # the address appears in logs and metrics
        raise AddressError(
            f"The URL after --openai must have no password and no query; a key goes in {key_variable}."
        )
    if tls and parts.scheme == "http":
        raise AddressError("--backend-ca and --backend-cert are for TLS. Write https://, not http://.")
    return f"{parts.scheme}://{parts.netloc}{_ROUTE.sub('', parts.path.rstrip('/')) or '/v1'}"


async def _read(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MAX_REPLY_BYTES:
            raise BackendError(f"The backend's reply is over {_MAX_REPLY_BYTES // 2**20} MiB.")
    return body.decode(errors="replace")


def _total(values: Sequence[str]) -> int | None:
    with suppress(ValueError, OverflowError):  # NaN or infinity
        if values and (total := round(sum(map(float, values)))) >= 0:
            return total
    return None


def _message(body: str) -> str:
    """OpenAI's error body, or FastAPI's."""
    try:
        given = json.loads(body)
        error = given.get("error") or given.get("detail") or given
        return without_paths(str(error["message"] if isinstance(error, dict) else error))
    except (AttributeError, KeyError, ValueError):
        return "with no reason given"


def _unavailable(reason: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"The backend is unavailable: {reason}.")
