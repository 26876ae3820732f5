"""The client against a scripted server, for which a file's content says how to reply."""

import asyncio
import json
import socket
import time
from pathlib import Path

import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner

from controller.cli.transcribe import transcribe


def refusal(status, message, headers=None):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


class Daemon:
    def __init__(self):
        self.url = None
        self.seen = []
        self.times = []
        self.refusals = []  # served first
        self.fast_is_done = asyncio.Event()

    async def handle(self, request):
        form = dict(await request.post())
        with form.pop("file").file as upload:
            said = upload.read().decode()
        self.seen.append((request.path, form, said))
        self.times.append(time.monotonic())
        if self.refusals:
            return self.refusals.pop(0)
        if said == "noise":
            return refusal(400, "the file is not audio")
        if said == "crash":
            request.transport.abort()
        if said == "slow":
            await asyncio.wait_for(self.fast_is_done.wait(), 10)
        if said == "fast":
            self.fast_is_done.set()
        if "json" in form["response_format"]:
            return web.json_response({"text": said})
        return web.Response(text=said + "\n")

    async def run(self, *arguments, stdin=None):
        app = typer.Typer()
        app.command()(transcribe)
        arguments = ["--url", self.url, *arguments]
        return await asyncio.to_thread(CliRunner().invoke, app, arguments, stdin, catch_exceptions=False)


@pytest.fixture
async def daemon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    daemon = Daemon()
    app = web.Application()
    app.router.add_post("/v1/audio/{task}", daemon.handle)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    daemon.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield daemon
    await runner.cleanup()


def clip(said):
    Path(f"{said}.wav").write_bytes(said.encode())
    return f"{said}.wav"


async def test_one_file_prints_only_its_text(daemon):
    result = await daemon.run(clip("grüß [dich]"))
    assert (result.exit_code, result.stdout, result.stderr) == (0, "grüß [dich]\n", "")
    assert daemon.seen == [
        ("/v1/audio/transcriptions", {"model": "whisper-1", "response_format": "text"}, "grüß [dich]")
    ]


async def test_a_name_that_is_not_utf_8_is_no_obstacle(daemon):
    await asyncio.to_thread(Path(clip("hello")).rename, name := "caf\udce9.wav")
    result = await daemon.run(name)
    assert (result.exit_code, result.stdout) == (0, "hello\n")


async def test_options_reach_the_daemon(daemon):
    await daemon.run(clip("a"), "--translate", "--language=de", "--format=SRT", "--prompt=Köln", "--model=m")
    fields = {"model": "m", "response_format": "srt", "language": "de", "prompt": "Köln"}
    assert daemon.seen == [("/v1/audio/translations", fields, "a")]


async def test_several_files_are_sent_together_and_printed_in_order(daemon):
    result = await daemon.run(clip("slow"), clip("fast"))
    assert result.stdout == "==> slow.wav <==\nslow\n\n==> fast.wav <==\nfast\n\n"


async def test_several_json_replies_are_one_object_a_line(daemon):
    result = await daemon.run(clip("a"), clip("b"), "--format", "json")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"file": "a.wav", "text": "a"},
        {"file": "b.wav", "text": "b"},
    ]


async def test_bad_files_do_not_lose_the_others(daemon):
    result = await daemon.run("absent.wav", ".", clip("noise"), clip("crash"), clip("good"))
    assert (result.exit_code, result.stdout) == (1, "==> good.wav <==\ngood\n\n")
    absent, folder, noise, crash, total = result.stderr.splitlines()
    assert absent == "absent.wav: cannot be read: No such file or directory"
    assert folder == ".: cannot be read: Is a directory; for a folder, add --out FOLDER"
    assert noise == "noise.wav: the file is not audio (HTTP 400)"
    assert crash.startswith("crash.wav: the connection broke")
    assert total == "1 of 5 files were transcribed"


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"Retry-After": "0.1"}, 0.1),
        ({"Retry-After": "500", "retry-after-ms": "100"}, 0.1),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
    ],
)
async def test_it_waits_as_told_and_sends_the_whole_file_again(daemon, headers, wait_s):
    daemon.refusals = [refusal(429, "the queue is full", headers)]
    result = await daemon.run(clip("hello"))
    assert (result.exit_code, result.stdout) == (0, "hello\n")
    assert f"the queue is full (HTTP 429); trying again in {wait_s} s" in result.stderr
    assert daemon.times[1] - daemon.times[0] >= wait_s


async def test_standard_input_survives_a_retry(daemon):
    daemon.refusals = [refusal(503, "starting", {"Retry-After": "0"})]
    assert (await daemon.run("-", stdin=b"piped")).stdout == "piped\n"


@pytest.mark.parametrize(
    ("headers", "tries"),
    [
        ({"Retry-After": "0"}, 4),
        ({}, 1),
        ({"Retry-After": "soon"}, 1),
        ({"Retry-After": "3600"}, 1),
        ({"Retry-After": "0", "x-should-retry": "false"}, 1),
    ],
)
async def test_it_gives_up_on_a_daemon_that_stays_busy(daemon, headers, tries):
    daemon.refusals = [refusal(503, "draining", headers) for _ in range(10)]
    result = await daemon.run(clip("a"))
    assert (result.exit_code, len(daemon.seen)) == (3, tries)
    assert result.stderr.endswith("a.wav: draining (HTTP 503)\n")


async def test_a_daemon_that_is_down_is_reported_once(daemon):
    with socket.socket() as held:  # bound but not listening, so that nothing else can be there
        held.bind(("127.0.0.1", 0))
        daemon.url = f"127.0.0.1:{held.getsockname()[1]}"
        result = await daemon.run(*map(clip, "abcdef"))
    message, total = result.stderr.splitlines()
    assert (result.exit_code, total) == (4, "0 of 6 files were transcribed")
    assert f"{daemon.url} (Connection refused). Start it with `shortcue serve`" in message


async def test_the_url_may_be_an_openai_base_url(daemon):
    daemon.url += "/v1/"
    assert (await daemon.run(clip("a"))).stdout == "a\n"


@pytest.mark.parametrize("status", [200, 404])
async def test_another_servers_page_is_not_printed_as_a_transcript(daemon, status):
    daemon.refusals = [web.Response(status=status, text="<h1>Hello</h1>", content_type="text/html")]
    result = await daemon.run(clip("a"))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "is --url right?" in result.stderr


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port", "http://["])
async def test_a_malformed_url_is_a_usage_error(daemon, url):
    daemon.url = url
    assert (await daemon.run(clip("a"))).exit_code == 2


async def test_it_can_allow_damage_and_shows_each_warning_apart_from_the_text(daemon):
    warnings = [("x-shortcue-warning", f"code: Warning {number}.") for number in (1, 2)]
    daemon.refusals.append(web.Response(text="the rest\n", headers=warnings))
    result = await daemon.run(name := clip("broken"), "--allow-damaged")
    assert daemon.seen[0][1]["allow_damaged"] == "true"
    assert (result.exit_code, result.stdout) == (0, "the rest\n")
    assert result.stderr == f"{name}: warning: Warning 1.\n{name}: warning: Warning 2.\n"
