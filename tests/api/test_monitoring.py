"""The whole daemon in this process, with its real planner process and a fake backend."""

import asyncio
import os
import signal
from functools import partial

import pytest

from tests.support.fake_backend import FakeBackend, until
from tests.support.whole_daemon import upload, whole_daemon


@pytest.fixture
def backend():
    return FakeBackend()


@pytest.fixture
def start(backend, tmp_path):
    return partial(whole_daemon, [backend], tmp_path)


async def status(http):
    return await (await http.get("/status")).json()


async def hold_a_burst(daemon, http, backend):
    backend.gate.clear()
    uploads = [asyncio.create_task(upload(http, audio_s)) for audio_s in [29] * 12 + [2] * 4]
    await until(lambda: len(daemon.dispatcher.scheduler.queue) == 15)
    return uploads


async def test_a_burst_changes_the_order_and_status_says_why(start, backend, caplog):
    caplog.set_level("INFO", "controller")
    async with start(starting_kappa={"en": 9}, candidates="fcfs, sjf") as (daemon, http):
        before = await status(http)
        uploads = await hold_a_burst(daemon, http, backend)
        await until(daemon.hosting.hosted[""].control_task.loop.switches.total, timeout_s=120)
        during = await status(http)
        backend.gate.set()
        assert set(await asyncio.gather(*uploads)) == {200}
        after = await status(http)

    assert (before["order"], before["kappa"]) == ("fcfs", {"en": 9})
    assert (during["in_flight"], during["in_flight_limit"], during["queued_requests"]) == (1, 1, 15)
    switch = next(decision for decision in during["decisions"] if decision["to"] != decision["from"])
    assert switch["to"] == during["order"] != "fcfs"
    assert switch["reason"] in caplog.text
    assert (after["in_flight"], after["queued_requests"]) == (0, 0)
    assert after["kappa"]["en"] == pytest.approx(3, abs=0.2)


async def test_killing_the_planner_loses_no_request_and_it_comes_back(start, backend):
    async with start(candidates="fcfs, sjf") as (daemon, http):
        killed = daemon.hosting.hosted[""].control_task.planner._worker.pid
        os.kill(killed, signal.SIGSTOP)  # so that it dies with a snapshot in hand
        uploads = await hold_a_burst(daemon, http, backend)
        await asyncio.sleep(0.3)
        os.kill(killed, signal.SIGKILL)
        await until(daemon.hosting.hosted[""].control_task.loop.switches.total, timeout_s=120)
        backend.gate.set()
        assert set(await asyncio.gather(*uploads)) == {200}
        assert daemon.hosting.hosted[""].control_task.planner._worker.pid != killed


async def test_it_is_alive_but_not_ready_until_a_backend_is_up(start, backend):
    backend.up = False
    async with start() as (daemon, http):
        unready = await http.get("/readyz")
        assert ((await http.get("/healthz")).status, unready.status, await upload(http, 1)) == (200, 503, 503)
        assert "the fake backend is down" in await unready.text()
        backend.up = True
        await until(lambda: daemon.dispatcher.ready)
        assert ((await http.get("/readyz")).status, await upload(http, 1)) == (200, 200)
        await daemon.services.models.drain(0)
        assert (await http.get("/readyz")).status == 503


async def test_what_was_learned_survives_a_restart(start):
    async with start(starting_kappa={"en": 9}) as (_, http):
        await upload(http, 20)
        learned = (await status(http))["kappa"]
    async with start(starting_kappa={"en": 9}) as (_, http):
        assert (await status(http))["kappa"] == learned != {"en": 9}
