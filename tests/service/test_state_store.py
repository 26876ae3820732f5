import json
import math
from dataclasses import replace

import pytest

from controller.core.cost.latency import LatencyModel
from controller.core.replicas import ReplicaProfile
from controller.core.request import Task
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.service.state_store import StateStore
from tests.support.fake_backend import FULL, FakeBackend

LEARNED = ReplicaProfile(LatencyModel(0.04, 0.002, 0.0006, 0.03, math.inf), 17.5, 22.0)
# As release 0.1 writes it. Every later one must read it whole.
VERSION_1 = {
    "version": 1,
    "model": "fake-whisper",
    "kappa": {"transcribe": {"*": 3.0, "hi": 11.5}, "translate": {"*": 3.0}},
    "replicas": {
        "old:1": {
            "fixed_s": 0.04,
            "per_token_s": 0.002,
            "crowding_s": 0.0006,
            "stall_s": 0.03,
            "knee": None,
            "limit": 17.5,
            "ceiling": 2.4,
            "mean_tokens": 22.0,
        }
    },
}


def start(folder, model="fake-whisper", **capabilities):
    scheduler = Scheduler(Settings())
    state_store = StateStore(scheduler, ["old:1"], folder)
    state_store.recall(FakeBackend(capabilities=replace(FULL, **capabilities), model=model))
    return scheduler, state_store


async def learn_and_save(folder, **backend):
    scheduler, state_store = start(folder, **backend)
    scheduler.replicas[0].assume(LEARNED)
    scheduler.kappas.adopt({("hi", Task.TRANSCRIBE): 11.5})
    await state_store.save()
    return next(folder.glob("*.json"), None)


async def test_format_1_is_read_whole_even_from_a_new_address(tmp_path):
    path = await learn_and_save(tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    path.write_text(json.dumps(VERSION_1).replace("old:1", "older:2"))
    scheduler, _ = start(tmp_path)
    assert scheduler.replicas[0].profile == LEARNED
    assert scheduler.kappas.of("hi", Task.TRANSCRIBE) == 11.5


@pytest.mark.parametrize("other", [{"model": "../fake whisper"}, {"weights": "openai/whisper-base"}])
async def test_each_model_has_its_own_file(tmp_path, other):
    await learn_and_save(tmp_path)
    assert start(tmp_path, **other)[0].replicas[0].profile == ReplicaProfile()
    await learn_and_save(tmp_path, **other)
    assert len(list(tmp_path.iterdir())) == 2


async def test_what_a_full_engine_showed_outlasts_a_restart(tmp_path):
    profile = replace(LEARNED, model=replace(LEARNED.model, starts_one_a_step=True), fitted_up_to=14.5)
    scheduler, state_store = start(tmp_path)
    scheduler.replicas[0].assume(profile)
    await state_store.save()
    assert json.loads(next(tmp_path.iterdir()).read_text())["version"] == 2
    assert start(tmp_path)[0].replicas[0].profile == profile


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\x00",
        b"[]",
        json.dumps(VERSION_1)[:99].encode(),
        json.dumps(VERSION_1).replace("17.5", "NaN").encode(),
    ],
    ids=["empty", "binary", "a list", "cut short", "not a number"],
)
async def test_a_damaged_file_is_set_aside_with_a_warning(tmp_path, caplog, damage):
    path = await learn_and_save(tmp_path)
    path.write_bytes(damage)
    assert start(tmp_path)[0].replicas[0].profile == ReplicaProfile()
    assert path.with_suffix(".damaged").read_bytes() == damage
    assert "damaged" in caplog.text


async def test_a_newer_format_is_left_untouched(tmp_path, caplog):
    path = await learn_and_save(tmp_path)
    path.write_text('{"version": 3}')
    await learn_and_save(tmp_path)
    assert path.read_text() == '{"version": 3}'
    assert "newer format" in caplog.text


async def test_a_folder_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert await learn_and_save(tmp_path / "file/state") is None
    assert "cannot save" in caplog.text
