"""How long a replica takes over a window, given what else it is running.

    running  r = min(concurrency, K)
    service  S = a + b·n + (r − 1) · (h·n + p · (n + 1) / (m + 1))
    latency    = S + (concurrency − r) · cost(m)

n is the window's tokens and m those of its neighbours. `a` and `b` are the fixed and per-token seconds
of a window that runs alone. In a batch each neighbour slows every token by `h`, and is replaced once
in m + 1 steps by a window whose encoder pass stalls the batch for `p`. Past the hard knee K the engine
runs no more windows, and the rest queue inside it. Blocking instances are the case h = p = 0.

An engine that starts only one window in a step cannot run more than m + 1, since that is how many steps each
stays. That knee moves with the lengths, and is rounded, because windows end in clumps.

With short windows the encoder's time grows with the audio, however few words it holds. So a share s of n is
not the window's own tokens, but those of English at its length: n = (1 − s) · tokens + s · 3 · seconds.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from controller.core.cost.kappa import DEFAULT_KAPPA
from controller.core.request import Window

_LEAST_START_INTERVAL_S = 0.005  # or a model with no stalls would never see evidence of any
_KNEE_SHARPNESS = 14  # between a batch of mixed lengths and one of whole windows

Number = TypeVar("Number", float, NDArray[np.float64])


def started_one_a_step(concurrency: Number, neighbour_tokens: Number) -> Number:
    """How many of those in flight are running."""
    power = -_KNEE_SHARPNESS
    running: Number = (concurrency**power + (neighbour_tokens + 1) ** power) ** (1 / power)
    return running


class LatencySample(NamedTuple):
    latency_s: float
    tokens: float
    concurrency_at_start: float  # each concurrency counts the window itself
    concurrency_at_end: float
    mean_concurrency: float
    neighbour_tokens: float
    starts: float  # windows dispatched while it was in flight
    # Those sent so lately that the engine cannot have started them, as after a burst.
    unstarted_at_start: float = 0.0
    unstarted_at_end: float = 0.0
    tokens_below_usual: float = 0.0  # for its length of audio

    def among(self, others: float, crowding: float) -> "LatencySample":
        """As the engine saw it, with `others` more in flight and `crowding` times as many starting."""
        return self._replace(
            concurrency_at_start=self.concurrency_at_start + others,
            concurrency_at_end=self.concurrency_at_end + others,
            mean_concurrency=self.mean_concurrency + others,
            starts=self.starts * crowding + crowding - 1,
        )


@dataclass(frozen=True, slots=True)
class LatencyModel:
    """The defaults are only a guess, which stands until the first few windows return."""

    fixed_s: float = 0.1  # a
    per_token_s: float = 0.01  # b
    crowding_s: float = 0.0  # h
    stall_s: float = 0.0  # p
    knee: float = math.inf  # K
    starts_one_a_step: bool = False
    audio_share: float = 0.0  # s

    def running(self, concurrency: float, neighbour_tokens: float) -> float:
        if self.starts_one_a_step:
            concurrency = started_one_a_step(concurrency, neighbour_tokens)
        return max(1.0, min(concurrency, self.knee))

    def latency_s(self, tokens: float, concurrency: float, neighbour_tokens: float) -> float:
        fixed_s, step_s = self.times_s(concurrency, neighbour_tokens)
        return fixed_s + tokens * step_s

    def times_s(self, concurrency: float, neighbour_tokens: float) -> tuple[float, float]:
        """The seconds that any window takes, and those for each of its tokens."""
        running = self.running(concurrency, neighbour_tokens)
        stalls_s = (running - 1) * self.stall_s / (neighbour_tokens + 1)  # in each step
        queued_s = (concurrency - running) * self.cost_s(neighbour_tokens, running)
        step_s = self.per_token_s + (running - 1) * self.crowding_s + stalls_s
        return self.fixed_s + stalls_s + queued_s, step_s

    def explained_s(self, sample: LatencySample) -> float:
        """The latency that it would give a window that has finished, knowing how many others started."""
        at_start, at_end, mean, neighbour_tokens, starts, unstarted, unstarted_at_end = sample[2:-1]
        tokens = sample.tokens + self.audio_share * sample.tokens_below_usual
        ahead, behind, running = (self.running(each, neighbour_tokens) for each in (at_start, at_end, mean))
        stalls = max(0.0, starts - max(at_end - behind, unstarted_at_end))
        stalls = min(stalls, tokens + 1) if self.starts_one_a_step else stalls
        step_s = self.per_token_s + self.crowding_s * (running - 1)
        queued_s = (at_start - ahead) * self.cost_s(neighbour_tokens, ahead)
        queued_s += max(0.0, unstarted - (at_start - ahead)) * (
            self.stall_s + self.starts_one_a_step * step_s
        )
        return self.fixed_s + tokens * step_s + self.stall_s * stalls + queued_s

    @property
    def start_interval_s(self) -> float:
        """The least time from one window's start to the next's."""
        return self.stall_s + self.starts_one_a_step * self.per_token_s

    def shared_s(self, tokens: float) -> float:
        """The part of a lone window's time that overlaps with its neighbours'."""
        return self.fixed_s - self.stall_s + (self.per_token_s - self.crowding_s) * tokens

    def cost_s(self, tokens: float, running: float) -> float:
        """The engine time that one window uses up: the inverse of throughput."""
        return self.stall_s + self.crowding_s * tokens + self.shared_s(tokens) / running

    def windows_per_s(self, concurrency: float, tokens: float) -> float:
        return 1 / self.cost_s(tokens, self.running(concurrency, tokens))

    def least_concurrency(self, throughput_share: float, most: int, tokens: float) -> int:
        """That gives this share of the throughput which `most` gives."""
        enough_per_s = throughput_share * self.windows_per_s(most, tokens)
        return 1 + bisect_left(range(1, most), enough_per_s, key=lambda it: self.windows_per_s(it, tokens))


class _Reading(NamedTuple):
    at_s: float
    concurrency: int
    window_seconds: float
    turnover: float
    starts: int
    unstarted: float


class Meter:
    """Measures what ran beside each window while it was in flight, at O(1) an event.

    It keeps two running integrals. A window's means are their growth between its start and its end.
    """

    def __init__(self) -> None:
        self._started: dict[Window, _Reading] = {}
        self._starts = 0
        self._clock_s = 0.0
        self._window_seconds = 0.0  # ∫ concurrency
        self._turnover = 0.0  # ∫ Σ 1 / (tokens + 1)
        self._turnover_rate = 0.0
        self._unstarted = 0.0
        self.start_interval_s = _LEAST_START_INTERVAL_S

    def unstarted(self, now: float) -> float:
        """Windows that were sent faster than the engine can start them."""
        started = (now - self._clock_s) / max(self.start_interval_s, _LEAST_START_INTERVAL_S)
        return max(0.0, self._unstarted - started)

    def start(self, window: Window, now: float) -> None:
        self._advance(now)
        self._turnover_rate += 1 / (window.tokens + 1)
        self._starts += 1
        self._started[window] = _Reading(
            now, len(self._started) + 1, self._window_seconds, self._turnover, self._starts, self._unstarted
        )
        self._unstarted += 1

    def stop(self, window: Window, tokens: float, now: float) -> LatencySample:
        self._advance(now)
        start = self._started.pop(window)
        self._turnover_rate -= 1 / (window.tokens + 1)
        self._unstarted = min(self._unstarted, self._starts - start.starts)  # they start in order
        latency_s = max(now - start.at_s, 1e-6)
        neighbour_seconds = max(0.0, self._window_seconds - start.window_seconds - latency_s)
        neighbour_turnover = self._turnover - start.turnover - latency_s / (window.tokens + 1)
        # A harmonic mean: long windows stay in flight longer, which would bias a plain one.
        had_neighbours = min(neighbour_seconds, neighbour_turnover) > 1e-7
        neighbour_tokens = max(0.0, neighbour_seconds / neighbour_turnover - 1) if had_neighbours else tokens
        mean_concurrency = 1 + neighbour_seconds / latency_s
        at_end = len(self._started) + 1
        return LatencySample(
            latency_s,
            tokens,
            start.concurrency,
            at_end,
            mean_concurrency,
            neighbour_tokens,
            self._starts - start.starts,
            start.unstarted,
            self._unstarted,
            DEFAULT_KAPPA * window.audio_s - tokens,
        )

    def _advance(self, now: float) -> None:
        self._unstarted = self.unstarted(now)
        if self._started:
            self._window_seconds += len(self._started) * (now - self._clock_s)
            self._turnover += self._turnover_rate * (now - self._clock_s)
        else:  # starting afresh keeps rounding errors from piling up
            self._window_seconds = self._turnover = self._turnover_rate = 0.0
        self._clock_s = now


class ServiceRate(NamedTuple):
    """Turns tokens into seconds, for the whole pool of replicas."""

    # Cost: how much of the pool's time work uses up, under a backlog.
    window_cost_s: float
    token_cost_s: float
    # Service: how long one window is in flight, at the recent concurrency.
    window_service_s: float
    token_service_s: float

    def cost_s(self, windows: float, tokens: float) -> float:
        return self.window_cost_s * windows + self.token_cost_s * tokens

    def service_s(self, tokens: float) -> float:
        return self.window_service_s + self.token_service_s * tokens
