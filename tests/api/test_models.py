"""Several models behind one address: choosing, overflow, reloads, and who is told of it."""

import asyncio
import json
import logging
from base64 import b64encode
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed

from controller.backends import embedded
from controller.backends.backend import AddressError, BackendError, UnsuitableModelError
from controller.backends.embedded import Tuning
from controller.cli import app
from controller.core.cost.latency import LatencyModel
from controller.core.replicas import ReplicaProfile
from controller.cores import core_shares
from controller.policy import Policy
from controller.service.events import Ended, Served
from controller.service.sources import Flags
from controller.traces.reading import read_traffic
from tests.support.fake_backend import until
from tests.support.mock_vllm import MockVllm
from tests.support.prometheus import samples
from tests.support.raw_http import answer_to, connected, form, head, upload
from tests.support.realtime import pcm, words
from tests.support.served import TRANSCRIPTIONS
from tests.support.several import CLIP, LARGE, OVERFLOWING, PORTS, SMALL, listed, several
from tests.support.sounds import say, script, wav

FORBID = {"X-Shortcue-Overflow": "false"}
TIGHT = [{"name": "tight", "within": "20s", "match": {"model": "large"}}]
WAYS = [("large", "large"), ("large", "small"), ("small", "small")]  # asked for, and served by
WORD_TIMES = {"response_format": "verbose_json", "timestamp_granularities": "word"}


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("controller.service.models._LEAVING_POLL_S", 0.01)
    monkeypatch.setattr("controller.api.realtime.connection._REVIEW_EVERY_S", 0.02)


def slow_down(scheduler):
    scheduler.replicas[0].assume(ReplicaProfile(LatencyModel(fixed_s=12, knee=1)))
    scheduler.update_service_rate()


async def outcomes(sent):
    return [(each.status, each.headers["x-shortcue-model"]) for each in await asyncio.gather(*sent)]


async def speak(connection):
    await connection.session.update(
        session={"type": "transcription", "audio": {"input": {"turn_detection": None}}}
    )
    await connection.input_audio_buffer.append(audio=b64encode(pcm(words(3))).decode())


async def completed(connection):
    async for event in connection:
        assert not event.type.endswith(("failed", "error")), event
        if event.type.endswith("completed"):
            return event.transcript, event.model
    raise AssertionError("the socket closed first")


async def test_a_name_or_an_alias_chooses_the_model(tmp_path):
    async with several(tmp_path, LARGE, listed("small", aliases=["gpt-4o-mini-transcribe", "tiny"])) as both:
        names = ("large", "small", "", "whisper-1", "tiny", "gpt-4o-mini-transcribe-2025-12-15", "huge")
        served = [await both.served_by(name) for name in names]
        assert served == ["large", "small", "large", "large", "small", "small", 404]
        assert [len(both.fakes[name].queries) for name in ("large", "small")] == [3, 3]
        ids = [model.id async for model in both.sdk.models.list()]
        assert ids[:5] == ["large", "small", "gpt-4o-mini-transcribe", "tiny", "whisper-1"]
        refused = await both.post("small", b"not audio")
        assert (refused.status, refused.headers["x-shortcue-model"]) == (400, "small")


async def test_queues_and_learned_state_are_apart_and_quotas_are_shared(tmp_path):
    access = {"tenants": [{"name": "default", "max_requests": 3}]}
    async with several(tmp_path, LARGE, SMALL, queue={"max_requests": 2}, access=access) as both:
        sent = await both.held(2)
        assert [await both.served_by(name) for name in ("large", "small")] == [429, "small"]
        sent += await both.held(1, "small")
        assert (await (await both.post("small")).json())["error"]["code"] == "quota_exceeded"
        for fake in both.fakes.values():
            fake.gate.set()
        await asyncio.gather(*sent)
    assert sorted(path.name.partition("-")[0] for path in tmp_path.glob("*.json")) == ["large", "small"]


async def test_a_full_queue_refuses_an_upload_that_names_it_before_the_audio(tmp_path):
    async with several(tmp_path, OVERFLOWING, SMALL, queue={"max_requests": 1}) as both:
        ended = []
        both.models.events.subscribe(Ended, lambda event: ended.append(event.record.model))
        sent = await both.held(1, headers=FORBID)
        assert await both.served_by() == "small"
        assert await answer_to(both.port, upload(CLIP, FORBID, model="large")[:-1000]) == (429, "queue_full")
        sent += await both.held(1, "small")
        assert await answer_to(both.port, upload(CLIP, model="small")[:-1000]) == (429, "queue_full")
        for fake in both.fakes.values():
            fake.gate.set()
        assert await outcomes(sent) == [(200, "large"), (200, "small")]
    assert ended[:3] == ["small", "large", "small"]


async def test_a_drain_lets_an_upload_finish_that_has_yet_to_name_its_model(tmp_path):
    body = form(CLIP, model="small")
    async with several(tmp_path, LARGE, SMALL) as both, connected(both.port, head(len(body))) as client:
        await until(lambda: both.daemon.services.intake.uploads.used)
        draining = asyncio.create_task(both.models.drain(20))
        await until(lambda: both.models.draining)
        await client.send(body)
        assert await client.answer() == (200, None)
        await draining


async def test_a_request_that_would_be_late_overflows_and_all_are_told(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    keys = {"objectives": TIGHT, "learning": False, "trace": {"folder": str(tmp_path / "trace")}}
    async with several(tmp_path, OVERFLOWING, SMALL, **keys) as both:
        assert await both.served_by() == "large"
        slow_down(both.models.serving["large"].scheduler)
        sent = await both.held(2, headers=FORBID)
        moved = await both.post(headers={"x-request-id": "moved"})
        assert (moved.headers["x-shortcue-model"], (await moved.json())["text"]) == ("small", script(3))
        sent += await both.held(1, headers=FORBID)
        both.fakes["large"].gate.set()
        assert await outcomes(sent) == [(200, "large")] * 3

        status, metrics = await both.status(), samples(await (await both.http.get("/metrics")).text())
        story = await (await both.http.get("/explain?id=moved")).json()
        arguments = ["status", "--url", both.daemon.url, "--model", "small"]
        shown = await asyncio.to_thread(CliRunner().invoke, app, arguments, env={"COLUMNS": "200"})
    assert [(it["name"], it["completed"], it["overflowed"]) for it in status["models"]] == [
        ("large", 4, 0.2),
        ("small", 1, None),
    ]
    assert status["objectives"][0]["met"] == metrics["objective_requests_total", "tight", "met"] == 5
    assert metrics["overflow_ratio", "large"] == 0.2
    assert [metrics["model_requests_total", *key] for key in WAYS] == [4, 1, 0]
    assert "It asked for large, and overflowed to small." in story["requests"][0]["summary"]
    assert "20% to small" in shown.output and "small, in enforce mode" in shown.output
    [line] = [json.loads(line) for line in caplog.messages if '"id":"moved"' in line]
    assert (line["model"], line["overflowed_from"], line["calls"]) == ("small", "large", 1)
    [trace] = (tmp_path / "trace").iterdir()
    assert sorted(read_traffic(trace).windows["model"]) == ["large"] * 4 + ["small"]


async def test_a_request_that_becomes_late_in_the_queue_overflows(tmp_path):
    async with several(tmp_path, OVERFLOWING, SMALL, objectives=[TIGHT[0] | {"within": "4s"}]) as both:
        running, queued = await both.held(1), await both.held(1)
        assert not both.fakes["small"].queries
        slow_down(both.models.serving["large"].scheduler)
        assert await outcomes(queued) == [(200, "small")]
        both.fakes["large"].gate.set()
        assert await outcomes(running) == [(200, "large")]


@pytest.mark.parametrize("attempts", [1, 3])
async def test_nothing_is_lost_with_a_model_that_dies(tmp_path, attempts):
    async with several(tmp_path, OVERFLOWING, SMALL, in_flight=2, retries={"attempts": attempts}) as both:
        long = await both.held(1, content=wav(say(40)), language="en")
        clips, [stream] = await both.held(3), await both.held(1, stream="true")
        await both.kill("large")
        assert await outcomes([*long, *clips, stream]) == [(200, "small")] * 5
        assert (await long[0].result().json())["text"] == script(40)
        assert '"model":"small"' in await stream.result().text()
        assert [await both.served_by(), await both.served_by(headers=FORBID)] == ["small", 503]
        status = await both.status()
    assert (status["ready"], status["headline"]) == (True, "No backend is up for large")
    assert not any(each.handles or each.scheduler.open_requests for each in both.models.dispatchers)


async def test_without_overflow_a_dead_model_touches_only_its_own(tmp_path):
    async with several(tmp_path, LARGE, SMALL, max_wait="0.3s") as both:
        lost, kept = await both.held(2), await both.held(1, "small")
        await both.kill("large")
        both.fakes["small"].gate.set()
        assert await outcomes(lost + kept) == [(503, "large")] * 2 + [(200, "small")]
        assert [await both.served_by(name) for name in ("large", "small")] == [503, "small"]
        assert (await both.http.get("/readyz")).status == 200


async def test_a_first_window_that_fails_moves_but_a_later_one_does_not(tmp_path):
    def fail(_):
        raise BackendError("The model failed.")

    async with several(tmp_path, OVERFLOWING, SMALL) as both:
        large = both.fakes["large"]
        both.models.events.subscribe(Served, lambda _: setattr(large, "respond", fail))
        assert await both.served_by(content=wav(say(40))) == 502
        assert not both.fakes["small"].queries
        assert await both.served_by() == "small"


@pytest.mark.parametrize("was_up", [True, False])
@pytest.mark.parametrize(
    ("lacks", "beyond_it"),
    [
        ({"languages": frozenset({"en"})}, {}),  # it would take any speech for English
        ({"languages": frozenset({"en"})}, {"language": "de"}),
        ({"translates": False}, {"route": "/v1/audio/translations"}),
        ({"gives_words": False}, WORD_TIMES),
        ({"gives_words": False, "gives_segments": False}, {"response_format": "srt"}),
        ({"takes_prompt": False}, {"prompt": "Ünal"}),
    ],
)
async def test_a_model_stands_in_only_for_what_it_can_do(tmp_path, lacks, beyond_it, was_up):
    async with several(
        tmp_path, OVERFLOWING, SMALL, able={"small": lacks}, down=["large"] * (not was_up)
    ) as both:
        await both.kill("large")
        assert [await both.served_by(**beyond_it), await both.served_by(language="en")] == [503, "small"]


async def test_a_stream_whose_headers_have_named_its_model_stays_there(tmp_path):
    async with several(tmp_path, OVERFLOWING, SMALL, api={"keep_alive": "0.01s"}, max_wait="1s") as both:
        [stream] = await both.held(1, stream="true")
        [handle] = both.models.serving["large"].handles.values()
        await until(lambda: not handle.record.may_overflow)
        await both.kill("large")
        assert "queue_timeout" in await (await stream).text()
        assert not both.fakes["small"].queries


async def test_a_stream_that_has_overflowed_and_said_so_does_not_go_back(tmp_path):
    keys = {"api": {"keep_alive": "0.01s"}, "max_wait": "1s"}
    async with several(tmp_path, OVERFLOWING, SMALL, down=["large"], **keys) as both:
        both.fakes["small"].gate.clear()
        stream, handles = asyncio.create_task(both.post(stream="true")), both.models.serving["small"].handles
        await until(lambda: any(not each.record.may_overflow for each in handles.values()))
        both.fakes["large"].up = True
        await both.models.serving["large"].fleet.endpoints[0].probe()
        await both.kill("small")
        assert "queue_timeout" in await (await stream).text()
        assert not both.fakes["large"].queries


async def test_the_queue_of_a_dead_model_that_is_removed_follows_its_name(tmp_path):
    async with several(tmp_path, LARGE, SMALL, max_wait="10s") as both:
        sent = await both.held(2)
        await both.kill("large")
        await both.reload(listed("small", aliases=["large"]), max_wait="10s")
        assert await outcomes(sent) == [(200, "small")] * 2


async def test_an_embedded_model_that_stops_is_started_again(tmp_path, monkeypatch):
    started = []

    def embed(*_, **__):
        started.append(
            SimpleNamespace(address=f"127.0.0.1:{3 + len(started)}", model="", failure=lambda: None)
        )
        return nullcontext(started[-1])

    monkeypatch.setattr("controller.service.sources.embedded_whisper", embed)
    monkeypatch.setattr("controller.service.sources._EMBEDDED_CHECK_S", 0.01)
    async with several(tmp_path, LARGE, {"name": "third", "embedded": "openai/whisper-tiny"}) as both:
        await both.kill("third")
        started[0].failure = lambda: "it was killed"
        await until(lambda: both.models.serving["third"].ready)
        assert [await both.served_by(name) for name in ("third", "large")] == ["third", "large"]
        assert len(started) == 2 and both.fakes["third"].closed


@pytest.fixture
def threads_started(monkeypatch):
    """The weights and the count of threads of each embedded Triton, on a machine of three cores."""
    started = []

    def run_triton(_, models, **__):
        [given] = models
        started.append((given["weights"], given["instances"] * given["threads"]))
        address = f"127.0.0.1:{PORTS[given['weights']]}"
        return nullcontext(SimpleNamespace(address=address, model="", failure=lambda: None))

    for step in ("check_name", "prepare_environment", "prepare_weights"):
        monkeypatch.setattr(embedded, step, lambda *_: None)
    monkeypatch.setattr(embedded, "_choose_device", lambda *_: "cpu")
    monkeypatch.setattr(embedded, "_choose_short_windows", lambda *_: "off")
    monkeypatch.setattr(embedded, "shipped_model", lambda _, parameters: parameters)
    monkeypatch.setattr(embedded, "run_triton", run_triton)
    monkeypatch.setattr("controller.cores.usable_cores", lambda: 3)
    return started


async def test_embedded_models_share_the_cores_and_a_reload_shares_them_anew(tmp_path, threads_started):
    small, third = ({"name": name, "embedded": name} for name in ("small", "third"))
    async with several(tmp_path, small, LARGE, third) as daemon:
        assert threads_started == [("small", 2), ("third", 1)]
        await daemon.reload(small, third)
        assert len(threads_started) == 2
        await daemon.reload(third)
        assert threads_started[2:] == [("third", 3)]
        assert await daemon.served_by("third") == "third"


@pytest.mark.parametrize("tuning", [Tuning("cuda"), Tuning(instances=2, threads=1)])
def test_a_model_whose_threads_do_not_follow_its_share_is_kept_by_a_reload(tuning, monkeypatch):
    monkeypatch.setattr("controller.cores.usable_cores", lambda: 8)
    models = [{"name": name, "embedded": name} for name in ("large", "small")]
    alone, beside = (Flags(tuning=tuning).sources(Policy(version=1, models=models[:n])) for n in (1, 2))
    assert alone["large"].identity == beside["large"].identity


def test_more_embedded_models_than_cores_each_get_one(monkeypatch):
    monkeypatch.setattr("controller.cores.usable_cores", lambda: 2)
    assert core_shares(3) == [1, 1, 1]


async def test_each_openai_compatible_model_is_sent_its_own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTCUE_BACKEND_API_KEY", "of-ours")
    monkeypatch.setenv("VENDOR_KEY", "of-theirs")
    async with (
        MockVllm(api_key="of-ours").running() as ours,
        MockVllm(api_key="of-theirs").running() as theirs,
    ):
        vendor = {"name": "vendor", "openai": theirs.url, "key_variable": "VENDOR_KEY"}
        async with several(tmp_path, {"name": "own", "openai": ours.url}, vendor) as both:
            assert [await both.served_by(name, language="en") for name in ("own", "vendor")] == [
                "own",
                "vendor",
            ]
    assert len(ours.keys) == len(theirs.keys) == 1 and ours.keys != theirs.keys


def test_the_default_key_is_not_sent_to_two_models_unasked(monkeypatch):
    models = [{"name": name, "openai": f"http://{name}.invalid"} for name in ("own", "vendor")]
    policy = Policy.model_validate({"version": 1, "models": models})
    monkeypatch.delenv("SHORTCUE_BACKEND_API_KEY", raising=False)
    assert list(Flags().sources(policy)) == ["own", "vendor"]
    monkeypatch.setenv("SHORTCUE_BACKEND_API_KEY", "of-ours")
    with pytest.raises(AddressError, match="own and vendor would each be sent the key"):
        Flags().sources(policy)


async def test_overflow_follows_a_chain_and_its_matches(tmp_path):
    middle = listed("small", overflow={"to": "third", "match": {"class": "batch"}})
    async with several(tmp_path, OVERFLOWING, middle, listed("third"), down=["large", "small"]) as all_three:
        headers = [{"X-Shortcue-Class": "batch"}, {}, {"X-Shortcue-Overflow": "nope"}]
        assert [await all_three.served_by(headers=each) for each in headers] == ["third", 503, 400]


async def test_a_live_session_chooses_and_overflows(tmp_path):
    async with several(tmp_path, OVERFLOWING, SMALL, able={"small": {"takes_prompt": False}}) as both:
        async with both.sdk.realtime.connect(model="small") as connection:
            heard = []
            for step in ("by its URL", "by an update", "with context that small cannot take"):
                if step == "by an update":
                    chosen = {"audio": {"input": {"transcription": {"model": "large"}}}}
                    await connection.session.update(session={"type": "transcription", **chosen})
                elif heard:
                    await both.kill("large")
                await speak(connection)
                await connection.input_audio_buffer.commit()
                heard.append(await completed(connection))
        assert heard == [(script(3), name) for name in ("small", "large", "small")]


async def test_a_reload_adds_and_removes_models_and_loses_nothing(tmp_path):
    resume = asyncio.Event()

    async def slow_upload():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + CLIP
        await resume.wait()
        yield b'\r\n--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nsmall\r\n--b--\r\n'

    async with several(tmp_path, LARGE, SMALL) as both, both.sdk.realtime.connect(model="small") as live:
        queued, kind = await both.held(3, "small"), {"Content-Type": "multipart/form-data; boundary=b"}
        uploading = asyncio.ensure_future(both.http.post(TRANSCRIPTIONS, data=slow_upload(), headers=kind))
        await speak(live)
        await until(lambda: both.daemon.services.intake.uploads.used)
        await both.reload(LARGE, listed("third"))
        assert [await both.served_by(name) for name in ("third", "small")] == ["third", 404]
        assert "small is finishing" in (await both.status())["notices"][0]
        both.fakes["small"].gate.set()
        assert await outcomes(queued) == [(200, "small")] * 3
        assert await completed(live) == (script(3), "small")
        await asyncio.sleep(0.1)
        resume.set()
        assert await outcomes([uploading]) == [(200, "small")]
        with pytest.raises(ConnectionClosed, match=r"1001.*model_not_found"):
            await live.recv()
        await until(lambda: both.fakes["small"].closed)
        assert not both.fakes["large"].closed


@pytest.mark.parametrize("change", [{}, {"model": "another"}], ids=["address", "model"])
async def test_requests_that_wait_for_a_dead_server_go_to_the_one_that_a_reload_names(tmp_path, change):
    async with several(tmp_path, LARGE) as one:
        sent = await one.held(3)
        await one.kill("large")
        await one.reload(listed("large", at="spare", **change))
        assert await outcomes(sent) == [(200, "large")] * 3
        await until(lambda: one.fakes["large"].closed)


async def test_a_reload_that_cannot_be_served_changes_nothing(tmp_path):
    async def unsuitable():
        raise UnsuitableModelError("It has no Whisper.")

    async with several(tmp_path, LARGE, SMALL) as both:
        both.fakes["spare"].probe, policy = unsuitable, both.daemon.services.policy
        await both.reload(listed("third"), listed("spare"), max_wait="7s")
        assert "The model spare: It has no Whisper." in policy.trouble
        assert both.fakes["third"].closed and policy.current.max_wait != 7
        await both.reload()
        assert "lists no model" in policy.trouble
        assert [await both.served_by(name) for name in ("large", "small", "third")] == ["large", "small", 404]


async def test_a_job_keeps_to_its_model_and_outlasts_its_removal(tmp_path):
    async with several(tmp_path, OVERFLOWING, SMALL, listed("third"), down=["large", "third"]) as daemon:
        jobs = daemon.jobs
        waits, runs, stranded = [await jobs.submit(CLIP, model=it) for it in ("whisper-1", "small", "third")]
        assert await jobs.text(runs) == script(3)
        result = await daemon.http.get(f"/v1/audio/jobs/{runs}/result")
        assert result.headers["x-shortcue-model"] == "small"
        await daemon.reload(OVERFLOWING, SMALL)
        assert "no model third, so 1 job cannot run" in str((await daemon.status())["notices"])
        await daemon.reload(OVERFLOWING, listed("small", aliases=["third"]))
        assert (await jobs.until(stranded))["model"] == "small"
        assert [(await jobs.get(waits))[key] for key in ("status", "model")] == ["queued", "large"]


@pytest.mark.parametrize(
    ("flags", "keys", "cause"),
    [
        (["--triton", "127.0.0.1:1"], "triton: 127.0.0.1:2", "The policy lists models, so --triton cannot"),
        ([], "triton: nonsense", "The model large: "),
        (["--grpc-port", "0"], "openai: http://127.0.0.1:1", "none of the policy's models"),
    ],
)
def test_serve_refuses_what_does_not_fit_the_models(tmp_path, flags, keys, cause):
    (file := tmp_path / "policy.yaml").write_text(f"version: 1\nmodels:\n- name: large\n  {keys}\n")
    result = CliRunner().invoke(app, ["serve", "--port", "0", "--policy", str(file), *flags])
    assert result.exit_code == 2 and cause in result.stderr
