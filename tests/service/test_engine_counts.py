import asyncio
from unittest.mock import Mock

import pytest

from controller.backends.backend import EngineCounts
from controller.core.replicas import ReplicaProfile
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.service.events import Events
from controller.service.fleet import Fleet
from tests.support.fake_backend import FakeBackend
from tests.support.virtual import virtually


@pytest.mark.parametrize(
    ("counts", "passed"), [(EngineCounts(None, 5, 0), [(5, 0)] * 2), (EngineCounts(served=9), [])]
)
@virtually
async def test_each_probe_passes_on_the_windows_that_run_and_wait_if_the_engine_tells(
    counts, passed, monkeypatch
):
    scheduler, backend = Scheduler(Settings(), [ReplicaProfile()]), FakeBackend()
    backend.engine_counts = counts
    monkeypatch.setattr(type(scheduler.replicas[0]), "count_windows", count_windows := Mock())
    fleet = Fleet(scheduler, [backend], Events(), lambda: None)
    await fleet.start()
    await asyncio.sleep(7)
    await fleet.close()
    assert [call.args[:2] for call in count_windows.call_args_list] == passed
