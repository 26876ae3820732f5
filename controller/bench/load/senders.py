"""The two ways in which a generator reaches a server: the OpenAI audio routes, and Triton's gRPC.

Opening a sender raises ScenarioError if its server cannot be reached. Sending lasts until the request has
ended, and notes a failure in the row instead of raising it. `due_s` is on the monotonic clock.
"""

import asyncio
import bisect
import math
import re
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from controller.backends.backend import (
    BackendError,
    BackendOverloadedError,
    UnsuitableModelError,
    WindowQuery,
)
from controller.backends.triton.backend import TritonBackend
from controller.bench.load.options import Target
from controller.bench.load.rows import Row
from controller.bench.load.schedule import Clips, Planned
from controller.capacity.scenario import ScenarioError
from controller.client import CONNECT_TIMEOUT_S, json_object, why
from controller.core.request import WINDOW_AUDIO_S, Task
from controller.service.access import CLASS_HEADER
from controller.service.models import MODEL_HEADER

_ROUTES = {Task.TRANSCRIBE: "/v1/audio/transcriptions", Task.TRANSLATE: "/v1/audio/translations"}
_BOUNDARY = "shortcue-5d0c1f7e9b2a4863"
_MOST_IDLE_S = 2.0  # well below any server's keep-alive, so a reused connection is not one being closed
_MOST_EVENT_BYTES = 2**24  # the last one holds the whole transcript
_MOST_ERROR_BYTES = 4096
_REFUSALS = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_STAGE = re.compile(r"([\w-]+);(?:[^,]*;)?\s*dur=(\d+(?:\.\d+)?)")

Send = Callable[[Planned, Row, float], Awaitable[None]]


@asynccontextmanager
async def http_sender(target: Target, clips: Clips, api_key: str) -> AsyncIterator[Send]:
    streaming = {"stream": "true"} if target.stream else {}

    async def send(planned: Planned, row: Row, due_s: float) -> None:
        file = clips.file(planned)
        fields = {"model": planned.model or target.model or "whisper-1"} | streaming
        row.bytes = sum(map(len, file))
        url, form = target.url + _ROUTES[Task(planned.task)], _Form(fields, planned, file)
        # With no header, the daemon takes the key's own tenant, and that tenant's default class.
        names = {target.tenant_header: planned.tenant, CLASS_HEADER: planned.request_class}
        headers = form.headers | {header: name for header, name in names.items() if name != "default"}
        try:
            async with session.post(url, data=form, headers=headers, allow_redirects=False) as response:
                await _read(response, row, due_s)
        except aiohttp.ClientResponseError:
            row.outcome, row.error = "failed", "the reply is not HTTP/1: if that is a gRPC port, use grpc://"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            row.outcome, row.error = "failed", why(error)

    await _check_connection(target.url)
    connector = aiohttp.TCPConnector(
        limit=0, keepalive_timeout=_MOST_IDLE_S, socket_factory=lambda address: _Socket(*address[:3])
    )
    async with aiohttp.ClientSession(
        connector=connector,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        cookie_jar=aiohttp.DummyCookieJar(),  # or a balancer's cookie would pin the load to one replica
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        skip_auto_headers=["Accept-Encoding"],  # compression would hold events back
        read_bufsize=_MOST_EVENT_BYTES,
    ) as session:
        yield send


async def _check_connection(url: str) -> None:
    parts = urlsplit(url)
    is_secure, usual_port = (True, 443) if parts.scheme == "https" else (False, 80)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(parts.hostname, parts.port or usual_port, ssl=is_secure)
    except (OSError, ValueError) as error:
        raise ScenarioError(f"Cannot connect to {url}: {why(error)}") from None
    writer.close()


class _Socket(socket.socket):
    """A server may refuse before it has read it all. After a failed write, asyncio would not read that."""

    def send(self, data: Any, *flags: int) -> int:
        with suppress(ConnectionError):
            return super().send(data, *flags)
        return len(data)

    def sendmsg(self, buffers: Any, *_: Any) -> int:
        return self.send(next(iter(buffers)))


class _Form:
    """Unlike aiohttp's own, it states its length and still sends a file's parts without joining them."""

    def __init__(self, fields: dict[str, str], planned: Planned, file: list[bytes | memoryview]) -> None:
        part = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name="
        fields = fields | {"language": planned.language}
        texts = "".join(f'{part}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
        suffix = "ogg" if planned.codec == "opus" else planned.codec
        start = f'{texts}{part}"file"; filename="clip.{suffix}"\r\n\r\n'
        self._parts = [start.encode(), *file, f"\r\n--{_BOUNDARY}--\r\n".encode()]
        self.headers = {
            "Content-Type": f"multipart/form-data; boundary={_BOUNDARY}",
            "Content-Length": str(sum(map(len, self._parts))),
        }

    async def __aiter__(self) -> AsyncIterator[bytes | memoryview]:
        for part in self._parts:
            yield part


async def _read(response: aiohttp.ClientResponse, row: Row, due_s: float) -> None:
    headers = response.headers
    row.status, row.request_id = str(response.status), headers.get("x-request-id", "")
    row.served_by = headers.get(MODEL_HEADER, "")
    row.stages_ms = {name: float(ms) for name, ms in _STAGE.findall(headers.get("Server-Timing", ""))}
    with suppress(ValueError):
        row.retries = int(headers.get("x-shortcue-retries", "0"))
    if response.status != HTTPStatus.OK:
        row.outcome = "refused" if response.status in _REFUSALS else "failed"
        body = await response.content.read(_MOST_ERROR_BYTES)
        row.error = _error_in(json_object(body)) or response.reason or ""
    elif response.content_type == "text/event-stream":
        await _read_events(response, row, due_s)
    elif "text" in json_object(await response.read()):
        row.outcome, row.first_text_s = "completed", time.monotonic() - due_s
    else:
        row.outcome, row.error = "failed", "the reply is not a transcript"


async def _read_events(response: aiohttp.ClientResponse, row: Row, due_s: float) -> None:
    """Reads both OpenAI's events and vLLM's."""
    finished = False
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        event = json_object(data)
        finished |= data == b"[DONE]" or event.get("type") == "transcript.text.done"
        row.error = row.error or _error_in(event)
        match event:
            case {"delta": str(text)} | {"choices": [{"delta": {"content": str(text)}}, *_]} if text:
                row.first_text_s = row.first_text_s or time.monotonic() - due_s
    if not finished and not row.error:
        row.error = "the stream ended early"
    row.outcome = "failed" if row.error else "completed"


def _error_in(body: dict[str, object]) -> str:
    match body.get("error"):
        case {"code": str(cause)} | {"message": str(cause)} | str(cause):
            return cause
    return ""


@asynccontextmanager
async def triton_sender(target: Target, clips: Clips) -> AsyncIterator[Send]:
    """Direct: there is no daemon, so every window goes to Triton on arrival."""
    address = urlsplit(target.url).netloc
    backend = TritonBackend(address, target.model)

    async def send_window(planned: Planned, row: Row, due_s: float, place: int) -> None:
        assert backend.layout and row.windows
        query = WindowQuery(clips.window(planned, place, row.windows), Task(planned.task), planned.language)
        request = backend.layout.window_request(query, backend.capabilities.max_tokens)
        if bounds_s := target.priority_bounds_s:  # audio up to the first bound has priority 1, the highest
            request.parameters["priority"].int64_param = 1 + bisect.bisect_left(bounds_s, planned.audio_s)
        row.bytes += query.samples.nbytes
        try:
            await backend.channel.infer(request, backend.layout)
        except BackendError as error:
            row.outcome = "refused" if isinstance(error, BackendOverloadedError) else "failed"
            row.error = str(error)
        else:
            if place == 0:
                row.first_text_s = time.monotonic() - due_s

    async def send(planned: Planned, row: Row, due_s: float) -> None:
        row.codec, row.windows = "samples", math.ceil(planned.audio_s / WINDOW_AUDIO_S)
        async with asyncio.TaskGroup() as windows:
            for place in range(row.windows):
                windows.create_task(send_window(planned, row, due_s, place))
                await asyncio.sleep(0)  # a long file must not hold up the requests behind it
        if row.outcome == "stopped":
            row.outcome = "completed"

    try:
        await backend.probe()
        yield send
    except (BackendError, UnsuitableModelError) as error:
        raise ScenarioError(f"{address}: {error}") from None
    finally:
        await backend.close()
