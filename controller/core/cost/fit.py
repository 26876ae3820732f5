"""Fits the latency model to a replica's recent windows.

For a given knee the model is linear in its four times, so the fit is non-negative least squares with
the knee on a grid. Stalls are counted, not predicted, since a batch that is filling or draining has
far more or fewer than a steady one. Errors are relative to the measured latency, so a window that hung
is at most 100% wrong and cannot drag the fit far. Windows that overlap share their luck, so they count
as fewer independent samples, by the autocorrelation of the errors.

A lone window says nothing of capacity, and a full batch nothing of what a smaller one would gain. So beside
the recent windows, a few from every concurrency are kept, however old.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from controller.core.cost.latency import LatencyModel, LatencySample, started_one_a_step

MIN_SAMPLES = 6
_RECENT_SAMPLES, _OLD_SAMPLES_PER_OCTAVE = 150, 16
_KNEE_EVIDENCE = 10.0  # a knee is believed when twice its log-likelihood ratio passes this
# Or at once if it is far below the concurrency and fits far better. Windows in one line share all their
# luck, so that test would need dozens of them, and the limit would be growing meanwhile.
_PLAIN_KNEE_SHARE, _PLAIN_ERROR_RATIO = 0.2, 1.5
_KNEE_GRID = tuple(sorted({round(2 ** (power / 5)) for power in range(51)}))
_LEAST_FIXED_S = 1e-4  # so that no prediction is zero
_SPEED_CHANGE = 0.3  # mean log error that means the engine itself has changed
_SPEED_SAMPLES = 8
_ERROR = attrgetter("error")


class Fit(NamedTuple):
    model: LatencyModel
    peak_concurrency: float
    covariance: NDArray[np.float64]  # of (a, b, h, p)

    def cost_error_s(self, tokens: float, running: float) -> float:
        """The standard error of `model.cost_s`."""
        gradient = np.array([1, tokens, tokens * (running - 1), running - 1]) / running
        return math.sqrt(abs(gradient @ self.covariance @ gradient))


def relative_design(
    samples: NDArray[np.float64], knees: Sequence[float], *, starts_one_a_step: bool = False
) -> NDArray[np.float64]:
    """For each knee, the matrix whose product with (a, b, h, p) is predicted over measured latency."""
    latency_s, tokens, at_start, at_end, _, neighbour_tokens, starts, unstarted, unstarted_at_end = samples.T
    in_flight = samples.T[2:5]
    started = (
        np.maximum(1.0, started_one_a_step(in_flight, neighbour_tokens)) if starts_one_a_step else in_flight
    )
    ahead, behind, running = np.minimum(started[:, np.newaxis], np.array(knees)[:, np.newaxis])
    turns_waited = at_start / ahead - 1
    # Those still queued inside the engine at its end stalled nothing.
    stalls = starts - np.maximum(at_end - behind, unstarted_at_end)
    stalls = np.clip(stalls, 0.0, tokens + 1 if starts_one_a_step else math.inf)
    starts_waited = np.maximum(0.0, unstarted - (at_start - ahead))
    steps = tokens + starts_one_a_step * starts_waited
    design = np.empty((len(knees), 4, len(samples)))
    design[:, 0] = 1 + turns_waited
    design[:, 1] = steps + turns_waited * neighbour_tokens
    design[:, 2] = (running - 1) * steps + turns_waited * (ahead - 1) * neighbour_tokens
    design[:, 3] = stalls + starts_waited + turns_waited * (ahead - 1)
    design /= latency_s
    return design.transpose(0, 2, 1)


class _Candidate(NamedTuple):
    error: float
    knee: float
    starts_one_a_step: bool
    times_s: NDArray[np.float64]
    design: NDArray[np.float64]


def _candidates(table: NDArray[np.float64], knees: Sequence[float], one_a_step: bool) -> list[_Candidate]:
    designs, ones = relative_design(table, knees, starts_one_a_step=one_a_step), np.ones(len(table))
    solutions = (nnls(design, ones, maxiter=200) for design in designs)
    return [
        _Candidate(max(error, 1e-6), knee, one_a_step, times_s, design)
        for knee, design, (times_s, error) in zip(knees, designs, solutions, strict=True)
    ]


def fit_latency(samples: Collection[LatencySample], stated_knee: float = math.inf) -> Fit | None:
    """None if the solver fails."""
    try:
        return _fit(np.fromiter(chain(*samples), np.float64).reshape(len(samples), -1), stated_knee)
    except (RuntimeError, ValueError):
        return None


def _fit(table: NDArray[np.float64], stated_knee: float) -> Fit:
    """Until the samples show otherwise, an engine has the stated knee, or else starts one window a step."""
    peak = float(table[:, 2].max())
    knees = list(dict.fromkeys((stated_knee, math.inf, *(knee for knee in _KNEE_GRID if knee < peak))))
    together = _candidates(table, knees, False)
    in_turn = _candidates(table, [stated_knee, min(together, key=_ERROR).knee], True)
    presumed, other = (in_turn[0], together[0]) if stated_knee == math.inf else (together[0], in_turn[0])
    best = min(*together, *in_turn, key=_ERROR)

    residuals = best.design @ best.times_s - 1
    correlation = min(0.8, max(0.0, residuals[1:] @ residuals[:-1] / best.error**2))
    independent = max(1, len(table) - 4) * (1 - correlation) / (1 + correlation)

    def is_evident(error_ratio: float) -> bool:
        return 2 * independent * math.log(error_ratio) > _KNEE_EVIDENCE

    plain = best.knee <= _PLAIN_KNEE_SHARE * peak and presumed.error > _PLAIN_ERROR_RATIO * best.error
    if best.knee > stated_knee:
        best = best if is_evident(_error_ratio_of_waiting(table, stated_knee)) else presumed
    elif not plain:
        best = next(each for each in (presumed, other, best) if not is_evident(each.error / best.error))

    a, b, h, p = best.times_s.tolist()
    model = LatencyModel(max(a, _LEAST_FIXED_S), b, h, p, best.knee, best.starts_one_a_step)
    gram = best.design.T @ best.design
    gram += np.diag(gram.diagonal() * 1e-9 + 1e-9)  # at one concurrency the columns are collinear
    return Fit(model, float(table[:, 4].max()), np.linalg.inv(gram) * best.error**2 / independent)


def _error_ratio_of_waiting(table: NDArray[np.float64], knee: float) -> float:
    """The error if windows past the knee wait their turn, over the error if they run at once."""
    _, _, at_start, at_end, _, _, starts, _, _ = table.T
    ended_meanwhile = at_start + starts - at_end
    # Of two sent together, the smaller can reach the engine first. That is no sign of a second slot.
    waiting = table[ended_meanwhile >= at_start - knee]
    if len(waiting) < MIN_SAMPLES or table[:, 4].mean() <= knee:  # it has hardly been put to the test
        return 1.0
    running = waiting.copy()
    running[:, 2] = np.minimum(running[:, 2], knee)
    if_waiting, if_running = (_candidates(each, [knee], False)[0].error for each in (waiting, running))
    return if_waiting / if_running / _PLAIN_ERROR_RATIO


class Samples:
    """The windows that the next fit will use, kept at the engine's present speed."""

    def __init__(self) -> None:
        self.recent: deque[LatencySample] = deque()
        self.log_error = 0.0  # recent mean of log(measured / predicted)
        self._old: defaultdict[int, deque[LatencySample]] = defaultdict(
            lambda: deque(maxlen=_OLD_SAMPLES_PER_OCTAVE)
        )
        self._mean_concurrency = 1.0

    @property
    def all(self) -> list[LatencySample]:
        return [*chain(*self._old.values()), *self.recent]

    def recall(self, model: LatencyModel, mean_tokens: float, up_to: float) -> None:
        """Stand in for the old samples of an earlier run, with what its model would have given."""
        for concurrency in np.geomspace(1, up_to, round(_OLD_SAMPLES_PER_OCTAVE * math.log2(up_to) / 2)):
            for tokens in (mean_tokens / 2, mean_tokens * 3 / 2):
                running = model.running(concurrency, mean_tokens)
                starts = concurrency - running + (running - 1) * (tokens + 1) / (mean_tokens + 1)
                sample = LatencySample(
                    0.0, tokens, concurrency, concurrency, concurrency, mean_tokens, starts
                )
                self._keep_old(sample._replace(latency_s=model.explained_s(sample)))

    def add(self, sample: LatencySample, model: LatencyModel) -> None:
        self.recent.append(sample)
        if len(self.recent) > _RECENT_SAMPLES:
            self._keep_old(self.recent.popleft())
        self._mean_concurrency += (sample.mean_concurrency - self._mean_concurrency) / len(self.recent)
        # At an unusual concurrency an error is the model's fault, not a sign of a slower engine.
        # Nor is one stalled window, so errors are clipped.
        usual = self._mean_concurrency
        if all(0.75 < at / usual < 1.33 for at in (sample.concurrency_at_start, sample.concurrency_at_end)):
            log_error = max(-0.7, min(0.7, math.log(sample.latency_s / model.explained_s(sample))))
            self.log_error += (log_error - self.log_error) / _SPEED_SAMPLES

    def follow_speed(self, model: LatencyModel) -> bool:
        """After a change of speed, restate the older samples at the new one, and return True.

        Dropping them would lose the knee, and keeping them as they are would fake one.
        """
        if abs(self.log_error) < _SPEED_CHANGE or len(self.recent) < 5 * _SPEED_SAMPLES:
            return False
        slowness = [sample.latency_s / model.explained_s(sample) for sample in self.recent]
        new = [self.recent.pop() for _ in range(_SPEED_SAMPLES // 2)]
        stretch = float(np.median(slowness[-len(new) :]) / np.median(slowness[: -len(new)]))
        for samples in (*self._old.values(), self.recent):
            for _ in range(len(samples)):
                sample = samples.popleft()
                samples.append(sample._replace(latency_s=sample.latency_s * stretch))
        self.recent.extend(reversed(new))
        self.log_error = 0.0
        return True

    def _keep_old(self, sample: LatencySample) -> None:
        self._old[round(math.log2(sample.mean_concurrency))].append(sample)
