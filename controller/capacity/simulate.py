"""Plays a scenario through the daemon's own scheduler and control loop, on modelled engines."""

import math
import multiprocessing
import os
import random
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from multiprocessing.shared_memory import ShareableList
from operator import setitem
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import scipy.optimize  # noqa: F401  # see `_one_thread`
from threadpoolctl import threadpool_limits

from controller.capacity.scenario import Scenario, draw_workload, enforced_overflow
from controller.capacity.summary import Summary, median_summary, summarise
from controller.control.loop import Decision, VirtualLoop
from controller.core.orders import OrderName
from controller.core.replicas import ReplicaProfile
from controller.core.request import WINDOW_AUDIO_S, Request
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.simulation.deployment import Deployment, start_engines
from controller.simulation.driver import Simulation

R = TypeVar("R")

RESULTS_VERSION = 1
DIRECT, ADAPTIVE = "direct", "adaptive"
NO_OVERFLOW = "no-overflow"  # `adaptive`, with every request served by the model that it asks for
SETUPS = (DIRECT, *(order.value for order in OrderName), NO_OVERFLOW, ADAPTIVE)

_NO_BOUND = 10**9
_TIMELINE_POINTS = 500
_STRIDE_PAST_TIMELINE = 1.05


class Moment(NamedTuple):
    at_s: float
    queued_requests: int
    in_flight: int
    in_flight_limit: int
    order: OrderName


@dataclass(frozen=True, slots=True)
class Trial:
    summary: Summary
    requests: Sequence[Request]  # the scored ones
    timeline: Sequence[Moment]  # this and the decisions are the default model's
    decisions: Sequence[Decision]


def settings_for(setup: str, settings: Settings) -> Settings:
    if setup == DIRECT:  # no daemon: every window goes to the engine on arrival
        return replace(
            settings,
            pinned_order=OrderName.FCFS,
            in_flight=_NO_BOUND,
            max_requests=_NO_BOUND,
            max_audio_s=math.inf,
            observing=False,
        )
    order = None if setup in (ADAPTIVE, NO_OVERFLOW) else OrderName(setup)
    return replace(settings, observing=False, pinned_order=order)


def run_trial(
    scenario: Scenario, setup: str, seed: int, on_progress: Callable[[float], None] = lambda _: None
) -> Trial:
    """`on_progress` is told the share of the windows that have been served."""
    workload, hostings = draw_workload(scenario, seed), scenario.hostings
    simulations, loops = {}, []
    for name, engines in start_engines(hostings, random.Random(f"engine {seed}")).items():
        settings, engine = settings_for(setup, scenario.settings_of(name)), hostings[name].engine
        scheduler = Scheduler(settings, [ReplicaProfile()] * len(engines), learns=setup != DIRECT)
        loops.append(None if setup == DIRECT else VirtualLoop(scheduler))
        simulations[name] = Simulation(scheduler, engines, network_s=engine.network_s, controller=loops[-1])
        for replica in scheduler.replicas:
            replica.state_knee(getattr(engine, "slots", None))  # as Triton states its instances
    rules = {} if setup in (DIRECT, NO_OVERFLOW) else enforced_overflow(scenario.policy)
    deployment, default = Deployment(simulations, rules, workload.arrivals), next(iter(simulations.values()))

    timeline: list[Moment] = []
    step_s = max(0.1, workload.arrivals[-1].at_s / _TIMELINE_POINTS)
    at_s, windows = 0.0, sum(math.ceil(each.audio_s / WINDOW_AUDIO_S) for each in workload.arrivals)
    while not deployment.finished and at_s < math.inf:
        has_room = len(timeline) < 10 * _TIMELINE_POINTS
        at_s = step_s * (len(timeline) + 1) if has_room else _STRIDE_PAST_TIMELINE * at_s
        deployment.run(at_s)
        on_progress(sum(len(each.service_s) for each in simulations.values()) / windows)
        if has_room:
            timeline.append(_moment(default.scheduler, at_s))
    on_progress(1.0)  # the rest were refused

    scored = list(compress(deployment.requests, workload.scored))
    began = ChainMap(*(each.first_token_s for each in simulations.values()))
    first_token_s = [began[request] - request.arrived_s for request in scored if request in began]
    switches = sum(loop.switches.total() for loop in loops if loop)
    overflowed = len(deployment.overflowed.intersection(scored))
    summary = summarise(scored, scenario.settings.objectives, first_token_s, switches, overflowed)
    return Trial(summary, scored, timeline, list(loops[0].decisions) if loops[0] else [])


def _moment(scheduler: Scheduler, at_s: float) -> Moment:
    in_flight = sum(len(replica.running) for replica in scheduler.replicas)
    limit = sum(replica.limit for replica in scheduler.replicas)
    return Moment(at_s, len(scheduler.queue), in_flight, limit, scheduler.order)


@dataclass(frozen=True, slots=True)
class Comparison:
    scenario: Scenario
    seeds: Sequence[int]
    trials: dict[str, list[Trial]]  # by set-up; only the first seed's keep more than their summary

    @property
    def title(self) -> str:
        first, last = self.seeds[0], self.seeds[-1]
        seeds = f"seed {first}" if first == last else f"medians of seeds {first} to {last}"
        return f"{self.scenario.title}, {seeds}"

    @property
    def medians(self) -> dict[str, Summary]:
        return {setup: median_summary([t.summary for t in trials]) for setup, trials in self.trials.items()}

    def as_json(self) -> dict[str, object]:
        hostings = self.scenario.hostings
        engines = {name: {"name": it.engine_name, **asdict(it.engine)} for name, it in hostings.items()}
        return {
            "version": RESULTS_VERSION,
            "scenario": self.scenario.name,
            "modelled_engine": next(iter(engines.values())),
            "models": [
                {
                    "name": name or None,
                    "replicas": it.replicas,
                    "gpu": it.gpu,
                    "modelled_engine": engines[name],
                }
                for name, it in hostings.items()
            ],
            "seeds": list(self.seeds),
            "setups": {
                setup: {
                    "median": median.as_json(),
                    "by_seed": [trial.summary.as_json() for trial in self.trials[setup]],
                    "first_seed_decisions": [d.as_json(d.at_s) for d in self.trials[setup][0].decisions],
                }
                for setup, median in self.medians.items()
            },
        }


def compare(
    scenario: Scenario,
    setups: Sequence[str],
    seeds: Sequence[int],
    jobs: int | None,
    progress: Callable[[str, Callable[[], float]], None],
) -> Comparison:
    """`progress` is given a text, and a function that tells the share of the work that is done."""
    draw_workload(scenario, seeds[0])  # so that a mistake is reported before any process is started
    runs = [(setup, seed) for seed in seeds for setup in setups]
    trials: dict[str, list[Trial]] = {setup: [] for setup in setups}
    shares = ShareableList([0.0] * len(runs))  # each run writes its own, from whichever process has it
    try:
        progress(f"Simulating {len(runs)} runs", lambda: fmean(shares[place] for place in range(len(runs))))
        calls = [
            (scenario, setup, seed, seed == seeds[0], partial(setitem, shares, place))
            for place, (setup, seed) in enumerate(runs)
        ]
        for (setup, _), trial in zip(runs, spread(_trial, calls, jobs), strict=True):
            trials[setup].append(trial)
    finally:
        shares.shm.unlink()
    return Comparison(scenario, seeds, trials)


def _trial(
    scenario: Scenario, setup: str, seed: int, in_full: bool, on_progress: Callable[[float], None]
) -> Trial:
    trial = run_trial(scenario, setup, seed, on_progress)
    return trial if in_full else replace(trial, requests=(), timeline=(), decisions=())


def spread(
    function: Callable[..., R], calls: Sequence[tuple[Any, ...]], jobs: int | None = None
) -> Iterator[R]:
    """`function(*call)` for each call, in order."""
    jobs = min(jobs or os.cpu_count() or 1, len(calls))
    if jobs <= 1:
        with threadpool_limits(1):
            yield from (function(*call) for call in calls)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, initializer=_one_thread) as pool:
        yield from pool.map(function, *zip(*calls, strict=True))


def _one_thread() -> None:
    """A library is limited only once it is loaded, and importing this module loads NumPy's and SciPy's."""
    threadpool_limits(1)  # the fits are tiny, and BLAS threads would only fight for the cores
