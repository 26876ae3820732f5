"""A request's spans: its own, under its caller's; one for each spell in a stage; one for each window sent.

They hold no audio, text or prompt, and so no error's message either, since a backend's may quote them.
"""

import math
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from controller.backends.backend import Backend, WindowQuery, WindowReply
from controller.core.request import Outcome
from controller.service.events import Bypassed, Ended
from controller.service.models import Models
from controller.service.record import RequestRecord

_W3C = TraceContextTextMapPropagator()
_LEAST_SPELL_S = 0.0005  # a request passes through many stages in no time; their sums are on its own span
_NO_FAULT_OF_OURS = (Outcome.COMPLETED, Outcome.INVALID, Outcome.CANCELLED)


class Spans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._open: dict[RequestRecord, Span] = {}  # of the requests that have sent a window

    def follow(self, models: Models) -> None:
        models.call_backend = self._call_backend
        models.events.subscribe(Ended, lambda event: self._end(event.record))
        models.events.subscribe(Bypassed, self._end_job)

    def _end_job(self, event: Bypassed) -> None:
        """Of the calls that end this way, only a try at a stored job has sent windows."""
        if event.record in self._open:
            self._end(event.record)

    def _call_backend(
        self, record: RequestRecord, backend: Backend, query: WindowQuery
    ) -> Coroutine[Any, Any, WindowReply]:
        """Not itself a coroutine, which could begin after its request had ended."""
        return self._traced(set_span_in_context(self._span_of(record)), backend, query)

    async def _traced(self, parent: Context, backend: Backend, query: WindowQuery) -> WindowReply:
        attributes = _prefixed(replica=backend.address, model=backend.model, audio_s=query.audio_s)
        span = self._tracer.start_span("window", parent, SpanKind.CLIENT, attributes)
        headers: dict[str, str] = {}
        _W3C.inject(headers, set_span_in_context(span))
        try:
            reply = await backend.transcribe(replace(query, trace_headers=tuple(headers.items())))
            span.set_attributes(_prefixed(tokens=reply.tokens, finish=reply.finish, language=reply.language))
            return reply
        except BaseException as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR if isinstance(error, Exception) else StatusCode.UNSET)
            raise
        finally:
            span.end()

    def _span_of(self, record: RequestRecord) -> Span:
        if record not in self._open:
            caller, started_ns = _W3C.extract(dict(record.trace_headers)), _to_ns(record.stages.started_s)
            self._open[record] = self._tracer.start_span(
                record.route, caller, SpanKind.SERVER, start_time=started_ns
            )
        return self._open[record]

    def _end(self, record: RequestRecord) -> None:
        span = self._span_of(record)
        del self._open[record]
        if not span.is_recording():  # it was not sampled
            return
        parent = set_span_in_context(span)
        for stage, start_s, end_s in record.stages.spells:
            if end_s - start_s >= _LEAST_SPELL_S:
                self._tracer.start_span(stage.value, parent, start_time=_to_ns(start_s)).end(_to_ns(end_s))
        span.set_attributes(_attributes_of(record))
        if record.outcome not in _NO_FAULT_OF_OURS:
            span.set_status(StatusCode.ERROR)
        span.end(_to_ns(record.stages.booked_s))


def _attributes_of(record: RequestRecord) -> dict[str, str | float]:
    asked = record.attributes
    return ({"error.type": record.code} if record.code else {}) | _prefixed(
        request_id=record.id,
        outcome=record.outcome,
        status=record.status and str(record.status),
        model=record.model,
        overflowed_from=record.overflowed_from,
        tenant=asked.tenant,
        task=asked.task,
        language=asked.language,
        audio_s=None if math.isnan(record.audio_s) else record.audio_s,
        retries=record.retries,
        **{"class": asked.request_class},
        **{f"{stage}_s": seconds for stage, seconds in record.stages.seconds.items()},
    )


def _prefixed(**values: str | float | None) -> dict[str, str | float]:
    """Without those that are unknown."""
    return {
        f"shortcue.{name}": str(value) if isinstance(value, str) else value  # an enum's, as plain text
        for name, value in values.items()
        if value is not None
    }


def _to_ns(monotonic_s: float) -> int:
    """Since the epoch."""
    return time.time_ns() - round(1e9 * (time.monotonic() - monotonic_s))
