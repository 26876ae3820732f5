"""Finds the engine model that behaves most like a sweep, shows both, and writes the engine file.

A candidate is judged by replaying each measured point on the simulator's own engine, with the same tokens
in the same order, so no formula stands between the fit and its use. What is compared is the mean latency
of each clip length at each point, in logarithms, so that every one counts by its relative error.

Longer clips have more tokens, so those means cannot tell an encoder that takes longer for more audio from
a slower decoder. Clips of one length can, by whether the wordier half takes longer.
"""

import heapq
import math
import random
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial
from itertools import cycle, islice
from statistics import fmean, linear_regression

import numpy as np
from numpy.typing import NDArray

from controller.capacity.calibration_sweep import Point
from controller.capacity.engine_fit import TRIAL_NOISE, batching_model, matching_noise, slots_model, tune
from controller.capacity.scenario import BatchingKeys, SlotsKeys
from controller.capacity.tables import print_table
from controller.core.request import WINDOW_AUDIO_S
from controller.simulation.engines import EngineModel, SlotsModel

FILE_HEADING = "# Written by shortcue calibrate"
KNEE_SHARE = 0.97  # of the best throughput

_MAX_BATCH = 256
_MAX_REPLAYED = 240  # of a point's windows, or four rounds if that is more
_SIMPLER_WINS_WITHIN = 1.15
_KNEE_ROUNDS = 12
_BAR_COLUMNS = 16
_POOR_FIT = 0.15
_LEAST_TOKEN_SPREAD = 1.5


@dataclass(frozen=True, slots=True)
class EngineFit:
    model: EngineModel
    error: float  # the root mean square of the mean latencies' relative errors
    worst_error: float


class Calibration:
    def __init__(self, levels: Sequence[Sequence[Point]]) -> None:
        self.levels = levels  # for each concurrency, a point for each length and last the mix
        self.best, self.other = _fit_engines([point for level in levels for point in level])
        self.knees = [
            knee(self.best.model, _tokens(column), fmean(each.audio_s for each in column[0].samples))
            for column in zip(*levels, strict=True)
        ]

    def show(self) -> None:
        self._show_mix()
        self._show_lengths()
        print(
            f"The knee is at {self.knees[-1]} in flight: the fewest that give {KNEE_SHARE:.0%} of the "
            "fitted engine's best throughput.",
            f"A {_how_well(self.best)}.",
            f"A {_how_well(self.other)}.",
            *self.cautions(),
            sep="\n",
        )

    def cautions(self) -> Iterator[str]:
        most = self.levels[-1][0].concurrency
        if self.knees[-1] >= most:
            yield f"The sweep ended at {most} in flight, so the knee is a guess. Raise --concurrency."
        tokens = [fmean(_tokens(column)) for column in zip(*self.levels, strict=True)]
        if max(tokens) <= _LEAST_TOKEN_SPREAD * min(tokens):
            yield (
                "Long clips gave hardly more tokens than short ones, so the time for each token is a guess. "
                "Give recordings of speech with --audio, and their --language."
            )
        if self.best.error > _POOR_FIT:
            yield "That is a poor fit. Measure while nothing else uses the backend, or for more --seconds."

    def engine_file(self, subject: str) -> str:
        model = self.best.model
        lines = [f"{FILE_HEADING} for {subject!a}.", f"# A {_how_well(self.best)}.", "version: 1"]
        lines.append(f"{model.kind}:")
        for name, key in (BatchingKeys if model.kind == "batching" else SlotsKeys).model_fields.items():
            value = getattr(model, name)
            lines.append(f"  {key.alias or name}: {_ms(value) if name.endswith('_s') else value}")
        return "\n".join([*lines, f"noise: {model.noise:.2f}", f"network: {_ms(model.network_s)}", ""])

    def _show_mix(self) -> None:
        mixes = [level[-1] for level in self.levels]
        best_per_s = max(point.windows_per_s for point in mixes)
        past_knee = next((point for point in mixes if point.concurrency >= self.knees[-1]), None)
        rows = [
            (
                str(point.concurrency),
                f"{point.windows_per_s:.2f}",
                ("#" * round(_BAR_COLUMNS * point.windows_per_s / best_per_s)).ljust(_BAR_COLUMNS, "."),
                *(f"{each:.3f}" for each in np.percentile([s.latency_s for s in point.steady], [50, 95])),
                f"<- knee at {self.knees[-1]}" if point is past_knee else "",
            )
            for point in mixes
        ]
        print_table("Clips of all lengths, mixed", ("in flight", "windows/s", "", "P50 s", "P95 s", ""), rows)

    def _show_lengths(self) -> None:
        *columns, _ = zip(*self.levels, strict=True)
        header = (f"{each[0].audio_s:g} s, {fmean(_tokens(each)):.0f} tokens" for each in columns)
        rows = [(str(mix.concurrency), *map(_rate_and_latency, points)) for *points, mix in self.levels]
        rows.append(("knee", *map(str, self.knees[:-1])))
        print_table("Each length alone: windows/s, and mean latency", ("in flight", *header), rows)


def _rate_and_latency(point: Point) -> str:
    return f"{point.windows_per_s:8.2f} {point.concurrency / point.windows_per_s:7.3f} s"


def _tokens(points: Sequence[Point]) -> list[int]:
    return [sample.tokens for point in points for sample in point.samples]


def _how_well(fit: EngineFit) -> str:
    return (
        f"{fit.model.kind} engine fits the mean latencies within {fit.error:.1%} "
        f"(RMS; {fit.worst_error:.0%} at worst)"
    )


def _ms(seconds: float) -> str:
    """Three figures, and never three decimals after a whole number, which some would read as thousands."""
    return f"{Decimal(f'{1000 * seconds:.3g}'):f}ms"


def _fit_engines(points: Sequence[Point]) -> list[EngineFit]:
    """The best of each kind, the better one first."""
    points = [
        replace(each, samples=each.samples[: max(_MAX_REPLAYED, 4 * each.concurrency)]) for each in points
    ]
    levels = sorted({point.concurrency for point in points})
    lightest = [point for point in points if point.concurrency == levels[0]]
    fixed_s, per_token_s = _lone_line(lightest)
    slots_guess_s = (fixed_s / 20, fixed_s, per_token_s)
    batching_guess_s = (fixed_s / 20, per_token_s * 0.8, per_token_s * 0.2, fixed_s)
    slots = cache(lambda count: _fit(partial(slots_model, count), slots_guess_s, points))
    batching = cache(lambda most: _fit(partial(batching_model, most), batching_guess_s, points))

    # A parameter more always fits a little better, so it has to earn its place.
    batched = batching(_MAX_BATCH)
    if len(levels) > 1:
        # A cap on the batch shows only if the sweep went well past it.
        capped = _best_count(batching, levels[:-1], max(levels[-2], levels[-1] * 3 // 4))
        batched = _simpler_first(batched, capped)[0]
    best, other = _simpler_first(_best_count(slots, levels, levels[-1]), batched)
    fits = [_with_short_windows(best, points), other]
    return [replace(fit, model=replace(fit.model, noise=_noise(fit.model, lightest))) for fit in fits]


def knee(model: EngineModel, tokens: Sequence[int], mean_audio_s: float = WINDOW_AUDIO_S) -> int:
    """The least concurrency that gives nearly the model's best throughput, on windows like these."""
    mixed = random.Random(0).sample(tokens, len(tokens))

    def windows_per_s(concurrency: int) -> float:
        # Whole passes, so that every concurrency is judged on the same mix.
        measured = len(mixed) * math.ceil(_KNEE_ROUNDS * concurrency / len(mixed))
        sent = list(islice(cycle(mixed), measured + 3 * concurrency))
        latencies_s = replay(replace(model, noise=0.0), concurrency, [mean_audio_s] * len(sent), sent)
        return concurrency / fmean(latencies_s[2 * concurrency : -concurrency])

    enough = KNEE_SHARE * windows_per_s(_MAX_BATCH)
    return 1 + bisect_left(range(1, _MAX_BATCH), True, key=lambda count: windows_per_s(count) >= enough)


def replay(
    model: EngineModel, concurrency: int, audio_s: Sequence[float], tokens: Sequence[int], seed: int = 0
) -> list[float]:
    """Each window's latency, when that many clients send them in turn."""
    engine = model.start(random.Random(seed))
    free_at_s = [0.0] * concurrency
    times_s: list[float] = []  # when each was sent, and later its latency
    while True:
        if free_at_s and len(times_s) < len(tokens) and free_at_s[0] <= engine.next_event_s:
            now = heapq.heappop(free_at_s)
            engine.submit(len(times_s), tokens[len(times_s)], now, audio_s[len(times_s)])
            times_s.append(now)
        elif engine.next_event_s == math.inf:
            return times_s
        else:
            replied_s = engine.next_event_s + model.network_s
            for finished in engine.advance():
                times_s[finished.key] = replied_s - times_s[finished.key]
                heapq.heappush(free_at_s, replied_s)


def _with_short_windows(fit: EngineFit, points: Sequence[Point]) -> EngineFit:
    """The same engine with an encoder whose time grows with the audio, if that fits clearly better."""
    model, samples = fit.model, [sample for point in points for sample in point.samples]
    if isinstance(model, SlotsModel):
        build = partial(slots_model, model.slots)
        guess_s = [model.network_s, model.fixed_s, model.per_token_s]
        token_s = model.per_token_s
    else:
        build = partial(batching_model, model.max_batch)
        guess_s = [model.network_s, model.step_s, model.step_per_window_s, model.start_s]
        token_s = model.step_per_window_s
    kappa = max(1.0, sum(each.tokens for each in samples) / sum(each.audio_s for each in samples))
    guess_s = [max(each_s, max(guess_s) / 100) for each_s in (*guess_s, kappa * token_s / 2)]
    padded = _judged(model, _log_errors(points, model, by_words=True))
    short = _fit(build, guess_s, points, by_words=True)
    if _simpler_first(padded, short)[0] is padded:
        return fit
    return _judged(short.model, _log_errors(points, short.model))


def _fit(
    build: Callable[..., EngineModel],
    guess_s: Sequence[float],
    points: Sequence[Point],
    *,
    by_words: bool = False,
) -> EngineFit:
    start_s = np.array(guess_s)
    return _judged(*tune(build, partial(_log_errors, points, by_words=by_words), start_s, start_s, "linear"))


def _judged(model: EngineModel, log_errors: NDArray[np.float64]) -> EngineFit:
    relative = np.expm1(log_errors)
    return EngineFit(model, float(np.sqrt(np.mean(relative**2))), float(np.abs(relative).max()))


def _log_errors(
    points: Sequence[Point], model: EngineModel, *, by_words: bool = False
) -> NDArray[np.float64]:
    """For each length at each point. `by_words` parts its clips at their mean number of tokens."""
    ratios = []
    for point in points:
        audio_s, tokens, measured_s = zip(*point.samples, strict=True)
        modelled_s = replay(model, point.concurrency, audio_s, tokens)
        _, groups = np.unique(audio_s, return_inverse=True)
        if by_words:
            is_wordy = tokens > (np.bincount(groups, tokens) / np.bincount(groups))[groups]
            _, groups = np.unique(2 * groups + is_wordy, return_inverse=True)
        ratios.append(np.bincount(groups, modelled_s) / np.bincount(groups, measured_s))
    return np.log(np.concatenate(ratios))


def _best_count(fit_with: Callable[[int], EngineFit], first_tries: Sequence[int], most: int) -> EngineFit:
    """The best of `first_tries`, and then of its neighbours at ever finer steps."""
    best = min(first_tries, key=lambda count: fit_with(count).error)
    step = max(1, best // 4)
    while step:
        near = (count for count in (best, best - step, best + step) if 1 <= count <= most)
        better = min(near, key=lambda count: fit_with(count).error)
        best, step = better, step // 2 if better == best else step
    return fit_with(best)


def _simpler_first(simpler: EngineFit, richer: EngineFit) -> list[EngineFit]:
    return [simpler, richer] if simpler.error <= _SIMPLER_WINS_WITHIN * richer.error else [richer, simpler]


def _lone_line(lightest: Sequence[Point]) -> tuple[float, float]:
    """A first guess at the fixed time and the time for each token."""
    _, tokens, latencies_s = zip(*(sample for point in lightest for sample in point.samples), strict=True)
    is_level = len(set(tokens)) == 1
    per_token_s, fixed_s = (0.0, fmean(latencies_s)) if is_level else linear_regression(tokens, latencies_s)
    least_s = fmean(latencies_s) / 20
    return max(fixed_s, least_s), max(per_token_s, least_s / max(1, fmean(tokens)))


def _noise(model: EngineModel, lightest: Sequence[Point]) -> float:
    """The noise that scatters the model's latencies as widely as those measured."""
    noisy, measured, modelled = replace(model, noise=TRIAL_NOISE), [], []
    for point in lightest:
        audio_s, tokens, measured_s = zip(*point.samples, strict=True)
        exact_s = np.array(replay(model, point.concurrency, audio_s, tokens))
        measured.append(np.var(measured_s / exact_s, ddof=1))
        for seed in range(8):
            noisy_s = replay(noisy, point.concurrency, audio_s, tokens, seed)
            modelled.append(np.var(noisy_s / exact_s, ddof=1))
    return matching_noise(fmean(measured), 0.0, fmean(modelled))
