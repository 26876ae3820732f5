"""The real dispatcher on virtual time, in front of modelled servers that can be broken at will."""

import asyncio
import functools
import inspect
import random
import selectors
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import patch

from controller.backends.backend import (
    BackendError,
    BackendOverloadedError,
    BackendUnavailableError,
    Capabilities,
    EngineCounts,
    WindowReply,
)
from controller.core.request import Attributes
from tests.support.frontend import admitted

_PROBE_TIMEOUT_S = 2.0


class _Skipping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = _Skipping()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now


def run_virtually(work):
    """Run a coroutine with no real waiting. An error in any callback or task fails the run."""
    errors = []
    with asyncio.Runner(loop_factory=_Loop) as runner, ExitStack() as stack:
        loop = runner.get_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context))
        for name, module in list(sys.modules.items()):
            if name.startswith("controller.service.") and hasattr(module, "time"):
                stack.enter_context(patch.object(module, "time", SimpleNamespace(monotonic=loop.time)))
        result = runner.run(work)
    assert not errors, errors[:3]
    return result


def virtually(test):
    """Make an async test a plain one that runs on virtual time."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        run_virtually(test(*args, **kwargs))

    del run.__wrapped__  # or pytest-asyncio would take it for a coroutine
    run.__signature__ = inspect.signature(test)
    return run


def now():
    return asyncio.get_running_loop().time()


@dataclass(frozen=True, slots=True, eq=False)
class Clip:
    """Stands in for a WindowQuery."""

    audio_s: float
    text: str = ""
    harm: str = ""  # `crashes` the server, is `failed`, or `hangs`
    repeatable: bool = True


class Server:
    """`state` is `up`, `down`, `frozen` (nothing answers), `stuck` (only probes do) or `failing`."""

    def __init__(self, model, address="modelled:1", *, speed=1.0, max_queue=None, cancels=True, seed=0):
        self.address, self.max_queue, self.cancels = address, max_queue, cancels
        self.parallel_windows = None  # what it says of itself
        self.state = "up"
        self.restart_s = 3.0
        self.held = {}
        self.served = self.calls = self.refused = self.crashes = 0
        self.engine = model.start(random.Random(f"{address} {seed}"))
        self.engine.speed = speed
        self._timer = None

    def kill(self):
        self.state, self.served = "down", 0
        for reply in list(self.held):
            self.forget(reply)
            if not reply.done():
                reply.set_exception(BackendUnavailableError("The connection was lost."))

    def revive(self):
        self.state = "up"
        for reply, clip in list(self.held.items()):
            if clip.harm != "hangs":
                self._answer(reply, clip)

    def take(self, clip):
        self.calls += 1
        if self.state == "down":
            raise BackendUnavailableError("No connection could be made.")
        if self.max_queue is not None and len(self.held) >= self.max_queue:
            self.refused += 1
            raise BackendOverloadedError("Exceeds maximum queue size.")
        if self.state == "failing" or clip.harm == "failed":
            raise BackendError("The model failed.")
        reply = asyncio.get_running_loop().create_future()
        self.held[reply] = clip
        if clip.harm != "hangs":
            self.engine.submit(reply, _tokens(clip), now())
            self._wind()
        return reply

    def forget(self, reply):
        if self.held.pop(reply, None):
            self.engine.cancel(reply, now())
            self._wind()

    def _wind(self):
        if self._timer:
            self._timer.cancel()
        if self.engine.next_event_s < float("inf"):
            self._timer = asyncio.get_running_loop().call_at(self.engine.next_event_s, self._advance)

    def _advance(self):
        for reply, _ in self.engine.advance():
            clip = self.held.get(reply)
            if clip and clip.harm == "crashes":
                self.crashes += 1
                self.kill()
                asyncio.get_running_loop().call_later(self.restart_s, self.revive)
            elif clip and self.state not in ("frozen", "stuck"):
                self._answer(reply, clip)
        self._wind()

    def _answer(self, reply, clip):
        del self.held[reply]
        self.served += 1
        if not reply.done():
            reply.set_result(WindowReply(clip.text, _tokens(clip), language="en"))


class Connection:
    """A backend on a `Server`. Several dispatchers may each have one."""

    model = "modelled"

    def __init__(self, server, *, counts=True):
        self.server, self.address = server, server.address
        self.capabilities = Capabilities(cancels=server.cancels, parallel_windows=server.parallel_windows)
        self.closed = False
        self._counts = counts

    async def probe(self):
        if self.server.state == "frozen":
            await asyncio.sleep(_PROBE_TIMEOUT_S)
        if self.server.state in ("down", "frozen"):
            raise BackendUnavailableError("It does not answer.")
        self.capabilities = replace(self.capabilities, parallel_windows=self.server.parallel_windows)

    async def counts(self):
        return EngineCounts(self.server.served if self._counts else None)

    async def transcribe(self, clip):
        assert not self.closed
        await asyncio.sleep(0.002)
        reply = self.server.take(clip)
        try:
            return await reply
        finally:
            if self.server.cancels or clip.harm == "hangs":
                self.server.forget(reply)

    async def close(self):
        self.closed = True


async def transcribe(dispatcher, *clips, attributes=Attributes(language="en"), **admission):  # noqa: B008
    async with admitted(dispatcher, attributes, sum(clip.audio_s for clip in clips), **admission) as handle:
        replies = []
        for clip in clips:
            await handle.room()
            replies.append(handle.submit(clip))
        return [(await reply).text for reply in replies]


def _tokens(clip):
    return max(1, round(3 * clip.audio_s))
