import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from controller.backends.triton.backend import TritonBackend
from tests.support.collector import CALLER, CALLER_ID, Collector, traced
from tests.support.kserve import request, stub_at
from tests.support.sounds import say, wav

pytestmark = pytest.mark.triton


async def test_triton_gets_the_windows_span_and_the_export_can_be_grpc(server, monkeypatch):
    collector, otlp, sent = Collector(), grpc.aio.server(), []
    otlp_grpc.add_TraceServiceServicer_to_server(collector, otlp)
    port = otlp.add_insecure_port("127.0.0.1:0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    backend, speech = TritonBackend(server.address, "infer_bls"), say(2)
    send = backend.channel._send
    backend.channel._send = lambda relay, *rest: sent.extend(relay.headers) or send(relay, *rest)
    await otlp.start()
    try:
        async with traced(backend, 2, grpc_port=0) as app, stub_at(f"127.0.0.1:{app.grpc_port}") as stub:
            await stub.ModelInfer(request("infer_bls", speech), metadata=tuple(CALLER.items()))
            await app.post(wav(speech), {"language": "en"}, headers=CALLER)
    finally:
        await otlp.stop(0)
    assert [span.name for span in collector.under(CALLER_ID)] == [
        "ModelInfer",
        "POST /v1/audio/transcriptions",
    ]
    assert [value for name, value in sent if name == "traceparent"] == collector.traceparents_of_windows()
