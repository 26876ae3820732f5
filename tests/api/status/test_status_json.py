import re
from pathlib import Path

import aiohttp
import pytest

from tests.support.observed import observed
from tests.support.sounds import tone, wav
from tests.support.whole_daemon import policy_of

PAGE = (Path(__file__).parents[3] / "docs/monitoring.md").read_text("utf-8")
HOPELESS = {"name": "instant", "within": "0.001ms", "match": {"min_audio": "3s"}}
EASY = {"name": "patient", "within": "1h"}


async def test_the_state_follows_the_daemon(tmp_path):
    async with observed(
        tmp_path, order="sjf", objectives=[EASY, HOPELESS], queue={"max_requests": 3}
    ) as seen:
        idle = await seen.status()
        await seen.upload(1)
        holding = await seen.status()
        async with seen.holding(4, 4, 4):
            assert await seen.upload(1) == 429
            missing = await seen.status()
        await seen.lose_the_backend()
        down = await seen.status()
        await seen.daemon.services.models.drain(0)
        draining = await seen.status()

    states = [each["state"] for each in (idle, holding, missing, down, draining)]
    assert states == ["idle", "holding", "missing", "down", "draining"]
    assert [each["holds"] for each in holding["objectives"]] == [True, None]
    patient, instant = missing["objectives"]
    assert (patient["attainment"], instant["late_open"], instant["holds"]) == (0.5, 3, False)
    assert "patient had 50% on time, and needs 95%" in missing["detail"]
    assert missing["queued_audio_s"] == pytest.approx(8)
    counts = {"open_requests": 3, "queued_requests": 2, "completed": 1, "refused": 1}
    assert missing["tenants"] == [{"name": "default", "weight": 1, **counts}]
    assert down["notices"] == ["Replica fake:1 is down: the fake backend is down"]


async def test_it_says_what_is_out_of_the_ordinary_and_stays_json(tmp_path, monkeypatch):
    async with observed(tmp_path, mode="observe", learning=False) as seen:
        dispatcher = seen.daemon.dispatcher
        policy = seen.daemon.services.policy
        policy.replace(policy_of(mode="observe", learning=False, audio={"decode_threads": 3}))
        policy.trouble = "policy.yaml:2: order: unknown value"
        monkeypatch.setattr(dispatcher.scheduler.demand, "overloaded_s", lambda now: 45.0)
        monkeypatch.setattr(dispatcher.scheduler.demand, "present_load", lambda now: 1.5)
        overloaded = await seen.status()
        dispatcher.fleet.retire(seen.backend.address)
        empty = await seen.status(history=600)

    assert (overloaded["state"], overloaded["mode"], overloaded["learning"]) == (
        "overloaded",
        "observe",
        False,
    )
    assert "For 45 s" in overloaded["detail"] and "150%" in overloaded["detail"]
    trouble, restart, frozen = overloaded["notices"]
    assert "order: unknown value" in trouble and "audio.decode_threads" in restart and "frozen" in frozen
    assert (empty["state"], empty["replicas"], empty["load"]) == ("down", [], None)
    assert overloaded["replicas"][0]["latency_model"]["knee"] is None  # it is infinite


async def test_the_history_fills_without_a_reader_and_every_key_is_documented(tmp_path, clock):
    async with observed(tmp_path) as seen:
        await seen.upload(1)
        clock.advance(1.1)  # the second has to end
        status = await seen.status(history=600)
        refusals = [
            await seen.http.get("/status", params={"history": bad}) for bad in ("", "-1", "nan", "1h")
        ]
        assert [(await each.json())["error"]["param"] for each in refusals] == ["history"] * 4
        assert "history" not in await seen.status()

    history = status["history"]
    assert sum(second["completed"] for second in history["seconds"]) == 1
    lists = [
        *(status[key] for key in ("objectives", "replicas", "tenants")),
        history["seconds"],
        history["regimes"],
    ]
    keys = {*status, *status["policy"], *(key for each in lists for key in each[0])}
    assert keys - set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", PAGE)))) == set()


async def test_one_refusal_among_accepted_jobs_is_listed_but_is_no_headline(tmp_path):
    async with observed(tmp_path, order="fcfs", objectives=[HOPELESS]) as seen:
        for due in ("1h", "soon"):
            form = aiohttp.FormData({"model": "whisper-1", "due": due})
            form.add_field("file", wav(tone(440, 1)), filename="clip.wav")
            await seen.http.post("/v1/audio/jobs", data=form)
        status = await seen.status()
    assert status["errors"] == [{"code": "invalid_value", "outcome": "invalid", "count": 1}]
    assert status["state"] == "idle"
