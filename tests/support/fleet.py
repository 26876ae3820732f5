"""Real Triton servers that can be killed, frozen and restarted, and clients that keep a daemon busy."""

import asyncio
import os
import signal
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

import aiohttp
import openai

from controller.backends.backend import WindowQuery
from controller.backends.embedded import embedded_timed
from tests.support.daemon_process import SAMPLE, daemon_process
from tests.support.triton import connected, read_speech


class Replica:
    """whisper_timed, on a port that it keeps through restarts."""

    def __init__(self, engine):
        self.engine = engine
        self.address = None
        self._running = ExitStack()

    async def start(self):
        port = self.address and int(self.address.rpartition(":")[2])
        server = await asyncio.to_thread(self._running.enter_context, embedded_timed(self.engine, port=port))
        self.address, self._group = server.address, server.pid

    def signal(self, number):
        """To the server and its model's process."""
        os.killpg(self._group, number)

    async def kill(self):
        if self.address:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
        await asyncio.to_thread(self._running.close)
        self._running = ExitStack()


@asynccontextmanager
async def fleet(*engines):
    replicas = [Replica(engine) for engine in engines]
    async with AsyncExitStack() as stack:
        for replica in replicas:
            stack.push_async_callback(replica.kill)
        await asyncio.gather(*(replica.start() for replica in replicas))
        yield replicas


@asynccontextmanager
async def daemon_before(replicas, policy=""):
    """A `serve` process, started and stopped without holding up this loop's clients."""
    arguments = [f"--triton={replica.address}" for replica in replicas]
    stack = ExitStack()
    try:
        yield await asyncio.to_thread(stack.enter_context, daemon_process(*arguments, policy=policy))
    finally:
        await asyncio.to_thread(stack.close)


async def seconds_until(daemon, replica, condition, timeout_s=60):
    """Until `condition` holds for the replica's entry in /status."""
    began_s = time.monotonic()
    async with asyncio.timeout(timeout_s), aiohttp.ClientSession() as http:
        while True:
            async with http.get(f"{daemon.url}/status") as response:
                entries = (await response.json())["replicas"]
            if any(entry["address"] == replica.address and condition(entry) for entry in entries):
                return time.monotonic() - began_s
            await asyncio.sleep(0.02)


@dataclass
class Tally:
    completed: list = field(default_factory=list)  # when each began and ended
    errors: list = field(default_factory=list)

    async def count(self, send):
        began_s = time.monotonic()
        try:
            if not (await send()).text.strip():
                raise ValueError("an empty transcript")
        except Exception as error:
            self.errors.append(repr(error))
        else:
            self.completed.append((began_s, time.monotonic()))

    def latencies_s(self, since_s, until_s):
        return [ended_s - began_s for began_s, ended_s in self.completed if since_s <= ended_s < until_s]

    def per_s(self, since_s, until_s):
        return len(self.latencies_s(since_s, until_s)) / (until_s - since_s)


@asynccontextmanager
async def _calling(send, clients, rest_s=0.0):
    """Each client sends again `rest_s` after it is answered. The block's end waits for their last replies."""
    tally, stopping = Tally(), asyncio.Event()

    async def client():
        while not stopping.is_set():
            await tally.count(send)
            await asyncio.sleep(rest_s)

    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())
        yield tally
        stopping.set()


@asynccontextmanager
async def load_through(daemon, clients, model="whisper-1", rest_s=0.0):
    """The official SDK, with its retries off, so that they hide no loss."""
    file = (SAMPLE.name, SAMPLE.read_bytes())
    async with (
        openai.AsyncOpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0, timeout=100) as sdk,
        _calling(lambda: sdk.audio.transcriptions.create(model=model, file=file), clients, rest_s) as tally,
    ):
        yield tally


@asynccontextmanager
async def light_load_through(daemon, clients):
    """For many clients at once, where the SDK's connection pool would be what is measured."""
    audio, url = SAMPLE.read_bytes(), f"{daemon.url}/v1/audio/transcriptions"

    async def send():
        form = aiohttp.FormData()
        form.add_field("file", audio, filename=SAMPLE.name)
        async with http.post(url, data=form, raise_for_status=True) as response:
            return SimpleNamespace(**await response.json())

    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        _calling(send, clients) as tally,
    ):
        yield tally


async def rate_per_s(tally, warm_up_s, span_s):
    await asyncio.sleep(warm_up_s + span_s)
    return tally.per_s(time.monotonic() - span_s, time.monotonic())


async def capacity_per_s(replica, clients, span_s):
    """With no daemon, and more clients than the engine can serve at once."""
    async with load_direct(replica, clients) as tally:
        return await rate_per_s(tally, span_s / 5, span_s)


@asynccontextmanager
async def load_direct(replica, clients):
    query = WindowQuery(read_speech(), language="en")
    async with (
        connected(replica.address) as backend,
        _calling(lambda: backend.transcribe(query), clients) as tally,
    ):
        yield tally
