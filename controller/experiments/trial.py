"""One simulated run: a scenario, a set-up and a seed."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from controller.control.loop import Decision
from controller.control.rehearsal import enforced
from controller.control.virtual import VirtualLoop
from controller.core.jobs import Request
from controller.core.replica import ReplicaProfile
from controller.core.scheduler import Scheduler
from controller.core.settings import OrderName, Settings
from controller.experiments.scenario import Scenario
from controller.experiments.summary import Summary, summarise
from controller.experiments.workload import draw_workload
from controller.simulation.driver import Simulation

DIRECT, ADAPTIVE = "direct", "adaptive"
SETUPS = (DIRECT, *(order.value for order in OrderName), ADAPTIVE)

_NO_BOUND = 10**9
_TIMELINE_POINTS = 500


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
    return replace(enforced(settings), pinned_order=None if setup == ADAPTIVE else OrderName(setup))


def run_trial(scenario: Scenario, setup: str, seed: int) -> Trial:
    workload = draw_workload(scenario, seed)
    scheduler = Scheduler(settings_for(setup, scenario.settings), [ReplicaProfile()], learns=setup != DIRECT)
    loop = None if setup == DIRECT else VirtualLoop(scheduler)
    engine = scenario.engine.start(random.Random(f"engine {seed}"))
    simulation = Simulation(
        scheduler, [engine], workload.arrivals, network_s=scenario.engine.network_s, controller=loop
    )

    timeline: list[Moment] = []
    (replica,) = scheduler.replicas
    step_s = max(0.1, workload.arrivals[-1].at_s / _TIMELINE_POINTS)
    while not simulation.finished and len(timeline) < 10 * _TIMELINE_POINTS:
        at_s = step_s * (len(timeline) + 1)
        simulation.run(at_s)
        timeline.append(
            Moment(at_s, len(scheduler.queue), len(replica.running), replica.limit, scheduler.order)
        )
    simulation.run(math.inf)

    scored = [request for request, counts in zip(simulation.requests, workload.scored, strict=True) if counts]
    began = simulation.first_token_s
    first_token_s = [began[request] - request.arrived_s for request in scored if request in began]
    summary = summarise(
        scored, scenario.settings.objectives, first_token_s, loop.switches.total() if loop else 0
    )
    return Trial(summary, scored, timeline, list(loop.decisions) if loop else [])
