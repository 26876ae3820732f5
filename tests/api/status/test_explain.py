import asyncio
import json
import logging

import pytest
from typer.testing import CliRunner

from controller.backends.backend import BackendError
from controller.cli import app
from controller.telemetry import explain as explaining
from controller.telemetry.log import REQUEST_LOGGER
from tests.support.fake_backend import until
from tests.support.observed import KEY, observed
from tests.support.whole_daemon import upload

NAME, FILES_KEY = "[red]a[/b]", "the-key-of-the-files-01"
POLICY = {
    "order": "sjf",
    "in_flight": 2,
    "objectives": [
        {"name": NAME, "within": "2s", "match": {"min_audio": "8s"}},
        {"name": "easy", "within": "1h"},
    ],
    "access": {
        "tenants": [
            {"name": "app", "keys": [KEY], "may": ["transcribe", "monitor"]},
            {"name": "files", "keys": [FILES_KEY]},
        ]
    },
}


async def explain(seen, *arguments, key=KEY):
    arguments = ["explain", *arguments, "--url", seen.daemon.url]
    environment = {"SHORTCUE_API_KEY": key, "COLUMNS": "200"}
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, env=environment)


async def test_it_tells_what_a_late_request_waited_for(tmp_path, clock, caplog):
    caplog.set_level(logging.INFO, "controller")
    async with observed(tmp_path, **POLICY) as seen:
        scheduler, uploads = seen.daemon.dispatcher.scheduler, []
        seen.backend.gate.clear()
        files = {"Authorization": f"Bearer {FILES_KEY}"}
        for audio_s, headers in ((5, files), (6, files), (9, {"X-Request-Id": "a/b+c"}), (1, {})):
            uploads.append(asyncio.create_task(upload(seen.http, audio_s, headers)))
            await until(lambda: seen.backend.in_flight + len(scheduler.queue) == len(uploads))
        clock.advance(4)
        (waiting,) = json.loads((await explain(seen, "a/b+c", "--json")).stdout)["requests"]
        seen.backend.gate.set()
        await asyncio.gather(*uploads)
        shown, raw = await explain(seen, "a/b+c"), await explain(seen, "a/b+c", "--json")
        unknown, forbidden = await explain(seen, "other"), await explain(seen, "a/b+c", key=FILES_KEY)

    assert (waiting["outcome"], waiting["missed"], waiting["replicas"]) == (None, [NAME], [])
    assert "None of it reached a replica." in waiting["summary"]
    (ended,) = json.loads(raw.stdout)["requests"]
    late, easy = ended["objectives"]
    assert late["late_s"] == pytest.approx(ended["latency_ms"] / 1000 - 2, abs=0.001)
    assert (late["missed"], easy["missed"]) == (True, False)
    assert {each["tenant"] for each in ended["beside"]} >= {"app"}
    lines = [" ".join(line.split()) for line in shown.stdout.splitlines()]
    assert {"files default 2 0 2 11 s", "app default 1 1 1 1.00 s"} <= set(lines)
    for words in (f"It missed {NAME}, which allows 2.0 s, by", "longest stage was queueing", "ran on fake:1"):
        assert words in shown.stdout
    assert "seconds." not in raw.stdout  # the fake backend's text
    assert (unknown.exit_code, forbidden.exit_code) == (1, 1)
    assert "does not remember a request 'other'" in unknown.stderr and "`monitor`" in forbidden.stderr
    logged = (json.loads(each.message) for each in caplog.records if each.name == REQUEST_LOGGER)
    assert [(it["replicas"], it["missed"]) for it in logged if it["id"] == "a/b+c"] == [(["fake:1"], [NAME])]


async def test_a_miss_outlasts_other_requests_and_admits_what_was_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(explaining, "REQUESTS_KEPT", 2)
    monkeypatch.setattr(explaining, "WINDOWS_KEPT", 2)
    objectives = [{"name": "instant", "within": "0.001ms", "match": {"min_audio": "2s"}}]
    async with observed(tmp_path, order="fcfs", objectives=objectives) as seen:
        for audio_s, name in ((3, "late"), (1, "old"), (1, "again"), (1.5, "again")):
            await upload(seen.http, audio_s, {"X-Request-Id": name})
        replies = [await seen.http.get("/explain", params={"id": it}) for it in ("late", "again", "old", "")]
        assert [each.status for each in replies] == [200, 200, 404, 400]
        (late,), again = [(await each.json())["requests"] for each in replies[:2]]
    assert (late["ahead"], late["beside"]) == (None, None) and "too old" in late["summary"][-1]
    assert [each["audio_s"] for each in again] == [1.5, 1]


async def test_a_backends_error_is_not_repeated_since_it_may_quote_the_prompt(tmp_path, monkeypatch):
    async def fail(_query):
        raise BackendError("Cannot encode the prompt 'Dr Jones'.")

    async with observed(tmp_path) as seen:
        monkeypatch.setattr(seen.backend, "transcribe", fail)
        await upload(seen.http, 1, {"X-Request-Id": "mine"})
        told = await (await seen.http.get("/explain?id=mine")).text()
    assert "backend_failed" in told and "Jones" not in told
