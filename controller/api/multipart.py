"""Splits a multipart/form-data body (RFC 7578) into its parts as it arrives.

aiohttp's reader took two fifths of a request's CPU time. It also loses a field's name if the file's name has
a stray quote in it, and skips any number of lines before the first part.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

MAX_HEAD_BYTES = 2**14  # of a part's headers, and of what stands before the first part
_LEAST_CHUNK_BYTES = 2**10  # a drip of single bytes, kept one by one, would take 40 times its size

_BOUNDARY = re.compile(r';\s*boundary\s*=\s*"?([^";]{0,69}[^";\s])"?\s*(?:;|$)', re.IGNORECASE)
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_DISPOSITION = re.compile(r"^content-disposition:(.*)", re.IGNORECASE | re.MULTILINE)
_NESTED = re.compile(r"^content-type:[ \t]*multipart/", re.IGNORECASE | re.MULTILINE)
_NAME = re.compile(r""";\s*name\s*=\s*["']?([^"';]*)""", re.IGNORECASE)
_FILE_NAME = re.compile(r";\s*filename[*=\s]", re.IGNORECASE)


class MalformedError(Exception):
    pass


class Part(NamedTuple):
    name: str
    has_file_name: bool
    is_multipart: bool


class FormReader:
    """Call `next_part`, and then take all of `content`, by turns. `read` gives b"" at the end of the body."""

    def __init__(self, content_type: str, read: Callable[[], Awaitable[bytes]]) -> None:
        if not (boundary := _BOUNDARY.search(content_type)):
            raise MalformedError
        self._marker = b"--" + boundary[1].encode(errors="surrogateescape")
        self._read = read
        self._unread = bytearray(b"\n")  # so that a marker on the first line follows a line's end too

    async def next_part(self) -> Part | None:
        start = b"\n" + self._marker
        while (found := self._unread.find(start, 0, MAX_HEAD_BYTES)) < 0:
            await self._read_more_head()
        del self._unread[: found + len(start)]
        while not self._unread.startswith(b"--"):  # which marks the last
            if end := _END_OF_HEAD.search(self._unread, 0, MAX_HEAD_BYTES):
                return _describe(self._take(end.end()).decode(errors="replace"))
            await self._read_more_head()
        await self._await_end()
        return None

    async def content(self) -> AsyncIterator[bytes]:
        end = b"\r\n" + self._marker
        while len(self._unread) < len(end):
            await self._read_more()
        if self._unread.startswith((self._marker + b"\r\n", self._marker + b"--")):
            self._unread[:0] = b"\r\n"  # RFC 2046 lets an empty part go without a line
        while (found := self._unread.find(end)) < 0:
            if len(self._unread) > _LEAST_CHUNK_BYTES:  # its last bytes may be the start of the marker
                yield self._take(len(self._unread) - len(end))
            await self._read_more()
        yield self._take(found)

    def _take(self, size_bytes: int) -> bytes:
        taken = bytes(memoryview(self._unread)[:size_bytes])
        del self._unread[:size_bytes]  # which moves nothing
        return taken

    async def _read_more_head(self) -> None:
        if len(self._unread) >= MAX_HEAD_BYTES:
            raise MalformedError
        await self._read_more()

    async def _read_more(self) -> None:
        if not (chunk := await self._read()):
            raise MalformedError
        self._unread += chunk

    async def _await_end(self) -> None:
        """What follows the last marker means nothing, but the request is not whole until it has come."""
        while len(self._unread) < MAX_HEAD_BYTES and (chunk := await self._read()):
            self._unread += chunk


def _describe(head: str) -> Part:
    after_marker, _, headers = head.partition("\n")
    if after_marker.strip():
        raise MalformedError
    disposition = found[1] if (found := _DISPOSITION.search(headers)) else ""
    name = found[1].strip() if (found := _NAME.search(disposition)) else ""
    return Part(name, bool(_FILE_NAME.search(disposition)), bool(_NESTED.search(headers)))
