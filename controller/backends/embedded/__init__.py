"""The real Triton server, started on this machine for as long as a `with` block lasts."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from controller.backends.embedded.environment import (
    EmbeddedTritonError,
    Environment,
    announce,
    prepare_environment,
)
from controller.backends.embedded.server import EmbeddedTriton, HostedModel, run_triton, shipped_model
from controller.backends.embedded.verdicts import why_unqualified
from controller.backends.embedded.weights import (
    check_name,
    fingerprint_of,
    prepare_short_encoder,
    prepare_weights,
    run_tool,
)
from controller.cores import usable_cores
from controller.simulation.engines import EngineModel

__all__ = ["EmbeddedTriton", "EmbeddedTritonError", "Tuning", "embedded_timed", "embedded_whisper"]

DEFAULT_WEIGHTS = "openai/whisper-base"

_MAX_DEFAULT_THREADS = 4  # beyond this, cores give more as another instance
_GPU_INSTANCES = 2  # one computes while the other's features are made
_GPU_BATCH = 8


@dataclass(frozen=True, slots=True)
class Tuning:
    """How CTranslate2 uses the machine. What is left as None is fitted to it."""

    device: str | None = None  # cpu or cuda
    instances: int | None = None  # batches computed at once
    threads: int | None = None  # for each instance
    batch: int | None = None  # the most windows in one batch
    compute_type: str | None = None
    short_windows: str = "auto"  # on, off, or auto: on if the weights have qualified

    def __post_init__(self) -> None:
        if self.device not in (None, "cpu", "cuda"):
            raise EmbeddedTritonError(f"The device must be cpu or cuda, not {self.device!r}.")
        if self.short_windows not in ("auto", "on", "off"):
            raise EmbeddedTritonError(f"Short windows must be auto, on or off, not {self.short_windows!r}.")
        if self.short_windows == "on" and self.device == "cuda":
            raise EmbeddedTritonError(
                "Short windows run only on the CPU: use --device cpu, or leave them on auto."
            )
        for name in ("instances", "threads", "batch"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise EmbeddedTritonError(f"{name} must be at least 1, not {count}.")

    @property
    def is_int8_on_cpu(self) -> bool:
        return self.compute_type in (None, "auto") or "int8" in str(self.compute_type)

    def fitted(self, device: str, cores: int) -> "Tuning":
        on_gpu = device == "cuda"
        usual = -(-cores // _MAX_DEFAULT_THREADS)
        if self.short_windows == "on":  # most of the work is then decoding, which gains little from threads
            usual = min(2 * usual, cores)
        enough = cores // self.threads if self.threads else usual
        instances = self.instances or (_GPU_INSTANCES if on_gpu else max(1, enough))
        return replace(
            self,
            device=device,
            instances=instances,
            threads=self.threads or (1 if on_gpu else max(1, cores // instances)),
            batch=self.batch or (_GPU_BATCH if on_gpu else 1),
            compute_type=self.compute_type or ("auto" if on_gpu else "int8"),
        )


@contextmanager
def embedded_whisper(
    weights: str = DEFAULT_WEIGHTS,
    *,
    port: int | None = None,
    tuning: Tuning | None = None,
    cores: int | None = None,
    allow_shared_memory: bool = False,
) -> Iterator[EmbeddedTriton]:
    """Host real Whisper, from a Hugging Face name or a folder. Blocks until it is ready.

    What `tuning` leaves open is fitted to `cores`, which by default are all that this process may use.
    """
    check_name(weights)
    environment, tuning = prepare_environment(), tuning or Tuning()
    folder = prepare_weights(weights, environment)
    device = _choose_device(environment, folder, tuning)
    short_windows = _choose_short_windows(weights, folder, device, tuning)
    tuning = replace(tuning, short_windows=short_windows).fitted(device, cores or usable_cores())
    settings, files = asdict(tuning), {"folder": folder}
    if tuning.short_windows == "on":
        files["short_encoder"] = prepare_short_encoder(
            weights, folder, environment, int8=tuning.is_int8_on_cpu
        )
    announce(f"Starting Triton with {weights} ({', '.join(f'{key} {settings[key]}' for key in settings)})")
    # Any client may ask for this name, so a folder's path stays out of it.
    name = Path(weights).resolve().name if Path(weights).expanduser().is_dir() else weights
    model = shipped_model("whisper_ct2", {**files, "weights": name, **settings})
    with run_triton(environment, [model], port=port, allow_shared_memory=allow_shared_memory) as triton:
        yield triton


@contextmanager
def embedded_timed(
    engine: EngineModel,
    *,
    port: int | None = None,
    seed: int = 0,
    kappa: Mapping[str, float] | None = None,
    name: str = "",
) -> Iterator[EmbeddedTriton]:
    """Host a modelled engine that sleeps instead of computing. `kappa` overrides its languages' own."""
    model = timed_model(engine, seed=seed, kappa=kappa, name=name)
    with run_triton(prepare_environment(), [model], port=port) as triton:
        yield triton


def timed_model(
    engine: EngineModel, *, seed: int = 0, kappa: Mapping[str, float] | None = None, name: str = ""
) -> HostedModel:
    parameters = {"engine": json.dumps(asdict(engine)), "seed": seed, "kappa": json.dumps(dict(kappa or {}))}
    return shipped_model("whisper_timed", parameters | {"engine_name": name})


def _choose_short_windows(weights: str, folder: Path, device: str, tuning: Tuning) -> str:
    if tuning.short_windows != "auto":
        return tuning.short_windows
    if device == "cuda" or not tuning.is_int8_on_cpu:  # no verdict has tried these
        return "off"
    if cause := why_unqualified(fingerprint_of(folder)):
        command = f"shortcue qualify {shlex.quote(weights)} --audio FOLDER"
        announce(f"Short windows are off: {cause}. To try them on your own audio: {command}")
    return "off" if cause else "on"


def _choose_device(environment: Environment, folder: Path, tuning: Tuning) -> str:
    if tuning.device == "cpu" or (tuning.device is None and not environment.has_gpu_libraries):
        return "cpu"
    compute_type = tuning.compute_type or "auto"
    try:
        run_tool(environment, "try_gpu", [folder, compute_type], failure="No GPU can run the model")
    except EmbeddedTritonError as error:
        if tuning.device == "cuda":
            raise EmbeddedTritonError(f"{error}\nLeave the device unset to fall back to the CPU.") from None
        announce(f"{error}\nUsing the CPU.")
        return "cpu"
    return "cuda"
