"""HTTP by hand on a loopback port, for what no client library will do: stall, drip, lie and hang up."""

import asyncio
import json
import re
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from tests.support.served import TRANSCRIPTIONS

_BOUNDARY = "a7c1e0d94b"


class Answer(NamedTuple):
    status: int
    code: str | None


def form(content, **fields):
    opening = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n'
    text = "".join(f"{opening % (name, '')}{value}\r\n" for name, value in fields.items())
    text += opening % ("file", '; filename="a"')
    return text.encode() + content + f"\r\n--{_BOUNDARY}--\r\n".encode()


def head(length, headers=None):
    """With no `length`, the body is to be chunked."""
    framing = {"Transfer-Encoding": "chunked"} if length is None else {"Content-Length": length}
    usual = {"Host": "localhost", "Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
    lines = "".join(f"{name}: {value}\r\n" for name, value in (usual | framing | (headers or {})).items())
    return f"POST {TRANSCRIPTIONS} HTTP/1.1\r\n{lines}\r\n".encode()


def upload(content, headers=None, **fields):
    body = form(content, **fields)
    return head(len(body), headers) + body


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def send(self, content):
        with suppress(ConnectionError):  # the answer may have come already
            self.writer.write(content)
            await self.writer.drain()

    async def answer(self):
        """None if the server closed the connection instead."""
        try:
            lines = (await self.reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"Content-Length: (\d+)", lines)
            body = await self.reader.readexactly(int(length[1])) if length else b""
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        error = json.loads(body).get("error", {}) if body.startswith(b"{") else {}
        return Answer(int(lines.split()[1]), error.get("code"))


@asynccontextmanager
async def connected(port, content=b""):
    connection = Connection(*await asyncio.open_connection("127.0.0.1", port))
    try:
        await connection.send(content)
        yield connection
    finally:
        connection.writer.transport.abort()


async def answer_to(port, pieces):
    """Send bytes, or pieces of them until the server answers."""

    async def send_all():
        for piece in [pieces] if isinstance(pieces, bytes) else pieces:
            await connection.send(piece)
            await asyncio.sleep(0)

    async with connected(port) as connection:
        sending = asyncio.create_task(send_all())
        try:
            return await connection.answer()
        finally:
            sending.cancel()
