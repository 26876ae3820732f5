"""Plan: heavy and rare. Refit the cost model, then replay the near future through each candidate order.

Every candidate starts from the present queue and meets the same forecast arrivals, in the real core,
on engines that behave as the replicas' fitted models say.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

from controller.control.brief import Brief, Plan, ReplicaBrief, Score
from controller.control.forecast import forecast
from controller.control.refit import latency_outliers, refit_kappa
from controller.core.fit import MIN_SAMPLES, fit_latency
from controller.core.jobs import Request
from controller.core.kappa import Kappas
from controller.core.latency import LatencySample
from controller.core.objectives import Objective
from controller.core.outcome import Outcome
from controller.core.scheduler import Scheduler
from controller.core.settings import OrderName
from controller.simulation.driver import Arrival, Simulation
from controller.simulation.fitted import FittedEngine

_HORIZON = 3.0  # for arrivals, in the loosest objective's time; the queue then has as long again to drain
_LEAST_ON_TIME = 0.1  # below this share, one request's luck would decide a score


def plan(brief: Brief) -> Plan:
    refitted = {key: kappa for key, samples in brief.token_samples.items() if (kappa := refit_kappa(samples))}
    outliers = [latency_outliers(replica.samples, replica.profile.model.knee) for replica in brief.replicas]
    replicas = [_without(*pair) for pair in zip(brief.replicas, outliers, strict=True) if pair[0].up]
    brief = replace(brief, kappas=brief.kappas | refitted, replicas=replicas)

    future = list(_future(brief))
    scores, replayed_windows = {}, 0
    for order in brief.candidates if replicas else ():
        replay, ended_s = _replay(brief, order, future)
        scores[order] = score(replay.requests, brief.settings.objectives, ended_s)
        replayed_windows += len(replay.service_s)
    return Plan(scores, refitted, outliers, replayed_windows)


def score(requests: Sequence[Request], objectives: Sequence[Objective], now: float) -> Score:
    """Requests that were refused count as misses, and those still queued count by their age."""
    latencies_s = [min(request.ended_s, now) - request.arrived_s for request in requests]
    violation = budget_spent = 0.0
    for objective in objectives:
        covered = missed = 0
        for request, latency_s in zip(requests, latencies_s, strict=True):
            if objective.match.covers(request.traits, request.audio_s):
                covered += 1
                failed = request.outcome is not None and request.outcome is not Outcome.COMPLETED
                missed += failed or latency_s > objective.allowance_s(request.audio_s)
        missed_share = missed / max(1, covered)
        spent = missed_share / objective.allowed_miss_share
        # By misses alone, a median that nobody meets would be only twice its budget, and cheap to give up.
        short = objective.percentile / 100 / max(_LEAST_ON_TIME, 1 - missed_share)
        violation += max(0.0, spent - 1, short - 1)
        budget_spent += spent
    return Score(violation, budget_spent, sum(latencies_s) / max(1, len(requests)))


def _without(replica: ReplicaBrief, outliers: set[LatencySample]) -> ReplicaBrief:
    samples = [sample for sample in replica.samples if sample not in outliers]
    if not outliers or len(samples) < MIN_SAMPLES:
        return replica
    model = fit_latency(samples, replica.profile.mean_tokens, replica.profile.model.knee).model
    return replica._replace(profile=replace(replica.profile, model=model))


def _future(brief: Brief) -> Iterator[Arrival]:
    kappas = Kappas(brief.kappas)
    horizon_s = _HORIZON * brief.settings.loosest_within_s
    past = sorted(brief.arrivals, key=lambda arrival: arrival.arrived_s)
    for at_s, audio_s, traits in forecast(past, brief.now - brief.regime_started_s, horizon_s, brief.now):
        yield Arrival(at_s, audio_s, traits, kappas.of(traits.language, traits.task))


def _replay(brief: Brief, order: OrderName, future: Sequence[Arrival]) -> tuple[Simulation, float]:
    profiles = [replica.profile for replica in brief.replicas]
    scheduler = Scheduler(brief.settings, profiles, brief.kappas, learns=False)
    scheduler.switch(order, brief.now)
    replay = Simulation(scheduler, [FittedEngine(profile) for profile in profiles], future)

    # Windows in flight are half done on average. They hold slots, but no order can change their fate.
    for replica in brief.replicas:
        for audio_s in replica.running_audio_s:
            request = Request(brief.now, audio_s, deadlines=())
            replay.enqueue(request, scheduler.kappas.of(None, request.traits.task) / 2, brief.now)
    replay.dispatch(brief.now)
    replay.requests.clear()

    scheduler.deadlines = copy.copy(brief.deadlines)
    for arrived_s, audio_s, traits, dispatched_audio_s, since_s, deadlines in brief.waiting:
        request = Request(
            arrived_s, audio_s, traits, dispatched_audio_s=dispatched_audio_s, deadlines=deadlines
        )
        replay.enqueue(request, scheduler.kappas.of(traits.language, traits.task), since_s)
    replay.dispatch(brief.now)

    until_s = (future[-1].at_s if future else brief.now) + _HORIZON * brief.settings.loosest_within_s
    replay.run(until_s)
    return replay, until_s
