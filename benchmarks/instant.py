"""What the overhead benchmarks share: servers that answer at once, a clip, and a client that costs little."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import aiohttp

from controller.backends.embedded.repository import HostedModel
from tests.support.triton import ROOT, read_speech, stock_model

CLIP = read_speech(ROOT / "samples" / "passage.ogg")[:160_000]  # 10 s at 16 kHz
MODEL: HostedModel = replace(stock_model("instant"), entry_point=Path(__file__).with_name("instant_model.py"))
# A batcher would only add a hop between Triton's threads to the bare call.
MODEL = replace(MODEL, config=MODEL.config.replace("dynamic_batching {}", ""))

_BOUNDARY = "7d0a9f3c51e84b26a1c4e97b08f2d635"
_HEADERS = {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
_START_S = 280


def form(content: bytes, file_name: str) -> bytes:
    """As OpenAI's client lays it out. It is built once, so that the client's share of each time is small."""
    start = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name="
    head = f'{start}"model"\r\n\r\nwhisper-1\r\n{start}"language"\r\n\r\nen\r\n'
    head += f'{start}"file"; filename="{file_name}"\r\nContent-Type: application/octet-stream\r\n\r\n'
    return head.encode() + content + f"\r\n--{_BOUNDARY}--\r\n".encode()


async def upload(session: aiohttp.ClientSession, url: str, body: bytes) -> None:
    async with session.post(f"{url}/v1/audio/transcriptions", data=body, headers=_HEADERS) as response:
        reply = await response.read()
    if response.status != 200 or len(json.loads(reply)["text"]) < 50:
        raise SystemExit(f"{url} answered {response.status}: {reply[:300]!r}")


@contextmanager
def listening(
    command: Sequence[str], environment: Mapping[str, str] | None = None
) -> Iterator[tuple[str, int]]:
    """Run a server whose command ends with the port. Yields its URL and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = spare.getsockname()
    with (
        TemporaryFile() as log,
        subprocess.Popen([*command, str(address[1])], env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            deadline_s = time.monotonic() + _START_S
            while not _accepts(address):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{address[1]}", process.pid
        finally:
            process.terminate()


@contextmanager
def bare_server() -> Iterator[str]:
    with listening([sys.executable, "-m", "benchmarks.instant_server"]) as (url, _):
        yield url


def _accepts(address: tuple[str, int]) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0
