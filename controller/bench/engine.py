"""The Triton behind a benchmark: started here or already running, and what it says of itself."""

import asyncio
import json
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from controller.backends.backend import BackendError, UnsuitableModelError
from controller.backends.embedded import EmbeddedTriton, Tuning, embedded_timed, embedded_whisper
from controller.backends.triton.backend import TritonBackend
from controller.backends.triton.tensors import read_text
from controller.bench.loads import Load
from controller.bench.machine import GpuReading, local_gpus, read_local_gpus, read_triton_gpus
from controller.bench.processes import BenchError
from controller.capacity.calibration_sweep import Point, Speech, Sweep
from controller.core.request import WINDOW_AUDIO_S
from controller.simulation.deployment import Hosting

_RPC_TIMEOUT_S = 5.0
_IDLE_TIMEOUT_S = 10.0
_IDLE_POLL_S = 0.1
_PROBE_QUANTILES = (0.125, 0.375, 0.625, 0.875)
_PROBE_S = 5.0
_FULL_LATENCY_S = 2.0  # an engine that takes this long for a clip has more than it can use
_WORTH_ANOTHER_TRY = 1.5
_MOST_IN_FLIGHT = 128
_LOOPBACK = ("127.", "localhost:", "[::1]:")


@dataclass(frozen=True, slots=True)
class EngineChoice:
    """A Triton that is running, or else an embedded one: Whisper if there is a `model`, or else modelled."""

    triton: str | None
    metrics_url: str | None
    model: str | None
    tuning: Tuning
    modelled: str | None  # None: the scenario's


@dataclass(frozen=True, slots=True)
class EngineFacts:
    """None is what the server does not tell."""

    name: str
    modelled: bool  # it sleeps as an engine model would, and computes nothing
    address: str | None  # None: embedded
    server: str | None
    model: str
    runtime: str | None
    device: str | None
    compute_type: str | None
    instances: int | None
    threads: int | None
    batch: int | None
    engine_model: dict[str, Any] | None
    short_windows: bool = False


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the engine does when it is kept full, with no daemon. Measuring it also warms the engine up."""

    windows_per_s: float
    audio_s_per_s: float
    in_flight: int
    windows_sent: int


class Engine:
    """It lasts as long as `stack`. `listed_as` is its model in the policy."""

    def __init__(self, choice: EngineChoice, load: Load, stack: ExitStack, listed_as: str = "") -> None:
        self._metrics_url = choice.metrics_url
        self._embedded: EmbeddedTriton | None = None
        modelled = None
        if choice.model and not choice.triton:
            self._embedded = stack.enter_context(embedded_whisper(choice.model, tuning=choice.tuning))
        elif not choice.triton:
            scenario = load.read().hosted({listed_as: choice.modelled} if choice.modelled else {}, {})
            modelled = scenario.hostings[listed_as or next(iter(scenario.hostings))]
            timed = embedded_timed(modelled.engine, seed=load.seed, kappa=scenario.kappa)
            self._embedded = stack.enter_context(timed)
        self.pid = self._embedded.pid if self._embedded else None
        self.address = self._embedded.address if self._embedded else choice.triton or ""
        self._backend = TritonBackend(self.address, self._embedded.model if self._embedded else choice.model)
        self._loop = stack.enter_context(asyncio.Runner())
        stack.callback(lambda: self._loop.run(self._backend.close()))
        try:
            self._loop.run(self._backend.probe())
            self.model = self._backend.model
            self.facts = self._loop.run(self._describe(modelled))
        except (BackendError, UnsuitableModelError) as error:
            raise BenchError(f"{self.address}: {error}") from None
        self.gpu_source = self._find_gpu_source()

    def read_gpus(self) -> GpuReading | None:
        if self._metrics_url:
            with suppress(OSError, ValueError):
                return read_triton_gpus(self._metrics_url)
            return None
        return read_local_gpus() if self.gpu_source else None

    def check_running(self) -> None:
        if self._embedded and (cause := self._embedded.failure()):
            raise BenchError(f"The embedded Triton stopped: {cause}")

    def open_windows(self) -> int | None:
        """By the model's own count. None if it keeps none, or does not answer."""
        layout = self._backend.layout
        if layout is None or not layout.extended:
            return None
        try:
            asking = self._backend.channel.infer(layout.description_request(), layout, _RPC_TIMEOUT_S)
            return int(json.loads(read_text(self._loop.run(asking)[-1], "DETAILS") or "")["windows"]["open"])
        except (BackendError, LookupError, TypeError, ValueError):
            return None

    def wait_until_idle(self) -> int | None:
        """Wait a while for the engine to fall idle, and return the windows that it still has."""
        deadline_s = time.monotonic() + _IDLE_TIMEOUT_S
        while (windows := self.open_windows()) and time.monotonic() < deadline_s:
            time.sleep(_IDLE_POLL_S)
        return windows

    def measure_capacity(self, speech: Speech, durations_s: Sequence[float]) -> Capacity:
        """An engine that does not say how many windows it runs at once is given more until it is full."""
        lengths_s = tuple(np.quantile(np.minimum(durations_s, WINDOW_AUDIO_S), _PROBE_QUANTILES).tolist())
        points: list[Point] = []

        def measure(in_flight: int, least_s: float) -> int:
            """Return how many in flight would fill an engine of the speed seen."""
            sweep = Sweep(self._backend, speech, lengths_s, least_s, "en")
            try:
                points.append(self._loop.run(sweep.measure(in_flight, None)))
            except BackendError as error:
                raise BenchError(f"Triton failed as its capacity was measured. {error}") from None
            return min(max(2, math.ceil(_FULL_LATENCY_S * points[-1].windows_per_s)), _MOST_IN_FLIGHT)

        if parallel := self._backend.capabilities.parallel_windows:
            measure(min(2 * parallel, _MOST_IN_FLIGHT), _PROBE_S)
        else:
            in_flight = measure(2, 0)
            while (enough := measure(in_flight, _PROBE_S)) >= _WORTH_ANOTHER_TRY * in_flight:
                in_flight = enough
        full, sent = points[-1], sum(len(point.samples) for point in points)
        return Capacity(full.windows_per_s, full.windows_per_s * fmean(lengths_s), full.concurrency, sent)

    def _find_gpu_source(self) -> str | None:
        if self._metrics_url:
            return "Triton's metrics"
        may_use_gpu = not self.facts.modelled and self.facts.device != "cpu"
        return "nvidia-smi" if may_use_gpu and self.address.startswith(_LOOPBACK) and local_gpus() else None

    async def _describe(self, hosting: Hosting | None) -> EngineFacts:
        _, config = await self._backend.channel.metadata_and_config(self.model)
        given = {key: value.string_value for key, value in config.parameters.items()}
        counts = {key: int(text) for key, text in given.items() if text.isdecimal()}
        weights = self._backend.capabilities.weights
        modelled = weights.startswith("modelled-")
        if self._backend.layout and not self._backend.layout.extended:  # it has only Triton's own settings
            counts.setdefault("instances", sum(group.count for group in config.instance_group))
            counts.setdefault("batch", config.max_batch_size)
        runtime = self._embedded.runtime() if self._embedded else None
        return EngineFacts(
            name=hosting.engine_name if hosting else given.get("engine_name") or weights or self.model,
            modelled=modelled,
            address=None if self._embedded else self.address,
            server=await self._server_version(),
            model=self.model,
            runtime=runtime or f"Triton's {config.backend or config.platform} backend",
            device=given.get("device"),
            compute_type=given.get("compute_type"),
            instances=counts.get("instances") or None,
            threads=counts.get("threads"),
            batch=counts.get("batch") or None,
            engine_model=asdict(hosting.engine) if hosting else None,
            short_windows=self._backend.capabilities.short_windows,
        )

    async def _server_version(self) -> str | None:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self._backend.channel.connection())
        with suppress(grpc.RpcError):
            server = await stub.ServerMetadata(service_pb2.ServerMetadataRequest(), timeout=_RPC_TIMEOUT_S)
            return f"{server.name} {server.version}"
        return None
