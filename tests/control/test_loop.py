import math
from dataclasses import replace

import numpy as np
import pytest

from controller.capacity.scenario import load_scenario
from controller.capacity.simulate import run_trial
from controller.control.loop import ControlLoop, choose
from controller.control.plan import USUAL, Choice, Plan, Score, plan, score
from controller.core.fill import Fill
from controller.core.orders import OrderName
from controller.core.slo import Objective
from tests.support.queued import arrive, scheduler_with

FCFS, SJF, HRRN, DEADLINE = OrderName


def burst(order=None, **settings):
    """Half a minute of long clips for one slot, and some commands behind them."""
    scheduler = scheduler_with(order, **settings)
    scheduler.switch(FCFS, 0)
    loop = ControlLoop(scheduler, now=0.0)
    for place, audio_s in enumerate([30] * 12 + [2] * 4):
        loop.arrived(arrive(scheduler, audio_s, now=place / 10), place / 10)
    scheduler.dispatch(1.6)
    return scheduler, loop


def test_a_burst_is_planned_for_and_the_decision_is_kept_with_its_grounds():
    scheduler, loop = burst()
    snapshot = loop.poll(1.6)
    assert loop.poll(5) is None, "only one snapshot is out at a time"
    decision = loop.answer(plan(snapshot), 1.7)
    assert scheduler.order is decision.after is not FCFS
    assert list(loop.decisions) == [decision]
    assert decision.after in decision.scores
    assert decision.inputs.queued_requests == 15
    assert "commands" in decision.trigger
    assert decision.after in decision.reason


def test_only_candidates_are_tried():
    _, loop = burst(candidates=(FCFS, HRRN))
    assert {choice.order for choice in plan(loop.poll(1.6)).scores} == {FCFS, HRRN}


def test_a_pinned_order_is_never_questioned():
    assert burst("fcfs")[1].poll(1.6) is None


@pytest.mark.parametrize("trouble", ["failed", "stale"])
def test_a_failed_or_stale_plan_is_dropped_and_another_is_made(trouble):
    scheduler, loop = burst()
    snapshot = loop.poll(1.6)
    decision = loop.answer(None, 2) if trouble == "failed" else loop.answer(plan(snapshot), 20)
    assert scheduler.order is FCFS
    assert trouble in decision.reason
    assert loop.poll(21) is not None


def test_lasting_trouble_is_planned_for_less_and_less_often():
    _, loop = burst()
    planned_s = []
    for tick in range(16, 400):
        if loop.poll(tick / 10):
            planned_s.append(tick / 10)
            loop.answer(Plan({Choice(FCFS): Score(1, 1, 1)}, 0), tick / 10)
    assert planned_s[1] - planned_s[0] < 1
    assert 9 < planned_s[-1] - planned_s[-2] < 11


def test_the_tail_counts_requests_that_are_still_waiting():
    _, loop = burst()
    assert loop.observer.observe(1.6).slow_shares["everything"] == 0
    assert loop.observer.observe(30).slow_shares["everything"] > 0.9


@pytest.mark.parametrize(
    ("rival", "switches"),
    [
        (Score(1.0, 4.0, 9.0), True),
        (Score(1.9, 3.9, 2.9), False),  # better, but not clearly
        (Score(2.0, 4.0, 1.0), True),  # a tie goes to the lower mean latency
        (Score(2.1, 1.0, 0.1), False),  # but never at the objectives' expense
    ],
)
def test_switching_needs_a_clear_gain(rival, switches):
    chosen, _ = choose(Choice(FCFS), {Choice(FCFS): Score(2.0, 4.0, 3.0), Choice(SJF): rival})
    assert chosen.order is (SJF if switches else FCFS)


@pytest.mark.parametrize("other", [Choice(FCFS), Choice(DEADLINE, Fill.HIGH)], ids=str)
@pytest.mark.parametrize(("violations", "leaves"), [((0, 0), False), ((3, 2), False), ((3, 0.5), True)])
def test_deadline_at_its_normal_fill_is_left_only_while_that_gains_much(other, violations, leaves):
    scores = {USUAL: Score(violations[0], 2.0, 9.0), other: Score(violations[1], 0.1, 1.0)}
    for current in scores:
        assert choose(current, scores)[0] == (other if leaves else USUAL)


def test_a_fill_is_chosen_with_the_order_and_recorded():
    scheduler, loop = burst()
    loop.poll(1.6)
    decision = loop.answer(Plan({USUAL: Score(3, 9, 1), Choice(DEADLINE, Fill.LOW): Score(0, 1, 1)}, 0), 1.7)
    assert (scheduler.order, scheduler.fill) == (DEADLINE, Fill.LOW)
    assert decision.as_json(0)["fill"] == "low"
    assert decision.scores == {DEADLINE: Score(0, 1, 1)}


def test_an_objective_of_hours_does_not_make_the_planner_look_that_far_ahead():
    _, loop = burst(objectives=(Objective("commands", 95, 2.0), Objective("nightly", 99, 21600.0)))
    assert loop.poll(1.6).horizon_s == 6


def scored(latencies_s, *objectives):
    return score(
        np.array(latencies_s), [(each, np.full(len(latencies_s), each.within_s)) for each in objectives]
    )


def test_the_score_counts_misses_against_each_objectives_own_budget():
    found = scored([1] * 8 + [4] * 2, Objective("median", 50, 2.0), Objective("tail", 95, 2.0))
    assert found == pytest.approx((math.log(2 / 9 * 19) + math.log(2), 4.4, 1.6))


def test_as_many_misses_score_worse_the_later_they_are():
    slight, great = (scored([1] * 80 + [late_s] * 20, Objective("tail", 90, 2.0)) for late_s in (3, 30))
    assert 0 < slight.violation < great.violation


def test_giving_up_a_median_scores_worse_than_a_near_miss_of_the_tail():
    def violation(on_time, late):
        latencies_s = [1] * on_time + [5] * (100 - on_time - late) + [20] * late
        return scored(latencies_s, Objective("median", 50, 2.0), Objective("tail", 90, 10.0)).violation

    assert violation(on_time=5, late=0) > violation(on_time=55, late=25) > 0


def test_adaptive_takes_sjfs_median_at_less_than_its_tail():
    direct, sjf, adaptive = (
        run_trial(load_scenario("paper"), s, seed=1).summary for s in ("direct", "sjf", "adaptive")
    )
    assert adaptive.p50_s < 0.27 * direct.p50_s
    assert adaptive.p90_s < 1.3 * direct.p90_s < sjf.p90_s
    assert adaptive.refused == 0


def test_calm_is_left_alone():
    calm = load_scenario("calm")
    trial = run_trial(
        replace(calm, phases=(calm.phases[0].model_copy(update={"duration_s": 100}),)), "adaptive", 1
    )
    assert (trial.summary.switches, trial.summary.miss_rate) == (0, 0)


@pytest.mark.parametrize("ahead_s", [[3600], [30] * 40], ids=["one long file", "many long clips"])
def test_a_command_behind_a_lasting_backlog_opens_the_gate_at_once(ahead_s):
    scheduler = scheduler_with(None)
    scheduler.switch(FCFS, 0)
    loop = ControlLoop(scheduler, now=0.0)
    for audio_s in ahead_s:
        loop.arrived(arrive(scheduler, audio_s), 0)
    scheduler.dispatch(0)
    for tick in range(50):
        if loop.poll(tick / 10):
            loop.answer(Plan({Choice(FCFS): Score(1, 1, 1)}, 0), tick / 10)
    loop.arrived(arrive(scheduler, 2, now=5), 5)
    assert loop.answer(plan(loop.poll(5)), 5.1).after is not FCFS


def test_a_plan_is_bounded_however_much_came_at_once():
    scheduler = scheduler_with(None, candidates=(FCFS, SJF), in_flight=1)
    loop = ControlLoop(scheduler, now=0.0)
    for audio_s in [30] * 900 + [86_400]:
        loop.arrived(arrive(scheduler, audio_s, now=5), 5)
    assert 0 < plan(loop.poll(5)).replayed_windows <= 2 * 1200
