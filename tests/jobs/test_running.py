"""How jobs share the engine, go on after a stop or a fault, and say when they will end."""

import asyncio
import time
from dataclasses import replace

import pytest
from opentelemetry.trace import NoOpTracer

from controller.backends.backend import BackendError
from controller.core.cost.latency import ServiceRate
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.jobs.forecast import Forecast, Share, survey
from controller.jobs.job import Job
from controller.jobs.store import Line, Stretch
from controller.telemetry.spans import Spans
from tests.support.fake_backend import FULL, FakeBackend, until
from tests.support.jobs import audio_files, job_daemon
from tests.support.prometheus import samples
from tests.support.served import TRANSCRIPTIONS
from tests.support.sounds import listen, say, script, spelling, wav
from tests.support.tone_model import tone_model

LONG = wav(say(40))


def first_words(backend):
    return [heard[0][0] for query in backend.queries if (heard := listen(query.samples))]


def audio_s(queries):
    return sum(query.audio_s for query in queries)


async def stop_midway(folder):
    """Windows 1 and 3 are answered, and the others never. Returns the job's id, and those two."""

    async def respond(query):
        if any(query is each for each in backend.queries[0:3:2]):
            return tone_model(language="de")(query)
        return await asyncio.Future()

    backend = FakeBackend(respond)
    async with job_daemon(folder, backend, in_flight=3) as client:
        job_id = await client.submit(LONG)
        await until(lambda: len(backend.queries) == 5)
        job = await client.until(job_id, lambda job: job["progress"] > 0.25)
    assert job["status"] == "running"
    return job_id, backend.queries[0:3:2]


@pytest.mark.parametrize("window", ["4s", "7s"])
async def test_a_restart_sends_only_what_was_not_finished_even_if_the_cuts_have_moved(tmp_path, window):
    job_id, finished = await stop_midway(tmp_path)
    # As a crash leaves them: one not yet moved into place, and one whose row was never written.
    (tmp_path / "jobs/audio" / job_id).rename(tmp_path / "jobs/unsettled" / job_id)
    (tmp_path / "jobs/unsettled/job_0").write_bytes(LONG[:1000])
    async with job_daemon(tmp_path, audio={"window": window}) as client:
        assert await client.text(job_id) == script(40)
        assert (await client.get(f"{job_id}/result", response_format="verbose_json"))["language"] == "german"
    assert audio_s(client.backend.queries) == pytest.approx(20 - audio_s(finished), abs=0.2)
    assert ({query.language for query in client.backend.queries}, audio_files(tmp_path)) == ({"de"}, [])


async def test_other_weights_begin_it_afresh(tmp_path):
    job_id, _ = await stop_midway(tmp_path)
    async with job_daemon(tmp_path, FakeBackend(tone_model(), replace(FULL, weights="other"))) as client:
        assert await client.text(job_id) == script(40)
    assert audio_s(client.backend.queries) == pytest.approx(20, abs=0.2)


async def test_a_drain_saves_what_is_in_flight_and_waits_for_no_more(tmp_path):
    async with job_daemon(tmp_path) as first:
        first.backend.gate.clear()
        job_id = await first.submit(LONG, language="en")
        await until(lambda: first.backend.in_flight)
        draining = asyncio.create_task(first.daemon.services.models.drain(60))
        assert (await first.post(LONG))[0] == 503
        first.backend.gate.set()
        await draining
    async with job_daemon(tmp_path) as second:
        assert await second.text(job_id) == script(40)
    assert second.backend.queries
    assert audio_s(first.backend.queries + second.backend.queries) == pytest.approx(20, abs=0.2)


async def test_it_waits_out_a_backend_that_is_down_or_fails_everything(tmp_path):
    def fail(_):
        raise BackendError("out of memory")

    backend = FakeBackend(fail)
    backend.up = False
    async with job_daemon(tmp_path, backend, max_wait="10ms") as client:
        job = await client.get(await client.submit(wav(say(4))))
        assert (job["status"], job["expected_at"]) == ("queued", None)
        backend.up = True
        await client.daemon.dispatcher.fleet.endpoints[0].probe()
        await until(lambda: len(backend.queries) > 10, timeout_s=60)
        backend.respond = tone_model()
        assert await client.text(job["id"]) == script(4)


async def test_audio_that_a_sound_backend_cannot_take_fails_only_its_job_and_leaves_no_span_open(tmp_path):
    def respond(query):
        if len(listen(query.samples)) == 5:
            raise BackendError("bad tensor")
        return tone_model()(query)

    async with job_daemon(tmp_path, FakeBackend(respond)) as client:
        spans = Spans(NoOpTracer())
        spans.follow(client.daemon.services.models)
        bad, good = [await client.submit(wav(say(words))) for words in (5, 4)]
        assert await client.text(good) == script(4)
        error = (await client.until(bad))["error"]
        assert (error["code"], error["message"]) == ("backend_failed", "bad tensor")
    assert not spans._open


async def test_the_earliest_due_goes_first_and_overtakes_one_that_is_running(tmp_path):
    async with job_daemon(tmp_path) as client:
        client.backend.gate.clear()
        ids = [await client.submit(wav(say(100)), due="9h", language="en")]
        await until(lambda: client.backend.in_flight)
        ids += [await client.submit(wav(say(2, 100 + 2 * hours)), due=f"{hours}h") for hours in (3, 1, 2)]
        await until(lambda: len(client.daemon.dispatcher.scheduler.queue) == 4)
        client.backend.gate.set()
        assert await client.text(ids[0]) == script(100)
    assert first_words(client.backend)[:4] == [spelling(word) for word in (0, 102, 104, 106)]


@pytest.mark.parametrize(
    ("order", "due", "presses"), [("deadline", "6h", 0), ("fcfs", "6h", 0), ("fcfs", "0s", 1)]
)
async def test_a_job_sends_nothing_while_uploads_wait_until_it_is_at_risk(tmp_path, order, due, presses):
    turns = asyncio.Semaphore(0)

    async def respond(query):
        await turns.acquire()
        return tone_model()(query)

    keys = {"order": order, "queue": {"max_audio": "70s"}}
    async with job_daemon(tmp_path, FakeBackend(respond), **keys) as client:
        queue, clip = client.daemon.dispatcher.scheduler.queue, wav(say(2, 140))
        uploads = [asyncio.create_task(client.post(clip, route=TRANSCRIPTIONS)) for _ in range(3)]
        await until(lambda: len(queue) == 2)
        job_id = await client.submit(wav(say(140)), due=due, language="en")
        await until(lambda: client.daemon.jobs.forecast.wait_s and len(queue) == 2 + presses)
        await client.get(job_id)
        assert len(client.daemon.jobs.runner(client.daemon.dispatcher).runs) == presses
        for _ in range(4):
            turns.release()
        assert [status for status, _ in await asyncio.gather(*uploads)] == [200] * 3

        # A running job neither fills the queue's bound, nor keeps its place in line for all of its length.
        await until(lambda: len(client.backend.queries) == 5)
        late = asyncio.create_task(client.post(clip, route=TRANSCRIPTIONS))
        await until(lambda: not all(each.is_job for each in queue.waiting_since_s))
        for _ in range(100):
            turns.release()
        assert ((await late)[0], await client.text(job_id)) == (200, script(140))
    assert spelling(140) in first_words(client.backend)[5:9]


async def test_observe_mode_does_not_let_a_job_flood_the_engine(tmp_path):
    async def respond(query):
        await asyncio.sleep(0.02)
        return tone_model()(query)

    async with job_daemon(tmp_path, FakeBackend(respond), mode="observe", in_flight=2) as client:
        assert await client.text(await client.submit(LONG, language="en")) == script(40)
    assert client.backend.most_in_flight <= 2


async def test_a_backlog_is_no_load_until_a_job_will_be_late_and_then_everything_says_so(tmp_path):
    async def readings():
        metrics = samples((await client.call("GET", "/metrics"))[1])
        names = ("open_jobs", "late_jobs", "backlog_seconds", "load_ratio", "replicas_needed")
        return [metrics[name,] for name in names], (await client.call("GET", "/status"))[1]

    async with job_daemon(tmp_path) as client:
        client.backend.gate.clear()
        dispatcher, jobs = client.daemon.dispatcher, client.daemon.jobs
        dispatcher.scheduler.pool.service_rate = ServiceRate(1000.0, 0.0, 1000.0, 0.0)
        easy = await client.submit(LONG, due="1h", language="en")
        await until(lambda: jobs.forecast.wait_s and dispatcher.scheduler.backlog_s)
        metrics, status = await readings()
        assert (metrics, status["notices"]) == ([1, 0, 0, 0, pytest.approx(0.45, abs=0.05)], [])
        assert not (await client.get(easy))["late"]

        _, hopeless = await client.post(LONG, due="10min")
        assert hopeless["late"] and hopeless["expected_at"] > hopeless["due_at"] > time.time()
        await until(lambda: jobs.forecast.late_jobs)
        (_, late, backlog_s, _, needed), status = await readings()
    assert (late, status["jobs"]["late"], backlog_s) == (1, 1, pytest.approx(1570, abs=60))
    assert needed == pytest.approx(1.25 * 1167 / 600 / 0.9, rel=0.05)
    assert status["notices"][0].startswith("1 job will be late")
    assert (status["arrival_rate_per_s"], status["tenants"]) == (0, [])


def job_due(tenant, due_at):
    return Job(id="job_0", tenant=tenant, task="transcribe", created_at=0, due_at=due_at)


def test_the_forecast_shares_by_weight_and_presses_the_first_job_for_the_sake_of_the_last():
    scheduler = Scheduler(Settings(tenant_weights={"a": 3}))
    scheduler.pool.service_rate = ServiceRate(1.0, 0.0, 0.0, 0.0)
    jobs = [job_due("a", 900), job_due("a", 1000), job_due("b", 300)]
    first, last, other = (
        Stretch(job.rank, 1, work, 0) for job, work in zip(jobs, (30, 570, 100), strict=True)
    )
    share = Share(scheduler)
    forecast = Forecast.of({"a": [first, last], "b": [other]}, scheduler, share, now=0, made_at=1)
    assert [forecast.expected_at(job, share) for job in jobs] == pytest.approx([41, 701, 401])
    assert (forecast.late_jobs, forecast.lateness_s) == (1, pytest.approx(101))
    assert forecast.press_at("a", first.last_rank) == pytest.approx(1000 - 1.25 * 700 + 40)
    ranks = (first.last_rank, f"{first.last_rank}z", last.last_rank)  # the second came after the survey
    assert (
        forecast.press_at("a", ranks[0]) < forecast.press_at("a", ranks[1]) < forecast.press_at("a", ranks[2])
    )


def test_the_share_follows_what_jobs_really_get(monkeypatch):
    scheduler = Scheduler(Settings())
    scheduler.pool.service_rate = ServiceRate(1.0, 0.0, 0.0, 0.0)
    monkeypatch.setattr("controller.core.replicas.Replica.fitted", True)
    share = Share(scheduler)
    assert share.value(0) == 1
    for now in range(0, 400, 4):
        share.follow(now, has_backlog=True)
        share.advanced(600, 570)
    assert share.value(400) == pytest.approx(0.25, rel=0.1)


async def test_a_survey_counts_every_job_once_in_longer_and_longer_stretches(tmp_path, monkeypatch):
    monkeypatch.setattr("controller.jobs.forecast._STRETCHES_OF_A_SIZE", 2)
    backend = FakeBackend()
    backend.up = False
    async with job_daemon(tmp_path, backend) as client:
        for _ in range(9):
            await client.submit(wav(say(2)))
        [stretches] = (
            await survey(client.daemon.jobs.store, [Line("", "default"), Line("", "nobody")])
        ).values()
    assert [(each.jobs, each.audio_s) for each in stretches] == [(1, 1), (1, 1), (2, 2), (2, 2), (3, 3)]
