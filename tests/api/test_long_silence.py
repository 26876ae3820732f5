"""The official SDK says how long it will wait, and a recording's length does not say how long it takes."""

import numpy as np

from controller.core.cost.latency import LatencyModel
from controller.core.replicas import ReplicaProfile
from tests.support.fake_backend import FakeBackend
from tests.support.served import served
from tests.support.sounds import say, script, silence, wav
from tests.support.tone_model import tone_model


async def test_a_mostly_silent_recording_is_served_by_a_backend_too_slow_for_as_much_speech(monkeypatch):
    recording = wav(np.concatenate([say(3), silence(300), say(3, 3)]))
    async with served(FakeBackend(tone_model()), settings={"in_flight": 1, "learning": False}) as app:
        [replica] = app.dispatcher.scheduler.replicas
        replica.assume(ReplicaProfile(LatencyModel(fixed_s=200.0, knee=1), limit=1))  # the SDK waits 600 s
        monkeypatch.setattr(type(replica), "fitted", True)
        app.dispatcher.scheduler.update_service_rate()
        assert (await app.transcribe(recording, language="en")).text == script(6)
