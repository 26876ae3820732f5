"""Plays traced requests on modelled replicas, with shortcue and without, for plans and observe mode."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from controller.capacity.engine_fit import describe, fit_engine
from controller.capacity.summary import Result, judge
from controller.control.loop import VirtualLoop
from controller.core.cost.kappa import DEFAULT_KAPPA, KappaKey, Kappas
from controller.core.cost.latency import LatencyModel
from controller.core.limit import MAX_LIMIT, limit_for
from controller.core.orders import OrderName
from controller.core.overflow import Overflow
from controller.core.replicas import ReplicaProfile
from controller.core.request import WINDOW_AUDIO_S, Attributes, Outcome, Request
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.core.slo import Attainment, Objective
from controller.simulation.deployment import Deployment
from controller.simulation.driver import Arrival, Simulation, reply_times
from controller.simulation.engines import EngineModel, SlotsModel
from controller.traces.format import Table, Traffic, engine_load, request_rows

# A close verdict on a short trace is checked with other seeds for the engine.
_ENOUGH_REQUESTS, _MOST_RUNS = 2000, 3
_SATURATING_WINDOWS = 2000
_UNEXPLAINED_RATIO, _UNEXPLAINED_S = 1.5, 0.25


class Report(NamedTuple):
    requests: int
    span_s: float
    replicas: int
    engine: str
    observed: Result
    predicted: Result
    doubt: str | None


@dataclass(frozen=True, slots=True)
class Replay:
    arrivals: Sequence[Arrival]
    settings: Settings
    engine: EngineModel
    prepare_s: float = 0.0  # decoding, which every request spends before it can be queued

    @classmethod
    def of(cls, requests: Table, settings: Settings, engine: EngineModel) -> "Replay":
        prepare_s = requests["prepare_s"][np.isfinite(requests["prepare_s"])]
        usual_s = float(np.median(prepare_s)) if len(prepare_s) else 0.0
        return cls(list(_arrivals(requests, settings)), settings, engine, usual_s)

    def with_shortcue(self, replicas: int) -> Result:
        """The policy enforced, by a daemon that has met its engines before."""
        return self._repeated(lambda rng: play({"": self}, {"": replicas}, {}, self.arrivals, rng).requests)

    def round_robin(self, replicas: int) -> Result:
        """No daemon: each window goes at once to the next replica in turn, and nothing is refused."""

        def run(rng: random.Random) -> list[Request]:
            requests = [
                Request(at_s, audio_s, attributes, outcome=Outcome.COMPLETED, ended_s=at_s)
                for at_s, audio_s, attributes, *_ in self.arrivals
            ]
            pairs = zip(requests, self.arrivals, strict=True)
            windows = [(request, *window) for request, arrival in pairs for window in _windows(arrival)]
            for replica in range(min(replicas, len(windows))):
                owners, tokens, audio_s = zip(*windows[replica::replicas], strict=True)
                replied_s = reply_times(
                    self.engine, [each.arrived_s for each in owners], tokens, audio_s, rng
                )
                for request, at_s in zip(owners, replied_s, strict=True):
                    request.ended_s = max(request.ended_s, at_s)
            return requests

        return self._repeated(run)

    def alone(self) -> Result:
        """Every window on an idle replica of its own, which no number of replicas can better."""
        return self.round_robin(len(self.window_tokens()))

    def busy_s(self) -> float:
        """How long it would keep one replica fully busy."""
        windows = [window for each in self.arrivals for window in _windows(each)]
        tokens, audio_s = zip(*random.Random(0).choices(windows, k=_SATURATING_WINDOWS), strict=True)
        replied_s = reply_times(self.engine, [0.0] * len(tokens), tokens, audio_s, random.Random(0))
        return max(replied_s) / len(tokens) * len(windows)

    def window_tokens(self) -> list[int]:
        return [tokens for each in self.arrivals for tokens, _ in _windows(each)]

    def scheduler(self, replicas: int) -> Scheduler:
        """One that knows the engine and the speech as well as it could learn them, so it need not."""
        settings = replace(self.settings, observing=False, learning=False)
        # Planning is most of a simulation's cost, and does not leave `deadline` while the objectives hold.
        if settings.first_order is OrderName.DEADLINE:
            settings = replace(settings, pinned_order=OrderName.DEADLINE)
        windows = [(each.attributes, *window) for each in self.arrivals for window in _windows(each)]
        tokens = fmean(tokens for _, tokens, _ in windows)
        model = latency_model(self.engine, fmean(audio_s for _, _, audio_s in windows))
        profile = ReplicaProfile(model, limit_for(model, tokens, MAX_LIMIT), tokens, MAX_LIMIT)
        return Scheduler(settings, [profile] * replicas, _measured_kappas(windows))

    def judged(self, runs: Sequence[Sequence[Request]]) -> Result:
        if self.prepare_s:
            runs = [[replace(it, ended_s=it.ended_s + self.prepare_s) for it in run] for run in runs]
        return judge(runs, self.settings.objectives)

    def _repeated(self, run: Callable[[random.Random], list[Request]]) -> Result:
        first, *others = engine_seeds(self.arrivals)
        result = self.judged([requests := run(first)])
        return self.judged([requests, *map(run, others)]) if _is_close(result.objectives) else result


def _is_close(attainments: Sequence[Attainment]) -> bool:
    """Whether any misses are within two standard errors of those allowed. A count's root has one of 1/2."""
    return any(
        abs(math.sqrt(each.missed) - math.sqrt(each.objective.allowed_miss_share * each.requests)) < 1
        for each in attainments
        if each.requests
    )


def latency_model(engine: EngineModel, mean_audio_s: float) -> LatencyModel:
    """What the daemon's fit tends to, on this engine."""
    if isinstance(engine, SlotsModel):
        audio_token_s = engine.per_audio_second_s / DEFAULT_KAPPA
        token_s = engine.per_token_s + audio_token_s
        fixed_s, audio_share = engine.fixed_s + engine.network_s, audio_token_s and audio_token_s / token_s
        return LatencyModel(fixed_s, token_s, knee=engine.slots, audio_share=audio_share)
    stall_s = engine.start_s + engine.per_audio_second_s * mean_audio_s
    step_s = engine.step_s + engine.step_per_window_s
    fixed_s = stall_s + step_s + engine.network_s
    return LatencyModel(
        fixed_s, step_s, engine.step_per_window_s, stall_s, engine.max_batch, engine.max_starts == 1
    )


def play(
    replays: Mapping[str, Replay],
    replicas: Mapping[str, int],
    rules: Mapping[str, Overflow],
    arrivals: Sequence[Arrival],
    rng: random.Random,
) -> Deployment:
    """One run of these arrivals, on each model's engine and settings."""
    simulations = {}
    for name, replay in replays.items():
        scheduler, model = replay.scheduler(replicas[name]), replay.engine
        engines = [model.start(rng) for _ in scheduler.replicas]
        loop = VirtualLoop(scheduler) if len(scheduler.settings.orders) > 1 else None
        simulations[name] = Simulation(scheduler, engines, network_s=model.network_s, controller=loop)
    deployment = Deployment(simulations, rules, arrivals)
    deployment.run()
    return deployment


def engine_seeds(arrivals: Sequence[Arrival]) -> list[random.Random]:
    count = min(_MOST_RUNS, math.ceil(_ENOUGH_REQUESTS / len(arrivals)))
    return [random.Random(f"engine {seed}") for seed in range(count)]


def _measured_kappas(speech: Iterable[tuple[Attributes, float, float]]) -> dict[KappaKey, float]:
    """From the attributes, tokens and audio seconds of each piece."""
    sums: defaultdict[KappaKey, list[tuple[float, float]]] = defaultdict(list)
    for attributes, tokens, audio_s in speech:
        for language in {attributes.language, None}:
            sums[language, attributes.task].append((tokens, audio_s))
    return {key: float(np.divide(*np.sum(pairs, axis=0))) for key, pairs in sums.items()}


def report(traffic: Traffic, settings: Settings, replicas: int) -> Report:
    """What the policy would have made of traffic that was only observed."""
    requests, engine = engine_load(traffic.requests), fit_engine(traffic.windows).model
    replay, seen = Replay.of(requests, settings, engine), observed(requests, settings.objectives)
    predicted, span_s = replay.with_shortcue(replicas), float(np.ptp(requests["at_s"]))
    doubt = _doubt(seen.p50_s or 0.0, replay.round_robin(replicas).p50_s or 0.0)
    return Report(len(requests), span_s, replicas, describe(engine), seen, predicted, doubt)


def _doubt(observed_s: float, replayed_s: float) -> str | None:
    """Delay that the model cannot reproduce would otherwise pass for a gain of the policy's."""
    if observed_s <= max(_UNEXPLAINED_RATIO * replayed_s, replayed_s + _UNEXPLAINED_S):
        return None
    return (
        f"the prediction is too hopeful: with no policy the model gives a P50 of {replayed_s:.2f} s, and "
        f"{observed_s:.2f} s was measured. The daemon may lack CPU, or others may use the engine"
    )


def observed(requests: Table, objectives: Sequence[Objective]) -> Result:
    """What a trace came to when it was recorded, to set beside its replays."""
    ended = [
        Request(0.0, each.audio_s, each.attributes, outcome=each.outcome, ended_s=each.latency_s)
        for each in request_rows(requests)
        if each.outcome is not None and not math.isnan(each.latency_s)
    ]
    return judge([ended], objectives)


def _windows(arrival: Arrival) -> list[tuple[int, float]]:
    """The tokens and the audio of each."""
    windows = arrival.windows or math.ceil(arrival.audio_s / WINDOW_AUDIO_S)
    sent_s = arrival.audio_s - arrival.skipped_audio_s
    return [(max(1, round(arrival.tokens_per_s * sent_s / windows)), sent_s / windows)] * windows


def _arrivals(requests: Table, settings: Settings) -> Iterator[Arrival]:
    """One that was not served to its end is replayed whole, with the tokens usual for its language."""
    rows = request_rows(requests)
    measured = _measured_kappas((it.attributes, it.tokens, it.audio_s) for it in rows if it.served_whole)
    kappas = Kappas(settings.starting_kappa | measured)
    for row in rows:
        at_s, attributes = row.at_s - rows[0].at_s, row.attributes
        if row.served_whole:
            sent_s = row.sent_audio_s if row.sent_audio_s > 0 else row.audio_s
            windows = int(row.windows) if row.windows >= 1 else None
            yield Arrival(at_s, row.audio_s, attributes, row.tokens / sent_s, windows, row.audio_s - sent_s)
        else:
            yield Arrival(at_s, row.audio_s, attributes, kappas.of(attributes.language, attributes.task))
