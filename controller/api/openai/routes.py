"""OpenAI's routes for audio and models. `_transcribe` is an upload's way from its bytes to its reply."""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from aiohttp import web

from controller.api.exchange import AUDIO_ROUTES, fail, record_of
from controller.api.openai.formats import encode_json, optional_fields, render
from controller.api.openai.upload import AudioForm, Fields, parse_form, read_upload, text_of
from controller.api.options import choose_model, logprobs_field
from controller.audio.recording import Recording
from controller.core.request import Task
from controller.policy.values import parse_duration_s
from controller.service.errors import InvalidRequestError
from controller.service.intake import Lease
from controller.service.record import Frontend, Stage
from controller.service.segments import TimedSegment
from controller.service.services import Services
from controller.service.transcription import Transcript, Transcription

_TASKS = {"/v1/audio/transcriptions": Task.TRANSCRIBE, "/v1/audio/translations": Task.TRANSLATE}
_TIMEOUT_HEADER = "x-shortcue-timeout"
_READ_HINT = "x-stainless-read-timeout"  # OpenAI's Python SDK: the longest silence, once it has sent all
_WHOLE_HINT = "x-stainless-timeout"  # its others: from the start, in whole seconds, rounded down
_LEAST_KEEP_ALIVE_S = 0.1
_MAX_SEGMENTS_ON_LOOP = 100  # a longer transcript is written out in a thread
_INPUT_TOKENS_A_SECOND = 100  # vLLM's way of counting audio
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the events back
}
_MODEL = {"object": "model", "created": int(time.time()), "owned_by": "shortcue"}


def install(app: web.Application, services: Services) -> None:
    for path, task in _TASKS.items():
        app.router.add_post(path, partial(_transcribe, services))
        app[AUDIO_ROUTES][f"POST {path}"] = Frontend.HTTP, task
    app.router.add_get("/v1/models", partial(_list_models, services))
    app.router.add_get("/v1/models/{name:.+}", partial(_show_model, services))
    app.router.add_get("/health", partial(_check_health, services))


async def _check_health(services: Services, _: web.Request) -> web.Response:
    """vLLM's name for readiness, which gateways and charts that were written for it ask."""
    if not services.models.ready:
        raise services.models.unready()
    return web.Response(text="ok\n")


async def _list_models(services: Services, _: web.Request) -> web.Response:
    models = [{"id": name, **_MODEL} for name in services.models.names()]
    return web.json_response({"object": "list", "data": models})


async def _show_model(services: Services, request: web.Request) -> web.Response:
    services.models.choose(request.match_info["name"])
    return web.json_response({"id": request.match_info["name"], **_MODEL})


async def _transcribe(services: Services, request: web.Request) -> web.StreamResponse:
    record, patience = record_of(request), patience_of(request.headers)
    recording, form = await _receive(services, request)
    deadline_s = patience.deadline_s(record.stages.started_s, record.stages.captured_s, stream=form.stream)
    options = replace(form.options, deadline_s=deadline_s)
    admission = services.transcriber.admit(recording, options, form.rules, record=record)
    if not form.stream:
        async with admission as transcription:
            return await reply_with(await transcription.transcript(), form)
    stream = _EventStream(services, request, form)
    try:
        async with admission as transcription:
            keep_alive_s = patience.keep_alive_s(services.policy.current.api.keep_alive)
            await stream.send_transcript(transcription, keep_alive_s)
    except Exception as error:
        if not stream.response.prepared:
            raise
        await stream.send({"type": "error", "error": fail(record, error).details()}, last=True)
    return stream.response


async def _receive(services: Services, request: web.Request) -> tuple[Recording, AudioForm]:
    intake, record = services.intake, record_of(request)

    def check_its_queue(earlier: Fields) -> None:
        services.models.check_room_at(text_of(earlier, "model"), record)

    intake.check_room(record)
    lease = Lease(intake, record)
    recording = Recording(space=lease)
    try:
        with intake.uploading(record.attributes.tenant):
            fields = await read_upload(request, recording, lease, services.policy.current, check_its_queue)
        record.uploaded()
        choose_model(services, text_of(fields, "model"), record)
        form = parse_form(fields, record.attributes, services.transcriber.rules)
    except BaseException:
        recording.close()
        raise
    return recording, form


async def reply_with(transcript: Transcript, form: AudioForm) -> web.Response:
    if len(transcript.segments) <= _MAX_SEGMENTS_ON_LOOP:
        content_type, body = render(transcript, form)
    else:
        content_type, body = await asyncio.to_thread(render, transcript, form)
    headers = [("x-shortcue-warning", f"{each.code}: {each.message}") for each in transcript.warnings]
    return web.Response(body=body, headers=headers, content_type=content_type, charset="utf-8")


class _EventStream:
    """A transcript as server-sent events that both OpenAI's SDKs and vLLM's clients read.

    Each event carries both sets of keys. There are no comments and no `event:` lines, which break vLLM's
    benchmark client, so the keep-alive is an empty delta. Nothing is sent before the first event, so that a
    failure up to then has its own HTTP status.
    """

    def __init__(self, services: Services, request: web.Request, form: AudioForm) -> None:
        self.response = web.StreamResponse(headers=_STREAM_HEADERS)
        self._request = request
        self._options = form.options
        self._ends_with_usage = form.include_usage or services.policy.current.api.force_stream_usage
        self._always_has_usage = self._ends_with_usage and form.continuous_usage
        translates = form.options.attributes.task is Task.TRANSLATE
        asked = services.models.named(form.options.attributes.model)
        self._model = form.model or asked.name or asked.model
        self._head: dict[str, object] = {
            "id": record_of(request).id,
            "object": "translation.chunk" if translates else "transcription.chunk",
            "created": int(time.time()),
        }

    @property
    def _envelope(self) -> dict[str, object]:
        record = record_of(self._request)
        return self._head | {"model": record.model if record.overflowed_from else self._model}

    async def send_transcript(self, transcription: Transcription, keep_alive_s: float) -> None:
        deltas: list[str] = []
        scored: list[TimedSegment] = []
        while segments := await self._next_passage(transcription, keep_alive_s):
            for channel, group in groupby(segments, key=lambda segment: segment.channel):
                turn = list(group)
                text = "".join(segment.text for segment in turn)
                deltas.append(text if deltas else text.lstrip())
                event = self._delta(deltas[-1], transcription)
                event |= {} if channel is None else {"channel": channel}
                if self._options.logprobs:
                    scored += turn
                    event |= logprobs_field(turn)
                await self.send(event)
        stop = {"choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}]}
        done = {"type": "transcript.text.done", "text": "".join(deltas), **self._envelope, **stop}
        if self._ends_with_usage:  # vLLM's clients look for usage only where `choices` is empty
            await self.send(self._delta("", transcription) | stop)
            done |= {"choices": [], "usage": _usage(transcription)}
        whole = Transcript(scored, transcription.duration_s, transcription.language, transcription.warnings)
        await self.send(done | optional_fields(whole, self._options), last=True)

    async def send(self, event: dict[str, object], *, last: bool = False) -> None:
        try:
            with record_of(self._request).stages.during(Stage.SENDING):
                if not self.response.prepared:
                    record_of(self._request).may_overflow = False  # the headers name its model
                    await self.response.prepare(self._request)
                await self.response.write(b"data: " + encode_json(event) + b"\n\n")
                if last:
                    await self.response.write(b"data: [DONE]\n\n")
        except ConnectionError:
            raise asyncio.CancelledError from None  # the client hung up, and a write noticed first

    async def _next_passage(
        self, transcription: Transcription, keep_alive_s: float
    ) -> list[TimedSegment] | None:
        following = asyncio.ensure_future(anext(transcription.passages, None))
        try:
            while not (await asyncio.wait([following], timeout=keep_alive_s))[0]:
                await self.send(self._delta("", transcription))
            return following.result()
        finally:
            if following.cancel():  # the generator cannot be closed while this still runs it
                await asyncio.wait([following])
            if not following.cancelled():
                following.exception()

    def _delta(self, text: str, transcription: Transcription) -> dict[str, object]:
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": None}
        event = {"type": "transcript.text.delta", "delta": text, **self._envelope, "choices": [choice]}
        return event | ({"usage": _usage(transcription)} if self._always_has_usage else {})


def _usage(transcription: Transcription) -> dict[str, object]:
    audio_tokens = math.ceil(_INPUT_TOKENS_A_SECOND * transcription.duration_s)
    return {
        "type": "tokens",
        "input_tokens": audio_tokens,
        "output_tokens": transcription.output_tokens,
        "total_tokens": audio_tokens + transcription.output_tokens,
        "prompt_tokens": audio_tokens,
        "completion_tokens": transcription.output_tokens,
    }


@dataclass(frozen=True, slots=True)
class Patience:
    """How long a client says that it will wait: seconds, or infinity for what was not said."""

    total_s: float
    whole_hint_s: float
    read_hint_s: float

    def deadline_s(self, started_s: float, uploaded_s: float, *, stream: bool) -> float:
        """A stream's events keep an SDK waiting, so its hints are no deadline there."""
        if stream or self.total_s < math.inf:
            return started_s + self.total_s
        return min(started_s + self.whole_hint_s + 1, uploaded_s + self.read_hint_s)

    def keep_alive_s(self, usual_s: float) -> float:
        """Often enough that the client's timeout never passes."""
        return min(usual_s, max(min(self.read_hint_s, self.whole_hint_s) / 2, _LEAST_KEEP_ALIVE_S))


def patience_of(headers: Mapping[str, str]) -> Patience:
    """A hint that cannot be read is ignored, since the client's author did not write it."""
    stated = headers.get(_TIMEOUT_HEADER, "").strip()
    total_s = _seconds(stated)
    if stated and total_s == math.inf:
        message = f"X-Shortcue-Timeout must be a time above 0, such as 30 or 500ms, not {stated[:40]!r}."
        raise InvalidRequestError(message, param=_TIMEOUT_HEADER)
    return Patience(total_s, _seconds(headers.get(_WHOLE_HINT, "")), _seconds(headers.get(_READ_HINT, "")))


def _seconds(text: str) -> float:
    if not text:
        return math.inf
    for parse in (float, parse_duration_s):
        try:
            seconds = parse(text[:40])
        except ValueError:
            continue
        return seconds if seconds > 0 else math.inf
    return math.inf
