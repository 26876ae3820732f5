"""Keeps what was learned about a backend model from one run to the next, in one JSON file for each."""

import asyncio
import hashlib
import logging
import math
import os
import re
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from controller.backends.backend import Backend
from controller.core.cost.latency import LatencyModel
from controller.core.limit import MAX_LIMIT
from controller.core.replicas import ReplicaProfile
from controller.core.request import Task
from controller.core.scheduler import Scheduler

log = logging.getLogger(__name__)

FORMAT_VERSION: Final = 2
_SAVE_EVERY_S = 30.0
_POOLED = "*"

_Positive = Annotated[float, Field(gt=0, le=1e6)]
_Seconds = Annotated[float, Field(ge=0, le=1e6)]


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Header(_Stored):
    version: int


class _Replica(_Stored):
    fixed_s: _Positive
    per_token_s: _Seconds
    crowding_s: _Seconds
    stall_s: _Seconds
    knee: Annotated[float, Field(ge=1)] | None
    limit: Annotated[float, Field(ge=1, le=MAX_LIMIT)]
    mean_tokens: _Positive
    # Version 1 lacks these. It has a `ceiling`, which now follows from the times.
    starts_one_a_step: bool = False
    fitted_up_to: Annotated[float, Field(ge=1, le=1e6)] = 1.0
    audio_share: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @classmethod
    def of(cls, profile: ReplicaProfile) -> "_Replica":
        fields = asdict(profile)
        fields |= fields.pop("model") | {"limit": float(profile.limit)}
        fields["knee"] = None if profile.model.knee == math.inf else float(profile.model.knee)
        return cls.model_construct(**fields)

    def profile(self) -> ReplicaProfile:
        times_s = (self.fixed_s, self.per_token_s, self.crowding_s, self.stall_s)
        model = LatencyModel(*times_s, self.knee or math.inf, self.starts_one_a_step, self.audio_share)
        return ReplicaProfile(model, self.limit, self.mean_tokens, self.fitted_up_to)


class _State(_Stored):
    version: Literal[1, 2]
    model: str
    kappa: dict[Task, dict[str, _Positive]]
    replicas: dict[str, _Replica]  # by address


class StateStore:
    def __init__(self, scheduler: Scheduler, addresses: list[str], folder: Path, name: str = "") -> None:
        self._name = name  # the policy's, since two models may have one name at their servers
        self._scheduler = scheduler
        self._addresses = addresses  # the caller keeps it in step with the replicas
        self._folder = folder
        self._model = ""
        self._path: Path | None = None
        self._saved = ""

    def recall(self, backend: Backend) -> None:
        """Start from what was saved for this model."""
        capabilities = backend.capabilities
        self._model = " ".join(filter(None, (self._name, backend.model, capabilities.weights)))
        digest = hashlib.sha256(self._model.encode()).hexdigest()[:8]
        self._path = self._folder / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', self._model)[:80]}-{digest}.json"
        state = self._read(self._path)
        saved = state.replicas if state else {}
        for address, replica in zip(self._addresses, self._scheduler.replicas, strict=True):
            # Addresses change (a new pod, a free port), and a sibling is the best guess for a stranger.
            if stored := saved.get(address) or next(iter(saved.values()), None):
                replica.assume(stored.profile())
        for task, kappas in state.kappa.items() if state else ():
            self._scheduler.kappas.adopt(
                {(None if key == _POOLED else key, task): k for key, k in kappas.items()}
            )
        self._saved = self._text()

    async def run(self) -> None:
        while True:
            try:
                await asyncio.sleep(_SAVE_EVERY_S)
            finally:  # so also when the daemon stops
                await self.save()

    async def save(self) -> None:
        if self._path is None or (text := self._text()) == self._saved:
            return
        self._saved = text
        try:
            await asyncio.to_thread(_write_atomically, self._path, text)
        except OSError as error:
            log.warning("cannot save learned state to %s: %s", self._path, error.strerror)

    def _text(self) -> str:
        kappa: dict[Task, dict[str, float]] = {task: {} for task in Task}
        for (language, task), value in self._scheduler.kappas.values().items():
            kappa[task][language or _POOLED] = value
        profiles = (_Replica.of(replica.profile) for replica in self._scheduler.replicas)
        replicas = dict(zip(self._addresses, profiles, strict=True))
        state = _State.model_construct(
            version=FORMAT_VERSION, model=self._model, kappa=kappa, replicas=replicas
        )
        return state.model_dump_json(indent=2)

    def _read(self, path: Path) -> _State | None:
        try:
            text = path.read_bytes()
            if (version := _Header.model_validate_json(text).version) > FORMAT_VERSION:
                # After a rollback it must still be whole for the next upgrade.
                log.warning("%s has the newer format %d; it is neither used nor overwritten", path, version)
                self._path = None
                return None
            return _State.model_validate_json(text)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            log.warning("cannot read learned state from %s: %s", path, error.strerror)
        except ValidationError as error:
            _set_aside(path, error.errors()[0]["msg"])
        return None


def _set_aside(path: Path, cause: str) -> None:
    try:
        aside = path.replace(path.with_suffix(".damaged"))
        log.warning("learned state is damaged (%s); set aside as %s, and learning afresh", cause, aside)
    except OSError as error:
        log.warning(
            "learned state in %s is damaged (%s) and cannot be moved: %s", path, cause, error.strerror
        )


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
