"""Reads a request's body, from a client that may stall or drip."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from controller.policy import Policy
from controller.policy.values import format_size
from controller.service.errors import InvalidRequestError


@asynccontextmanager
async def receiving(request: web.Request, policy: Policy) -> AsyncIterator[Callable[[], Awaitable[bytes]]]:
    """Gives a function that returns the next chunk, or b"" at the end."""
    stall_s, min_bytes_per_s = policy.api.upload_stall, policy.uploads.min_rate

    async def receive() -> bytes:
        chunk = await request.content.readany()
        # Each byte buys time, but none can be saved up: a fast start does not excuse a drip.
        earned_s = (timeout.when() or 0.0) + len(chunk) / min_bytes_per_s
        timeout.reschedule(min(earned_s, asyncio.get_running_loop().time() + stall_s))
        return chunk

    try:
        async with asyncio.timeout(stall_s) as timeout:
            yield receive
    except TimeoutError:
        message = (
            f"The upload sent nothing for {stall_s:g} s (api.upload_stall), or fell that far "
            f"behind {format_size(min_bytes_per_s)} a second (uploads.min_rate)."
        )
        raise InvalidRequestError(message, code="upload_stalled", status=408) from None


async def read_whole(
    request: web.Request, policy: Policy, max_bytes: int, hold: Callable[[int], None] = lambda _: None
) -> bytearray:
    """`hold` is told the size so far, and may refuse it."""
    if request.headers.get("Content-Encoding", "").strip().lower() not in ("", "identity"):
        message = "Send the request without compression."
        raise InvalidRequestError(message, code="unsupported_encoding", status=415)
    body = bytearray()
    try:
        async with receiving(request, policy) as receive:
            while max(len(body), request.content_length or 0) <= max_bytes:
                if not (chunk := await receive()):
                    return body
                body += chunk
                hold(len(body))
    except (HttpProcessingError, web.RequestPayloadError):
        raise InvalidRequestError("The body is malformed or cut short.", code="invalid_http") from None
    raise too_large(max_bytes)


def too_large(max_bytes: int) -> InvalidRequestError:
    message = f"The request is larger than this route's limit of {format_size(max_bytes)}."
    return InvalidRequestError(message, code="file_too_large", status=413)
