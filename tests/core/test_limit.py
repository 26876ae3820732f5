"""The learned limit, in closed loop with engines that its constants were not tuned on."""

import random
from dataclasses import replace

import numpy as np
import pytest

from controller.capacity.scenario import Phase, draw_workload, load_scenario
from controller.capacity.simulate import run_trial
from controller.core.cost.fit import Samples, fit_latency, relative_design
from controller.core.cost.latency import LatencyModel, LatencySample
from controller.core.limit import STARTING_LIMIT
from controller.core.orders import OrderName
from controller.core.replicas import ReplicaProfile
from controller.core.request import Attributes, Outcome, Request
from controller.core.scheduler import Scheduler
from controller.core.settings import Goal, Settings
from controller.core.slo import Match, Objective
from controller.simulation.driver import Arrival, Simulation
from controller.simulation.engines import BatchingModel, SlotsModel

SETTINGS = Settings(pinned_order=OrderName.FCFS, goal=Goal.THROUGHPUT, max_wait_s=1e9)
CROWDED = BatchingModel(step_s=0.002, step_per_window_s=0.001, start_s=0.05)  # 13 requests a second
WIDE = BatchingModel(step_s=0.012, step_per_window_s=0.0001, start_s=0.008)  # 44
CURRENT = BatchingModel(step_s=0.004, step_per_window_s=0.0003, start_s=0.0065, max_starts=8)  # 73


def simulation_of(engine, load, settings=SETTINGS, start=12):
    phases = tuple(Phase.model_validate({"requests": requests, "rate": rate}) for requests, rate in load)
    arrivals = draw_workload(replace(load_scenario("calm"), phases=phases), seed=0).arrivals
    scheduler = Scheduler(settings, [ReplicaProfile(limit=start)])
    return Simulation(scheduler, [engine.start(random.Random(0))], arrivals, network_s=0.002)


def limit_after(simulation, until_s):
    simulation.run(until_s)
    assert simulation.scheduler.queue, "the limit must still be binding"
    return simulation.scheduler.replicas[0].settled_limit


@pytest.mark.parametrize("start", [2, 40])
@pytest.mark.parametrize("slots", [1, 5, 20])
def test_it_finds_a_hard_knee_from_either_side(slots, start):
    capacity = slots / 0.42
    simulation = simulation_of(SlotsModel(slots, 0.2, 0.01), [(1200, 2 * capacity)], start=start)
    assert slots <= limit_after(simulation, 900 / capacity) <= 1.4 * slots + 1


def test_it_keeps_the_knee_when_the_engine_slows():
    simulation = simulation_of(SlotsModel(5, 0.2, 0.01), [(1500, 30)])
    simulation.run(40)
    simulation.engines[0].speed = 0.5
    assert 5 < limit_after(simulation, 100) <= 8
    model = simulation.scheduler.replicas[0].model
    assert 1 / model.windows_per_s(6, 22) == pytest.approx(2 * 0.42 / 5, rel=0.15)


def test_light_load_shows_the_fixed_and_per_token_seconds():
    simulation = simulation_of(SlotsModel(50, 0.2, 0.01), [(400, 0.1)])
    simulation.run()
    model = simulation.scheduler.replicas[0].model
    assert (model.fixed_s, model.per_token_s) == pytest.approx((0.2, 0.01), rel=0.12)


@pytest.mark.parametrize("warm_up", [[], [(300, 4)]], ids=["probed", "seen at light load"])
def test_it_stops_at_a_soft_knee(warm_up):
    narrow = BatchingModel(step_s=0.0005, step_per_window_s=0.001, start_s=0.08)
    assert 2 <= limit_after(simulation_of(narrow, [*warm_up, (1500, 20)]), 150) <= 20  # 12 give 99.5%


@pytest.mark.parametrize("per_audio_second_s", [0.0, 0.03])
def test_it_learns_whether_the_encoders_time_grows_with_the_audio(per_audio_second_s):
    rng, kappas = random.Random(0), {"en": 3.0, "hi": 12.0}
    arrivals = [
        Arrival(float(at_s), rng.uniform(1, 30), Attributes(language=language), kappas[language])
        for at_s, language in enumerate(rng.choices(list(kappas), k=300))
    ]
    scheduler = Scheduler(SETTINGS)
    engine = SlotsModel(8, 0.05, 0.004, per_audio_second_s=per_audio_second_s)
    Simulation(scheduler, [engine.start(rng)], arrivals).run()
    scheduler = Scheduler(SETTINGS, [scheduler.replicas[0].profile], scheduler.kappas.values())
    for language, kappa in kappas.items():
        for audio_s in (2, 25):
            scheduler.kappas.size(request := Request(0, audio_s, Attributes(language=language)))
            true_s = 0.05 + audio_s * (0.004 * kappa + per_audio_second_s)
            assert scheduler.service_rate.service_s(request.tokens) == pytest.approx(true_s, rel=0.2)


def test_a_limit_that_is_not_in_use_stays_near_what_has_been_tried():
    simulation = simulation_of(SlotsModel(100, 0.2, 0.01), [(600, 3)])
    simulation.run()
    assert simulation.scheduler.replicas[0].settled_limit <= 2 * STARTING_LIMIT


def test_a_tight_objective_keeps_fewer_in_flight_unless_the_goal_is_throughput():
    def in_flight(goal):
        tight = Objective("tight", 95, 0.8, match=Match(max_audio_s=5))
        simulation = simulation_of(
            CROWDED, [(300, 5), (900, 26)], replace(SETTINGS, objectives=(tight,), goal=goal)
        )
        simulation.run(85)
        return simulation.scheduler.replicas[0].mean_concurrency

    assert 0.2 < in_flight(Goal.LATENCY) / in_flight(Goal.THROUGHPUT) < 0.75


@pytest.mark.parametrize("seed", [6, 12, 23])
def test_one_lucky_fit_in_a_cold_burst_does_not_cost_the_next_burst_its_median(seed):
    assert run_trial(load_scenario("paper"), "deadline", seed).summary.p50_s < 1.2


@pytest.mark.parametrize("seed", [0, 28])
def test_a_percentile_that_only_just_fails_does_not_jump_to_the_end_of_the_queue(seed):
    assert run_trial(load_scenario("paper"), "deadline", seed).summary.p90_s < 1.4 * 9.5


def test_a_number_in_the_policy_is_kept():
    assert limit_after(simulation_of(CROWDED, [(600, 30)], replace(SETTINGS, in_flight=3)), 30) == 3


def test_a_quiet_night_leaves_the_limit_alone():
    simulation = simulation_of(WIDE, [(800, 70), (400, 0.15)])
    before = limit_after(simulation, 11)
    simulation.run()
    assert simulation.scheduler.replicas[0].settled_limit == pytest.approx(before, rel=0.3)


def test_a_single_line_is_recognised_from_a_few_windows_even_after_a_slow_first_one():
    latencies_s = [1.6, 2.4, 3.0, 3.5, 4.1, 4.7, 5.1, 5.5, 5.9, 6.2]  # whisper-tiny, sent twelve at once
    sizes = [65, 49, 31, 7, 6, 8, 8, 11, 12, 8]
    samples = [
        LatencySample(latency_s, tokens, place, 12, 12, 13, 11)
        for place, (latency_s, tokens) in enumerate(zip(latencies_s, sizes, strict=True), 1)
    ]
    assert fit_latency(samples).model.knee <= 2


def test_windows_that_swap_places_on_the_way_do_not_overturn_a_stated_knee():
    alone = LatencySample(1.0, 20, 1, 1, 1, 20, 0)
    overtaking, overtaken = LatencySample(1.0, 20, 2, 2, 2, 20, 0), LatencySample(2.0, 20, 1, 1, 1.5, 20, 1)
    assert fit_latency(20 * [alone, alone, overtaking, overtaken], stated_knee=1).model.knee == 1
    first, beside_it = LatencySample(1.0, 20, 1, 2, 2, 20, 1), LatencySample(1.0, 20, 2, 1, 2, 20, 0)
    assert fit_latency(20 * [alone, alone, first, beside_it], stated_knee=1).model.knee > 1


@pytest.mark.parametrize("one_a_step", [False, True])
@pytest.mark.parametrize("knee", [1, 6, float("inf")])
def test_the_fit_and_the_model_state_one_formula(knee, one_a_step):
    model = LatencyModel(0.1, 0.01, 0.002, 0.04, knee, one_a_step)
    samples = np.random.default_rng(0).uniform(1, 20, (50, len(LatencySample._fields)))
    fitted = relative_design(samples, [knee], one_a_step)[0] @ [0.1, 0.01, 0.002, 0.04] * samples[:, 0]
    assert fitted == pytest.approx([model.explained_s(LatencySample(*sample)) for sample in samples])


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("engine", "capacity_per_s"),
    [(CROWDED, 13), (WIDE, 44), (CURRENT, 73), (SlotsModel(8, 0.15, 0.012), 19)],
    ids=["crowded", "wide", "current", "slots"],
)
def test_a_calm_spell_does_not_undo_what_a_full_engine_showed_of_its_capacity(
    engine, capacity_per_s, restarts
):
    burst = simulation_of(engine, [(600, 1.5 * capacity_per_s)])
    burst.run()
    (replica,) = burst.scheduler.replicas
    scheduler = Scheduler(SETTINGS, [replica.profile]) if restarts else burst.scheduler
    calm = replace(load_scenario("calm"), phases=(Phase.model_validate({"requests": 600, "rate": 1}),))
    arrivals = [each._replace(at_s=100 + each.at_s) for each in draw_workload(calm, seed=1).arrivals]
    simulation = Simulation(scheduler, burst.engines, arrivals, network_s=0.002)
    for until_s in range(150, 700, 10):
        simulation.run(until_s)
        assert scheduler.pool.capacity_per_s == pytest.approx(capacity_per_s, rel=0.2)


def test_the_range_of_capacity_is_wide_until_the_engine_has_been_full():
    simulation = simulation_of(SlotsModel(8, 0.15, 0.012), [(200, 2), (600, 30)])
    (replica,) = simulation.scheduler.replicas
    simulation.run(80)
    least, most = replica.capacity_range_per_s
    assert least < 19 < most > 2 * least
    simulation.run()
    assert replica.capacity_range_per_s == pytest.approx((19, 19), rel=0.15)


def test_a_fit_that_fails_leaves_the_last_model_and_ends_nothing(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("too many iterations")

    monkeypatch.setattr("scipy.optimize.nnls", fail)
    simulation = simulation_of(CROWDED, [(50, 20)])
    simulation.run()
    assert {request.outcome for request in simulation.requests} == {Outcome.COMPLETED}
    assert simulation.scheduler.replicas[0].model == LatencyModel()


def counting(simulation, until_s, others=0):
    """As a probe reads an engine that publishes its counts."""
    (replica,), (engine,) = simulation.scheduler.replicas, simulation.engines
    for now in range(1, until_s):
        simulation.run(now)
        replica.count_windows(len(engine._running) + others, engine.waiting, now)
    return replica


def test_an_engine_that_counts_its_windows_gives_its_knee_however_noisy_it_is():
    assert counting(simulation_of(SlotsModel(13, 0.2, 0.01, noise=0.5), [(600, 60)]), 12).model.knee == 13


@pytest.mark.parametrize("others", [0, 6])
def test_windows_that_an_engine_counts_beyond_ours_are_another_senders(others):
    replica = counting(simulation_of(CROWDED, [(600, 30)], replace(SETTINGS, in_flight=10)), 30, others)
    assert replica.others == pytest.approx(others, abs=1)


def test_the_counted_knee_follows_an_engine_that_is_made_smaller():
    simulation = simulation_of(SlotsModel(32, 0.2, 0.01), [(1500, 150)])
    (replica,), (engine,) = simulation.scheduler.replicas, simulation.engines
    for now in range(1, 50):
        if now == 8:
            assert replica.model.knee == 32
            engine._model = SlotsModel(4, 0.2, 0.01)
        simulation.run(now)
        replica.count_windows(len(engine._running), engine.waiting, now)
    assert replica.model.knee == 4


def test_a_replica_that_has_run_windows_alone_is_not_probed_below():
    simulation = simulation_of(BatchingModel(0.0005, 0.001, 0.08), [(30, 1), (300, 20)])
    (replica,), now, limits = simulation.scheduler.replicas, 1.0, []
    while not simulation.finished:
        simulation.run(now := now + 0.1)
        limits += [replica.limit] if simulation.scheduler.queue else []
    assert min(limits) > 2


def test_one_slow_round_of_a_large_batch_is_no_change_of_speed():
    samples, model = Samples(), LatencyModel()

    def changes_after(windows, slowness):
        sample = LatencySample(0.0, 20, 30, 30, 30, 20, 29)
        sample = sample._replace(latency_s=slowness * model.explained_s(sample))
        return any(samples.add(sample, model) or samples.follow_speed(model) for _ in range(windows))

    assert [changes_after(*each) for each in ((150, 1), (30, 1.6), (150, 1), (90, 1.6))] == [0, 0, 0, 1]


def test_turning_learning_off_ends_a_probe():
    simulation = simulation_of(BatchingModel(0.0005, 0.001, 0.08), [(300, 20)])
    (replica,), now = simulation.scheduler.replicas, 1.0
    while not (replica.fitted and replica.limit == 2 < replica.settled_limit):
        simulation.run(now := now + 0.1)
        assert now < 30
    simulation.scheduler.reconfigure(replace(SETTINGS, learning=False), now)
    assert replica.limit == replica.settled_limit


@pytest.mark.parametrize("seed", range(4))
def test_an_engine_with_slots_keeps_them_all_under_windows_that_are_all_alike(seed):
    scheduler, engine = Scheduler(SETTINGS), SlotsModel(8, 0.6, 0.02).start(random.Random(seed))
    (replica,) = scheduler.replicas
    replica.state_knee(8)
    simulation = Simulation(scheduler, [engine], [Arrival(0.0, 4, Attributes(), 3.0)] * 400)
    for tenth in range(400):
        simulation.run(tenth / 10)
        assert replica.limit >= 8


def test_no_fit_promises_more_throughput_from_a_lone_window_than_from_a_batch():
    crowded_only = [LatencySample(0.015 * starts, 20, 12, 12, 12, 20, starts) for starts in range(6, 18)]
    model = fit_latency(crowded_only).model
    assert model.windows_per_s(1, 20) <= model.windows_per_s(12, 20) * (1 + 1e-9)
