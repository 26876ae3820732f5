import pickle
import time

import pytest

from controller.capacity.needed import Sizing
from controller.telemetry.sizer import Sizer
from controller.worker import AsyncWorker
from tests.support.fake_backend import until
from tests.support.observed import observed
from tests.support.prometheus import samples
from tests.support.whole_daemon import policy_of


async def test_the_daemon_has_its_traffic_replayed_and_outlasts_a_failure(tmp_path, monkeypatch, caplog):
    answers, asked = (
        [ChildProcessError("it died"), Sizing(None, window_s=2.0, token_s=0.0, utilisation=0.9)],
        [],
    )

    async def call(_worker, _size, question, timeout_s):
        asked.append(pickle.loads(pickle.dumps(question)))
        if isinstance(answer := answers.pop(), OSError):
            raise answer
        return answer

    monkeypatch.setattr(AsyncWorker, "call", call)
    monkeypatch.setattr("controller.capacity.needed._LEAST_LOAD", 0.0)
    objectives = [{"name": "files", "within": "6h", "match": {"min_audio": "2s"}}]
    async with observed(tmp_path, order="fcfs", objectives=objectives, max_wait="1h") as seen:
        services = seen.daemon.services
        sizer, scheduler = Sizer(seen.daemon.dispatcher, seen.daemon.jobs), seen.daemon.dispatcher.scheduler
        assert samples(await (await seen.http.get("/metrics")).text())["replicas_needed",] == 0.001
        for audio_s in (3, *[0.5] * 50):
            await sizer.refresh()
            await seen.upload(audio_s)
        await until(lambda: not seen.daemon.dispatcher.handles)
        await sizer.refresh()
        services.policy.replace(policy_of(order="sjf"))
        await sizer.refresh()

    assert [(len(each.traffic.requests), len(each.traffic.windows)) for each in asked] == [(50, 51)] * 2
    now = time.monotonic()
    windows_per_s = scheduler.demand.foreground.rate(now, 20).windows_per_s
    assert 0 < sizer.replicas_needed(now) == pytest.approx(2 * windows_per_s / 0.9, abs=0.001)
    assert "its last result stands: it died" in caplog.text
