"""A daemon's process under load, while real Triton servers and its own policy change beneath it."""

import asyncio
import signal

import pytest

from controller.simulation.engines import SlotsModel
from tests.support.fake_backend import until
from tests.support.fleet import daemon_before, fleet, load_direct, load_through, seconds_until

pytestmark = pytest.mark.triton

ENGINE = SlotsModel(slots=2, fixed_s=0.1, per_token_s=0.002)


def is_busy(entry):
    return entry["up"] and entry["in_flight"] > 0


async def more_from(*tallies, count=5):
    targets = [len(tally.completed) + count for tally in tallies]
    await until(lambda: all(len(t.completed) >= n for t, n in zip(tallies, targets, strict=True)), 60)


async def test_no_request_is_lost_when_a_replica_is_killed_restarted_or_frozen():
    async with (
        fleet(ENGINE, ENGINE) as (steady, shaky),
        daemon_before([steady, shaky]) as daemon,
        load_through(daemon, clients=10) as tally,
    ):
        await seconds_until(daemon, shaky, is_busy)
        await shaky.kill()
        await more_from(tally)
        await shaky.start()
        await seconds_until(daemon, shaky, is_busy)
        shaky.signal(signal.SIGSTOP)
        await seconds_until(daemon, shaky, lambda entry: not entry["up"] and not entry["in_flight"])
        shaky.signal(signal.SIGCONT)
        await seconds_until(daemon, shaky, is_busy)
    assert tally.errors == []


async def test_one_daemon_takes_over_from_another_on_a_triton_that_has_other_clients():
    async with fleet(ENGINE) as [triton], load_direct(triton, clients=1) as bypassing:
        async with daemon_before([triton]) as old, daemon_before([triton]) as new:
            async with load_through(old, clients=6) as first, load_through(new, clients=6) as second:
                (new.folder / "policy.yaml").write_text("version: 1\norder: fcfs\nin_flight: 1\n")
                new.process.send_signal(signal.SIGHUP)
                await until(lambda: "changed: order, in_flight" in new.log, 60)
                new.process.send_signal(signal.SIGHUP)
                await until(lambda: "nothing has changed" in new.log, 60)
                await more_from(first, second, bypassing)
            status = await asyncio.to_thread(new.status)
            assert (status["order"], status["adaptive"], status["in_flight_limit"]) == ("fcfs", False, 1)
        assert old.process.returncode == new.process.returncode == 0
    assert first.errors == second.errors == bypassing.errors == []
