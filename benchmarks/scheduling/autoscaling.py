"""A day in which the shipped HorizontalPodAutoscaler follows `shortcue_replicas_needed`.

The daemon's scheduler and estimate run on virtual time, and start with nothing learned. The schedule that
knows the future has, at each moment, the fewest replicas that hold the objectives at that moment's true
rate. Its replicas start at once, while the autoscaler's are paid for as they start.
"""

import math
import random
from argparse import ArgumentParser, Namespace
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np
import yaml
from threadpoolctl import threadpool_limits

from benchmarks.results import FIRST_SEED, ROOT, Figure, Measurement
from controller.capacity.needed import ReplicasNeeded, size
from controller.capacity.replay import Replay
from controller.capacity.scenario import DURATIONS_S, load_engine
from controller.core.orders import OrderName
from controller.core.replicas import ReplicaProfile
from controller.core.request import Attributes, Request, Window
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.core.slo import BUILT_IN_OBJECTIVES, Attainment, Objective
from controller.simulation.driver import Arrival, Simulation
from controller.simulation.engines import EngineModel
from controller.telemetry.sizer import POLL_S
from controller.traces.format import RequestRow, WindowRow

COMMANDS, _, EVERYTHING = BUILT_IN_OBJECTIVES
START_S, SWING, MOST_REPLICAS = 90.0, 10, 16
SYNC_S, TOLERANCE = 15.0, 0.1  # Kubernetes' defaults
SURGES, SURGE_HEIGHT, SURGE_DAYS = 3, 1.4, 0.01
ENGLISH = Attributes(language="en")


class Day(NamedTuple):
    attainments: list[Attainment]
    worst_hour: float  # the share of commands on time
    over_best: float  # replica-hours
    peak_over_best: float


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--engine", default="cpu", help="a slow one keeps a day's requests few")
    parser.add_argument("--peak", type=float, default=8.0, help="the day's peak, in fully busy replicas")
    parser.add_argument("--hours", type=float, default=24.0, help="a shorter day has the same swing")
    parser.add_argument("--within", type=float, nargs="+", default=[1.0, 2.0], help="the commands' seconds")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first day's")


def settings_for(within_s: float) -> Settings:
    """With the order pinned, as `plan` replays."""
    return Settings((replace(COMMANDS, within_s=within_s), EVERYTHING), pinned_order=OrderName.DEADLINE)


def arrivals(rate_per_s: float, start_s: float, end_s: float, rng: random.Random) -> Iterator[Arrival]:
    while (start_s := start_s + rng.expovariate(rate_per_s)) < end_s:
        yield Arrival(start_s, rng.choice(DURATIONS_S), ENGLISH, max(1.0, rng.gauss(3, 0.6)))


def steady(engine: EngineModel, settings: Settings, rate_per_s: float, requests: int) -> Replay:
    return Replay(list(arrivals(rate_per_s, 0, requests / rate_per_s, random.Random(0))), settings, engine)


@cache
def capacity_per_s(engine: EngineModel) -> float:
    replay = steady(engine, Settings(), 1.0, 2000)
    return len(replay.arrivals) / replay.busy_s()


@cache
def utilisations(engine: EngineModel, within_s: float, replicas: int) -> tuple[float, float]:
    """One at which so many replicas hold the objectives under steady load, and one a little too high."""
    low, high = utilisations(engine, within_s, replicas - 1)[0] if replicas > 1 else 0.0, 1.0
    while high - low > 0.02:
        middle = (low + high) / 2
        rate_per_s = middle * replicas * capacity_per_s(engine)
        result = steady(engine, settings_for(within_s), rate_per_s, 6000).with_shortcue(replicas)
        low, high = (middle, high) if all(each.holds for each in result.objectives) else (low, middle)
    return low, high


def goodput_per_s(engine: EngineModel, within_s: float, replicas: int) -> float:
    """Rounded in favour of the schedule that knows the future."""
    return utilisations(engine, within_s, replicas)[1] * replicas * capacity_per_s(engine)


def rates_of_day(steps: int, peak_per_s: float, rng: random.Random) -> list[float]:
    """From night to night, with a few sudden surges on top."""
    days = np.arange(steps) / steps
    rates = peak_per_s * (1 + (SWING - 1) * np.sin(np.pi * days) ** 2) / SWING
    for start in (rng.random() for _ in range(SURGES)):
        rates[(start <= days) & (days < start + SURGE_DAYS)] *= SURGE_HEIGHT
    return rates.tolist()


class Autoscaler:
    """Kubernetes' rule, with the target and the window of the shipped manifest."""

    def __init__(self, replicas: int) -> None:
        spec = yaml.safe_load((ROOT / "deploy/kubernetes/gateway/autoscaler.yaml").read_bytes())["spec"]
        self.replicas = replicas
        self._target = int(spec["metrics"][0]["external"]["target"]["averageValue"].removesuffix("m")) / 1000
        window_s = spec["behavior"]["scaleDown"]["stabilizationWindowSeconds"]
        self._wanted = deque([replicas], maxlen=round(window_s / SYNC_S))

    def sync(self, needed: float) -> None:
        is_near = abs(needed / self._target / self.replicas - 1) <= TOLERANCE
        wanted = self.replicas if is_near else max(1, math.ceil(needed / self._target))
        self._wanted.append(wanted)
        most = min(MOST_REPLICAS, max(self.replicas + 4, 2 * self.replicas))
        self.replicas = min(wanted, most) if wanted > self.replicas else min(self.replicas, max(self._wanted))


class Cluster(Simulation):
    """A pool that grows and shrinks, and tells the estimate what the daemon's events would."""

    def __init__(self, engine: EngineModel, settings: Settings, replicas: int, rng: random.Random) -> None:
        scheduler = Scheduler(settings, [ReplicaProfile()] * MOST_REPLICAS)
        engines = [engine.start(rng) for _ in scheduler.replicas]
        super().__init__(scheduler, engines, (), network_s=engine.network_s)
        self.needed = ReplicasNeeded(scheduler)
        self._ready_s = [0.0] * replicas  # of each replica that is paid for
        for index, replica in enumerate(scheduler.replicas):
            replica.state_knee(getattr(engine, "slots", None))
            replica.up = index < replicas

    def play(self, coming: Iterator[Arrival], until_s: float) -> None:
        self._arrivals.extend(coming)
        self.run(until_s)
        self.service_s.clear()
        self.first_token_s.clear()

    def scale(self, wanted: int, now: float) -> None:
        self._ready_s = (self._ready_s + [now + START_S] * wanted)[:wanted]
        replicas = self.scheduler.replicas
        for index, replica in enumerate(replicas):
            was_up, replica.up = replica.up, index < wanted and self._ready_s[index] <= now
            if replica.up and not was_up:
                replica.assume(replicas[0].profile)
        self.scheduler.update_service_rate()
        self.dispatch(now)

    def _receive(self, window: Window, now: float) -> None:
        request, sent_s = window.request, self.scheduler.replicas[window.replica].running[window]
        super()._receive(window, now)
        self.needed.keep(WindowRow(sent_s, window.audio_s, window.payload, now - sent_s, str(window.replica)))
        row = RequestRow(request.arrived_s, request.audio_s, request.audio_s, 1, window.payload)
        self.needed.keep(row._replace(outcome=request.outcome, attributes=request.attributes))


def run_day(engine: EngineModel, within_s: float, peak: float, hours: float, seed: int) -> Day:
    rng, settings = random.Random(seed), settings_for(within_s)
    rates = rates_of_day(math.ceil(3600 * hours / SYNC_S), peak * capacity_per_s(engine), rng)
    best = [next(n for n in count(1) if rate <= goodput_per_s(engine, within_s, n)) for rate in rates]
    cluster, autoscaler, paid, scraped = Cluster(engine, settings, best[0], rng), Autoscaler(best[0]), [], 0.0
    answer = None
    for step, rate in enumerate(rates):
        now = (step + 1) * SYNC_S
        paid.append(autoscaler.replicas)
        cluster.play(arrivals(rate, now - SYNC_S, now, rng), now)
        if now % POLL_S == 0:  # an answer takes until the next poll
            cluster.needed.sizing = answer or cluster.needed.sizing
            answer = (question := cluster.needed.question(now)) and size(question)
        autoscaler.sync(scraped)  # it sees the scrape before
        scraped = cluster.needed.value(now)
        cluster.scale(autoscaler.replicas, now)
    cluster.run()
    attainments = [each.attainment(cluster.requests) for each in settings.objectives]
    worst = worst_hour(settings.objectives[0], cluster.requests)
    return Day(attainments, worst, sum(paid) / sum(best), max(best) * len(best) / sum(best))


def worst_hour(objective: Objective, requests: Sequence[Request]) -> float:
    by_hour = defaultdict(list)
    for request in requests:
        by_hour[request.arrived_s // 3600].append(request)
    return min(objective.attainment(hour).on_time or 0.0 for hour in by_hour.values())


def measure(options: Namespace) -> Measurement:
    engine, figures = load_engine(options.engine), []
    for seed, within_s in enumerate(options.within, options.seed):
        with threadpool_limits(1):
            day = run_day(engine, within_s, options.peak, options.hours, seed)
        name = f"{within_s:g} s"
        figures.append(
            Figure(
                f"{name}: replica-hours over the least",
                day.over_best,
                baselines={"Fixed at the peak": day.peak_over_best},
                target=1.3,
            )
        )
        for found in day.attainments:
            objective, on_time = found.objective, 100 * (found.on_time or 0)
            figures.append(
                Figure(f"{name}: {objective.name} on time", on_time, "%", {}, "higher", objective.percentile)
            )
        figures.append(Figure(f"{name}: commands, worst hour", 100 * day.worst_hour, "%", {}, "higher"))
    return Measurement(
        f"In {options.hours:g} h the load on `{options.engine}` swings tenfold, with {SURGES} surges of "
        f"{SURGE_HEIGHT - 1:.0%}. Replicas start in {START_S:g} s. The least is a schedule that knows the "
        "future. Each allowance for commands has one day.",
        figures,
    )
