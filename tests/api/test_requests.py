import asyncio
from dataclasses import replace

import numpy as np
import openai
import pytest

from controller.backends.backend import BackendError
from tests.support.fake_backend import FULL, STOCK, FakeBackend
from tests.support.served import TRANSCRIPTIONS, served
from tests.support.sounds import encode, noise, say, script, silence, wav
from tests.support.tone_model import tone_model

CLIP = wav(say(4))
FILE_PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


async def error_of(response, status):
    assert response.status == status
    assert response.headers["x-request-id"]
    assert "total;dur=" in response.headers["Server-Timing"]
    error = (await response.json())["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


async def open_upload(app, content_length):
    reader, writer = await asyncio.open_connection("127.0.0.1", app.port)
    writer.write(
        f"POST {TRANSCRIPTIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {content_length}\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n\r\n".encode()
    )
    return reader, writer


async def test_a_file_is_known_by_its_bytes_and_needs_no_other_field():
    async with served(FakeBackend(tone_model())) as app:
        response = await app.post(encode(say(4, rate_hz=48_000), "webm", "libopus", piped=True))
        assert (await response.json())["text"] == script(4)


@pytest.mark.filterwarnings("ignore::aiohttp.BadContentDispositionHeader")
@pytest.mark.parametrize(
    "disposition",
    [
        b"name=file; filename=a.wav; filename*=utf-8''a.wav",
        b'name="file"; filename="12" single; take 2; final.wav"',
        b'filename="C:\\Users\\caf\xe9.wav"; name="file"',
        b'name="file"',
    ],
)
async def test_a_files_name_cannot_get_in_the_way(disposition):
    body = b"--b\r\nContent-Disposition: form-data; " + disposition + b"\r\n\r\n" + CLIP + b"\r\n--b--"
    headers = {"Content-Type": 'multipart/form-data; boundary="b"'}
    async with served(FakeBackend(tone_model())) as app:
        response = await app.http.post(TRANSCRIPTIONS, data=body, headers=headers)
        assert (await response.json())["text"] == script(4)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"language": "pt_BR"}, {"language": "pt"}),
        ({"language": "English"}, {"language": "en"}),
        ({"language": "auto", "prompt": "", "temperature": "", "stream": "False"}, {"language": None}),
        ({"prompt": "undefined", "language": "null"}, {"prompt": "", "language": None}),
        ({"languages[]": "de"}, {"language": "de"}),
        ({"prompt": "Zoë's κ", "temperature": "0,3"}, {"prompt": "Zoë's κ", "temperature": 0.3}),
        ([("keywords[]", "Triton"), ("keywords[]", "vLLM")], {"prompt": "Triton, vLLM"}),
        ({"top_p": "1", "max_completion_tokens": "9", "chunking_strategy": "auto"}, {"temperature": 0}),
    ],
)
async def test_fields_reach_the_backend(fields, expected):
    async with served(FakeBackend()) as app:
        assert (await app.post(CLIP, fields)).status == 200
    assert {name: getattr(app.backend.queries[0], name) for name in expected} == expected


@pytest.mark.parametrize(
    "fields",
    [
        [("timestamp_granularities[]", "word"), ("timestamp_granularities[]", "segment")],
        [("timestamp_granularities", "word"), ("timestamp_granularities", "segment")],
        [("timestamp_granularities[0]", "word"), ("timestamp_granularities[1]", "segment")],
        [("timestamp_granularities", '["word", "segment"]')],
    ],
)
async def test_a_list_is_read_however_it_is_sent(fields):
    async with served(FakeBackend(tone_model())) as app:
        body = await (await app.post(CLIP, [("response_format", "verbose_json"), *fields])).json()
    assert (len(body["words"]), len(body["segments"])) == (4, 1)


async def test_a_request_can_ask_to_skip_noise():
    content = wav(np.concatenate([silence(10), say(4), silence(10)]) + noise(22, -50))
    strategy = {"type": "server_vad", "prefix_padding_ms": 1000, "silence_duration_ms": 2000}
    async with served(FakeBackend()) as app:
        await app.transcribe(content)
        await app.transcribe(content, chunking_strategy=strategy)
    assert [query.audio_s for query in app.backend.queries] == pytest.approx([22, 4.8], abs=0.15)


async def test_bad_fields_are_named_with_their_cause():
    cases = [
        ({"language": "klingon"}, "language", "'klingon' is not one of Whisper's languages"),
        ({"response_format": "diarized_json"}, "response_format", "one of json, text, srt"),
        ({"temperature": "nan"}, "temperature", "a number from 0 to 2"),
        ({"temperature": "-1"}, "temperature", "a number from 0 to 2"),
        ({"stream": "maybe"}, "stream", "true or false"),
        ({"stream": "true", "response_format": "srt"}, "stream", "srt cannot be streamed"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities", "need response_format"),
        ({"timestamp_granularities[]": "letter"}, "timestamp_granularities", "word or segment"),
        ({"channels": "left"}, "channels", "one of mix, split"),
        ({"include[]": "speakers"}, "include", "must be logprobs"),
        ({"to_language": "fr"}, "to_language", "only into English"),
        ({"chunking_strategy": "{oops"}, "chunking_strategy", "JSON object"),
        ([("language", "en"), ("language", "de")], "language", "more than once"),
        ({"languages[]": "en,de,fr,es,it,pt,nl,pl,sv"}, "languages", "at most 8"),
        ([("file", "again")], "file", "one file"),
        ({"prompt": "a" * 70_000}, None, "'prompt' is over"),
        ([("keywords[]", "a," * 30_000)] * 5, None, "together are over"),
        ([("extra", "")] * 300, None, "more than 256 fields"),
    ]
    async with served(FakeBackend()) as app:
        for fields, param, cause in cases:
            error = await error_of(await app.post(CLIP, fields), 400)
            assert (error["param"], error["type"]) == (param, "invalid_request_error")
            assert cause in error["message"]
    assert app.backend.queries == []


async def test_bad_uploads_are_400_with_their_cause():
    multipart = {"Content-Type": "multipart/form-data; boundary=b"}
    async with served(FakeBackend()) as app:
        cases = [
            (await app.post(None, {"model": "whisper-1"}), "no field named `file`"),
            (await app.post(None, {"file": "clip.wav"}), "put @ before the path"),
            (await app.post(b""), "empty"),
            (await app.post(b"%PDF-1.7" * 100), "not audio"),
            (await app.post(b"%PDF-1.7" * 100, {"stream": "true"}), "not audio"),
            (await app.http.post(TRANSCRIPTIONS, json={"file": "a.wav"}), "multipart/form-data"),
            (await app.http.post(TRANSCRIPTIONS, data=CLIP, headers=multipart), "malformed"),
            (await app.http.post(TRANSCRIPTIONS, data=FILE_PART + CLIP, headers=multipart), "cut short"),
            (
                await app.http.post(TRANSCRIPTIONS, headers={"Content-Type": "multipart/form-data"}),
                "boundary",
            ),
        ]
        for response, cause in cases:
            assert cause in (await error_of(response, 400))["message"]


@pytest.mark.parametrize(
    ("capabilities", "route", "fields", "param"),
    [
        (STOCK, "transcriptions", {}, "language"),
        (STOCK, "transcriptions", {"language": "en", "prompt": "Hi"}, "prompt"),
        (STOCK, "transcriptions", {"language": "en", "temperature": "0.5"}, "temperature"),
        (
            STOCK,
            "transcriptions",
            {"language": "en", "response_format": "verbose_json", "timestamp_granularities[]": "word"},
            "timestamp_granularities",
        ),
        (replace(FULL, translates=False), "translations", {}, "model"),
        (replace(FULL, languages=frozenset({"en"})), "transcriptions", {"language": "de"}, "language"),
    ],
)
async def test_what_the_model_cannot_do_is_a_400_that_says_so(capabilities, route, fields, param):
    async with served(FakeBackend(capabilities=capabilities)) as app:
        error = await error_of(await app.post(CLIP, fields, route=f"/v1/audio/{route}"), 400)
    assert (error["param"], error["code"]) == (param, "unsupported_value")


async def test_a_file_past_the_limits_is_a_413():
    async with served(FakeBackend(), audio={"max_upload": "200kB", "max_duration": "10min"}) as app:
        assert (await error_of(await app.post(wav(say(20))), 413))["code"] == "file_too_large"
        for long in (wav(silence(700, 8000), 8000, container="FLAC"), wav(silence(5), rate_hz=1)):
            for fields in ({}, {"stream": "true"}):
                assert "600 s" in (await error_of(await app.post(long, fields), 413))["message"]
        reader, writer = await open_upload(app, 10**12)
        assert b" 413 " in await reader.readline()  # without waiting for the body
        writer.close()
    assert app.backend.queries == []


async def test_a_stalled_upload_is_a_408():
    async with served(FakeBackend(), api={"upload_stall": "50ms"}) as app:
        reader, writer = await open_upload(app, 100_000)
        writer.write(FILE_PART + CLIP)
        assert b" 408 " in await reader.readline()
        writer.close()


async def test_models_are_listed_and_known_by_their_aliases():
    async with served(FakeBackend(capabilities=replace(FULL, weights="openai/whisper-base"))) as app:
        names = [model.id async for model in app.sdk.models.list()]
        assert names[:3] == ["openai/whisper-base", "fake-whisper", "whisper-1"]
        for name in names:
            assert (await app.sdk.models.retrieve(name)).id == name
            assert (await app.transcribe(CLIP, model=name)).text
        with pytest.raises(openai.NotFoundError, match="whisper-1") as refusal:
            await app.transcribe(CLIP, model="parakeet")
        assert refusal.value.code == "model_not_found"
    async with served(FakeBackend(), api={"aliases": ["*"]}) as app:
        assert (await app.transcribe(CLIP, model="parakeet")).text


async def test_unknown_routes_and_methods_get_the_same_error_body():
    async with served(FakeBackend()) as app:
        assert (await error_of(await app.http.post("/audio/transcriptions"), 404))["code"] == "unknown_url"
        response = await app.http.get(TRANSCRIPTIONS)
        assert (await error_of(response, 405))["code"] == "method_not_allowed"
        assert response.headers["Allow"] == "POST"


async def test_a_full_queue_is_a_429_with_retry_after():
    async with served(FakeBackend(), settings={"in_flight": 1, "max_requests": 1}) as app:
        app.backend.gate.clear()
        sent = [asyncio.create_task(app.post(CLIP)) for _ in range(4)]
        refused = await next(asyncio.as_completed(sent))
        assert (await error_of(refused, 429))["type"] == "rate_limit_error"
        assert 1 <= int(refused.headers["Retry-After"]) <= 120
        app.backend.gate.set()
        assert {response.status for response in await asyncio.gather(*sent)} == {200, 429}


async def test_no_backend_is_a_503():
    backend = FakeBackend()
    backend.up = False
    async with served(backend) as app:
        assert (await error_of(await app.post(CLIP), 503))["type"] == "server_error"
        assert (await app.http.get("/v1/models")).status == 200


async def test_a_backends_failure_is_a_502_with_its_cause():
    def fail(_):
        raise BackendError("The model ran out of memory.")

    async with served(FakeBackend(fail)) as app:
        assert "out of memory" in (await error_of(await app.post(CLIP), 502))["message"]


async def test_a_bug_is_a_500_that_shows_nothing_of_the_server(monkeypatch, caplog):
    def fail(*_):
        raise OSError("/srv/secret/path")

    monkeypatch.setattr("controller.api.openai.routes.render", fail)
    async with served(FakeBackend()) as app:
        assert "secret" not in str(await error_of(await app.post(CLIP), 500))
    assert "/srv/secret/path" in caplog.text
