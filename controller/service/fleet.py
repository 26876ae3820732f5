"""The backends, as they come and go. `endpoints` is in step with the scheduler's replicas.

Only replicas with the same weights serve together. One with other weights is held out for as long as any
endpoint, up or down, was last seen with those in service. When none is left, the operator has rolled the
fleet over, and the new weights go into service on all replicas at once.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

from controller.backends.backend import Backend, BackendError, Capabilities, UnsuitableModelError
from controller.core.replicas import Replica
from controller.core.scheduler import Scheduler
from controller.service.events import Events, NewWeights

log = logging.getLogger(__name__)


_PROBE_WHILE_DOWN_S = 0.5
_PROBE_WHILE_BUSY_S = 1.0
_PROBE_WHILE_IDLE_S = 3.0
_FINGERPRINT_SHOWN = 12


@dataclass(frozen=True, slots=True)
class Weights:
    name: str
    fingerprint: str

    @classmethod
    def of(cls, backend: Backend) -> Self:
        return cls(backend.capabilities.weights or backend.model, backend.capabilities.fingerprint)

    def same_as(self, other: "Weights") -> bool:
        """Names decide only where there is nothing better: a copy has another, and a retrained model not."""
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return self.name == other.name

    def __str__(self) -> str:
        return f"{self.name} ({self.fingerprint[:_FINGERPRINT_SHOWN]})" if self.fingerprint else self.name


class Endpoint:
    """Watches whether one backend is up, which weights it has, how full it is, and who else uses it."""

    def __init__(
        self,
        backend: Backend,
        replica: Replica,
        on_change: Callable[[], None],
        on_answer: Callable[[], None],
    ) -> None:
        """`on_answer` is called when a probe succeeds, and must end in a call to `serve_if_it_has`."""
        self.backend = backend
        self.replica = replica
        self.weights: Weights | None = None  # as it last said; they outlast its being down
        self.trouble = "not asked yet"
        self.down_since_s = math.inf
        self.ejections = 0  # times that it went from up to down, for any cause
        self.retiring = False  # it gets nothing more, and leaves when its windows have returned
        self._answers = False
        self._on_change = on_change
        self._on_answer = on_answer
        self._ejected_until_s = -math.inf
        self._ejected = asyncio.Event()
        replica.up = False

    @property
    def up(self) -> bool:
        return self.replica.up

    async def probe(self) -> None:
        """Ask once. Raises UnsuitableModelError, which no amount of waiting would cure at start."""
        asked_s = time.monotonic()
        try:
            await self.backend.probe()
        except BackendError as error:
            self._fail(str(error))
        else:
            self.replica.state_knee(self.backend.capabilities.parallel_windows)
            self.weights = Weights.of(self.backend)
            self._answers |= asked_s >= self._ejected_until_s  # or the answer is older than the trouble
            self._on_answer()

    def serve_if_it_has(self, served: Weights) -> None:
        if self._answers and self.weights:
            other = f"It has the weights {self.weights}, and the daemon serves {served}."
            self._set("" if self.weights.same_as(served) else other)

    async def watch(self) -> None:
        while True:
            try:
                await self._rest()
                await self.probe()
                await self._read_counts()
            except UnsuitableModelError as error:
                self._fail(str(error))
            except Exception:  # if this loop ended, a backend that is down would stay down
                log.exception("asking backend %s whether it is ready went wrong", self.backend.address)

    def eject(self, trouble: str, for_s: float = 0.0) -> None:
        """Send nothing more for this long, and then until a probe succeeds."""
        self._ejected_until_s = max(self._ejected_until_s, time.monotonic() + for_s)
        self._ejected.set()
        self._fail(trouble)

    def set_retiring(self, retiring: bool) -> None:
        self.retiring = retiring
        self.replica.up = not self.trouble and not retiring
        self._on_change()

    async def _rest(self) -> None:
        self._ejected.clear()
        if not self.trouble:
            rest_s = _PROBE_WHILE_BUSY_S if self.replica.running else _PROBE_WHILE_IDLE_S
            with suppress(TimeoutError):
                async with asyncio.timeout(rest_s):
                    await self._ejected.wait()
        if self.trouble:
            await asyncio.sleep(max(_PROBE_WHILE_DOWN_S, self._ejected_until_s - time.monotonic()))

    async def _read_counts(self) -> None:
        if not self.up:
            return
        counts = await self.backend.counts()
        if counts.running is not None and counts.waiting is not None:
            self.replica.count_windows(counts.running, counts.waiting, time.monotonic())
        elif counts.served is not None:
            self.replica.count_served(counts.served, time.monotonic())

    def _fail(self, trouble: str) -> None:
        self._answers = False
        self._set(trouble)

    def _set(self, trouble: str) -> None:
        if trouble == self.trouble:
            return
        if not trouble:
            self.down_since_s = math.inf
            log.info("backend %s is up, with model %s", self.backend.address, self.backend.model)
        else:
            self.ejections += not self.trouble
            self.down_since_s = min(self.down_since_s, time.monotonic())
            log.warning("backend %s is down: %s", self.backend.address, trouble)
        self.trouble = trouble
        self.set_retiring(self.retiring)


class Fleet:
    def __init__(
        self,
        scheduler: Scheduler,
        backends: Sequence[Backend],
        events: Events,
        on_change: Callable[[], None],
    ) -> None:
        pairs = zip(backends, scheduler.replicas, strict=True)
        self.endpoints = [Endpoint(backend, replica, on_change, self._select) for backend, replica in pairs]
        self.weights: Weights | None = None  # in service
        self.capabilities: Capabilities | None = None  # what all that serve can do; it outlasts an outage
        self.model = backends[0].model if backends else ""
        self.addresses = [backend.address for backend in backends]
        self._scheduler = scheduler
        self._on_change = on_change
        self._events = events
        self._watches: dict[Endpoint, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def trouble(self) -> str:
        troubles = (endpoint.trouble for endpoint in self.endpoints if endpoint.trouble)
        return next(troubles, "its name resolves to no address.")

    async def start(self) -> None:
        """Probe every backend, and go on watching them. Those that are down are waited for."""
        await asyncio.gather(*(endpoint.probe() for endpoint in self.endpoints))
        self._refuse_mixed_weights()
        for endpoint in self.endpoints:
            self._watch(endpoint)

    async def add(self, backend: Backend) -> None:
        if returning := self._named(backend.address):
            returning.set_retiring(False)
            self._select()
            await backend.close()
            return
        endpoint = Endpoint(backend, self._scheduler.add_replica(), self._on_change, self._select)
        self.endpoints.append(endpoint)
        self.addresses.append(backend.address)
        self._watch(endpoint)
        with suppress(UnsuitableModelError):  # its watch will say so, and the others go on serving
            await endpoint.probe()

    def retire(self, address: str) -> None:
        if endpoint := self._named(address):
            endpoint.set_retiring(True)
            self.release(endpoint)
            self._select()

    def release(self, endpoint: Endpoint) -> None:
        """Let a retiring endpoint go, if its last window has returned."""
        if not endpoint.retiring or endpoint.replica.running:
            return
        index = self.endpoints.index(endpoint)
        del self.endpoints[index], self.addresses[index]
        self._scheduler.pool.remove(index)
        if watch := self._watches.pop(endpoint, None):
            watch.cancel()
        self._spawn(endpoint.backend.close())
        log.info("backend %s has left", endpoint.backend.address)

    async def close(self) -> None:
        for watch in self._watches.values():
            watch.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(endpoint.backend.close() for endpoint in self.endpoints))

    def _select(self) -> None:
        """Decide which weights are in service, and so which of the endpoints that answer may serve."""
        seen = [(it.weights, it.backend) for it in self.endpoints if it.weights and not it.retiring]
        if not seen:
            return
        served = self.weights
        if served is None or not any(weights.same_as(served) for weights, _ in seen):
            # The commonest, in case a rollout has left a stray.
            served, first = max(seen, key=lambda one: sum(one[0].same_as(other) for other, _ in seen))
            if self.weights:
                log.warning("no backend has the weights %s any more; now serving %s", self.weights, served)
            self.model, self.capabilities = first.model, first.capabilities
            self._events.publish(NewWeights(first))
        if not served.fingerprint:  # or two checkpoints of one name would both match it
            served = next((it for it, _ in seen if it.fingerprint and it.same_as(served)), served)
        self.weights = served
        assert self.capabilities
        able = dict.fromkeys(backend.capabilities for weights, backend in seen if weights.same_as(served))
        # Clients may ask for the weights by name, so that stays the same whichever replica has them.
        self.capabilities = replace(reduce(Capabilities.shared_with, able), weights=self.capabilities.weights)
        # Those that serve come first, or a window could go to one that is about to be held out.
        for endpoint in sorted(self.endpoints, key=lambda it: not it.up):
            endpoint.serve_if_it_has(served)

    def _refuse_mixed_weights(self) -> None:
        seen = {endpoint.backend.address: endpoint.weights for endpoint in self.endpoints if endpoint.weights}
        if self.weights and not all(map(self.weights.same_as, seen.values())):
            listed = "".join(f"\n  {address} has {weights}" for address, weights in seen.items())
            raise UnsuitableModelError(
                f"The servers have different weights, and cannot share one queue:{listed}\n"
                "Give every replica the same weights, or list each in models. A server that gives no "
                "fingerprint of its weights is known by their name or path, so those must be the same too."
            )

    def _named(self, address: str) -> Endpoint | None:
        return next((endpoint for endpoint in self.endpoints if endpoint.backend.address == address), None)

    def _watch(self, endpoint: Endpoint) -> None:
        if endpoint not in self._watches:
            self._watches[endpoint] = self._spawn(endpoint.watch())

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
