"""Spans as a collector gets them: over OTLP, and read with the SDK's own messages."""

import asyncio
import inspect
import os
import runpy
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from controller import daemon
from controller.backends.backend import BackendError
from controller.backends.openai.backend import OpenAIBackend
from controller.telemetry.tracing import TracingError, otlp_protocol
from tests.support.collector import CALLER, CALLER_ID, TRACE_ID, Collector, traced
from tests.support.fake_backend import FakeBackend, until
from tests.support.jobs import JobClient
from tests.support.mock_vllm import MockVllm
from tests.support.realtime import Caller, phrases
from tests.support.served import served
from tests.support.sounds import say, script, wav
from tests.support.tone_model import tone_model
from tests.support.whole_daemon import whole_daemon


def attributes(holder):
    return {each.key: each.value.ListFields()[0][1] for each in holder.attributes}


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def collector(monkeypatch):
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.post)
    async with Server(app) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.port}")
        yield collector


async def test_one_trace_leads_from_the_client_through_each_window_to_the_backend(collector):
    async with MockVllm().running() as vllm, traced(OpenAIBackend(vllm.url), audio={"window": "4s"}) as app:
        reply = await app.post(wav(say(14)), {"language": "en", "prompt": "my secret"}, headers=CALLER)
    (span,) = collector.under(CALLER_ID)
    assert (span.name, span.trace_id.hex()) == ("POST /v1/audio/transcriptions", TRACE_ID)
    assert attributes(span)["shortcue.request_id"] == reply.headers["x-request-id"]
    assert (attributes(span)["shortcue.audio_s"], attributes(span)["shortcue.outcome"]) == (7, "completed")
    assert attributes(collector.exports[0].resource)["service.name"] == "shortcue"
    assert len(vllm.traceparents) > 1
    assert sorted(vllm.traceparents) == sorted(collector.traceparents_of_windows())
    exported = b"".join(each.SerializeToString() for each in collector.exports)
    assert script(2).encode() not in exported and b"secret" not in exported and len(exported) < 10_000


async def test_a_wait_shows_as_queueing_and_then_inference(collector):
    async with traced(FakeBackend(), 2, settings={"in_flight": 1}) as app:
        app.backend.respond, answer = lambda query: asyncio.sleep(0.02, answer(query)), app.backend.respond
        app.backend.gate.clear()
        ahead = asyncio.create_task(app.post(wav(say(2))))
        await until(lambda: app.backend.in_flight)
        behind = asyncio.create_task(app.post(wav(say(2)), headers=CALLER))
        await until(lambda: app.dispatcher.scheduler.queue.waiting_since_s)
        app.backend.gate.set()
        await asyncio.gather(ahead, behind)
    (span,) = collector.under(CALLER_ID)
    stages = [each for each in collector.under(span.span_id.hex()) if each.name in ("queueing", "inference")]
    assert [each.name for each in stages[-2:]] == ["queueing", "inference"]
    length_s = (stages[-1].end_time_unix_nano - stages[-1].start_time_unix_nano) / 1e9
    assert length_s == pytest.approx(attributes(span)["shortcue.inference_s"], abs=1e-6)


async def test_a_failure_is_marked_without_the_backends_words(collector):
    def fail(_):
        raise BackendError("It choked on: my secret")

    async with traced(FakeBackend(fail), settings={"attempts": 1}) as app:
        await app.post(wav(say(2)), headers=CALLER)
    (span,) = collector.under(CALLER_ID)
    (window,) = (each for each in collector.under(span.span_id.hex()) if each.name == "window")
    assert span.status.code == window.status.code == span.status.STATUS_CODE_ERROR
    assert attributes(span)["error.type"] == "backend_failed"
    assert "secret" not in str(collector.exports)


async def test_each_utterance_is_a_span_under_the_sockets_caller(collector):
    async with (
        traced(FakeBackend(tone_model()), 2) as app,
        app.sdk.realtime.connect(extra_headers=CALLER) as connection,
    ):
        caller = Caller(connection)
        await caller.send(phrases(2))
        await caller.transcripts(2)
    assert [span.name for span in collector.under(CALLER_ID)] == ["GET /v1/realtime"] * 2


async def test_a_caller_that_does_not_sample_gets_no_spans_and_a_bad_header_starts_a_trace(collector):
    async with traced(FakeBackend(), 2) as app:
        for header in (CALLER["traceparent"][:-1] + "0", "nonsense"):
            assert (await app.post(wav(say(2)), headers={"traceparent": header})).ok
    assert (len(collector.under(CALLER_ID)), len(collector.under(""))) == (0, 1)
    assert dict(app.backend.queries[0].trace_headers)["traceparent"].endswith("-00")


async def test_the_daemon_traces_a_stored_job_but_not_the_polls_for_it(collector, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "speech")
    async with whole_daemon([FakeBackend(tone_model())], tmp_path) as (_, http):
        jobs = JobClient(http)
        job = await jobs.submit(wav(say(2)))
        while (await jobs.get(job))["status"] != "completed":  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    (span,) = collector.under("")
    assert "window" in [each.name for each in collector.under(span.span_id.hex())]
    assert attributes(collector.exports[0].resource)["service.name"] == "speech"


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({"SERVICE_NAME": "speech", "EXPORTER_OTLP_ENDPOINT": " "}, None),
        ({"TRACES_EXPORTER": "otlp"}, "http/protobuf"),
        ({"TRACES_EXPORTER": "none", "EXPORTER_OTLP_ENDPOINT": "http://collector"}, None),
        ({"TRACES_EXPORTER": "otlp", "SDK_DISABLED": "TRUE"}, None),
    ],
)
def test_the_standard_variables_turn_it_on_and_off(monkeypatch, variables, protocol):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert otlp_protocol() == protocol


@pytest.mark.parametrize("name", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_PROTOCOL"])
def test_a_value_that_cannot_be_honoured_is_named(monkeypatch, name):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv(name, "zipkin")
    with pytest.raises(TracingError, match="not 'zipkin'"):
        otlp_protocol()


async def test_with_no_variables_the_sdk_is_not_imported(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("opentelemetry")]:
        monkeypatch.setitem(sys.modules, name, None)  # so that importing it raises
    monkeypatch.delitem(sys.modules, "controller.telemetry.spans", raising=False)
    runpy.run_path(daemon.__file__)
    async with (
        served(FakeBackend()) as app,
        runpy.run_path(inspect.getsourcefile(otlp_protocol))["tracing"](app.dispatcher),
    ):
        assert (await app.post(wav(say(2)), headers=CALLER)).ok
    assert app.backend.queries[0].trace_headers == ()
