"""Finds the engine model that behaves like the replicas that served some traffic.

An engine that runs K windows at once starts each one when it is sent, or else when the reply K places
ahead of it leaves. So for a given K the times of sending and reply say when every window ran, and beside
how many others. Its time in service is then linear in the model's times:

    service = fixed + steps · (step + step_per_window · running) + start · starts

With short windows, `fixed` and `start` grow with the audio, which takes one term more. That regression
finds K and the times. It is exact for blocking instances, but not for a batch, whose starts queue too. So
each candidate is then tuned and judged by replaying the same windows on the simulator's own engine. The
replicas are taken to be alike.

A solver that fails leaves a rough guess in place. Every model is judged by replay, so that shows as a
large error, of which the commands warn.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from controller.simulation.driver import reply_times
from controller.simulation.engines import BatchingModel, EngineModel, SlotsModel
from controller.traces.format import Table

LEAST_WINDOWS = 30
TRIAL_NOISE = 0.1

_Floats = NDArray[np.float64]
_MOST_WINDOWS = 2400  # replayed some hundred times, so this bounds the time that a fit takes
_SPELL_WINDOWS = (200, 1200)  # the least and the most
_QUIET_PERCENTILE = 5
_LEAST_TIME_S = 1e-6
_OUTLIER = 0.3  # an error past this share counts for less and less: a pause, or a neighbour that failed
_OWN_ERROR = 0.3  # of the error of a window that did not queue; it shares the rest with the one before
_SOME_EVIDENCE, _CLEAR_EVIDENCE = 4.0, 15.0
_LEAST_GAIN = 1.02  # no real engine is quite any model, so much evidence for a tiny gain means nothing
_MOST_STEPS = 25
_NUDGE, _LEAST_SHARE = 0.02, 1e-4  # of a time's scale
_NETWORK_DOUBT = 2.0
_BATCH_HEADROOM = 3  # a batch is trusted to grow to this many times the largest that was seen
_MOST_NOISE = 0.5
_DRIFT = 0.03
_SOLVER_ERRORS = (RuntimeError, ValueError)  # no convergence; a singular or non-finite matrix


@dataclass(frozen=True, slots=True)
class TracedEngine:
    model: EngineModel
    error: float  # the median relative error of the replayed windows' latencies
    peak_in_flight: int  # on one replica
    filled: bool  # windows queued inside it, so its capacity was seen and is not extrapolated


class _Sample(NamedTuple):
    """Spells of one replica's work, laid end to end with rests between them."""

    sent_s: _Floats
    tokens: _Floats
    audio_s: _Floats  # zeros where the engine's time does not depend on it
    latency_s: _Floats
    scored: NDArray[np.bool_]  # False where neighbours from outside the spell are missing


class _Line(NamedTuple):
    times_s: _Floats
    scales_s: _Floats  # how long each would have to be, to make up a usual window's time in service alone
    service_s: _Floats  # what it gives each scored window
    error: float
    scatter: float  # of the times in service, as a share of them


def fit_engine(windows: Table) -> TracedEngine:
    """Needs LEAST_WINDOWS of them."""
    sample = _sample(windows)
    peak = int(_in_flight(sample.sent_s, sample.latency_s).max()) + 1
    padded = sample._replace(audio_s=np.zeros_like(sample.audio_s))
    if not _clearly_less(_least_error(sample, peak), _least_error(padded, peak), sample):
        sample = padded
    slots, slots_filled = _count(sample, peak, batching=False)
    batch, batch_filled = _count(sample, peak, batching=True)
    plain = _regress(sample, slots, batching=False)
    line = _regress(sample, batch, batching=True)
    service_s = min(plain, line, key=lambda each: each.error).service_s
    model, error = _tuned(partial(slots_model, slots), plain, service_s, sample)
    # From the simplest up, since a parameter more always fits a little better.
    uncapped = [_BATCH_HEADROOM * peak] if peak > 2 else []
    capped = [batch] if batch_filled and batch > 1 else []
    for most in uncapped + capped:
        richer, richer_error = _tuned(partial(batching_model, most), line, service_s, sample)
        if _clearly_less(richer_error, error, sample):
            model, error = richer, richer_error

    count, filled = (slots, slots_filled) if isinstance(model, SlotsModel) else (batch, batch_filled)
    noise = _noise(model, count, sample)
    return TracedEngine(replace(model, noise=noise), _median_error(model, sample), peak, filled)


def refit_engine(windows: Table, known: TracedEngine | None) -> TracedEngine:
    """A model that still explains them is kept: it may rest on a full engine, which these do not show."""
    if known is None:
        return fit_engine(windows)
    sample = _sample(windows)
    is_fuller = not known.filled and _in_flight(sample.sent_s, sample.latency_s).max() >= known.peak_in_flight
    is_off = _median_error(replace(known.model, noise=0.0), sample) > known.error + _DRIFT
    return fit_engine(windows) if is_fuller or is_off else known


def _median_error(model: EngineModel, sample: _Sample) -> float:
    return float(np.median(np.abs(_replayed_s(model, sample) / sample.latency_s - 1)[sample.scored]))


def slots_model(
    count: int, network_s: float, fixed_s: float, per_token_s: float, per_audio_second_s: float = 0.0
) -> EngineModel:
    return SlotsModel(count, fixed_s, per_token_s, 0.0, network_s, per_audio_second_s)


def batching_model(
    most: int, network_s: float, step_s: float, each_s: float, start_s: float, per_audio_second_s: float = 0.0
) -> EngineModel:
    return BatchingModel(step_s, each_s, start_s, most, 0.0, network_s, per_audio_second_s=per_audio_second_s)


def tune(
    build: Callable[..., EngineModel],
    errors: Callable[[EngineModel], _Floats],
    guess_s: _Floats,
    scales_s: _Floats,
    loss: Literal["linear", "cauchy"],
) -> tuple[EngineModel, _Floats]:
    """The model whose times give the least errors, and those errors."""

    # Latency jumps at fine steps, so slopes are taken widely. SciPy's step is relative, and would not
    # move a time near zero. Each variable is therefore one more than a time's share of its scale.
    def model(variables: _Floats) -> EngineModel:
        return build(*((variables - 1) * scales_s).tolist())

    start = 1 + np.maximum(guess_s / scales_s, _NUDGE)
    try:
        found = scipy.optimize.least_squares(
            lambda variables: errors(model(variables)),
            start,
            bounds=(1 + _LEAST_SHARE, np.inf),
            jac="3-point",
            diff_step=_NUDGE,
            loss=loss,
            f_scale=_OUTLIER,
            ftol=1e-3,
            max_nfev=_MOST_STEPS,
        )
    except _SOLVER_ERRORS:
        return model(start), errors(model(start))
    return model(found.x), found.fun


def matching_noise(measured: float, exact: float, noisy: float) -> float:
    """The noise that gives the `measured` variance, from a model's with none and with TRIAL_NOISE."""
    if noisy <= 1.5 * exact:  # the fit's own errors hide it
        return TRIAL_NOISE
    return min(_MOST_NOISE, TRIAL_NOISE * math.sqrt(max(0.0, measured - exact) / (noisy - exact)))


def describe(model: EngineModel) -> str:
    def ms(time_s: float) -> str:
        return f"{1000 * time_s:.0f} ms" if time_s >= 0.1 else f"{1000 * time_s:.3g} ms"

    audio = f", plus {ms(model.per_audio_second_s)} for each second of audio" * bool(model.per_audio_second_s)
    if isinstance(model, SlotsModel):
        return f"{model.slots} at a time, each {ms(model.fixed_s)} and {ms(model.per_token_s)} a token{audio}"
    return (
        f"a batch of up to {model.max_batch}, whose step takes {ms(model.step_s)}, "
        f"{ms(model.step_per_window_s)} for each window and {ms(model.start_s)} to start one{audio}"
    )


def _in_flight(sent_s: _Floats, latency_s: _Floats) -> NDArray[np.int64]:
    """How many others were out as each window was sent."""
    return np.arange(len(sent_s)) - np.searchsorted(np.sort(sent_s + latency_s), sent_s, side="right")


def _spells(windows: Table) -> Iterator[tuple[float, _Sample]]:
    """Stretches that begin at a quiet moment, so that they can be replayed alone, with how busy they were."""
    least, most = _SPELL_WINDOWS
    for replica in dict.fromkeys(windows["replica"]):
        own = windows[windows["replica"] == replica]
        sent_s, latency_s = own["at_s"] - own["at_s"][0], np.maximum(own["latency_s"], 1e-4)
        others = _in_flight(sent_s, latency_s)
        quiet = np.append(np.flatnonzero(others <= np.percentile(others, _QUIET_PERCENTILE)), len(own))
        first = 0
        while first < len(own):
            following = quiet[np.searchsorted(quiet, min(first + least, len(own)))]
            part = slice(first, min(following, first + most))
            scored = np.arange(part.stop - first) >= 2 * others[first]
            if part.stop < len(own):
                scored &= sent_s[part] + latency_s[part] <= sent_s[part.stop]
            spell = _Sample(sent_s[part], own["tokens"][part], own["audio_s"][part], latency_s[part], scored)
            yield float(others[part].mean()), spell
            first = following


def _sample(windows: Table) -> _Sample:
    """The busiest spells, which show the capacity, and others in between, which show a lone window's time."""
    by_load = [spell for _, spell in sorted(_spells(windows), key=lambda pair: -pair[0])]
    places = random.Random(0).sample(range(len(by_load)), len(by_load))
    chosen, room, clock_s = [], _MOST_WINDOWS, 0.0
    for place in dict.fromkeys(place for pair in enumerate(places) for place in pair):
        spell = by_load[place]
        chosen.append(spell._replace(sent_s=spell.sent_s - spell.sent_s[0] + clock_s))
        clock_s = chosen[-1].sent_s[-1] + 10 * spell.latency_s.max()
        if (room := room - len(spell.sent_s)) <= 0:
            break
    sample = _Sample(*map(np.concatenate, zip(*chosen, strict=True)))
    return sample if sample.scored.sum() >= LEAST_WINDOWS / 2 else sample._replace(scored=sample.sent_s >= 0)


def _regress(sample: _Sample, count: int, *, batching: bool) -> _Line:
    """The network's time and then the model's own, if `count` windows ran at once."""
    sent_s, tokens, audio_s, latency_s, scored = sample
    replied_s = sent_s + latency_s
    freed_s = np.concatenate([np.full(count, -np.inf), np.sort(replied_s)])[: len(sent_s)]
    began_s = np.maximum(sent_s, freed_s)
    service_s = replied_s - began_s
    travelled = sent_s >= freed_s  # one that queued made its journey meanwhile
    if batching:
        running_s = _time_served(began_s, replied_s, replied_s) - _time_served(began_s, replied_s, began_s)
        running = np.clip(running_s / np.maximum(service_s, 1e-6), 1, count)
        starts = np.clip(np.searchsorted(began_s, replied_s) - np.arange(len(sent_s)), 1, tokens + 1)
        design = np.column_stack([travelled, tokens + 1, (tokens + 1) * running, starts])
        sent_audio_s = np.append(0.0, np.cumsum(audio_s))
        audio_s = sent_audio_s[np.minimum(np.arange(len(starts)) + starts, len(starts)).astype(int)]
        audio_s -= sent_audio_s[:-1]
    else:
        design = np.column_stack([travelled, np.ones(len(tokens)), tokens])
    design = np.column_stack([design, audio_s]) if sample.audio_s.any() else design
    design, service_s, latency_s = design[scored], service_s[scored], latency_s[scored]

    scales_s = max(np.median(service_s), 1e-3) / np.maximum(design.mean(axis=0), 1.0)
    times_s, weights = scales_s / len(scales_s), 1 / latency_s
    for _ in range(2):
        weighted = design * weights[:, np.newaxis]
        with suppress(*_SOLVER_ERRORS):
            times_s, _ = scipy.optimize.nnls(weighted, service_s * weights, maxiter=200)
        errors_s = service_s - design @ times_s
        weights = 1 / latency_s / np.hypot(1, errors_s / latency_s / _OUTLIER)
    scatter = np.median(np.abs(errors_s) / np.maximum(design @ times_s, _LEAST_TIME_S))
    if not batching and travelled.all():  # nothing tells the network's time from the engine's
        times_s[:2] = 0.0, times_s[:2].sum()
    return _Line(times_s, scales_s, design @ times_s, _size(errors_s / latency_s), float(scatter))


def _time_served(began_s: _Floats, ended_s: _Floats, until_s: _Floats) -> _Floats:
    """The integral of the number of running windows, up to each of `until_s`."""
    edges_s = np.concatenate([began_s, ended_s])
    order = np.argsort(edges_s)
    running = np.cumsum(np.where(order < len(began_s), 1, -1))[:-1]
    integral = np.concatenate([[0.0], np.cumsum(running * np.diff(edges_s[order]))])
    return np.asarray(np.interp(until_s, edges_s[order], integral))


def _count(sample: _Sample, peak: int, *, batching: bool) -> tuple[int, bool]:
    """Of the counts that explain the latencies about as well as any, the least, which promises least.

    With it comes whether the engine was seen full.
    """

    @cache
    def error(count: int) -> float:
        return _regress(sample, count, batching=batching).error

    best = min({round(peak ** (step / 40)) for step in range(41)}, key=error)
    best = least = min(range(max(1, best * 7 // 8), min(peak, best * 9 // 8 + 1) + 1), key=error)
    while least > 1 and _evidence(error(best), error(least - 1), sample) < _SOME_EVIDENCE:
        least -= 1
    return least, _clearly_less(error(best), error(peak), sample)


def _least_error(sample: _Sample, peak: int) -> float:
    return min(
        _regress(sample, _count(sample, peak, batching=batching)[0], batching=batching).error
        for batching in (False, True)
    )


def _tuned(
    build: Callable[..., EngineModel], line: _Line, service_s: _Floats, sample: _Sample
) -> tuple[EngineModel, float]:
    """From the regression's times, by replaying the sample."""
    # A queue hands each error on to the next window, so what is new in one is set against its service.
    latency_s = sample.latency_s[sample.scored]
    service_s = np.clip(service_s, 1e-4, latency_s)[1:]
    inherited = 1 - _OWN_ERROR * service_s / latency_s[1:]

    def errors(model: EngineModel) -> _Floats:
        errors_s = _replayed_s(model, sample)[sample.scored] - latency_s
        # Under a long queue the network's time is barely seen, and it is more likely short.
        prior = _NETWORK_DOUBT * model.network_s / line.scales_s[0]
        return np.append((errors_s[1:] - inherited * errors_s[:-1]) / service_s, prior)

    model, found = tune(build, errors, line.times_s, line.scales_s, "cauchy")
    return model, _size(found)


def _replayed_s(model: EngineModel, sample: _Sample) -> _Floats:
    tokens = sample.tokens.astype(int).tolist()
    audio_s = sample.audio_s.tolist()
    replied_s: _Floats = np.array(
        reply_times(model, sample.sent_s.tolist(), tokens, audio_s, random.Random(0))
    )
    return replied_s - sample.sent_s


def _noise(model: EngineModel, count: int, sample: _Sample) -> float:
    """The noise that scatters the model's times in service as widely as the measured ones."""
    replays_s = [_replayed_s(replace(model, noise=noise), sample) for noise in (0.0, TRIAL_NOISE)]
    measured, exact, noisy = (
        _regress(sample._replace(latency_s=latency_s), count, batching=model.kind == "batching").scatter ** 2
        for latency_s in (sample.latency_s, *replays_s)
    )
    return matching_noise(measured, exact, noisy)


def _size(errors: _Floats) -> float:
    """Their root mean square, with outliers counting for less, as in the Cauchy loss."""
    return max(1e-4, _OUTLIER * math.sqrt(np.mean(np.log1p((errors / _OUTLIER) ** 2))))


def _evidence(error: float, against: float, sample: _Sample) -> float:
    """Twice the log-likelihood ratio."""
    return 2 * int(sample.scored.sum()) * math.log(against / error)


def _clearly_less(error: float, than: float, sample: _Sample) -> bool:
    return than > _LEAST_GAIN * error and _evidence(error, than, sample) > _CLEAR_EVIDENCE
