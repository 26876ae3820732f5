import random
from dataclasses import replace

import pytest

from controller.capacity.replay import Replay, latency_model, play
from controller.core.request import Attributes, Outcome
from controller.core.settings import Settings
from controller.core.slo import Objective
from controller.simulation.driver import Arrival, reply_times
from controller.simulation.engines import BatchingModel, SlotsModel


@pytest.mark.parametrize(
    "engine",
    [
        SlotsModel(3, 0.2, 0.01),
        SlotsModel(2, 0.05, 0.01, per_audio_second_s=0.02),
        BatchingModel(0.0015, 0.0006, 0.04),
        BatchingModel(0.004, 0.0003, 0.0065, max_batch=32, max_starts=8),
        BatchingModel(0.004, 0.0003, 0.002, max_batch=16, per_audio_second_s=0.003),
    ],
)
def test_the_scheduler_is_told_the_engines_true_latency_and_capacity(engine):
    engine, audio_s, tokens = replace(engine, noise=0.0), 8.0, 24
    model = latency_model(engine, audio_s)
    (alone_s,), flood_s = (
        reply_times(engine, [0.0] * count, [tokens] * count, [audio_s] * count, random.Random(0))
        for count in (1, 3000)
    )
    assert model.latency_s(tokens, 1, tokens) == pytest.approx(alone_s, rel=0.02)
    assert model.windows_per_s(1000, tokens) == pytest.approx(3000 / max(flood_s), rel=0.03)


@pytest.mark.parametrize(("within_s", "runs"), [(0.9, 1), (1.13, 3), (2.0, 1)])
def test_only_a_close_verdict_is_checked_with_other_seeds(within_s, runs):
    arrivals = [Arrival(2.0 * place, 5.0, Attributes(), 3.0) for place in range(200)]
    replay = Replay(arrivals, Settings((Objective("all", 90, within_s),)), SlotsModel(1, 1.0, 0.0))
    assert (replay.with_shortcue(1).runs, replay.round_robin(1).runs) == (runs, runs)


def test_a_replay_refuses_what_could_not_be_served_within_max_wait():
    arrivals = [Arrival(place / 100, 5.0, Attributes(), 3.0) for place in range(400)]
    replay = Replay(arrivals, Settings(max_wait_s=20), SlotsModel(1, 1.0, 0.0))
    requests = play({"": replay}, {"": 1}, {}, arrivals, random.Random(0)).requests
    assert sum(each.outcome is Outcome.REJECTED for each in requests) > 100
