"""Clients that hang up or stall at random moments, and what they leave behind in a daemon."""

import asyncio
import random
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.raw_http import connected, upload
from tests.support.sounds import say, wav

# Small enough that files go to disk, and that recordings wait to be decoded.
SECTIONS = {
    "api": {"upload_stall": "1s", "idle_timeout": "2s"},
    "uploads": {"max_memory": "512KiB", "max_decoded": "32MiB"},
}
WAYS = ("hangs up in its upload", "stalls in its upload", "stalls in its headers", "hangs up while it waits")


async def quit_at_random(port, count, seed, *, spread_s):
    """Count what each way of quitting was answered. Those that stall wait to be put out."""
    rng = random.Random(seed)
    files = [wav(say(2)), wav(say(8)), wav(say(8), container="FLAC"), wav(say(70), container="FLAC")]
    uploads = [upload(file, language="en", stream=stream) for file in files for stream in ("true", "false")]

    async def client(way, content, start_s, share, stay_s):
        await asyncio.sleep(start_s)
        head_bytes = content.index(b"\r\n\r\n") + 4
        if way == "stalls in its headers":
            content = content[: int(share * (head_bytes - 1))]
        elif way != "hangs up while it waits":
            content = content[: head_bytes + int(share * (len(content) - head_bytes - 20))]
        async with connected(port, content) as connection:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if way.startswith("stalls") else stay_s):
                    answer = await connection.answer()
                    return way, answer.status if answer else "closed"
        return way, "left"

    clients = [
        client(
            rng.choice(WAYS), rng.choice(uploads), rng.uniform(0, spread_s), rng.random(), rng.random() / 2
        )
        for _ in range(count)
    ]
    return Counter(await asyncio.gather(*clients))


def spool_files(pid=None):
    """Those that a process has open. They have no names, so only /proc shows them."""
    count = 0
    for descriptor in Path(f"/proc/{psutil.Process(pid).pid}/fd").iterdir():
        with suppress(OSError):
            target = str(descriptor.readlink())
            count += target.startswith(tempfile.gettempdir()) and target.endswith("(deleted)")
    return count
