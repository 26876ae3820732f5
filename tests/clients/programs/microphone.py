"""What the programs share. Each runs in its framework's own environment, and prints what it hears."""

import asyncio
import sys

RATE_HZ = 24_000
_FRAME_BYTES = 2 * RATE_HZ // 50


def documented_stt():
    """The first argument is an example from docs/clients.md."""
    names = {}
    exec(sys.argv[1], names)
    return names["stt"]


async def frames():
    """20 ms each, of the 16-bit PCM on standard input."""
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    print("listening", flush=True)
    while True:
        try:
            yield await reader.readexactly(_FRAME_BYTES)
        except asyncio.IncompleteReadError:
            return


def heard(text):
    print("heard", text, flush=True)
