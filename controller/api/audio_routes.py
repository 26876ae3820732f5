"""The OpenAI Audio API: transcriptions, translations and the list of models."""

import asyncio
import time
from dataclasses import replace

from aiohttp import web

from controller.api.exchange import exchange_of
from controller.api.form import AudioForm, parse_form
from controller.api.formats import Transcript, render
from controller.api.guard import admitted_caller
from controller.api.stream import EventStream
from controller.api.upload import read_upload
from controller.audio.recording import Recording
from controller.core.traits import Task
from controller.policy.api import ApiPolicy
from controller.service.failure import RequestError
from controller.service.invalid import InvalidRequestError
from controller.service.services import Services

_MAX_SEGMENTS_ON_LOOP = 100  # a longer transcript is written out in a thread


class AudioRoutes:
    def __init__(self, services: Services) -> None:
        self.transcriber = services.transcriber
        self._services = services
        self._created = int(time.time())

    @property
    def policy(self) -> ApiPolicy:
        return self._services.policy.current.api

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/audio/transcriptions", self._transcribe),
            web.post("/v1/audio/translations", self._translate),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._show_model),
        ]

    async def _transcribe(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, Task.TRANSCRIBE)

    async def _translate(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, Task.TRANSLATE)

    async def _serve(self, request: web.Request, task: Task) -> web.StreamResponse:
        fields, recording = await read_upload(
            request, max_bytes=self.transcriber.policy.max_upload, stall_s=self.policy.upload_stall
        )
        exchange_of(request).uploaded = time.perf_counter()
        try:
            form = parse_form(fields, task, self.transcriber.rules)
            self._check_model(form.model)
            traits = admitted_caller(request).traits(form.options.traits)
            form = replace(form, options=replace(form.options, traits=traits))
        except BaseException:
            recording.close()
            raise
        if form.stream:
            return await self._stream(request, recording, form)
        return await self._reply(request, recording, form)

    async def _reply(self, request: web.Request, recording: Recording, form: AudioForm) -> web.Response:
        async with self.transcriber.admit(recording, form.options, form.rules) as transcription:
            exchange_of(request).transcription = transcription
            segments = [segment async for passage in transcription.passages for segment in passage]
            transcript = Transcript(segments, transcription.duration_s, transcription.language)
            if len(segments) <= _MAX_SEGMENTS_ON_LOOP:
                content_type, body = render(transcript, form)
            else:
                content_type, body = await asyncio.to_thread(render, transcript, form)
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    async def _stream(
        self, request: web.Request, recording: Recording, form: AudioForm
    ) -> web.StreamResponse:
        exchange = exchange_of(request)
        if self.policy.force_stream_usage:
            form = replace(form, include_usage=True)
        model = form.model or self.transcriber.dispatcher.model
        stream = EventStream(request, form, request_id=exchange.id, model=model)
        try:
            async with self.transcriber.admit(recording, form.options, form.rules) as transcription:
                exchange.transcription = transcription
                await stream.send_transcript(transcription, keep_alive_s=self.policy.keep_alive)
        except Exception as error:
            if not stream.response.prepared:
                raise
            await stream.send_error(exchange.fail(error, request))
        return stream.response

    def _model_names(self) -> list[str]:
        dispatcher = self.transcriber.dispatcher
        try:
            weights = dispatcher.capabilities.weights
        except RequestError:  # no backend has been up yet
            weights = ""
        names = dict.fromkeys([weights, dispatcher.model, *self.policy.aliases])
        return [name for name in names if name not in ("", "*")]

    def _check_model(self, name: str | None) -> None:
        if name is None or name in self.policy.aliases or "*" in self.policy.aliases:
            return
        _ = self.transcriber.dispatcher.capabilities  # until a backend has named its model, the answer is 503
        names = self._model_names()
        if name.casefold() not in map(str.casefold, names):
            raise InvalidRequestError(
                f"The model {name[:100]!r} is not served here. Use one of {', '.join(names)}, "
                "or have the operator add it to api.aliases.",
                param="model",
                code="model_not_found",
                status=404,
            )

    def _model(self, name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "shortcue"}

    async def _list_models(self, _: web.Request) -> web.Response:
        return web.json_response(
            {"object": "list", "data": [self._model(name) for name in self._model_names()]}
        )

    async def _show_model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return web.json_response(self._model(request.match_info["name"]))
