"""Faults against the real dispatcher, on virtual time."""

import asyncio
import functools
from contextlib import asynccontextmanager

import pytest

from controller.core.replicas import Fault
from controller.core.request import Attributes, Outcome
from controller.policy import Policy
from controller.service.errors import RequestError
from controller.service.models import Models
from controller.service.record import Frontend, RequestRecord
from controller.simulation.engines import SlotsModel
from tests.support.chaos import run_episode
from tests.support.saturated import crowd, dispatching, rate_per_s, through
from tests.support.virtual import Clip, Connection, Server, now, transcribe, virtually

SLOTS = SlotsModel(4, 0.2, 0.01)  # 9.5 clips a second


def servers(count, **attributes):
    return [Server(SLOTS, f"modelled:{number}", **attributes) for number in range(count)]


async def failure_of(dispatcher, clip, **admission):
    with pytest.raises(RequestError) as raised:
        await transcribe(dispatcher, clip, **admission)
    return raised.value


@pytest.mark.parametrize("state", ["down", "frozen", "stuck", "failing"])
@virtually
async def test_a_broken_replica_loses_no_request_and_is_probed_back(state):
    broken, sound = servers(2)
    async with dispatching(broken, sound) as dispatcher, crowd(through(dispatcher), 30) as done:
        await asyncio.sleep(5)
        broken.state = state
        if state == "down":
            broken.kill()
        await asyncio.sleep(12)
        assert dispatcher.fleet.endpoints[0].ejections
        assert dispatcher.retries
        calls = broken.calls
        assert await rate_per_s(done, 10) > 8
        assert broken.calls - calls <= 3
        broken.revive()
        await asyncio.sleep(2 if state in ("down", "frozen") else 31)
        assert await rate_per_s(done, 5) > 15


@pytest.mark.parametrize("count", [1, 2, 3])
@virtually
async def test_a_window_that_crashes_the_model_fails_only_its_own_request(count):
    fleet = servers(count)
    async with dispatching(*fleet) as dispatcher, asyncio.TaskGroup() as group:
        for number in range(60):
            if number == 20:
                poisoned = group.create_task(failure_of(dispatcher, Clip(5, harm="crashes")))
            group.create_task(transcribe(dispatcher, Clip(20)))
    assert poisoned.result().code == "backend_crashed"
    assert sum(server.crashes for server in fleet) == 3


@pytest.mark.parametrize(("count", "calls"), [(1, [1]), (2, [1, 1]), (4, [0, 1, 1, 1])])
@pytest.mark.parametrize(("harm", "outcome"), [("failed", Outcome.FAILED), ("hangs", Outcome.UNAVAILABLE)])
@virtually
async def test_a_failed_or_hung_window_is_tried_only_elsewhere(harm, outcome, count, calls):
    fleet = servers(count)
    async with dispatching(*fleet, window_timeout_s=0.5) as dispatcher:
        assert (await failure_of(dispatcher, Clip(5, harm=harm))).outcome is outcome
        assert now() < 2
    assert sorted(server.calls for server in fleet) == calls


@pytest.mark.parametrize(
    ("settings", "clip", "deadline_s"),
    [({"attempts": 1}, Clip(5), 9), ({}, Clip(5, repeatable=False), 9), ({}, Clip(5), 0.25)],
    ids=["turned off", "already streamed", "no time left"],
)
@virtually
async def test_some_windows_are_not_sent_again(settings, clip, deadline_s):
    first, second = servers(2)
    async with dispatching(first, second, **settings) as dispatcher:
        asyncio.get_running_loop().call_later(0.2, first.kill)
        assert (await failure_of(dispatcher, clip, deadline_s=deadline_s)).outcome is Outcome.UNAVAILABLE
    assert (first.calls, second.calls) == (1, 0)


@asynccontextmanager
async def measured(*fleet):
    """A dispatcher that knows how fast each replica is, and so when one has stalled."""
    async with dispatching(*fleet) as dispatcher:
        await asyncio.gather(*(transcribe(dispatcher, Clip(2 + number % 9)) for number in range(100)))
        assert all(replica.fitted for replica in dispatcher.scheduler.replicas)
        yield dispatcher


@virtually
async def test_a_window_far_slower_than_predicted_is_left_to_finish_on_the_last_replica_that_it_can_try():
    fleet = servers(2)
    async with measured(*fleet) as dispatcher:
        for server in fleet:
            server.engine.speed = 0.02
        assert await transcribe(dispatcher, Clip(3, "slow")) == ["slow"]


@virtually
async def test_a_pause_of_every_replica_at_once_loses_no_request():
    fleet = servers(2)
    async with measured(*fleet) as dispatcher, crowd(through(dispatcher), 8):
        for server in fleet:
            server.state = "stuck"
        await asyncio.sleep(10)
        assert not any(member.ejections for member in dispatcher.fleet.endpoints)
        for server in fleet:
            server.revive()
        await asyncio.sleep(2)


@virtually
async def test_a_stuck_replica_is_ejected_though_each_client_gives_up_before_it_would_be_called_stalled():
    stuck, sound = servers(2)
    async with measured(stuck, sound) as dispatcher:
        stuck.state = "stuck"
        for _ in range(10):
            pair = (transcribe(dispatcher, Clip(3), deadline_s=now() + 2) for _ in range(2))
            await asyncio.gather(*pair, return_exceptions=True)
        assert dispatcher.fleet.endpoints[0].ejections


@virtually
async def test_retries_stay_within_their_budget():
    async def send(clip):
        nonlocal sent
        sent += 1
        await failure_of(dispatcher, Clip(clip.audio_s, harm="failed"))
        await asyncio.gather(*(transcribe(dispatcher, Clip(1)) for _ in range(12)))

    sent = 0
    fleet = [Server(SlotsModel(50, 0.05, 0), f"modelled:{number}") for number in range(3)]
    async with dispatching(*fleet, retry_budget=0.01, in_flight=4) as dispatcher, crowd(send, 1):
        await asyncio.sleep(30)
    allowed = 100 + 12 + 30 + 0.01 * 12 * sent
    assert 100 < dispatcher.retries[Fault.FAILED] <= allowed < 2 * sent


@virtually
async def test_the_last_replica_fails_slowly_and_is_never_ejected():
    (server,) = servers(1)
    server.state = "failing"
    async with dispatching(server) as dispatcher:
        waiting = [asyncio.create_task(transcribe(dispatcher, Clip(3))) for _ in range(100)]
        await asyncio.sleep(2)
        assert dispatcher.ready
        server.revive()
        results = await asyncio.gather(*waiting, return_exceptions=True)
    assert sum(isinstance(result, RequestError) for result in results) < 25


@virtually
async def test_a_backend_with_a_short_queue_is_kept_full_but_not_hammered():
    (server,) = servers(1, max_queue=5)
    async with dispatching(server, in_flight=30) as dispatcher, crowd(through(dispatcher), 60) as done:
        await asyncio.sleep(5)
        refused = server.refused
        assert await rate_per_s(done, 30) > 8.5
        assert 0 < server.refused - refused < 0.1 * len(done)
        assert dispatcher.fleet.endpoints[0].ejections == 0


@virtually
async def test_a_backend_that_others_keep_full_is_asked_rarely_and_not_for_ever():
    (server,) = servers(1, max_queue=0)
    async with dispatching(server, max_wait_s=5) as dispatcher:
        assert (await failure_of(dispatcher, Clip(3))).outcome is Outcome.EXPIRED
        assert (now(), server.calls) == pytest.approx((5, 19), rel=0.2)


@virtually
async def test_replicas_join_and_leave_under_load():
    first, second = servers(2)
    async with dispatching() as dispatcher:
        assert "no address" in str(await failure_of(dispatcher, Clip(3)))
        await dispatcher.fleet.add(leaving := Connection(first))
        async with crowd(through(dispatcher), 30) as done:
            await asyncio.sleep(10)
            await dispatcher.fleet.add(Connection(second))
            assert dispatcher.scheduler.replicas[1].model == dispatcher.scheduler.replicas[0].model
            await asyncio.sleep(1)
            dispatcher.fleet.retire(first.address)
            assert await rate_per_s(done, 10) > 8
        assert (leaving.closed, dispatcher.fleet.addresses) == (True, [second.address])
        assert not dispatcher.retries


@pytest.mark.parametrize("counts", [True, False], ids=["the server counts", "it does not"])
@virtually
async def test_two_daemons_share_an_engine_that_counts_its_answers(counts):
    (server,) = servers(1)
    daemon = functools.partial(dispatching, server, counts=counts)
    async with daemon() as old, crowd(through(old), 60) as old_done:
        await asyncio.sleep(20)
        async with daemon() as new, crowd(through(new), 60, seed=1) as new_done:
            await asyncio.sleep(100)
            rates = await asyncio.gather(rate_per_s(old_done, 20), rate_per_s(new_done, 20))
            assert sum(rates) > 8.5
            assert min(rates) > 1.5
            held = [len(await asyncio.sleep(1, server.held)) for _ in range(60)]
            assert max(held) <= 16
            assert (new.scheduler.replicas[0].our_share < 0.8) is counts


@virtually
async def test_unequal_replicas_are_all_kept_busy_and_the_fast_one_is_preferred():
    fast, slow = Server(SLOTS, "fast:1"), Server(SLOTS, "slow:1", speed=0.25)
    async with dispatching(slow, fast) as dispatcher:
        async with crowd(through(dispatcher), 60) as done:
            await asyncio.sleep(20)
            assert await rate_per_s(done, 40) > 0.93 * 1.25 * 9.5
        calls = slow.calls
        for _ in range(200):
            await transcribe(dispatcher, Clip(5))
        assert 0 < slow.calls - calls < 10


@virtually
async def test_a_request_that_expires_just_as_it_could_overflow_ends():
    large, small = servers(2)
    listed = [
        {"name": "large", "triton": "a:1", "overflow": {"to": "small"}},
        {"name": "small", "triton": "b:1"},
    ]
    async with dispatching(large, max_wait_s=2) as home, dispatching(small) as other:
        home.name, other.name = "large", "small"
        models = Models(Policy(version=1, models=listed), [home, other])
        record = RequestRecord(
            audio_s=5, attributes=Attributes(model="large"), frontend=Frontend.HTTP, route=""
        )
        large.kill()

        def can_serve(model):
            return model is home or record not in home.scheduler.admission.occupancy

        with pytest.raises(RequestError, match="max_wait"):
            async with asyncio.timeout(60), models.admit(record, can_serve, during_drain=False) as handle:
                await handle.submit(Clip(5))


@pytest.mark.parametrize(("seed", "several"), [(0, False), (1, True)])
def test_the_promise_holds_through_random_faults_hang_ups_and_reloads(seed, several):
    tally = run_episode(seed, 3000, several=several)
    assert all(bool(tally[each]) == several for each in ("overflowed", "moved from a queue", "model removed"))
    assert tally[Outcome.COMPLETED] > 1000
    assert all(tally[each] for each in (Outcome.CANCELLED, Outcome.EXPIRED, Outcome.REJECTED, "resent: lost"))
