"""Turns OpenTelemetry on, if its standard variables say where spans go. Until then it is not imported."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module

from controller.service.models import Models

_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}  # of the SDK's exporters, by protocol


class TracingError(Exception):
    """An OTEL_* variable has a value that cannot be honoured."""


def otlp_protocol() -> str | None:
    """None if tracing is off. Raises TracingError."""
    exporter = _setting("OTEL_TRACES_EXPORTER")
    endpoint = _setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    if _setting("OTEL_SDK_DISABLED") == "true" or exporter == "none" or not (exporter or endpoint):
        return None
    if exporter not in ("", "otlp"):
        raise TracingError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter!r}.")
    protocol = _setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol and protocol not in _PACKAGES:
        raise TracingError(f"The OTLP protocol must be {' or '.join(_PACKAGES)}, not {protocol!r}.")
    return protocol or "http/protobuf"


@asynccontextmanager
async def tracing(models: Models) -> AsyncIterator[None]:
    """The SDK reads the other variables: the endpoint's headers and TLS, the sampler and the resource."""
    if (protocol := otlp_protocol()) is None:
        yield
        return
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from controller.telemetry.spans import Spans

    resource = Resource.create({SERVICE_NAME: "shortcue"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporters = import_module(f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}.trace_exporter")
    provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    Spans(provider.get_tracer("shortcue")).follow(models)
    try:
        yield
    finally:
        await asyncio.to_thread(provider.shutdown)  # which sends the last spans


def _setting(*names: str) -> str:
    """The first that is set."""
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in names)), "")
