"""A server that behaves as vLLM's was recorded to, and transcribes the tones of `sounds.say`.

It has vLLM's traps: `json` has no token count, `verbose_json` hears a word differently and leaves out
what follows its last closed segment, and only `verbose_json` names the language.
"""

import asyncio
import io
import json
from contextlib import asynccontextmanager

import soundfile
from aiohttp import web

from tests.support.sounds import listen

MODEL = "openai/whisper-tiny"
SEGMENT_WORDS = 4


def error(status, message):
    body = {"message": message, "type": "Error", "param": None, "code": status}
    return web.json_response({"error": body}, status=status)


def event(**fields):
    return f"data: {json.dumps({'object': 'transcription.chunk', **fields}, ensure_ascii=False)}\n\n"


class MockVllm:
    """Clear `gate` to hold requests. Set `respond` to answer them otherwise."""

    def __init__(self, *, cards=None, api_key=None, transcribes=True, version="0.35.0"):
        self.cards = [{"id": MODEL, "root": MODEL, "owned_by": "vllm"}] if cards is None else cards
        self.api_key = api_key
        self.transcribes = transcribes
        self.version = version
        self.url = ""
        self.aliases = {}
        self.healthy = True
        self.respond = self.as_vllm
        self.forms, self.traceparents = [], []
        self.gauges = {}  # by name, a value for each engine
        self.hosts, self.keys = set(), set()
        self.open_calls = self.aborted = 0
        self.gate = asyncio.Event()
        self.gate.set()

    @asynccontextmanager
    async def running(self, host="127.0.0.1", port=0, tls=None):
        app = web.Application(middlewares=[self._authenticate], client_max_size=25 * 2**20)
        app.add_routes([web.get("/v1/models", self._models), web.get("/health", self._health)])
        app.add_routes([web.get("/metrics", self._metrics), web.get("/version", self._version)])
        app.router.add_get("/v1/models/{name:.+}", self._model)
        if self.transcribes:
            app.add_routes([web.post("/v1/audio/{route:transcriptions|translations}", self._audio)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=1024, ssl_context=tls).start()
            self.port = runner.addresses[0][1]
            self.url = f"{'https' if tls else 'http'}://{host}:{self.port}/v1"
            yield self
        finally:
            await runner.cleanup()

    def as_vllm(self, form):
        if form["model"] not in [card["id"] for card in self.cards]:
            return error(404, f"The model `{form['model']}` does not exist.")
        heard = listen(form["samples"])
        cap = int(form.get("max_completion_tokens", 444))
        if form.get("response_format") == "verbose_json":
            if "stream" in form:
                return error(400, "verbose_json format doesn't support streaming case")
            return self._verbose(heard[:cap], form)
        words = [f" {word}" for word, _, _ in heard[:cap]]
        if "stream" not in form:
            return web.json_response({"text": "".join(words), "usage": {"type": "duration", "seconds": 1}})
        stopped = len(heard) < cap
        events = [event(choices=[{"delta": {"content": word}}]) for word in words]
        last = {"delta": {"content": ""}, "finish_reason": "stop" if stopped else "length"}
        events.append(event(choices=[last]))
        if "stream_include_usage" in form:
            events.append(event(choices=[], usage={"completion_tokens": len(words) + stopped}))
        return web.Response(text="".join(events) + "data: [DONE]\n\n", content_type="text/event-stream")

    def _verbose(self, heard, form):
        segments = []
        for first in range(0, len(heard) - SEGMENT_WORDS + 1, SEGMENT_WORDS):
            group = heard[first : first + SEGMENT_WORDS]
            text = "".join(f" {word}" for word, _, _ in group) + "ed" * (first == 0)
            times = {"start": group[0][1], "end": group[-1][2]}
            segments.append({**times, "text": text, "tokens": [7] * len(group), "no_speech_prob": None})
        text = "".join(segment["text"] for segment in segments)
        return web.json_response({"language": form.get("language", "de"), "text": text, "segments": segments})

    @web.middleware
    async def _authenticate(self, request, handler):
        self.hosts.add(request.host)
        self.traceparents += request.headers.getall("traceparent", [])
        offered = request.headers.get("Authorization", "")
        self.keys.add(offered)
        if self.api_key and request.path.startswith("/v1") and offered != f"Bearer {self.api_key}":
            return error(401, f"Incorrect API key provided: {offered}")
        return await handler(request)

    async def _models(self, _):
        return web.json_response({"object": "list", "data": self.cards})

    async def _model(self, request):
        name = self.aliases.get(request.match_info["name"], request.match_info["name"])
        card = next((card for card in self.cards if card["id"] == name), None)
        return web.json_response(card) if card else error(404, f"Model '{name}' not found")

    async def _version(self, _):
        return web.json_response({"version": self.version}) if self.version else error(404, "Not Found")

    async def _health(self, _):
        return web.Response(status=200 if self.healthy else 503)

    async def _metrics(self, _):
        line = 'vllm:request_success_total{{engine="0",finished_reason="{}",model_name="w"}} {:.1f}\n'
        text = line.format("stop", len(self.forms)) + line.format("abort", 7)
        text += line.format("length", sum("language" not in form for form in self.forms))  # its detections
        for name, values in self.gauges.items():
            text += f"# TYPE vllm:{name} gauge\n"
            text += "".join(f'vllm:{name}{{engine="{n}",model_name="w"}} {v}\n' for n, v in enumerate(values))
        return web.Response(text=text)

    async def _audio(self, request):
        form = dict(await request.post())
        if "file" not in form:
            return error(400, "1 validation error")
        with form.pop("file").file as file:
            form["samples"], _ = soundfile.read(io.BytesIO(file.read()), dtype="float32")
        form["route"] = request.match_info["route"]
        self.forms.append(form)
        self.open_calls += 1
        try:
            await self.gate.wait()
            return self.respond(form)
        except asyncio.CancelledError:
            self.aborted += 1
            raise
        finally:
            self.open_calls -= 1
