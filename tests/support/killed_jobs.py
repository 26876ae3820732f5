"""Submits jobs to a real daemon process, and kills it with SIGKILL at random moments.

Its backend is a server in this process that transcribes tones, so the right text is known, and so is every
window that was sent.
"""

import asyncio
import json
import random
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web

from tests.support.daemon_process import daemon_process
from tests.support.jobs import JOBS, JobClient, audio_files
from tests.support.mock_vllm import MODEL, MockVllm
from tests.support.raw_http import form, head
from tests.support.sounds import RATE_HZ, listen, say, wav

# With no stated cap, the checks would send every window again in halves, since none ends a sentence.
_POLICY = "in_flight: 4\norder: deadline\nbackend: {max_tokens: 440}"
_SENDERS, _UPLOAD_PIECES = 2, 5
_CONTENT_TYPE = head(0).decode().partition("Content-Type: ")[2].partition("\r")[0]


class ToneServer(MockVllm):
    def __init__(self, window_s):
        super().__init__(cards=[{"id": MODEL}], version="")
        self.sent_s = self.answered_s = self.in_flight_s = 0.0  # of audio
        self._window_s = window_s

    async def _audio(self, request):
        with suppress(ConnectionError):
            response = await super()._audio(request)
            if not isinstance(response, dict):
                return response
            samples = response["samples"]
            audio_s = len(samples) / RATE_HZ
            self.sent_s += audio_s
            self.in_flight_s += audio_s
            heard = listen(samples)
            try:
                await asyncio.sleep(self._window_s * random.uniform(0.5, 1.5))
            finally:
                self.in_flight_s -= audio_s
            self.answered_s += audio_s
            segments = [
                {"text": f" {word}", "start": start_s, "end": end_s, "avg_logprob": 0.0}
                for word, start_s, end_s in heard
            ]
            text = "".join(segment["text"] for segment in segments)
            return web.json_response({"language": "en", "text": text, "segments": segments})
        return web.Response(status=400)

    def as_vllm(self, form):
        self.forms.clear()
        return form


@dataclass
class Trial:
    server: ToneServer
    ids: dict[int, str] = field(default_factory=dict)  # of the recordings that got a 202
    results: dict[int, object] = field(default_factory=dict)  # verbose_json, or the refusal of it
    completions: Counter[str] = field(default_factory=Counter)  # in the log
    stored_jobs: int = 0
    files_left: int = 0
    uploading: int = 0
    kills_in_uploads: int = 0
    in_flight_at_kills_s: float = 0.0


async def run_trial(words, lives_s, *, window_s, upload_s):
    """Recording n is `say(words[n], n)`. The daemon is killed after each of `lives_s`, and then spared."""
    trial = Trial(ToneServer(window_s))
    with TemporaryDirectory() as state:
        async with trial.server.running():
            for life_s in [*lives_s, None]:
                with ExitStack() as stack:
                    starting = daemon_process("--openai", trial.server.url, policy=_POLICY, state=state)
                    daemon = await asyncio.to_thread(stack.enter_context, starting)
                    async with aiohttp.ClientSession(daemon.url) as http:
                        await _live(trial, daemon, JobClient(http), words, life_s, upload_s)
                    await asyncio.to_thread(daemon.process.wait)
                    lines = (json.loads(line) for line in daemon.log.split("\n")[:-1] if line.startswith("{"))
                    trial.completions.update(
                        line["id"]
                        for line in lines
                        if (line["route"], line["outcome"]) == ("job", "completed")
                    )
                    assert "Traceback" not in daemon.log, daemon.log
        trial.files_left = len(audio_files(Path(state)))
    return trial


async def _live(trial, daemon, client, words, life_s, upload_s):
    unsent = (number for number in range(len(words)) if number not in trial.ids)

    async def drip(body):
        size = len(body) // _UPLOAD_PIECES + 1
        for start in range(0, len(body), size):
            await asyncio.sleep(upload_s / _UPLOAD_PIECES)
            yield body[start : start + size]

    async def send():
        for number in unsent:
            headers = {"Content-Type": _CONTENT_TYPE, "Idempotency-Key": str(number)}
            body = form(wav(say(words[number], number)), language="en")
            trial.uploading += 1
            try:
                status, job = await client.call("POST", JOBS, headers, data=drip(body))
            except aiohttp.ClientError:
                return
            finally:
                trial.uploading -= 1
            assert status == 202, job
            trial.ids[number] = job["id"]

    sending = asyncio.gather(*(send() for _ in range(_SENDERS)))
    if life_s is None:
        await sending
        for number, job_id in trial.ids.items():
            await client.until(job_id, timeout_s=200)
            query = {"response_format": "verbose_json"}
            _, trial.results[number] = await client.call("GET", f"{JOBS}/{job_id}/result", params=query)
        trial.stored_jobs = (await client.call("GET", "/status"))[1]["jobs"]["stored"]
        daemon.process.terminate()
        return
    await asyncio.sleep(life_s)
    trial.kills_in_uploads += trial.uploading > 0
    trial.in_flight_at_kills_s += trial.server.in_flight_s
    daemon.process.kill()
    await sending
