import random
from dataclasses import asdict, replace

import pytest

from controller.capacity.scenario import load_engine
from controller.core.orders import OrderName
from controller.simulation.engines import BatchingModel, SlotsModel, model_from_fields
from tests.support.queueing import mean_wait_by_formula_s, simulated_mean_wait_s

EXACT = BatchingModel(step_s=0.0015, step_per_window_s=0.0006, start_s=0.04, max_batch=6, noise=0)


def finishing_times_s(model, jobs, cancel=(float("inf"), None)):
    """`jobs` are (arrival, tokens), keyed by their places."""
    engine, ended_s = model.start(random.Random(0)), {}
    events = [(at_s, key, tokens) for key, (at_s, tokens) in enumerate(jobs)]
    for at_s, key, tokens in sorted([*events, (*cancel, None), (1e9, None, None)], key=lambda e: e[0]):
        while (now := engine.next_event_s) <= min(at_s, 1e9):
            ended_s |= {finished.key: now for finished in engine.advance()}
        engine.cancel(key, at_s) if tokens is None else engine.submit(key, tokens, at_s)
    return ended_s


def step_by_step_s(model, jobs):
    """The batching model as it is described, with no strides."""
    waiting, running, ended_s, now = list(enumerate(jobs)), {}, {}, 0.0
    while waiting or running:
        now = now if running else max(now, waiting[0][1][0])
        if waiting and waiting[0][1][0] <= now and len(running) < model.max_batch:
            key, (_, tokens) = waiting.pop(0)
            running[key] = tokens + 1
            now += model.start_s
        now += model.step_s + model.step_per_window_s * len(running)
        ended_s |= {key: now for key, steps in running.items() if steps == 1}
        running = {key: steps - 1 for key, steps in running.items() if steps > 1}
    return ended_s


@pytest.mark.parametrize("seed", range(5))
def test_strides_equal_single_steps(seed):
    rng = random.Random(seed)
    jobs = sorted((rng.uniform(0, 12), rng.randint(0, 80)) for _ in range(150))
    assert finishing_times_s(EXACT, jobs) == pytest.approx(step_by_step_s(EXACT, jobs))


def test_slots_serve_first_come_first_served():
    ended_s = finishing_times_s(SlotsModel(2, 1.0, 0.1, noise=0), [(0, 10), (0, 30), (0, 0), (0, 0)])
    assert ended_s == pytest.approx({0: 2, 1: 4, 2: 3, 3: 4})


@pytest.mark.parametrize(
    ("model", "ended_s"),
    [
        (SlotsModel(1, 1.0, 0.1, noise=0, per_audio_second_s=0.5), [3, 15, 19]),
        (BatchingModel(0.1, 0, 1.0, noise=0, max_starts=2, per_audio_second_s=0.5), [17.1, 17.2, 17.2]),
    ],
)
def test_a_short_encoder_takes_longer_for_more_audio(model, ended_s):
    engine, found_s = model.start(random.Random(0)), []
    for audio_s in (2, 20, 4):
        engine.submit(audio_s, 10, 0.0, audio_s)
    while (now := engine.next_event_s) < float("inf"):
        found_s += [now for _ in engine.advance()]
    assert found_s == pytest.approx(ended_s)


@pytest.mark.parametrize("model", [replace(EXACT, max_batch=1), SlotsModel(1, 0.04, 0.002, noise=0)])
def test_cancelling_frees_the_engine(model):
    ended_s = finishing_times_s(model, [(0, 4000), (0, 10)], cancel=(1.0, 0))
    assert ended_s == pytest.approx({1: 1.06}, abs=0.01)


@pytest.mark.parametrize("name", ["a100", "wide", "slots8", "cpu"])
def test_ready_models_travel_as_json(name):
    assert model_from_fields(asdict(load_engine(name))) == load_engine(name)


@pytest.mark.parametrize("order", [OrderName.FCFS, OrderName.SJF])
def test_the_simulator_agrees_with_queueing_theory(order):
    assert simulated_mean_wait_s(order, 60_000, seed=0) == pytest.approx(
        mean_wait_by_formula_s(order), rel=0.05
    )
