"""What voice frameworks, gateways and SDKs send when left to themselves. tests/clients runs the real ones."""

import asyncio
import socket
from dataclasses import replace

import aiohttp
import openai
import pytest

from controller.backends.backend import WindowReply
from tests.support.fake_backend import FULL, STOCK, FakeBackend
from tests.support.realtime import RATE_HZ, calling, pause, pcm, phrases, words
from tests.support.served import served
from tests.support.sounds import noise, say, script, wav
from tests.support.tone_model import LOGPROB, tone_model
from tests.support.triton import read_speech

CLIP = wav(say(3))


@pytest.mark.parametrize(
    ("eagerness", "hangover_ms", "turns"), [(None, 500, 2), ("high", 250, 3), ("low", 1000, 1)]
)
async def test_semantic_vad_goes_by_pauses_as_long_as_its_eagerness_says(eagerness, hangover_ms, turns):
    async with served(FakeBackend(tone_model())) as app, calling(app.sdk) as caller:
        updated = await caller.update(turn_detection={"type": "semantic_vad", "eagerness": eagerness})
        await caller.send(
            pcm(pause(1), words(2), pause(0.25), words(2, 2), pause(0.7), words(2, 4), pause(2))
        )
        await caller.update()
        assert len(caller.seen("committed")) == turns
        assert " ".join(await caller.transcripts(turns)) == script(6)
    assert updated["session"]["audio"]["input"]["turn_detection"]["silence_duration_ms"] == hangover_ms


async def test_a_quiet_room_does_not_fill_the_buffer_of_a_client_that_commits():
    async with (
        served(FakeBackend(tone_model()), realtime={"max_buffered": "40s", "max_speed": 1e6}) as app,
        calling(app.sdk, turn_detection=None) as caller,
    ):
        await caller.send(pcm(noise(100 * RATE_HZ / 16_000, -60), words(3)), chunk_bytes=240_000)
        await caller.commit()
        assert await caller.transcripts(1) == [script(3)]
    assert not caller.seen("error")


@pytest.mark.parametrize("count", [0, 1])
async def test_a_drain_sends_an_uncommitted_quiet_room_only_if_a_word_was_said_in_it(count):
    async with served(FakeBackend(tone_model())) as app, calling(app.sdk, turn_detection=None) as caller:
        await caller.send(pcm(noise(12 * RATE_HZ / 16_000, -60), *[words(1)] * count))
        await caller.update()
        draining = asyncio.create_task(app.services.models.drain(60))
        assert await caller.until_closed() == (1001, "server_stopping")
        await draining
    assert [each["transcript"] for each in caller.seen("completed")] == [script(1)] * count


async def test_logprobs_come_with_json_streams_and_live_text_only_if_asked_for():
    def scores(entries):
        return [(each.token.strip(), bytes(map(int, each.bytes)).strip(), each.logprob) for each in entries]

    expected = [(word, word.encode(), LOGPROB) for word in script(3).split()]
    async with served(FakeBackend(tone_model())) as app, calling(app.sdk) as caller:
        assert (await app.transcribe(CLIP)).logprobs is None
        assert scores((await app.transcribe(CLIP, include=["logprobs"])).logprobs) == expected
        delta, done = [each async for each in await app.transcribe(CLIP, include=["logprobs"], stream=True)]
        assert scores(delta.logprobs) == scores(done.logprobs) == expected
        include = ["item.input_audio_transcription.logprobs"]
        await caller.sdk.session.update(session={"type": "transcription", "include": include})
        await caller.send(phrases(1))
        (completed,) = await caller.until("completed")
        assert [each["logprob"] for each in completed["logprobs"]] == [LOGPROB] * 3


async def test_a_model_with_no_logprobs_still_gives_its_text():
    async with served(FakeBackend(tone_model(), STOCK)) as app:
        reply = await app.transcribe(CLIP, language="en", include=["logprobs"])
    assert (reply.text, reply.logprobs) == (script(3), [])


def german_taken_for(detected):
    hear = tone_model(language=detected)
    return lambda query: replace(hear(query), avg_logprob=-0.1 if query.language == "de" else -0.4)


@pytest.mark.parametrize(("detected", "sent"), [("de", [None]), ("nl", [None, "en", "de"])])
async def test_detection_keeps_to_the_languages_named(detected, sent):
    backend = FakeBackend(german_taken_for(detected))
    async with served(backend) as app, calling(app.sdk, transcription={"languages": ["en", "de"]}) as caller:
        reply = await app.transcribe(CLIP, languages=["en", "de"])
        assert (reply.text, [each.code for each in reply.languages]) == (script(3), ["de"])
        assert [query.language for query in backend.queries] == sent
        assert all(query.full_pass for query in backend.queries[1:])
        await caller.send(phrases(1))
        assert (await caller.until("completed"))[0]["languages"] == [{"code": "de"}]


@pytest.mark.parametrize(("english", "status"), [(" Good day.", 502), (" guten Tag", 200)])
async def test_with_no_scores_a_translation_is_not_passed_off_as_the_transcript(english, status):
    def hear(query):
        text = english if query.language == "en" else " Guten Tag."
        return WindowReply(text, 3, language=query.language or "nl")

    async with served(FakeBackend(hear)) as app:
        reply = await app.post(wav(read_speech()[:16_000]), {"languages": "en,de"})
        assert reply.status == status, await reply.text()


async def test_a_long_recording_stays_in_the_named_language_that_was_detected():
    async with served(FakeBackend(german_taken_for("nl")), audio={"window": "4s"}) as app:
        assert (await app.transcribe(wav(say(20)), languages=["en", "de"])).text == script(20)
    assert [query.language for query in app.backend.queries[:3]] == [None, "en", "de"]
    assert {query.language for query in app.backend.queries[3:]} == {"de"}


@pytest.mark.parametrize(
    ("capabilities", "cause"),
    [(STOCK, "cannot detect"), (replace(FULL, languages=frozenset({"en"})), "does not know German")],
)
async def test_several_languages_are_refused_by_a_model_that_could_only_guess(capabilities, cause):
    async with served(FakeBackend(tone_model(), capabilities)) as app:
        with pytest.raises(openai.BadRequestError, match=cause):
            await app.transcribe(CLIP, languages=["en", "de"])


async def test_gpt_transcribe_names_the_language_that_it_detected():
    async with served(FakeBackend(tone_model(language="fr"))) as app:
        reply = await app.transcribe(CLIP, model="gpt-transcribe")
        *_, done = [each async for each in await app.transcribe(CLIP, model="gpt-transcribe", stream=True)]
        assert (await app.transcribe(CLIP)).languages is None
    assert [each.code for each in reply.languages] == [each.code for each in done.languages] == ["fr"]
    assert [query.want_language for query in app.backend.queries] == [True, True, False]


async def test_whisper_1_ignores_stream_for_a_format_that_cannot_be_streamed():
    async with served(FakeBackend(tone_model())) as app:
        reply = await app.post(
            CLIP, {"model": "whisper-1", "stream": "true", "response_format": "verbose_json"}
        )
        assert [segment["text"].strip() for segment in (await reply.json())["segments"]] == [script(3)]


async def test_a_dated_name_is_served_if_its_alias_is():
    async with served(FakeBackend(tone_model())) as app, calling(app.sdk) as caller:
        assert (await app.transcribe(CLIP, model="gpt-4o-mini-transcribe-2025-12-15")).text == script(3)
        with pytest.raises(openai.NotFoundError):
            await app.transcribe(CLIP, model="gpt-4o-2024-08-06")
        updated = await caller.update(transcription={"model": "gpt-live-transcribe-2026-05-01"})
        assert updated["session"]["audio"]["input"]["turn_detection"] is None


@pytest.mark.parametrize(
    ("sdk", "quota", "advice"), [("js", "2s", None), ("js", "1.2s", "false"), ("python", "1.2s", None)]
)
async def test_an_sdk_that_would_not_wait_long_enough_is_told_not_to_retry(sdk, quota, advice):
    access = {"tenants": [{"name": "default", "audio_per_minute": quota}]}
    async with served(FakeBackend(), access=access) as app:
        await app.transcribe(wav(say(6)))
        refused = await app.post(CLIP, headers={"x-stainless-lang": sdk})
    assert (refused.status, refused.headers.get("x-should-retry")) == (429, advice)
    assert (int(refused.headers["Retry-After"]) > 60) == (quota == "1.2s")


async def test_health_is_readiness_and_needs_no_key():
    async with served(FakeBackend(), access={"tenants": [{"keys": "the-key"}]}) as app:
        assert (await app.http.get("/health")).status == 200
        await app.services.models.drain(0)
        assert (await app.http.get("/health")).status == 503


async def test_on_a_supervisors_socket_a_client_that_comes_in_a_drain_waits_for_the_next_daemon():
    with socket.create_server(("127.0.0.1", 0)) as held:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{held.getsockname()[1]}") as http:
            async with served(FakeBackend(), passed=[held.dup()]) as first:
                await first.services.models.drain(0)
                connecting = asyncio.ensure_future(http.ws_connect("/v1/realtime"))
                assert not (await asyncio.wait([connecting], timeout=0.05))[0]
            async with served(FakeBackend(), passed=[held.dup()]), await connecting as live:
                assert (await live.receive_json())["type"] == "session.created"
