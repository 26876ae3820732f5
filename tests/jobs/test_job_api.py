"""The routes, the bounds and the store, through the whole daemon."""

import asyncio
import errno
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from controller.jobs.service import FolderError
from tests.support.fake_backend import STOCK, FakeBackend, until
from tests.support.jobs import JOBS, audio_files, job_daemon, stored_bytes
from tests.support.raw_http import connected, upload
from tests.support.served import TRANSCRIPTIONS
from tests.support.sounds import say, script, silence, spelling, wav
from tests.support.tone_model import tone_model

CLIP = wav(say(4))
TENANTS = {"tenants": [{"name": "a", "keys": "key-a"}, {"name": "b", "keys": "key-b"}]}


def refusal(answer):
    return answer[0], answer[1]["error"]["code"]


@pytest.mark.parametrize("channels", ["mix", "split"])
async def test_each_format_of_the_result_is_what_an_upload_gets(tmp_path, channels):
    audio = wav([say(20), say(20, 40)] if channels == "split" else say(20))
    formats = [{"response_format": name} for name in ("srt", "vtt", "verbose_json", "text", "json")]
    formats.append({"response_format": "verbose_json", "timestamp_granularities[]": "word"})
    async with job_daemon(tmp_path) as client:
        job = await client.until(await client.submit(audio, channels=channels))
        sent = len(client.backend.queries)
        results = [await client.get(f"{job['id']}/result", **each) for each in formats]
        assert await client.get(f"{job['id']}/result") == results[4]
        assert len(client.backend.queries) == sent
        for each, result in zip(formats, results, strict=True):
            assert await client.post(audio, route=TRANSCRIPTIONS, channels=channels, **each) == (200, result)
    assert (job["status"], job["progress"], job["duration"], job["late"]) == ("completed", 1, 10, False)
    assert job["due_at"] - job["created_at"] == pytest.approx(24 * 3600, abs=60)


async def test_the_result_has_the_languages_and_logprobs_that_the_job_asked_for(tmp_path):
    fields = {"languages": "de,fr", "include[]": "logprobs"}
    async with job_daemon(tmp_path) as client:
        job = await client.until(await client.submit(CLIP, **fields))
        result = await client.get(f"{job['id']}/result")
        assert await client.post(CLIP, route=TRANSCRIPTIONS, **fields) == (200, result)
    assert (result["languages"], len(result["logprobs"])) == ([{"code": "de"}], 4)


async def test_the_fields_reach_the_model_and_bad_ones_store_nothing(tmp_path):
    mistakes = [
        {"due": "6"},
        {"due": "2030-01-01T06:00"},
        {"due": "9999-01-01T06:00Z"},
        {"task": "sing"},
        {"stream": "true"},
        {"language": "Klingon"},
        {"model": "other"},
        {"callback_url": "http://127.0.0.1/"},
    ]
    async with job_daemon(tmp_path) as client:
        for fields in mistakes:
            status, body = await client.post(CLIP, **fields)
            assert (status in (400, 404), [body["error"]["param"]]) == (True, list(fields))
        for query in ({"limit": "0"}, {"after": "x"}, {"status": "done"}, {"id": "x"}):
            assert [(await client.call("GET", JOBS, params=query))[1]["error"]["param"]] == list(query)
        assert ((await client.get())["data"], audio_files(tmp_path)) == ([], [])

        fields = {"task": "translate", "language": "de", "prompt": "Ünal", "response_format": "text"}
        due = time.strftime("%Y-%m-%dT06:00+01:00", time.gmtime())
        job = await client.until(await client.submit(CLIP, due=due, **fields))
        assert await client.get(f"{job['id']}/result") == f"{script(4)}\n"
    [query] = client.backend.queries
    assert (query.task, query.language, query.prompt) == ("translate", "de", "Ünal")
    assert job["due_at"] % 86_400 == 5 * 3600


@pytest.mark.parametrize("content", [b"", wav(silence(3))], ids=["empty", "too long"])
async def test_bad_audio_fails_it_with_the_error_of_an_upload(tmp_path, content):
    async with job_daemon(tmp_path, audio={"max_duration": "2s"}) as client:
        job = await client.get(await client.submit(content))
        assert job["error"] == (await client.post(content, route=TRANSCRIPTIONS))[1]["error"]
        assert refusal(await client.call("GET", f"{JOBS}/{job['id']}/result")) == (409, "job_not_completed")
    assert (job["status"], job["error"]["param"], audio_files(tmp_path)) == ("failed", "file", [])


async def test_words_are_refused_where_the_model_gave_none(tmp_path):
    async with job_daemon(tmp_path, FakeBackend(tone_model(), STOCK)) as client:
        job_id = await client.submit(CLIP, language="en")
        assert await client.text(job_id) == script(4)
        query = {"response_format": "verbose_json", "timestamp_granularities": "word"}
        answer = await client.call("GET", f"{JOBS}/{job_id}/result", params=query)
    assert refusal(answer) == (400, "unsupported_value")


async def test_a_tenant_sees_only_its_own_and_lists_them_in_pages(tmp_path):
    async with job_daemon(tmp_path, access=TENANTS) as client:
        a, b = client.of("key-a"), client.of("key-b")
        ids = [await a.submit(CLIP, {"Idempotency-Key": str(number)}) for number in range(3)]
        theirs = await b.submit(CLIP, {"Idempotency-Key": "0"})
        await a.until(ids[0])
        for method, path in (("GET", ""), ("GET", "/result"), ("DELETE", "")):
            assert refusal(await b.call(method, f"{JOBS}/{ids[0]}{path}")) == (404, "job_not_found")
        for query in ({}, {"id": [*ids, theirs]}, {"idempotency_key": "0"}):
            assert [job["id"] for job in (await b.get(**query))["data"]] == [theirs]
        assert (await client.call("GET", JOBS))[0] == 401
        first = await a.get(limit=2)
        second = await a.get(limit=2, after=first["last_id"])
        assert (await a.get(status="failed"))["data"] == []
    assert [job["id"] for job in first["data"] + second["data"]] == ids[::-1]
    assert (first["has_more"], second["has_more"]) == (True, False)


async def test_names_that_the_policy_does_not_list_share_no_jobs(tmp_path):
    async with job_daemon(tmp_path, access={"tenant_header": "X-User", "tenants": [{"name": "a"}]}) as client:
        await client.submit(CLIP, {"X-User": "a"})
        job_id, stranger = await client.submit(CLIP), {"X-User": "b"}
        assert refusal(await client.post(CLIP, stranger)) == (403, "permission_denied")
        for path in (JOBS, f"{JOBS}/{job_id}/result", "/v1/audio/callback_secret"):
            assert refusal(await client.call("GET", path, stranger)) == (403, "permission_denied")


async def test_a_key_makes_one_job_even_at_once_or_when_the_store_is_full(tmp_path):
    key = {"Idempotency-Key": "call-7"}
    async with job_daemon(tmp_path, jobs={"max_jobs": 3}) as client:
        [job_id] = set(await asyncio.gather(*(client.submit(CLIP, key) for _ in range(3))))
        await client.until([await client.submit(CLIP) for _ in range(2)][-1])
        assert await client.submit(CLIP, key, due="1h") == job_id
        for content, fields in ((wav(say(4, 1)), {}), (CLIP, {"language": "de"})):
            assert refusal(await client.post(content, key, **fields)) == (422, "idempotency_key_reused")
    assert len(client.backend.queries) == 3


async def test_audio_goes_at_the_end_and_text_on_delete_or_after_keep(tmp_path):
    word = spelling(2).encode()
    async with job_daemon(tmp_path) as client:
        job_id = await client.submit(CLIP)
        await client.until(job_id)
        assert (word in stored_bytes(tmp_path), audio_files(tmp_path)) == (True, [])
        assert (await client.call("DELETE", f"{JOBS}/{job_id}"))[1]["deleted"]
        assert word not in stored_bytes(tmp_path)

        async def only_the_first_window(query):
            await asyncio.sleep(0 if len(client.backend.queries) == 2 else 600)
            return tone_model()(query)

        client.backend.respond = only_the_first_window
        job_id = await client.submit(wav(say(20)), prompt="Dr Zhivago", language="en")
        await client.until(job_id, lambda job: job["progress"])
        assert audio_files(tmp_path) == [job_id]
        assert {path.stat().st_mode & 0o77 for path in tmp_path.glob("jobs/**/*")} == {0}
        _, job = await client.call("DELETE", f"{JOBS}/{job_id}")
        assert (job["status"], job["deleted"], audio_files(tmp_path)) == ("cancelled", False, [])
        assert word not in stored_bytes(tmp_path) and b"Zhivago" not in stored_bytes(tmp_path)
        await until(lambda: not client.backend.in_flight)

    async with job_daemon(tmp_path, jobs={"keep": "50ms"}) as client:
        await client.submit(CLIP)
        await until(lambda: client.backend.queries and client.daemon.jobs.total == (0, 0, 0))
        assert word not in stored_bytes(tmp_path)


@pytest.mark.parametrize(
    ("bound", "code"), [({"max_jobs": 4}, "too_many_jobs"), ({"max_size": "280kB"}, "job_store_full")]
)
async def test_a_flood_stops_at_the_bound_and_leaves_another_tenant_its_share(tmp_path, bound, code):
    async with job_daemon(tmp_path, access=TENANTS, jobs=bound) as client:
        client.backend.gate.clear()
        a, b = client.of("key-a"), client.of("key-b")
        ids = [await a.submit(CLIP) for _ in range(3)]
        assert refusal(await a.post(CLIP)) == (429, code)
        assert sorted(audio_files(tmp_path)) == ids
        await b.submit(CLIP)
    async with job_daemon(tmp_path, client.backend, access=TENANTS, jobs=bound) as client:
        a = client.of("key-a")
        assert refusal(await a.post(CLIP)) == (429, code)
        for _ in ("cancel", "erase"):
            await a.call("DELETE", f"{JOBS}/{ids[0]}")
        await a.submit(CLIP)


async def test_a_job_pays_the_quota_of_audio(tmp_path):
    access = {"tenants": [{"name": "default", "audio_per_minute": "1s"}]}
    async with job_daemon(tmp_path, access=access) as client:
        job_id = await client.submit(CLIP)
        assert refusal(await client.post(CLIP)) == (429, "quota_exceeded")
        assert await client.text(job_id) == script(4)


async def test_a_full_disk_or_a_broken_upload_leaves_nothing(tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "")

    full = SimpleNamespace(total=2**40, free=2**20)
    faults = {
        "shutil.disk_usage": lambda _: full,
        "controller.audio.recording._write": fill,
        "os.fsync": fill,
    }
    async with job_daemon(tmp_path) as client:
        for name, fault in faults.items():
            with monkeypatch.context() as patch:
                patch.setattr(name, fault)
                status, body = await client.post(CLIP)
            assert (status, "no disk space" in body["error"]["message"]) == (503, True)
        half = upload(CLIP).replace(TRANSCRIPTIONS.encode(), JOBS.encode())[:-1000]
        async with connected(int(client.daemon.url.rpartition(":")[2]), half):
            await until(lambda: audio_files(tmp_path))
        await until(lambda: not audio_files(tmp_path) and not client.daemon.services.intake.jobs.used)
        assert ((await client.get())["data"], client.daemon.services.intake.job_bytes.used) == ([], 0)


async def test_a_job_waits_while_the_database_cannot_grow_and_loses_nothing(tmp_path):
    async with job_daemon(tmp_path) as client:
        store, backend = client.daemon.jobs.store, client.backend
        backend.gate.clear()
        job_id = await client.submit(wav(say(60)), language="en")
        store.thread.submit(store._db.execute, "PRAGMA max_page_count = 1")
        assert refusal(await client.post(CLIP, prompt="x" * 30_000)) == (503, "disk_full")
        backend.gate.set()
        await until(lambda: sum(query.audio_s for query in backend.queries) > 31, timeout_s=60)
        assert audio_files(tmp_path) == [job_id]
        store.thread.submit(store._db.execute, "PRAGMA max_page_count = 1000")
        assert await client.text(job_id) == script(60)


async def test_a_store_of_format_1_is_read_whole(tmp_path):
    """Never regenerate the file: the format includes the fields of the dataclasses that it holds."""
    (tmp_path / "audio").mkdir()
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as db:
        db.executescript((Path(__file__).parents[1] / "released/jobs.sql").read_text("utf-8"))
        [(completed,), (running,)] = db.execute("SELECT id FROM jobs ORDER BY id")
    (tmp_path / "audio" / running).write_bytes(wav(say(12)))
    async with job_daemon(tmp_path, jobs={"folder": str(tmp_path), "keep": "36500d"}) as client:
        assert await client.get(f"{completed}/result") == f"1\n00:00:00,000 --> 00:00:00,800\n{script(2)}\n\n"
        assert await client.text(running) == script(12)
    [query] = client.backend.queries
    assert (query.task, query.language, query.prompt) == ("translate", "de", "Ünal")


async def test_a_second_daemon_serves_all_but_jobs_unless_its_policy_names_the_store(tmp_path):
    async with job_daemon(tmp_path) as first:
        job_id = await first.submit(CLIP)
        with pytest.raises(FolderError, match="Another daemon owns"):
            async with job_daemon(tmp_path, jobs={"folder": str(tmp_path / "jobs")}):
                pass
        async with job_daemon(tmp_path) as second:
            status, body = await second.post(CLIP)
            assert (status, "Another daemon owns" in body["error"]["message"]) == (503, True)
            assert (await second.post(CLIP, route=TRANSCRIPTIONS))[0] == 200
            await first.until(job_id)
            await first.daemon.jobs.store._close()
            assert await second.text(job_id) == script(4)


async def test_a_daemon_starts_without_a_store_if_it_can_or_may_have_none(tmp_path):
    (tmp_path / "file").touch()
    async with job_daemon(tmp_path / "file") as client:
        assert refusal(await client.post(CLIP)) == (503, "job_store_unavailable")
        assert "Jobs are refused" in (await client.call("GET", "/status"))[1]["notices"][0]
    async with job_daemon(tmp_path, takes_jobs=False) as client:
        assert refusal(await client.post(CLIP)) == (404, "jobs_disabled")
    assert not (tmp_path / "jobs").exists()


@pytest.mark.parametrize("cause", ["format 99", "not a database"])
async def test_a_newer_or_damaged_store_is_refused_and_left_alone(tmp_path, cause):
    path = tmp_path / "jobs.sqlite"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    if cause == "not a database":
        shutil.copy(__file__, path)
    before = path.read_bytes()
    with pytest.raises(FolderError, match=cause):
        async with job_daemon(tmp_path, jobs={"folder": str(tmp_path)}):
            pass
    assert path.read_bytes() == before


async def test_explain_sends_a_jobs_owner_to_its_record(tmp_path):
    async with job_daemon(tmp_path) as client:
        await client.text(job_id := await client.submit(CLIP))
        status, body = await client.call("GET", f"/explain?id={job_id}")
        assert (status, "shortcue jobs show" in body["error"]["message"]) == (404, True)
