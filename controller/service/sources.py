"""Where a model's replicas come from: servers that the operator runs, or a Triton that the daemon embeds."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from controller.backends.backend import AddressError, Backend
from controller.backends.embedded import (
    DEFAULT_WEIGHTS,
    EmbeddedTriton,
    EmbeddedTritonError,
    Tuning,
    embedded_whisper,
)
from controller.backends.openai.channel import API_KEY_VARIABLE
from controller.backends.server import KINDS, Server, distinct_servers
from controller.cores import core_shares, usable_cores
from controller.policy import Policy
from controller.policy.schema import ModelPolicy
from controller.service.discovery import Discovery
from controller.service.fleet import Fleet
from controller.tls import Tls

log = logging.getLogger(__name__)

_EMBEDDED_CHECK_S = 1.0
_RESTART_AGAIN_S = 30.0


class Source(Protocol):
    identity: object  # equal for sources whose replicas are alike, and so can keep one queue

    async def first_backends(self) -> list[Backend]: ...

    async def follow(self, fleet: Fleet) -> None:
        """Keep the fleet's replicas up to date, until it is cancelled."""

    def adopt(self, newer: "Source") -> None:
        """Go on as a source of the same identity would."""

    def close(self) -> None:
        """It may block."""


Sources = Callable[[Policy], Mapping[str, Source]]  # by the models' names. It raises AddressError.


class Given:
    """Backends that the caller has made."""

    identity: object = None

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = list(backends)

    async def first_backends(self) -> list[Backend]:
        return self._backends

    async def follow(self, fleet: Fleet) -> None:
        pass

    def adopt(self, newer: Source) -> None:
        pass

    def close(self) -> None:
        pass


class Remote:
    def __init__(
        self,
        addresses: Mapping[str, Sequence[str]],
        model: str | None,
        max_tokens: int | None,
        tls: Tls | None,
        **options: str,
    ) -> None:
        self.identity: object = (*addresses, model, max_tokens, options)
        self._servers = distinct_servers(addresses, model, max_tokens, tls, **options)
        self._discovery = Discovery(self._servers)

    async def first_backends(self) -> list[Backend]:
        return await self._discovery.first_backends()

    async def follow(self, fleet: Fleet) -> None:
        await self._discovery.follow(fleet)

    def adopt(self, newer: Source) -> None:
        assert isinstance(newer, Remote)
        self._discovery.replace(newer._servers)

    def close(self) -> None:
        pass


class Embedded:
    def __init__(
        self, weights: str, max_tokens: int | None, tuning: Tuning, cores: int, policy: Policy
    ) -> None:
        # Its threads are fixed when it starts, so a reload that changes their number replaces it.
        self.identity: object = (weights, max_tokens, tuning.fitted(tuning.device or "cpu", cores))
        self.triton: EmbeddedTriton | None = None
        self.restarts = bool(policy.models)  # or the daemon would have to stop, and its other models with it
        self._weights, self._max_tokens = weights, max_tokens
        self._tuning, self._cores, self._shares_memory = tuning, cores, policy.grpc.allow_shared_memory
        self._running = ExitStack()

    def start(self) -> None:
        """Blocks until it is ready. Raises EmbeddedTritonError."""
        self.close()
        server = embedded_whisper(
            self._weights, tuning=self._tuning, cores=self._cores, allow_shared_memory=self._shares_memory
        )
        self.triton = self._running.enter_context(server)

    def failure(self) -> str | None:
        """Why it has stopped, if that was not asked of it."""
        return self.triton.failure() if self.triton else None

    async def first_backends(self) -> list[Backend]:
        if self.triton is None:
            await self._start_aside()
        return [self._backend()]

    async def follow(self, fleet: Fleet) -> None:
        while self.restarts:
            await asyncio.sleep(_EMBEDDED_CHECK_S)
            if cause := self.failure():
                log.error(
                    "the embedded Triton with %s stopped, and will start again: %s", self._weights, cause
                )
                await self._restart()
                await fleet.add(backend := self._backend())
                for address in set(fleet.addresses) - {backend.address}:
                    fleet.retire(address)

    def adopt(self, newer: Source) -> None:
        pass

    def close(self) -> None:
        self.triton = None
        self._running.close()

    def _backend(self) -> Backend:
        assert self.triton
        return Server("triton", self.triton.address, self.triton.model, self._max_tokens).backend()

    async def _restart(self) -> None:
        while True:
            try:
                return await self._start_aside()
            except EmbeddedTritonError as error:
                log.error("%s", error)
                await asyncio.sleep(_RESTART_AGAIN_S)

    async def _start_aside(self) -> None:
        """Not on an executor's thread, with which a long download would keep the daemon from exiting."""
        started: Future[None] = Future()
        started.set_running_or_notify_cancel()

        def start() -> None:
            try:
                self.start()
                started.set_result(None)
            except Exception as error:
                started.set_exception(error)

        threading.Thread(target=start, name="embedded Triton", daemon=True).start()
        try:
            await asyncio.wrap_future(started)
        except asyncio.CancelledError:
            started.add_done_callback(lambda _: self.close())
            raise


@dataclass(frozen=True, slots=True)
class Flags:
    """What the command line says of the models. Where the policy lists none, it describes the one."""

    addresses: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by kind of backend
    model: str | None = None
    tuning: Tuning = field(default_factory=Tuning)
    tls: Tls | None = None
    max_tokens: int | None = None  # the policy's at the start

    def sources(self, policy: Policy) -> dict[str, Source]:
        """Nothing is started or contacted yet. Raises AddressError."""
        if not policy.models:
            if self.addresses:
                return {"": Remote(self.addresses, self.model, self.max_tokens, self.tls)}
            weights = self.model or DEFAULT_WEIGHTS
            return {"": Embedded(weights, self.max_tokens, self.tuning, usable_cores(), policy)}
        if given := [f"--{kind}" for kind in self.addresses] + ["--model"] * bool(self.model):
            raise AddressError(f"The policy lists models, so {' and '.join(given)} cannot be given too.")
        sharing = [model.name for model in policy.models if model.openai and not model.key_variable]
        if len(sharing) > 1 and os.environ.get(API_KEY_VARIABLE):
            raise AddressError(
                f"{' and '.join(sharing)} would each be sent the key in {API_KEY_VARIABLE}. Give them a "
                "key_variable, which may be that one, or one that is not set."
            )
        return {model.name: self._listed(model, policy) for model in policy.models}

    def _listed(self, model: ModelPolicy, policy: Policy) -> Source:
        max_tokens = model.max_tokens or self.max_tokens
        if model.embedded:
            embedded = [each for each in policy.models if each.embedded]
            cores = core_shares(len(embedded))[embedded.index(model)]
            return Embedded(model.embedded, max_tokens, self.tuning, cores, policy)
        addresses = {kind: getattr(model, kind) for kind in KINDS if getattr(model, kind)}
        options = {"key_variable": model.key_variable} if model.key_variable else {}
        try:
            return Remote(addresses, model.model, max_tokens, self.tls, **options)
        except AddressError as error:
            raise AddressError(f"The model {model.name}: {error}") from None
