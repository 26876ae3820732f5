"""Spans as a collector gets them: over OTLP, and read with the SDK's own messages."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from controller.backends.backend import BackendError
from controller.backends.openai.backend import OpenAIBackend
from controller.backends.triton.backend import TritonBackend
from controller.telemetry.tracing import TracingError, otlp_protocol, tracing
from tests.support.fake_backend import FakeBackend, until
from tests.support.frontend import collect_ended
from tests.support.jobs import JobClient
from tests.support.kserve import request, stub_at
from tests.support.mock_vllm import MockVllm
from tests.support.realtime import Caller, phrases
from tests.support.served import served
from tests.support.sounds import say, script, wav
from tests.support.tone_model import tone_model
from tests.support.triton import read_speech
from tests.support.whole_daemon import whole_daemon

TRACE_ID, CALLER_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CALLER = {"traceparent": f"00-{TRACE_ID}-{CALLER_ID}-01"}


class Collector:
    def __init__(self):
        self.exports = []

    async def Export(self, message, _context=None):  # noqa: N802
        self.exports += message.resource_spans
        return otlp.ExportTraceServiceResponse()

    async def post(self, request):
        await self.Export(otlp.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response(content_type="application/x-protobuf")

    def under(self, span_id):
        spans = (span for each in self.exports for scope in each.scope_spans for span in scope.spans)
        return [span for span in spans if span.parent_span_id.hex() == span_id]

    def traceparents_of_windows(self):
        children = (child for span in self.under(CALLER_ID) for child in self.under(span.span_id.hex()))
        return [f"00-{it.trace_id.hex()}-{it.span_id.hex()}-01" for it in children if it.name == "window"]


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


@asynccontextmanager
async def traced(backend, requests=1, **options):
    async with served(backend, **options) as app, tracing(app.dispatcher):
        collect_ended(app.dispatcher, ended := [])
        yield app
        await until(lambda: len(ended) == requests)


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


@pytest.mark.triton
async def test_triton_gets_the_windows_span_and_the_export_can_be_grpc(tiny_triton, monkeypatch):
    collector, server, sent = Collector(), grpc.aio.server(), []
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    backend, speech = TritonBackend(tiny_triton.address, tiny_triton.model), read_speech()[:16_000]
    send = backend.channel._send
    backend.channel._send = lambda relay, *rest: sent.extend(relay.headers) or send(relay, *rest)
    await server.start()
    try:
        async with traced(backend, 2, grpc_port=0) as app, stub_at(f"127.0.0.1:{app.grpc_port}") as stub:
            await stub.ModelInfer(request(tiny_triton.model, speech), metadata=tuple(CALLER.items()))
            await app.post(wav(speech), {"language": "en"}, headers=CALLER)
    finally:
        await server.stop(0)
    assert [span.name for span in collector.under(CALLER_ID)] == [
        "ModelInfer",
        "POST /v1/audio/transcriptions",
    ]
    assert [value for name, value in sent if name == "traceparent"] == collector.traceparents_of_windows()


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


def test_with_no_variables_the_sdk_is_not_imported():
    program = (
        "import asyncio, sys, controller.daemon as daemon\n"
        "asyncio.run(daemon.tracing(None).__aenter__())\n"
        "print('opentelemetry' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
