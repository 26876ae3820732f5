"""Modelled engines: when would each window finish?

The simulator runs these on virtual time, and the `whisper_timed` Triton model on real time. That model
cannot import this package, so this file is copied to it and uses the standard library alone.

A driver calls `submit` and `cancel` with its clock, and `advance` whenever the clock reaches
`next_event_s`, always in order of time. `network_s` is the driver's to add. Models survive
`dataclasses.asdict` and `model_from_fields`, so they can travel as JSON.
"""

import heapq
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Finished(NamedTuple):
    key: Any
    first_token_s: float


class Engine(ABC):
    def __init__(self) -> None:
        self.next_event_s = math.inf  # infinite while idle
        self.speed = 1.0  # 0.5 makes work that starts from now on take twice as long
        self._waiting: deque[tuple[Any, int, float]] = deque()
        self._running: list[tuple[float, int, Finished]] = []  # a heap, by when each ends
        self._serial = itertools.count()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, key: Any, tokens: int, now: float, audio_s: float = 30.0) -> None:
        self._waiting.append((key, tokens, audio_s))
        self._reschedule(now)

    def cancel(self, key: Any, now: float) -> None:
        """Forget a window, waiting or running. An unknown key is ignored."""
        self._waiting = deque(entry for entry in self._waiting if entry[0] != key)
        self._running = sorted(entry for entry in self._running if entry[2].key != key)
        self._reschedule(now)

    def advance(self) -> list[Finished]:
        """Move to `next_event_s`, and return the windows that finish then, if any."""
        now, _, finished = heapq.heappop(self._running)
        self._reschedule(now)
        return [finished]

    @abstractmethod
    def _reschedule(self, now: float) -> None:
        """Start what can be started, and set `next_event_s`."""


@dataclass(frozen=True, slots=True)
class BatchingModel:
    """Continuous batching. A step starts some waiting windows, and gives each running one a token."""

    step_s: float
    step_per_window_s: float  # added to a step for each running window
    start_s: float  # added to a step for each window that it starts: the encoder pass
    max_batch: int = 256
    noise: float = 0.1  # standard deviation of engine times, as a share of them
    network_s: float = 0.002  # there and back
    max_starts: int = 1  # in one step; more where the encoder is batched
    per_audio_second_s: float = 0.0  # added to `start_s`, where the encoder runs short windows
    kind: Literal["batching"] = "batching"

    def start(self, rng: random.Random) -> Engine:
        return _BatchingEngine(self, rng)


@dataclass(frozen=True, slots=True)
class SlotsModel:
    """Blocking instances behind one first-come-first-served queue."""

    slots: int
    fixed_s: float
    per_token_s: float
    noise: float = 0.1
    network_s: float = 0.002
    per_audio_second_s: float = 0.0  # added to `fixed_s`, where the encoder runs short windows
    kind: Literal["slots"] = "slots"

    def start(self, rng: random.Random) -> Engine:
        return _SlotsEngine(self, rng)


EngineModel = BatchingModel | SlotsModel


def model_from_fields(fields: dict[str, Any]) -> EngineModel:
    return BatchingModel(**fields) if fields["kind"] == "batching" else SlotsModel(**fields)


def _jitter(rng: random.Random, noise: float) -> float:
    return max(0.1, rng.gauss(1.0, noise))


class _BatchingEngine(Engine):
    """Steps in which nothing starts or ends are all alike, so they are taken as one stride.

    A running window's end is counted in steps.
    """

    def __init__(self, model: BatchingModel, rng: random.Random) -> None:
        super().__init__()
        self._model = model
        self._rng = rng
        self._step = 0  # the step that ends at `next_event_s`
        self._stride_steps = 0
        self._step_s = 0.0

    def advance(self) -> list[Finished]:
        finished = []
        while self._running and self._running[0][0] <= self._step:
            finished.append(heapq.heappop(self._running)[2])
        self._begin_stride(self.next_event_s)
        return finished

    def _begin_stride(self, now: float) -> None:
        model, running = self._model, self._running
        starts = min(len(self._waiting), model.max_starts, model.max_batch - len(running))
        if not starts and not running:
            self.next_event_s, self._stride_steps = math.inf, 0
            return
        step_s = model.step_s + model.step_per_window_s * (len(running) + starts) + model.start_s * starts
        if model.per_audio_second_s:
            step_s += model.per_audio_second_s * sum(self._waiting[index][2] for index in range(starts))
        self._step_s = step_s * _jitter(self._rng, model.noise) / self.speed
        self._stride_steps = 1 if starts else int(running[0][0]) - self._step
        self._step += self._stride_steps
        self.next_event_s = now + self._stride_steps * self._step_s
        for _ in range(starts):
            key, tokens, _ = self._waiting.popleft()
            heapq.heappush(
                running, (self._step + tokens, next(self._serial), Finished(key, self.next_event_s))
            )

    def _reschedule(self, now: float) -> None:
        if self.next_event_s == math.inf:
            self._begin_stride(now)
        elif self._stride_steps > 1:  # it ends after the present step
            unbegun = min(self._stride_steps - 1, max(0, int((self.next_event_s - now) / self._step_s)))
            self._stride_steps -= unbegun
            self._step -= unbegun
            self.next_event_s -= unbegun * self._step_s


class _SlotsEngine(Engine):
    def __init__(self, model: SlotsModel, rng: random.Random) -> None:
        super().__init__()
        self._model = model
        self._rng = rng

    def _reschedule(self, now: float) -> None:
        model = self._model
        while self._waiting and len(self._running) < model.slots:
            key, tokens, audio_s = self._waiting.popleft()
            encoder_s = model.fixed_s + model.per_audio_second_s * audio_s
            stretch = _jitter(self._rng, model.noise) / self.speed
            first_token_s = now + stretch * (encoder_s + model.per_token_s * min(1, tokens))
            end_s = now + stretch * (encoder_s + model.per_token_s * tokens)
            heapq.heappush(self._running, (end_s, next(self._serial), Finished(key, first_token_s)))
        self.next_event_s = self._running[0][0] if self._running else math.inf
