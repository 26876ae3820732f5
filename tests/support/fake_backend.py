"""A backend in memory, whose replies and timing a test controls."""

import asyncio
import inspect

from controller.backends.backend import BackendUnavailableError, Capabilities, EngineCounts, WindowReply

STOCK = Capabilities()
FULL = Capabilities(
    detects_language=True,
    takes_prompt=True,
    takes_temperature=True,
    gives_segments=True,
    gives_words=True,
    cancels=True,
)


def state_the_length(query):
    return WindowReply(
        f"{query.audio_s:.2f} seconds.",
        tokens=max(1, round(3 * query.audio_s)),
        language=query.language or "en",
    )


class FakeBackend:
    """`respond(query)` gives each reply or raises; it may be async. Clear `gate` to hold windows."""

    def __init__(
        self, respond=state_the_length, capabilities=FULL, *, address="fake:1", model="fake-whisper"
    ):
        self.address = address
        self.model = model
        self.capabilities = capabilities
        self.respond = respond
        self.up = True
        self.engine_counts = EngineCounts()
        self.gate = asyncio.Event()
        self.gate.set()
        self.queries = []
        self.in_flight = 0
        self.most_in_flight = 0
        self.cancelled = 0
        self.closed = False

    async def probe(self):
        if not self.up:
            raise BackendUnavailableError("the fake backend is down")

    async def transcribe(self, query):
        await self.probe()
        self.queries.append(query)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await asyncio.sleep(0)
            await self.gate.wait()
            reply = self.respond(query)
            return await reply if inspect.isawaitable(reply) else reply
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.in_flight -= 1

    async def counts(self):
        return self.engine_counts

    async def close(self):
        self.closed = True


async def until(condition, timeout_s=10):
    """Wait for something that another task is about to do."""
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)
