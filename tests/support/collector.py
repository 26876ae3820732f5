"""Receives spans over OTLP, by HTTP or gRPC, and reads them with the SDK's own messages."""

from contextlib import asynccontextmanager

from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

from controller.telemetry.tracing import tracing
from tests.support.fake_backend import until
from tests.support.frontend import collect_ended
from tests.support.served import served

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


@asynccontextmanager
async def traced(backend, requests=1, **options):
    async with served(backend, **options) as app, tracing(app.services.models):
        collect_ended(app.dispatcher, ended := [])
        yield app
        await until(lambda: len(ended) == requests)
