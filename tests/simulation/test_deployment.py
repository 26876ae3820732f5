import random
from dataclasses import replace

import pytest

from controller.capacity.scenario import Phase, draw_workload, load_scenario, without_overflow
from controller.capacity.simulate import run_trial
from controller.core.request import Attributes
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.simulation.deployment import Deployment, Hosting, start_engines
from controller.simulation.driver import Arrival, Simulation
from controller.simulation.engines import SlotsModel

TWO = load_scenario("overflow")


def load(*phases):
    """Each is seconds, and the rates that ask for the large model and the small."""
    rates = ((span_s, {"large": large, "small": small}) for span_s, large, small in phases)
    return tuple(
        Phase.model_validate({"for": f"{span_s}s", "rate": sum(models.values()), "models": models})
        for span_s, models in rates
    )


def missed(trial, model):
    requests = [each for each in trial.requests if each.attributes.model == model]
    return sum(any(objective.missed_by(each) for objective in TWO.settings.objectives) for each in requests)


def deployed(hostings, arrivals, settings):
    simulations = {
        name: Simulation(Scheduler(settings), engines)
        for name, engines in start_engines(hostings, random.Random(0)).items()
    }
    return Deployment(simulations, {}, arrivals)


def test_one_model_runs_exactly_as_it_does_by_itself():
    scenario = replace(load_scenario("calm"), phases=(Phase.model_validate({"for": "10s", "rate": 25}),))
    arrivals = draw_workload(scenario, 0).arrivals
    alone = Simulation(Scheduler(scenario.settings), [scenario.engine.start(random.Random(0))], arrivals)
    deployment = deployed(scenario.hostings, arrivals, scenario.settings)
    alone.run(), deployment.run()
    assert [each.ended_s for each in deployment.requests] == [each.ended_s for each in alone.requests]


def test_a_burst_overflows_and_neither_models_requests_miss():
    burst = replace(TWO, phases=load((10, 10, 2), (30, 25, 2)))
    alone = replace(burst, policy=without_overflow(burst.policy))
    with_overflow, without = (run_trial(each, "deadline", 0) for each in (burst, alone))
    assert missed(without, "large") > 20
    assert missed(with_overflow, "large") <= 2
    assert missed(with_overflow, "small") == 0
    assert without.summary.overflowed == 0 < with_overflow.summary.overflowed < 0.2


def test_an_overload_beyond_both_leaves_a_busy_small_models_own_requests_on_time():
    trial = run_trial(replace(TWO, phases=load((20, 40, 6))), "deadline", 0)
    assert missed(trial, "large") > 100
    assert trial.summary.overflowed > 0.02
    assert missed(trial, "small") == 0


@pytest.mark.parametrize(("gpu", "ended_s"), [(None, [1.0, 1.5]), ("shared", [1.5, 2.0])])
def test_engines_on_one_gpu_run_at_half_speed_while_both_are_busy(gpu, ended_s):
    hosting = Hosting("slow", SlotsModel(1, 1.0, 0.0, noise=0.0), gpu=gpu)
    arrivals = [Arrival(at_s, 5.0, Attributes(model=name), 3.0) for at_s, name in ((0.0, "a"), (0.5, "b"))]
    deployment = deployed({"a": hosting, "b": hosting}, arrivals, Settings())
    deployment.run()
    assert [each.ended_s for each in deployment.requests] == pytest.approx(ended_s)


def test_limits_stay_sane_while_another_model_takes_half_of_the_gpu_and_after_it_has_gone():
    scenario = replace(TWO, phases=load((30, 12, 12), (20, 2, 0.01), (20, 22, 0.01)))
    hostings = dict.fromkeys(scenario.hostings, scenario.hostings["large"]._replace(gpu="shared"))
    deployment = deployed(hostings, draw_workload(scenario, 0).arrivals, scenario.settings)
    large, small = deployment.simulations.values()

    def served_per_s(simulation, from_s, to_s):
        return sum(from_s < each.ended_s <= to_s for each in simulation.requests) / (to_s - from_s)

    for at_s in range(15, 31):
        deployment.run(at_s)
        for simulation in (large, small):
            assert len(simulation.scheduler.replicas[0].running) <= 40  # the rest wait where they are ordered
    for simulation in (large, small):  # alone, the engine serves 18 a second
        assert served_per_s(simulation, 15, 30) > 8
        assert 7 < simulation.scheduler.pool.capacity_per_s < 12
    deployment.run(70)  # it takes some seconds of load to learn that it is fast again
    assert served_per_s(large, 60, 70) > 16
    assert 15 < large.scheduler.pool.capacity_per_s < 21


def test_a_request_that_a_burst_overtakes_after_it_was_queued_still_moves_in_time():
    trial = run_trial(
        replace(TWO.hosted({"small": "current"}, {}), phases=load((10, 12, 0.01), (20, 44, 0.01))),
        "deadline",
        0,
    )
    assert trial.summary.max_s < 10
