"""The OpenAI-compatible backend, against a mock of vLLM's server."""

import asyncio
import socket
from contextlib import asynccontextmanager

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from controller.backends.backend import (
    BackendError,
    BackendOverloadedError,
    BackendUnavailableError,
    EngineCounts,
    Finish,
    InvalidWindowError,
    UnsuitableModelError,
    WindowQuery,
)
from controller.backends.openai.backend import OpenAIBackend
from controller.backends.server import Server, distinct_servers
from controller.cli import app as shortcue
from controller.core.request import Attributes, Task
from tests.support.fake_backend import until
from tests.support.mock_vllm import MODEL, MockVllm, error, event
from tests.support.served import served
from tests.support.sounds import say, script, wav

ELSEWHERE = [{"id": "whisper-1", "owned_by": "openai"}, {"id": "chat", "owned_by": "openai"}]
SPEACHES = [
    {"id": "silero_vad_v5", "task": "voice-activity-detection"},
    {"id": "someone/whisper-speech", "task": "text-to-speech"},
    {"id": "Systran/faster-distil-large-v3", "task": "automatic-speech-recognition"},
]


@asynccontextmanager
async def connected(server=None, **options):
    async with (server or MockVllm()).running() as server:
        backend = OpenAIBackend(server.url, **options)
        try:
            await backend.probe()
            yield server, backend
        finally:
            await backend.close()


async def test_a_window_is_one_streamed_call_that_gives_the_token_count():
    async with connected() as (server, backend):
        query = WindowQuery(say(6), Task.TRANSLATE, "fr", prompt="Noms: Zoë", temperature=0.2)
        reply = await backend.transcribe(query)
    [form] = server.forms
    assert (reply.text, reply.tokens, reply.finish) == (f" {script(6)}", 6, Finish.STOP)
    assert form.pop("samples") == pytest.approx(query.samples, abs=2**-16)
    sent = {"route": "translations", "model": MODEL, "language": "fr", "prompt": "Noms: Zoë"}
    assert form.items() >= (sent | {"temperature": "0.2", "max_completion_tokens": "224"}).items()


@pytest.mark.parametrize(("wanted", "language", "calls"), [(True, "de", 2), (False, None, 1)])
async def test_naming_the_language_costs_a_call_that_is_made_only_if_wanted(wanted, language, calls):
    async with connected() as (server, backend):
        reply = await backend.transcribe(WindowQuery(say(6), want_language=wanted))
    assert (reply.text, reply.language, len(server.forms)) == (f" {script(6)}", language, calls)
    assert server.forms[-1].get("language") == language


async def test_a_long_prompt_keeps_its_end_and_stays_text():
    async with connected() as (server, backend):
        await backend.transcribe(WindowQuery(say(1), language="en", prompt="word " * 999 + "<|endoftext|>."))
    prompt = server.forms[0]["prompt"]
    assert 150 < len(prompt.split()) < 220
    assert prompt.endswith(" word < |endoftext|>.")


async def test_through_the_daemon_every_format_has_every_word_and_kappa_is_learned():
    async with MockVllm().running() as server, served(OpenAIBackend(server.url, max_tokens=30)) as app:
        plain = await app.transcribe(wav(say(90)), model=MODEL)
        verbose = await app.transcribe(wav(say(90)), response_format="verbose_json")
        assert app.dispatcher.kappa(Attributes(language="de")) == pytest.approx(2, rel=0.1)
        with pytest.raises(openai.BadRequestError, match="no word timestamps"):
            await app.transcribe(
                wav(say(2)), response_format="verbose_json", timestamp_granularities=["word"]
            )
    assert plain.text == verbose.text == script(90)
    assert verbose.language == "german"
    assert len(verbose.segments) > 90 / 5
    for segment in verbose.segments:
        assert segment.text.split()[0] == script(1, round(2 * segment.start))


async def test_the_client_has_no_queue_of_its_own_and_cancelling_aborts():
    async with connected() as (server, backend):
        server.gate.clear()
        calls = [
            asyncio.create_task(backend.transcribe(WindowQuery(say(1), language="en"))) for _ in range(130)
        ]
        await until(lambda: server.open_calls == 130)
        for call in calls:
            call.cancel()
        await until(lambda: server.aborted == 130)
        assert backend.capabilities.cancels


def stream(*events):
    return web.Response(text="".join(events), content_type="text/event-stream")


HALF = event(choices=[{"delta": {"content": " Half"}}])


@pytest.mark.parametrize(
    ("respond", "kind", "words"),
    [
        (lambda: error(503, "Too many queued"), BackendOverloadedError, "503 Too many queued"),
        (lambda: error(429, "Slow down"), BackendOverloadedError, "429 Slow down"),
        (lambda: error(503, "Loading"), BackendUnavailableError, "503 Loading"),
        (lambda: error(404, "No such model"), BackendUnavailableError, "No such model"),
        (lambda: error(500, "Bad /opt/vllm/a.py"), BackendError, "500 Bad <path>"),
        (lambda: error(500, "Bad key sk-secret"), BackendError, "Bad key <key>"),
        (lambda: error(400, "Unsupported language: 'jw'"), InvalidWindowError, "Unsupported language"),
        (lambda: error(400, "Invalid audio data"), BackendError, "Invalid audio"),
        (lambda: web.Response(status=502, text="<html>"), BackendUnavailableError, "502"),
        (lambda: web.Response(status=307, headers={"Location": "/x"}), BackendUnavailableError, "redirects"),
        (lambda: web.Response(text="<html>"), BackendError, "does not follow"),
        (lambda: web.json_response({"text": None}), BackendError, "does not follow"),
        (lambda: stream(HALF), BackendUnavailableError, "before the transcript was complete"),
        (lambda: stream(HALF, event(error={"message": "Dead"}), "data: [DONE]\n\n"), BackendError, "Dead"),
    ],
)
async def test_a_failure_is_of_the_right_kind_and_never_half_a_transcript(monkeypatch, respond, kind, words):
    monkeypatch.setenv("SHORTCUE_BACKEND_API_KEY", "sk-secret")
    async with connected() as (server, backend):
        server.respond = lambda _: respond()
        with pytest.raises(BackendError, match=words) as caught:
            await backend.transcribe(WindowQuery(say(1), language="en"))
    assert type(caught.value) is kind


async def test_vllms_count_of_requests_is_given_in_windows():
    async with connected() as (server, backend):
        await backend.transcribe(WindowQuery(say(3), want_segments=True))
        assert (len(server.forms), await backend.counts()) == (2, EngineCounts(served=1))
        await backend.transcribe(WindowQuery(say(3), want_language=False))
        await backend.transcribe(WindowQuery(say(3), language="en"))
        assert await backend.counts() == EngineCounts(served=3)


async def test_vllms_running_and_waiting_requests_are_summed_over_its_engines():
    async with connected() as (server, backend):
        server.gauges = {"num_requests_running": [3.0, 4.0], "num_requests_waiting": [0.0, 2.0]}
        server.gauges["num_requests_waiting_by_reason"] = [2.0]
        assert await backend.counts() == EngineCounts(served=0, running=7, waiting=2)
        server.gauges["num_requests_waiting"] = ["NaN"]
        assert await backend.counts() == EngineCounts(served=0, running=7)


async def test_a_dead_engine_or_server_is_unavailable():
    async with connected() as (server, backend):
        server.healthy = False
        with pytest.raises(BackendUnavailableError, match="/health answers 503"):
            await backend.probe()
        server.healthy = True
        await backend.probe()
    with pytest.raises(BackendUnavailableError, match="no connection"):
        await backend.probe()
    await backend.close()


async def test_the_key_comes_from_the_environment_and_is_never_shown(monkeypatch):
    async with MockVllm(api_key="sk-right").running() as server:
        for key, words in (("", "wants an API key"), ("sk-wrong", "refuses the key"), ("sk-right\n", None)):
            monkeypatch.setenv("SHORTCUE_BACKEND_API_KEY", key)
            [named] = distinct_servers({"openai": [server.url, server.url.removesuffix("v1")]})
            backend = named.backend()
            outcome, *_ = await asyncio.gather(backend.probe(), return_exceptions=True)
            await backend.close()
            assert isinstance(outcome, UnsuitableModelError) == (words is not None)
            assert (words or "") in str(outcome)
            assert "sk-" not in str(outcome)


async def test_a_server_with_a_variable_of_its_own_is_not_sent_the_usual_key(monkeypatch):
    monkeypatch.setenv("SHORTCUE_BACKEND_API_KEY", "for-another-vendor")
    monkeypatch.setenv("OWN_KEY", "sk-own")
    async with connected(key_variable="OWN_KEY") as (server, _):
        assert server.keys == {"Bearer sk-own"}


async def test_keys_for_openai_and_for_the_daemon_never_reach_a_backend(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    monkeypatch.setenv("SHORTCUE_API_KEY", "for-the-daemon")
    monkeypatch.delenv("SHORTCUE_BACKEND_API_KEY", raising=False)
    async with MockVllm(api_key="sk-for-openai").running() as server:
        backend = Server("openai", server.url).backend()
        with pytest.raises(UnsuitableModelError, match="set SHORTCUE_BACKEND_API_KEY"):
            await backend.probe()
        await backend.close()
    assert server.keys == {""}


async def test_a_redirect_takes_neither_the_key_nor_the_audio_elsewhere(monkeypatch):
    monkeypatch.setenv("SHORTCUE_BACKEND_API_KEY", "sk-right")
    async with MockVllm().running() as other, connected() as (server, backend):
        server.respond = lambda _: web.Response(status=307, headers={"Location": f"{other.url}/models"})
        with pytest.raises(BackendUnavailableError, match="redirects"):
            await backend.transcribe(WindowQuery(say(1), language="en"))
    assert not other.hosts


@pytest.mark.parametrize(
    ("server", "model", "words"),
    [
        ({"transcribes": False}, None, f"Found: {MODEL}. Needed: POST .*/v1/audio/transcriptions"),
        ({}, "large", f"no model named 'large'. It has {MODEL}"),
        ({"cards": [{"id": "whisper-a"}, {"id": "whisper-b"}]}, None, "whisper-a, whisper-b. Name its"),
        ({"cards": SPEACHES[:1]}, None, "lists no models"),
        ({"cards": SPEACHES}, "silero_vad_v5", "no model named 'silero_vad_v5'. It has Systran"),
        ({"cards": SPEACHES}, "whisper-1", "no model named 'whisper-1'. It has Systran"),
        ({"cards": []}, None, "no models. Name its Whisper with --model"),
    ],
)
async def test_an_unsuitable_server_is_explained(server, model, words):
    with pytest.raises(UnsuitableModelError, match=words):
        async with connected(MockVllm(**server), model=model):
            pass


@pytest.mark.parametrize(
    ("root", "weights", "translates", "languages"),
    [
        ("/srv/private/whisper-large-v3-turbo/", "whisper-large-v3-turbo", False, None),
        (
            "/hub/models--openai--whisper-large-v3-turbo/snapshots/41f0",
            "openai/whisper-large-v3-turbo",
            False,
            None,
        ),
        ("openai/whisper-base.en", "openai/whisper-base.en", False, {"en"}),
        ("openai/whisper-large-v3", "openai/whisper-large-v3", True, None),
    ],
)
async def test_capabilities_follow_the_weights_behind_the_name(root, weights, translates, languages):
    cards = [{"id": name, "root": root, "owned_by": "vllm"} for name in ("speech", "alias")]
    async with connected(MockVllm(cards=cards)) as (_, backend):
        can = backend.capabilities
    assert (backend.model, can.weights, can.translates, can.languages) == (
        "speech",
        weights,
        translates,
        languages,
    )


@pytest.mark.parametrize(
    ("version", "takes_prompt"),
    [("0.34.1", False), ("0.9.2", False), (None, False), ("0.35.0rc1.dev9+g1a", True), ("1.0.0+cpu", True)],
)
async def test_a_vllm_that_would_garble_a_prompt_is_never_sent_one(version, takes_prompt):
    async with MockVllm(version=version).running() as server, served(OpenAIBackend(server.url)) as app:
        response = await app.post(wav(say(3)), {"prompt": "Zoë", "language": "en"})
        if not takes_prompt:
            assert (await response.json())["error"]["param"] == "prompt"
            with pytest.raises(BackendError, match="cannot take"):
                await app.backend.transcribe(WindowQuery(say(3), prompt="Zoë"))
    assert (response.status, bool(server.forms)) == ((200, True) if takes_prompt else (400, False))


@pytest.mark.parametrize("model", [None, "whisper-1"])
async def test_speaches_gives_its_recogniser_and_is_asked_for_timestamps(model):
    server = MockVllm(cards=SPEACHES)
    server.aliases["whisper-1"] = recogniser = SPEACHES[-1]["id"]
    server.respond = lambda _: web.json_response({"text": "Yes."})
    async with connected(server, model=model) as (_, backend):
        server.cards = [*SPEACHES, {**SPEACHES[-1], "id": "Systran/faster-whisper-tiny"}]  # downloaded later
        await backend.probe()
        for want_segments in (True, False):
            await backend.transcribe(WindowQuery(say(3), want_segments=want_segments))
    assert (backend.model, backend.capabilities.translates) == (model or recogniser, False)
    assert [form.get("without_timestamps") for form in server.forms] == ["false", None]


async def test_another_server_is_sent_only_the_standard_fields():
    segment = {"start": 0, "end": "1.5", "text": "Guten Tag.", "avg_logprob": -0.5}
    verbose = {"text": "Guten Tag.", "language": "german", "segments": [segment]}
    async with connected(MockVllm(cards=ELSEWHERE)) as (server, backend):
        server.respond = lambda _: web.json_response(verbose)
        reply = await backend.transcribe(WindowQuery(say(3), want_segments=True))
        assert not backend.capabilities.cancels
    [form] = server.forms
    assert form.keys() - {"samples", "route"} == {"model", "temperature", "response_format"}
    assert (form["model"], reply.language, reply.segments[0].end_s) == ("whisper-1", "de", 1.5)
    assert reply.tokens == pytest.approx(3, abs=1)


@pytest.mark.parametrize("cards", [None, ELSEWHERE])
@pytest.mark.parametrize(
    "verbose",
    [
        lambda: error(400, "Not for this model"),
        lambda: error(400, "This model cannot name the language"),
        lambda: error(501, "Not implemented"),
        lambda: web.json_response({"text": " 0", "segments": [{"text": " 0", "start": 0, "end": None}]}),
    ],
)
async def test_a_model_without_verbose_json_still_gives_its_text(cards, verbose):
    async with connected(MockVllm(cards=cards)) as (server, backend):
        server.respond = lambda form: verbose() if "verbose" in str(form) else server.as_vllm(form)
        reply = await backend.transcribe(WindowQuery(say(3), want_segments=True))
    assert reply.text == f" {script(3)}"


async def test_a_bare_server_is_served_and_is_not_asked_to_translate():
    async def transcribe(request):
        if "file" not in await request.post():
            request.transport.abort()
        return web.json_response({"text": "Yes."})

    async def not_implemented(_):
        return web.Response(status=501)

    app = web.Application()
    app.add_routes([web.post("/v1/audio/transcriptions", transcribe), web.get("/v1/models", not_implemented)])
    async with TestServer(app) as server:
        backend = OpenAIBackend(str(server.make_url("/v1")), "whisper")
        try:
            await backend.probe()
            reply = await backend.transcribe(WindowQuery(say(1), language="en"))
        finally:
            await backend.close()
    assert (reply.text, backend.capabilities.translates) == ("Yes.", False)


@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        (" https://[::1]/openai/v1/ ", "https://[::1]/openai/v1"),
        ("http://localhost/v1/audio/transcriptions", "http://localhost/v1"),
    ],
)
def test_an_address_is_read_as_people_write_it(given, base):
    assert OpenAIBackend(given).address == base


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--openai ftp://{}", "is not an HTTP address"),
        ("--openai {}x", "is not an HTTP address"),
        ("--openai http://me:secret@{}", "must have no password"),
        ("--openai {0} --triton {0}", "not both"),
        ("--openai {} --grpc-port 0", "cannot be used with --openai"),
    ],
)
def test_serve_refuses_options_that_cannot_work(options, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        result = CliRunner().invoke(shortcue, ["serve", "--port", "0", *options.format(address).split()])
    assert (result.exit_code, words in result.output, "secret" in result.output) == (2, True, False)
