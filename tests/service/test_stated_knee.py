"""A model that says how many windows it runs at once is believed, until it is seen to run more."""

import asyncio

import pytest

from controller.core.replicas import ReplicaProfile
from controller.simulation.engines import SlotsModel
from tests.support.saturated import crowd, dispatching, rate_per_s, through
from tests.support.virtual import Clip, Server, transcribe, virtually


@pytest.mark.parametrize("seed", range(4))
@virtually
async def test_noise_does_not_make_one_instance_look_like_a_batch(seed):
    server = Server(SlotsModel(1, 0.3, 0.005, noise=0.35), seed=seed)
    server.parallel_windows = 1
    async with dispatching(server) as dispatcher, crowd(through(dispatcher), 20, seed):
        (replica,) = dispatcher.scheduler.replicas
        replica.assume(ReplicaProfile(limit=1))
        for _ in range(40):
            await asyncio.sleep(1)
            assert replica.settled_limit < 2.5


# Noise blurs the knee, so the limit is given more room with more of it.
@pytest.mark.parametrize(
    ("stated", "noise", "most_limit"),
    [(1, 0.1, 12), (2, 0.1, 12), (32, 0.1, 12), (1, 0.2, 16), (4, 0.2, 16), (32, 0.2, 16)],
)
@virtually
async def test_a_wrong_count_gives_way_to_the_true_one(stated, noise, most_limit):
    server = Server(SlotsModel(8, 0.4, 0.0, noise=noise))
    server.parallel_windows = stated
    async with dispatching(server) as dispatcher, crowd(through(dispatcher), 64) as done:
        (replica,) = dispatcher.scheduler.replicas
        replica.assume(ReplicaProfile(limit=stated))
        await asyncio.sleep(40)
        assert await rate_per_s(done, 40) > 0.95 * 8 / 0.4
        assert replica.settled_limit < most_limit


@virtually
async def test_a_corrected_count_is_believed_again():
    server = Server(SlotsModel(4, 0.4, 0.0))
    server.parallel_windows = 1
    async with dispatching(server) as dispatcher:
        (replica,) = dispatcher.scheduler.replicas
        async with crowd(through(dispatcher), 20):
            await asyncio.sleep(40)
        assert replica.model.knee > 1
        server.parallel_windows = 4
        # A lone client shows no knee, so once its windows are all that is remembered, only the count can.
        async with crowd(through(dispatcher), 1):
            await asyncio.sleep(120)
        assert replica.model.knee == 4


@virtually
async def test_with_nothing_saved_the_limit_starts_from_what_the_model_says():
    server = Server(SlotsModel(4, 0.4, 0.0))
    server.parallel_windows = 4
    async with dispatching(server) as dispatcher:
        assert dispatcher.scheduler.replicas[0].limit == 4


@pytest.mark.parametrize("window_s", [10, 25, 45])
@virtually
async def test_a_cold_start_does_not_flood_a_slow_engine_that_says_nothing(window_s):
    async with dispatching(Server(SlotsModel(1, window_s, 0.0))) as dispatcher:
        clips = [Clip(30, "words")] * 34
        assert await transcribe(dispatcher, *clips) == ["words"] * 34
        assert not dispatcher.retries
