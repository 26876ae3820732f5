import asyncio
import json
import logging
from contextlib import asynccontextmanager

import numpy as np

from controller.backends.backend import WindowQuery
from controller.capacity.replay import report
from controller.core.orders import OrderName
from controller.core.request import Attributes
from controller.core.settings import Settings
from controller.simulation.engines import SlotsModel
from controller.telemetry.shadow import LEAST_WINDOWS, Shadow
from controller.traces.format import Traffic
from tests.support.fake_backend import FakeBackend
from tests.support.frontend import admitted
from tests.support.served import served
from tests.support.traced import Recording, poisson


@asynccontextmanager
async def observing():
    async with served(FakeBackend(), settings={"observing": True}, mode="observe") as server:
        yield server, Shadow(server.dispatcher)


async def send(dispatcher, count):
    async def one():
        async with admitted(dispatcher, Attributes(language="en"), 1.0) as handle:
            await handle.submit(WindowQuery(np.zeros(16_000, np.float32), language="en"))

    await asyncio.gather(*(one() for _ in range(count)))


def test_it_shows_the_policy_saving_the_short_requests_of_a_burst():
    settings = Settings(observing=True, pinned_order=OrderName.SJF)
    run = Recording(SlotsModel(2, 0.1, 0.01), poisson((10, 3), (8, 12), (10, 3)))
    found = report(Traffic.of(run.records, run.windows), settings, 1)
    commands = [
        next(o for o in side.objectives if o.objective.name == "commands")
        for side in (found.observed, found.predicted)
    ]
    assert [each.holds for each in commands] == [False, True]
    assert found.predicted.p50_s < 0.8 * found.observed.p50_s
    assert found.engine.startswith("2 at a time") and found.doubt is None


def test_delay_that_the_engine_does_not_explain_is_not_credited_to_the_policy():
    settings = Settings(observing=True, pinned_order=OrderName.SJF)
    run = Recording(SlotsModel(2, 0.1, 0.01), poisson((20, 3)))
    delayed = [record._replace(latency_s=record.latency_s + 5) for record in run.records]
    assert "too hopeful" in report(Traffic.of(delayed, run.windows), settings, 1).doubt


async def test_it_reports_once_it_has_seen_enough_and_only_while_observing(caplog):
    caplog.set_level(logging.INFO)
    async with observing() as (server, part):
        await send(server.dispatcher, LEAST_WINDOWS - 1)
        assert not await part.refresh()
        assert part.as_json()["report"] is None and "once 50 windows" in part.as_json()["trouble"]
        await send(server.dispatcher, 1)
        assert await part.refresh()
        shown = json.loads(json.dumps(part.as_json(), allow_nan=False))
        assert shown["report"]["requests"] == 50 and "once 50" not in str(shown["trouble"])
        assert shown["report"]["predicted"]["objectives"][0]["requests"] == 50
        assert "With the policy enforced, they would have had P50" in caplog.text
        server.dispatcher.reconfigure(Settings())
        assert part.as_json() is None


async def test_a_report_that_fails_says_so(monkeypatch):
    monkeypatch.setattr("controller.worker._PROGRAM", "raise SystemExit(3)")
    async with observing() as (server, part):
        await send(server.dispatcher, LEAST_WINDOWS)
        await part.refresh()
        assert "ended with status 3" in part.as_json()["trouble"]
