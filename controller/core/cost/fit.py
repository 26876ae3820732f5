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
import scipy  # which loads `optimize` at its first use
from numpy.typing import NDArray

from controller.core.cost.latency import LatencyModel, LatencySample, started_one_a_step

MIN_SAMPLES = 6
_RECENT_SAMPLES, _RECENT_ROUNDS, _OLD_SAMPLES_PER_OCTAVE = 150, 4, 16
_RECALLED_OCTAVES = 3
_ENOUGH_EVIDENCE = 10.0  # for a knee to be believed
# Or at once if it is far below the concurrency and fits far better. Windows in one line share all their
# luck, so that test would need dozens of them, and the limit would be growing meanwhile.
_PLAIN_KNEE_SHARE, _PLAIN_ERROR_RATIO = 0.2, 1.5
_MODEL_ERROR = 0.03  # no engine follows the model more closely, so a few windows that do prove nothing
_STATED_KNEE_BENEFIT = 1.15  # of the doubt: the wait behind windows of mixed lengths is hard to predict
_KNEE_GRID = tuple(sorted({round(2 ** (power / 5)) for power in range(51)}))
_AUDIO_SHARES = (0.0, 0.25, 0.5, 0.75, 0.9)
_LEAST_FIXED_S = 1e-4  # so that no prediction is zero
_SPEED_CHANGE = 0.3  # mean log error that means the engine itself has changed
_SPEED_SAMPLES = 8
_ERROR = attrgetter("error")
_GUESS = LatencyModel()
# Takes (a − p, b − h, h, p) to (a, b, h, p). A window costs its neighbours no more than it takes alone, or a
# poor fit could promise most throughput at a concurrency of 1, and hold the limit there.
_FROM_SHARED = np.array([[1.0, 0, 0, 1], [0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


class Fit(NamedTuple):
    model: LatencyModel
    proven_concurrency: float  # as many windows have run at it, so the slowest of a round are among them
    covariance: NDArray[np.float64]  # of (a, b, h, p)

    def cost_error_s(self, tokens: float, running: float) -> float:
        return self._standard_error(1, tokens, tokens * (running - 1), running - 1) / running

    def shared_error_s(self, tokens: float) -> float:
        return self._standard_error(1, tokens, -tokens, -1)

    def _standard_error(self, *gradient: float) -> float:
        return math.sqrt(abs(gradient @ self.covariance @ gradient))


def relative_design(
    samples: NDArray[np.float64], knees: Sequence[float], starts_one_a_step: bool, *, counted: bool = True
) -> NDArray[np.float64]:
    """For each knee, the matrix whose product with (a, b, h, p) is predicted over measured latency."""
    latency_s, tokens, at_start, at_end, _, neighbour_tokens, starts = samples.T[:7]
    in_flight, (unstarted, unstarted_at_end) = samples.T[2:5], samples.T[7:9]
    started = (
        np.maximum(1.0, started_one_a_step(in_flight, neighbour_tokens)) if starts_one_a_step else in_flight
    )
    ahead, behind, running = np.minimum(started[:, np.newaxis], np.array(knees)[:, np.newaxis])
    turns_waited = at_start / ahead - 1
    # Those still queued inside the engine at its end stalled nothing.
    stalls = starts - np.maximum(at_end - behind, unstarted_at_end)
    stalls = np.clip(stalls, 0.0, tokens + 1 if starts_one_a_step else math.inf)
    if not counted:
        stalls = (running - 1) * (tokens + 1) / (neighbour_tokens + 1)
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

    @property
    def independent_samples(self) -> float:
        residuals = self.design @ self.times_s - 1
        correlation = min(0.8, max(0.0, float(residuals[1:] @ residuals[:-1]) / self.error**2))
        return max(1, len(residuals) - 4) * (1 - correlation) / (1 + correlation)

    def evidence(self, error_ratio: float) -> float:
        """Twice the log-likelihood ratio, over a fit with so many times this one's error."""
        return 2 * self.independent_samples * math.log(error_ratio)


def _solve(design: NDArray[np.float64], knee: float, starts_one_a_step: bool, terms: int = 4) -> _Candidate:
    """With only so many of (a, b, h, p)."""
    basis = _FROM_SHARED[:, :terms]
    parts_s, error = scipy.optimize.nnls(design @ basis, np.ones(len(design)), maxiter=200)
    error = math.hypot(error, _MODEL_ERROR * math.sqrt(len(design)))
    return _Candidate(error, knee, starts_one_a_step, basis @ parts_s, design)


def _candidates(
    table: NDArray[np.float64], knees: Sequence[float], one_a_step: bool, *, counted: bool
) -> list[_Candidate]:
    designs = relative_design(table, knees, one_a_step, counted=counted)
    return [_solve(design, knee, one_a_step) for design, knee in zip(designs, knees, strict=True)]


def fit_latency(
    samples: Collection[LatencySample],
    stated_knee: float = math.inf,
    last: LatencyModel = _GUESS,
    *,
    keeps_shape: bool = False,
    least_knee: int = 1,
    knee_is_certain: bool = False,
) -> Fit | None:
    """It takes evidence to leave the stated knee, or a shape that it is to keep. None if it fails."""
    table = np.fromiter(chain(*samples), np.float64).reshape(len(samples), -1)
    try:
        audio_share = _audio_share(table, last)
        table = _with_audio(table, audio_share)
        knee = stated_knee if knee_is_certain else _knee(table, stated_knee, last, keeps_shape)
        knee = max(knee, least_knee)
        return _fit(table, knee, last.starts_one_a_step if keeps_shape else knee == math.inf, audio_share)
    except (RuntimeError, ValueError):
        return None


def _with_audio(table: NDArray[np.float64], share: float) -> NDArray[np.float64]:
    table = table.copy()
    table[:, 1] += share * table[:, -1]
    return table


def _audio_share(table: NDArray[np.float64], last: LatencyModel) -> float:
    """It takes evidence to leave the last one."""
    fits = {
        share: _candidates(_with_audio(table, share), [last.knee], last.starts_one_a_step, counted=False)[0]
        for share in {last.audio_share, *_AUDIO_SHARES}
    }
    share, best = min(fits.items(), key=lambda each: each[1].error)
    is_proven = best.evidence(fits[last.audio_share].error / best.error) > _ENOUGH_EVIDENCE
    return share if is_proven else last.audio_share


def _fit(table: NDArray[np.float64], knee: float, presumed_one_a_step: bool, audio_share: float) -> Fit:
    (stalling,) = _candidates(table, [knee], False, counted=False)
    # At one concurrency, slots that slow each other look like slow slots. The doubt must not close any.
    blocking, crowded = (_solve(stalling.design, knee, False, terms) for terms in (2, 3))
    best = crowded if crowded.evidence(blocking.error / crowded.error) > _ENOUGH_EVIDENCE else blocking
    if knee == math.inf or stalling.evidence(best.error / stalling.error) > _ENOUGH_EVIDENCE:
        kinds = (presumed_one_a_step, not presumed_one_a_step)
        presumed, other = (_candidates(table, [knee], kind, counted=True)[0] for kind in kinds)
        # Only more windows than one a step could sustain can show that an engine starts them faster.
        is_tested = not presumed_one_a_step or (table[:, 4] > table[:, 5] + 1).any()
        is_refuted = is_tested and other.evidence(presumed.error / other.error) > _ENOUGH_EVIDENCE
        best = other if is_refuted else presumed
    a, b, h, p = best.times_s.tolist()
    model = LatencyModel(max(a, _LEAST_FIXED_S), b, h, p, best.knee, best.starts_one_a_step, audio_share)
    design = best.design if p else stalling.design
    gram = design.T @ design
    gram += np.diag(gram.diagonal() * 1e-9 + 1e-9)  # at one concurrency the columns are collinear
    covariance = np.linalg.inv(gram) * best.error**2 / best.independent_samples
    proven = np.minimum(np.sort(table[:, 4]), np.arange(len(table), 0, -1)).max()
    return Fit(model, float(proven), covariance)


def _knee(table: NDArray[np.float64], stated_knee: float, last: LatencyModel, keeps_shape: bool) -> float:
    peak = float(table[:, 2].max())
    knee = last.knee if keeps_shape and stated_knee == math.inf else stated_knee
    knees = list(dict.fromkeys((knee, math.inf, *(knee for knee in _KNEE_GRID if knee < peak))))
    candidates = _candidates(table, knees, False, counted=False)
    presumed = (
        min(candidates[0], *_candidates(table, [knee], True, counted=False), key=_ERROR)
        if stated_knee == math.inf
        else candidates[0]
    )
    best = min(candidates, key=_ERROR)
    # Under a backlog, all the knees below the least concurrency fit alike. One too low is soon found out.
    tied_error = best.error * (1 + 0.5 / best.independent_samples)  # one standard error
    best = min((each for each in candidates if each.error <= tied_error), key=lambda each: each.knee)
    if best.knee > stated_knee:
        return (
            best.knee
            if best.evidence(_error_ratio_of_waiting(table, stated_knee)) > _ENOUGH_EVIDENCE
            else knee
        )
    error_ratio = presumed.error / best.error
    is_plain = best.knee <= _PLAIN_KNEE_SHARE * peak and error_ratio > _PLAIN_ERROR_RATIO
    # A limit near the knee leaves little evidence of it, and forgetting it would flood the engine.
    is_known = last.knee < knee == math.inf and error_ratio > 1
    return best.knee if is_plain or is_known or best.evidence(error_ratio) > _ENOUGH_EVIDENCE else knee


def _error_ratio_of_waiting(table: NDArray[np.float64], knee: float) -> float:
    """The error if windows past the knee wait their turn, over the error if they run at once."""
    _, _, at_start, at_end, _, _, starts, *_ = table.T
    ended_meanwhile = at_start + starts - at_end
    # Of two sent together, the smaller can reach the engine first. That is no sign of a second slot.
    waiting = table[ended_meanwhile >= at_start - knee]
    if len(waiting) < MIN_SAMPLES or table[:, 4].mean() <= knee:  # it has hardly been put to the test
        return 1.0
    running = waiting.copy()
    running[:, 2] = np.minimum(running[:, 2], knee)
    if_waiting, if_running = (
        _candidates(each, [knee], False, counted=False)[0].error for each in (waiting, running)
    )
    return if_waiting / if_running / _STATED_KNEE_BENEFIT


def _is_near(concurrency: float, usual: float) -> bool:
    return abs(concurrency - usual) < 1 + usual / 4


class Samples:
    """The windows that the next fit will use, kept at the engine's present speed."""

    def __init__(self) -> None:
        self.recent: deque[LatencySample] = deque()
        self.log_error = 0.0  # recent mean of log(measured / predicted)
        self._old: defaultdict[int, deque[LatencySample]] = defaultdict(
            lambda: deque(maxlen=_OLD_SAMPLES_PER_OCTAVE)
        )
        self._usual_concurrency = 1.0
        self._at_usual = 0  # samples since the concurrency last moved

    @property
    def all(self) -> list[LatencySample]:
        return [*chain(*self._old.values()), *self.recent]

    @property
    def _speed_samples(self) -> int:
        """Windows in one batch share their luck, so it takes two rounds of them to show a change of speed."""
        return max(_SPEED_SAMPLES, round(2 * self._usual_concurrency))

    def recall(self, model: LatencyModel, mean_tokens: float, up_to: float) -> None:
        """Stand in for the old samples of an earlier run, with what its model would have given.

        Only the top octaves are recalled. Below them it may never have been right, and would contradict real
        windows as if the engine's speed had changed.
        """
        octaves = min(_RECALLED_OCTAVES, math.log2(up_to))
        for concurrency in np.geomspace(
            up_to / 2**octaves, up_to, round(_OLD_SAMPLES_PER_OCTAVE * octaves / 2)
        ):
            for tokens in (mean_tokens / 2, mean_tokens * 3 / 2):
                running = model.running(concurrency, mean_tokens)
                starts = concurrency - running + (running - 1) * (tokens + 1) / (mean_tokens + 1)
                sample = LatencySample(
                    0.0, tokens, concurrency, concurrency, concurrency, mean_tokens, starts
                )
                self._keep_old(sample._replace(latency_s=model.explained_s(sample)))

    def add(self, sample: LatencySample, model: LatencyModel) -> None:
        self.recent.append(sample)
        # Short windows end first, so less than a few rounds would be a biased sample.
        while len(self.recent) > max(_RECENT_SAMPLES, _RECENT_ROUNDS * self._usual_concurrency):
            self._keep_old(self.recent.popleft())
        if not _is_near(sample.mean_concurrency, self._usual_concurrency):
            self._usual_concurrency, self._at_usual, self.log_error = sample.mean_concurrency, 0, 0.0
        # At an unusual concurrency an error is the model's fault, not a sign of a slower engine.
        # Nor is one stalled window, so errors are clipped.
        if all(
            _is_near(at, self._usual_concurrency)
            for at in (sample.concurrency_at_start, sample.concurrency_at_end)
        ):
            self._at_usual += 1
            log_error = math.log(sample.latency_s / model.explained_s(sample))
            self.log_error += (max(-0.7, min(0.7, log_error)) - self.log_error) / self._speed_samples

    def follow_speed(self, model: LatencyModel) -> bool:
        """After a change of speed, restate the older samples at the new one, and return True.

        Dropping them would lose the knee, and keeping them as they are would fake one.
        """
        # Until a concurrency has been seen for some rounds, an error there is the model's own fault.
        if (
            abs(self.log_error) < _SPEED_CHANGE
            or self._at_usual < 5 * _SPEED_SAMPLES + 2 * self._usual_concurrency
        ):
            return False
        slowness = [sample.latency_s / model.explained_s(sample) for sample in self.recent]
        new = [self.recent.pop() for _ in range(self._speed_samples // 2)]
        stretch = float(np.median(slowness[-len(new) :]) / np.median(slowness[: -len(new)]))
        for samples in (*self._old.values(), self.recent):
            for _ in range(len(samples)):
                sample = samples.popleft()
                samples.append(sample._replace(latency_s=sample.latency_s * stretch))
        self.recent.extend(reversed(new))
        self.log_error, self._at_usual = 0.0, 0
        return True

    def _keep_old(self, sample: LatencySample) -> None:
        self._old[round(math.log2(sample.concurrency_at_start))].append(sample)
