"""`shortcue transcribe --live` as a process, against the real API."""

import asyncio
import json
import os
import signal
import ssl
import sys

import numpy as np
import trustme
from aiohttp import web

from controller.api.app import create_app
from controller.backends.backend import InvalidWindowError
from controller.cli.client import Request
from controller.cli.live import transcribe_live
from tests.support import sounds
from tests.support.fake_backend import FakeBackend, until
from tests.support.realtime import pause, pcm, words
from tests.support.redirecting import redirecting
from tests.support.served import served
from tests.support.sounds import script
from tests.support.tone_model import tone_model

KEY = "a-key-that-is-long-enough"


async def start(url, *arguments, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    command = [sys.executable, "-m", "controller", "transcribe", "--url", url, *arguments]
    return await asyncio.create_subprocess_exec(*command, env=os.environ | variables, **pipes)


async def run(url, *arguments, stdin=b"", **variables):
    process = await start(url, *arguments, **variables)
    output, errors = await process.communicate(stdin)
    return process.returncode, output.decode(), errors.decode()


async def test_a_file_goes_over_tls_with_a_key_both_live_and_whole(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    file = tmp_path / "talk.wav"
    file.write_bytes(sounds.wav(np.concatenate([sounds.say(1), sounds.silence(0.7), sounds.say(1, 1)])))
    async with served(FakeBackend(tone_model()), access={"tenants": [{"name": "app", "keys": [KEY]}]}) as app:
        runner = web.AppRunner(create_app(app.services))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        url, trust = (
            f"https://127.0.0.1:{runner.addresses[0][1]}",
            {"SSL_CERT_FILE": str(tmp_path / "ca.pem")},
        )
        live, whole, keyless = await asyncio.gather(
            run(url, "--live", "--format", "json", file, SHORTCUE_API_KEY=KEY, **trust),
            run(url, file, SHORTCUE_API_KEY=KEY, **trust),
            run(url, "--live", file, SHORTCUE_API_KEY="", **trust),
        )
        await runner.cleanup()
    first, second = map(json.loads, live[1].splitlines())
    assert (live[0], first["text"], second["text"], second["end"]) == (0, script(1), script(1, 1), 1.7)
    assert whole == (0, script(2) + "\n", "")
    assert keyless[0] == 1 and "SHORTCUE_API_KEY" in keyless[2]


async def test_a_pipe_gets_text_while_it_is_open_and_ctrl_c_keeps_the_last_words():
    async with served(FakeBackend(tone_model())) as app:
        process = await start(f"127.0.0.1:{app.port}", "--live", "-")
        process.stdin.write(pcm(pause(0.2), words(1), pause(0.6), words(1, 1)))
        assert (await process.stdout.readline()).decode() == script(1) + "\n"
        (connection,) = app.services.live_sessions
        await until(lambda: connection._session.position_ms == 1800)
        process.send_signal(signal.SIGINT)
        assert (await process.stdout.read()).decode() == script(1, 1) + "\n"
        assert await process.wait() == 0
        process.stdin.close()


async def test_ctrl_c_after_the_audio_has_ended_still_waits_for_the_text(tmp_path, capsys):
    file = tmp_path / "talk.wav"
    file.write_bytes(sounds.wav(sounds.say(1)))
    async with served(FakeBackend(tone_model())) as app:
        app.backend.gate.clear()
        request = Request(f"http://127.0.0.1:{app.port}", {}, {}, wants_json=False)
        command = asyncio.create_task(transcribe_live(request, str(file), None))
        await until(lambda: app.dispatcher.scheduler.open_requests)
        command.cancel()
        app.backend.gate.set()
        assert await command == 0
    assert capsys.readouterr() == (script(1) + "\n", "")


async def test_a_daemon_that_stops_in_mid_stream_is_a_failure_with_its_reason(tmp_path, capsys):
    file = tmp_path / "talk.wav"
    file.write_bytes(sounds.wav(sounds.silence(20)))
    async with served(FakeBackend(tone_model())) as app:
        request = Request(f"http://127.0.0.1:{app.port}", {}, {}, wants_json=False)
        command = asyncio.create_task(transcribe_live(request, str(file), None))
        await until(lambda: app.services.live_sessions)
        await app.services.models.drain(60)
        assert await command == 1
    assert "closed early (server_stopping)" in capsys.readouterr().err


async def test_a_piped_wav_keeps_its_own_rate_and_an_utterance_that_fails_is_named():
    def respond(query):
        if len(backend.queries) == 1:
            raise InvalidWindowError("The model refused it.")
        return tone_model()(query)

    backend = FakeBackend(respond)
    voice = np.concatenate([sounds.silence(0.4), sounds.say(1), sounds.silence(0.7), sounds.say(1, 1)])
    async with served(backend) as app:
        url = f"127.0.0.1:{app.port}"
        (code, output, errors), other, unknown = await asyncio.gather(
            run(url, "--live", "-", stdin=sounds.wav([voice, voice])),
            run(url, "--live", "-", stdin=sounds.wav(voice, container="FLAC")),
            run(url, "--live", "--language", "xx", "-"),
        )
    assert (code, output) == (1, script(1, 1) + "\n")
    assert "no text for 0.1 to 1.2 s" in errors and "The model refused it." in errors
    assert other[0] == 1 and "must be 16-bit PCM" in other[2]
    assert unknown[0] == 1 and "xx" in unknown[2]


async def test_a_redirect_is_not_followed(capsys):
    async with redirecting() as servers:
        request = Request(servers.url, {"Authorization": f"Bearer {KEY}"}, {}, wants_json=False)
        assert await transcribe_live(request, "-", None) == 1
    assert (len(servers.keys), servers.other_requests) == (1, [])
    assert "HTTP 307" in capsys.readouterr().err
