"""Plays a scenario through the daemon's own scheduler and control loop, on a modelled engine."""

import math
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing.shared_memory import ShareableList
from operator import setitem
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from threadpoolctl import threadpool_limits

from controller.capacity.scenario import Scenario, draw_workload
from controller.capacity.summary import Summary, median_summary, summarise
from controller.control.loop import Decision, VirtualLoop
from controller.core.orders import OrderName
from controller.core.replicas import ReplicaProfile
from controller.core.request import WINDOW_AUDIO_S, Request
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.simulation.driver import Simulation

R = TypeVar("R")

RESULTS_VERSION = 1
DIRECT, ADAPTIVE = "direct", "adaptive"
SETUPS = (DIRECT, *(order.value for order in OrderName), ADAPTIVE)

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
    timeline: Sequence[Moment]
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
    return replace(settings, observing=False, pinned_order=None if setup == ADAPTIVE else OrderName(setup))


def run_trial(
    scenario: Scenario, setup: str, seed: int, on_progress: Callable[[float], None] = lambda _: None
) -> Trial:
    """`on_progress` is told the share of the windows that have been served."""
    workload = draw_workload(scenario, seed)
    scheduler = Scheduler(settings_for(setup, scenario.settings), [ReplicaProfile()], learns=setup != DIRECT)
    loop = None if setup == DIRECT else VirtualLoop(scheduler)
    engine, network_s = scenario.engine.start(random.Random(f"engine {seed}")), scenario.engine.network_s
    simulation = Simulation(scheduler, [engine], workload.arrivals, network_s=network_s, controller=loop)

    timeline: list[Moment] = []
    (replica,) = scheduler.replicas
    replica.state_knee(getattr(scenario.engine, "slots", None))  # as Triton states its instances
    step_s = max(0.1, workload.arrivals[-1].at_s / _TIMELINE_POINTS)
    at_s, windows = 0.0, sum(math.ceil(each.audio_s / WINDOW_AUDIO_S) for each in workload.arrivals)
    while not simulation.finished and at_s < math.inf:
        has_room = len(timeline) < 10 * _TIMELINE_POINTS
        at_s = step_s * (len(timeline) + 1) if has_room else _STRIDE_PAST_TIMELINE * at_s
        simulation.run(at_s)
        on_progress(len(simulation.service_s) / windows)
        if has_room:
            timeline.append(
                Moment(at_s, len(scheduler.queue), len(replica.running), replica.limit, scheduler.order)
            )
    on_progress(1.0)  # the rest were refused

    scored = [request for request, counts in zip(simulation.requests, workload.scored, strict=True) if counts]
    began = simulation.first_token_s
    first_token_s = [began[request] - request.arrived_s for request in scored if request in began]
    switches, decisions = (loop.switches.total(), list(loop.decisions)) if loop else (0, [])
    summary = summarise(scored, scenario.settings.objectives, first_token_s, switches)
    return Trial(summary, scored, timeline, decisions)


@dataclass(frozen=True, slots=True)
class Comparison:
    scenario: Scenario
    seeds: Sequence[int]
    trials: dict[str, list[Trial]]  # by set-up; only the first seed's keep more than their summary

    @property
    def title(self) -> str:
        first, last = self.seeds[0], self.seeds[-1]
        seeds = f"seed {first}" if first == last else f"medians of seeds {first} to {last}"
        return f"{self.scenario.name} on the modelled engine {self.scenario.engine_name}, {seeds}"

    @property
    def medians(self) -> dict[str, Summary]:
        return {setup: median_summary([t.summary for t in trials]) for setup, trials in self.trials.items()}

    def as_json(self) -> dict[str, object]:
        return {
            "version": RESULTS_VERSION,
            "scenario": self.scenario.name,
            "modelled_engine": {"name": self.scenario.engine_name, **asdict(self.scenario.engine)},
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
