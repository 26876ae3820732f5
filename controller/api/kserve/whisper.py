"""A call to the Whisper model. Each row goes through the pipeline, first as its client wrote it."""

import asyncio
import json
import math
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from controller.api.kserve import tensors
from controller.api.kserve.calls import ERRORS_AS_STATUS, Call, ended_by, headers_for_triton, not_allowed
from controller.api.kserve.passthrough import first_on_triton, replicas, tritons, whisper_named
from controller.audio.reader import SampleReader
from controller.audio.samples import Samples, to_seconds
from controller.backends.backend import Finish, WindowQuery, WindowReply
from controller.backends.triton.channel import IS_FINAL, Headers, Relay, RelayedQuery
from controller.backends.triton.tensors import Layout, read_text, text_prefix
from controller.core.request import Attributes, Outcome
from controller.service.dispatcher import Dispatcher, Handle
from controller.service.errors import RequestError
from controller.service.handle import MovedError
from controller.service.models import MODEL_HEADER
from controller.service.options import Options, Timing, can_stand_in
from controller.service.segments import Span, TimedSegment
from controller.service.transcription import Transcription

_NO_SAMPLES = np.zeros(0, np.float32)


def whisper_call(call: Call, request: Any) -> "WhisperCall | None":
    """None for a request that is only passed on. Raises for one that goes nowhere."""
    if tensors.uses_shared_memory(request) and not call.services.policy.current.grpc.allow_shared_memory:
        raise not_allowed("tensors in shared memory", "allow_shared_memory")
    models = call.services.models
    if model := whisper_named(models, request.model_name):
        call.record.ask_for(model.name, model.public_name)
        if (layout := next(filter(None, map(_layout_of, models.candidates(call.record))), None)) is None:
            raise model.unready()
        if not (layout.extended and tensors.settings_of(request).get("describe") is True):
            return WhisperCall(call, layout, request)
    elif not replicas(first := first_on_triton(models))[0].model:  # then this one may be Whisper
        raise first.unready()
    call.is_for_whisper = False
    call.record.route += f" {request.model_name[:200]}"
    return None


def _layout_of(model: Dispatcher) -> Layout | None:
    return next(
        (each.layout for each in (*tritons(model, only_up=True), *tritons(model)) if each.layout), None
    )


class WhisperCall:
    """Once `run` returns, `answer` has the outputs and `marker` is the empty response after it, if any."""

    def __init__(self, call: Call, layout: Layout, request: Any) -> None:
        self.layout = layout
        self.request = request
        self.model_name: str = request.model_name  # as its client knows it
        self.answer: Any = None
        self.marker: Any = None
        self.answer_was_streamed = False
        self._call = call
        self._transcriber = call.services.transcriber
        self._checks = call.services.policy.current.grpc.complete_text
        spoken = tensors.attributes_of(request)
        call.record.attributes = replace(call.record.attributes, task=spoken.task, language=spoken.language)
        # The checks read both outputs, so they are fetched for a client that does not want them.
        wanted = [output.name for output in request.outputs]
        needed = ("TRANSCRIPTS", "DETAILS") if layout.extended and wanted else ()
        self._hidden = [name for name in needed if name not in wanted]
        for name in self._hidden:
            request.outputs.add(name=name)

    async def only_response(self) -> Any:
        """For a unary call. Unlike Triton, this also serves a decoupled Whisper, with its last response."""
        await self.run()
        self.answer.parameters.pop(IS_FINAL, None)
        return self.answer

    async def run(self, on_partial: Callable[[Any], None] | None = None) -> None:
        """Raises CallError. gRPC cancels the task when the client cancels or its deadline passes."""
        context, record = self._call.context, self._call.record
        headers = tuple(header for header in headers_for_triton(context) if header[0] != ERRORS_AS_STATUS)
        requests = tensors.split_rows(self.request, self.layout.max_rows)
        rows = [_Row(request, self.layout, headers, checks=self._checks) for request in requests]
        if on_partial is not None and len(rows) == 1:
            rows[0].on_partial = lambda response: on_partial(self._for_client(response))
        audio_s, timeout_s = sum(row.audio_s for row in rows), context.time_remaining()
        deadline_s = math.inf if timeout_s is None else time.monotonic() + timeout_s
        try:
            async with self._transcriber.queued(
                record, audio_s, deadline_s, partial(self._can_serve, rows), during_drain=False
            ) as handle:
                handle.route()
                await self._transcribe_all(rows, handle)
        except RequestError as error:
            relays = (relay for row in rows for relay in row.relays)
            raise ended_by(error, (it.failure for it in relays if it.failure and it.final is None)) from None
        final = rows[0].relays[0].final
        self.marker = None if final.outputs or not self.layout.decoupled else self._for_client(final)
        self.answer_was_streamed = rows[0].was_streamed and self.marker is not None
        self.answer = self._for_client(tensors.join_rows([row.answer for row in rows]))

    def _for_client(self, response: Any) -> Any:
        """A stream has no headers for each response, so a listed model is also named in a parameter."""
        response, record = tensors.without_outputs(response, self._hidden), self._call.record
        if record.attributes.model:
            response.model_name = self.model_name
            response.parameters[MODEL_HEADER].string_param = record.model
        return response

    def _can_serve(self, rows: list["_Row"], model: Dispatcher) -> bool:
        """The client's tensors go as they are, so another model must have the same ones."""
        mine, its, able = self.layout, _layout_of(model), model.fleet.capabilities
        if its is mine:
            return True
        if its is None or able is None or tensors.uses_shared_memory(self.request):
            return False
        is_alike = (
            replace(its, model=mine.model, max_rows=mine.max_rows, parallel_windows=mine.parallel_windows)
            == mine
        )
        is_replacement = model.name == self._call.record.attributes.model
        return is_alike and (is_replacement or all(can_stand_in(able, able, row.needs) for row in rows))

    async def _transcribe_all(self, rows: list["_Row"], handle: Handle) -> None:
        if len(rows) == 1:  # it needs no task
            await self._transcribe(rows[0], handle)
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                for row in rows:
                    tasks.create_task(self._transcribe(row, handle))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _transcribe(self, row: "_Row", handle: Handle) -> None:
        row.handle = handle
        if (samples := row.samples) is None or row.options is None:
            await self._pass_unchecked(row)
            return
        reader = SampleReader(lambda: samples, row.audio_s, None)
        transcription = Transcription(self._transcriber, reader, row, row.options, self._call.record)
        async with aclosing(transcription.passages) as passages:
            row.finish([segment async for passage in passages for segment in passage], transcription)

    async def _pass_unchecked(self, row: "_Row") -> None:
        predicted_tokens = round(row.audio_s * row.dispatcher.kappa(row.spoken))
        relay = Relay(row.request, row.audio_s, row.headers, predicted_tokens)
        try:
            reply = await row.send(relay, row.spoken, whole=True)
        except MovedError:
            await row.room()
            await self._pass_unchecked(row)
            return
        if reply.finish is Finish.LENGTH and self._checks and not self.layout.extended:
            message = "The model cut its text off, and the audio cannot be read here to be sent in parts."
            raise RequestError(Outcome.FAILED, message)
        row.answer = relay.answer


class _Row:
    """A row's place in the queue. It sends windows in the client's own form, with its other inputs."""

    handle: Handle

    def __init__(self, request: Any, layout: Layout, headers: Headers, *, checks: bool) -> None:
        self.request = request
        self.headers = headers
        self.spoken = tensors.attributes_of(request)
        self.options = tensors.options_of(request) if checks else None
        self.samples: Samples | None = tensors.samples_of(request) if self.options else None
        self.audio_s = tensors.audio_s_of(request) if self.samples is None else to_seconds(len(self.samples))
        self.relays: list[Relay] = []
        self.answer: Any = None
        self.on_partial: Callable[[Any], None] | None = None
        self.was_streamed = False  # its answer is a response that the client has had
        self._layout = layout
        self._asked = tensors.settings_of(request)
        self._sent_to: Dispatcher | None = None

    @property
    def dispatcher(self) -> Dispatcher:
        return self.handle.dispatcher

    @property
    def needs(self) -> Options:
        """What a model must be able to do, to stand in for the one that it asks for."""
        asked = tensors.options_of(self.request) or Options(self.spoken, str(self._asked.get("prompt") or ""))
        return replace(asked, timing=Timing.WORDS) if self._asked.get("words") else asked

    def route(self) -> None:
        """Its rows move together, so the call has done that."""

    def submit(self, query: WindowQuery, *, again: bool = False) -> asyncio.Future[WindowReply]:
        assert self.samples is not None
        is_whole = not again and len(query.samples) == len(self.samples)
        is_as_written = is_whole and query.samples is self.samples
        request = self.request if is_as_written else tensors.with_samples(self.request, query.samples)
        if self._layout.extended:
            self._ask(request, query)
        relay = Relay(request, query.audio_s, self.headers)
        return self.send(relay, Attributes(query.task, query.language), whole=is_whole, again=again)

    def send(
        self, relay: Relay, spoken: Attributes, *, whole: bool, again: bool = False
    ) -> asyncio.Future[WindowReply]:
        if self._sent_to is not self.dispatcher:  # what the model before it may yet say is of no use
            for earlier in self.relays:
                earlier.on_partial = lambda _: None
            self._sent_to, self.relays = self.dispatcher, []
        if self.dispatcher.name:
            relay.request.model_name = self.dispatcher.model
        if whole and self.on_partial:
            relay.on_partial, self.was_streamed = self.on_partial, True
        self.relays.append(relay)
        query = RelayedQuery(_NO_SAMPLES, spoken.task, spoken.language, relay=relay)
        return self.handle.submit(query, again=again)

    async def room(self) -> None:
        await self.handle.room()

    def seek(self, position_s: float) -> None:
        """Nothing of a row is skipped."""

    def revise(self, *, audio_s: float | None = None, language: str | None = None) -> None:
        self.handle.revise(language=language)

    def finish(self, segments: list[TimedSegment], transcription: Transcription) -> None:
        """The answer is the model's own, unless the checks changed its words."""
        answers = [relay.answer for relay in self.relays]
        self.answer = next((answer for answer in answers if answer.outputs), answers[0])
        own_text = read_text(self.answer, "TRANSCRIPTS") or ""
        text = "".join(segment.text for segment in segments)
        is_own = text.split() == own_text.split() and self.answer is answers[0]
        if not is_own:
            self.was_streamed = False
            tensors.replace_text(
                self.answer, "TRANSCRIPTS", text if own_text[:1].isspace() else text.lstrip()
            )
        if self._layout.extended:
            details = json.loads(read_text(self.answer, "DETAILS") or "")
            details |= {} if is_own else _details(segments, transcription)
            details |= {
                key: [] for key in ("words", "segments") if details.get(key) and not self._asked.get(key)
            }
            tensors.replace_text(self.answer, "DETAILS", json.dumps(details))

    def _ask(self, request: Any, query: WindowQuery) -> None:
        """Add to the client's options what the checks need."""
        settings = self._asked | {"prompt": query.prompt, "temperature": query.temperature}
        settings |= {"words": True} if query.want_words else {}
        settings |= {"segments": True} if query.want_segments else {}
        if query.full_pass and self.dispatcher.capabilities.short_windows:
            settings["full_pass"] = True
        if query.language != self.spoken.language:
            tensors.set_text(request, "TEXT_PREFIX", text_prefix(query), self._layout.ranks["TEXT_PREFIX"])
            settings["detect_language"] = False
        tensors.set_text(request, "OPTIONS", json.dumps(settings), self._layout.ranks["OPTIONS"])


def _details(segments: list[TimedSegment], transcription: Transcription) -> dict[str, object]:
    def placed(span: Span | TimedSegment) -> dict[str, object]:
        times_s = {"start_s": round(to_seconds(span.start), 2), "end_s": round(to_seconds(span.end), 2)}
        return {"text": span.text, **times_s, "token_ids": span.token_ids}

    details: dict[str, object] = {
        "tokens": transcription.output_tokens,
        "finish": Finish.STOP,
        "segments": [placed(segment) for segment in segments],
        "words": [placed(word) for segment in segments for word in segment.words],
    }
    for key in ("avg_logprob", "no_speech_prob"):
        if scores := [score for segment in segments if (score := getattr(segment, key)) is not None]:
            details[key] = fmean(scores)
    return details | ({"language": transcription.language} if transcription.language else {})
