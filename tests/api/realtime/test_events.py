"""The protocol, as the official SDK speaks it."""

import asyncio
import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import soundfile

from controller.audio.turns import VoiceDetector
from controller.backends.backend import InvalidWindowError, WindowReply
from controller.service.record import Stage
from tests.support import sounds
from tests.support.fake_backend import FULL, STOCK, FakeBackend, until
from tests.support.frontend import collect_ended
from tests.support.realtime import RATE_HZ, calling, kind, pause, pcm, phrases, words
from tests.support.served import served
from tests.support.sounds import script
from tests.support.tone_model import tone_model

INPUT = "session.audio.input"


@pytest.fixture
async def app():
    """With no context, utterances that come faster than real time are all queued at once."""
    async with served(FakeBackend(tone_model()), realtime={"context": False}) as app:
        yield app


def update(**audio_input):
    return {"type": "session.update", "session": {"type": "transcription", "audio": {"input": audio_input}}}


@pytest.mark.parametrize("chunk_bytes", [961, 10**6])
async def test_an_utterance_gets_its_events_in_order(app, chunk_bytes):
    async with calling(app.sdk) as caller:
        await caller.send(phrases(1), chunk_bytes)
        assert await caller.transcripts(1) == [script(3)]
    _, started, stopped, *_, delta, completed = caller.events
    expected = "created speech_started speech_stopped committed added done delta completed"
    assert list(map(kind, caller.events)) == expected.split()
    assert (started["audio_start_ms"], stopped["audio_end_ms"]) == (700, 2800)
    assert started["item_id"] == stopped["item_id"] == delta["item_id"] == completed["item_id"]
    assert (delta["delta"], completed["usage"]["seconds"]) == (script(3), 2.1)
    assert len({event["event_id"] for event in caller.events}) == len(caller.events)


async def test_a_stalled_backend_holds_up_no_boundary_and_loses_no_audio():
    async with served(FakeBackend(tone_model())) as app, calling(app.sdk) as caller:
        app.backend.gate.clear()
        await caller.send(phrases(12))
        committed = await caller.until("committed", 12)
        await caller.update()
        assert [event["audio_end_ms"] for event in caller.seen("speech_stopped")] == [
            *range(2800, 31000, 2500)
        ]
        assert not caller.seen("delta")
        app.backend.gate.set()
        assert " ".join(await caller.transcripts(12)) == script(36)
    assert all(later["previous_item_id"] == earlier["item_id"] for earlier, later in pairwise(committed))


async def test_text_and_failures_keep_the_order_of_speech_whatever_finishes_first(app):
    first_may_end = asyncio.Event()

    async def respond(query):
        reply = tone_model()(query)
        if reply.text.strip() == script(3):
            await first_may_end.wait()
        if reply.text.strip() == script(3, 3):
            raise InvalidWindowError("The model refused it.")
        return reply

    app.backend.respond = respond
    async with calling(app.sdk) as caller:
        await caller.send(phrases(3))
        await until(lambda: len(app.backend.queries) == 3 and app.dispatcher.scheduler.open_requests == 1)
        first_may_end.set()
        assert await caller.transcripts(2) == [script(3), script(3, 6)]
    one, two, three = (event["item_id"] for event in caller.seen("committed"))
    told = [(kind(event), event["item_id"]) for event in caller.events if "content_index" in event]
    assert told == [
        ("delta", one),
        ("completed", one),
        ("failed", two),
        ("delta", three),
        ("completed", three),
    ]
    assert "The model refused it." in caller.seen("failed")[0]["error"]["message"]


async def test_a_manual_commit_may_be_longer_than_a_window(app):
    async with calling(app.sdk, turn_detection=None) as caller:
        await caller.send(pcm(words(140)), 10**7)
        await caller.commit()
        assert await caller.transcripts(1) == [script(140)]
    assert [event["delta"] for event in caller.seen("delta")][1].startswith(" ")
    assert "".join(event["delta"] for event in caller.seen("delta")) == script(140)
    assert not caller.seen("speech_started")


async def test_a_commit_ends_a_turn_and_a_clear_forgets_one(app):
    async with calling(app.sdk) as caller:
        await caller.send(pcm(pause(1), words(2)))
        await caller.sdk.input_audio_buffer.clear()
        await caller.send(pcm(pause(1), words(2, 2)))
        await caller.commit()
        await caller.commit()
        assert await caller.transcripts(1) == [script(2, 2)]
        assert (await caller.until("error"))[0]["error"]["code"] == "input_audio_buffer_commit_empty"
    cleared, kept = caller.seen("speech_started")
    assert caller.seen("cleared") and kept["audio_start_ms"] == 2700
    assert cleared["item_id"] != kept["item_id"] == caller.seen("completed")[0]["item_id"]


async def test_audio_held_with_detection_off_is_searched_in_short_steps_and_none_is_lost(app, monkeypatch):
    steps_s, judge = [], VoiceDetector.judge

    def note_step(detector, audio, margin_db):
        steps_s.append(len(audio) / RATE_HZ)
        return judge(detector, audio, margin_db)

    monkeypatch.setattr(VoiceDetector, "judge", note_step)
    async with calling(app.sdk) as caller:
        await caller.send(pcm(pause(1), words(2)))
        await caller.update(turn_detection=None)
        await caller.send(pcm(words(2, 2), pause(8), words(2, 4), pause(1)))
        await caller.update(turn_detection={"type": "server_vad"})
        assert await caller.transcripts(2) == [script(4), script(2, 4)]
    assert [event["audio_start_ms"] for event in caller.seen("speech_started")] == [700, 10_700]
    assert max(steps_s) <= 2


@pytest.mark.parametrize(("name", "subtype"), [("audio/pcmu", "ULAW"), ("audio/pcma", "ALAW")])
async def test_g711_follows_pcm_on_one_timeline(app, name, subtype, tmp_path):
    audio = np.concatenate([sounds.silence(1, 8000), sounds.say(3, 0, 8000), sounds.silence(1, 8000)])
    soundfile.write(tmp_path / "call", audio, 8000, subtype, format="RAW")
    async with calling(app.sdk) as caller:
        await caller.send(pcm(pause(2)))
        await caller.update(format={"type": name})
        await caller.send((tmp_path / "call").read_bytes(), 160)
        assert await caller.transcripts(1) == [script(3)]
    assert caller.seen("speech_started")[0]["audio_start_ms"] == 2700


async def test_a_session_sets_its_own_turns_and_keeps_what_an_update_leaves_out(app):
    turns = {"type": "server_vad", "prefix_padding_ms": 100, "silence_duration_ms": 900}
    hints = {"model": "whisper-1", "languages": ["fr"], "keywords": ["Zoé"], "prompt": "Un appel."}
    async with calling(app.sdk, turn_detection=turns, transcription=hints) as caller:
        await caller.update(
            turn_detection={"type": "server_vad", "max_segment_ms": 4000}, noise_reduction=None
        )
        await caller.send(pcm(pause(1), words(12), pause(1)))
        assert " ".join(await caller.transcripts(2)) == script(12)
    assert caller.seen("speech_started")[0]["audio_start_ms"] == 900
    assert caller.seen("speech_stopped")[1]["audio_end_ms"] == 7700
    assert {(query.language, query.prompt) for query in app.backend.queries} == {("fr", "Zoé Un appel.")}


async def test_a_client_ahead_of_real_time_has_each_utterance_prompted_with_the_text_before_it():
    backend = FakeBackend(tone_model(), replace(FULL, searches_beams=True))
    async with served(backend) as app, calling(app.sdk, transcription={"prompt": "Names."}) as caller:
        await caller.send(phrases(4, 20), 10**7)
        assert " ".join(await caller.transcripts(4)) == script(80)
    contexts = [query.prompt.removeprefix("Names.").strip() for query in backend.queries]
    assert contexts == ["", script(20), script(33, 7), script(33, 27)]  # whole words, within 200 characters
    assert all(query.prompt.startswith("Names.") and query.beams == 5 for query in backend.queries)


async def test_an_utterance_waits_for_its_context_no_longer_than_it_took_to_say():
    async with served(FakeBackend(tone_model())) as app, calling(app.sdk, turn_detection=None) as caller:
        app.backend.gate.clear()
        for first in range(2):
            await caller.send(pcm(words(1, first)))
            await caller.commit()
        await until(lambda: app.backend.in_flight == 2)
        app.backend.gate.set()
        assert await caller.transcripts(2) == [script(1), script(1, 1)]


async def test_words_invented_for_a_knock_are_neither_told_nor_made_a_prompt():
    def respond(query):
        if len(backend.queries) == 1:
            return WindowReply(" Thanks for watching!", 4, no_speech_prob=0.85, avg_logprob=-0.95)
        return replace(tone_model()(query), no_speech_prob=0.85, avg_logprob=-0.3)

    backend = FakeBackend(respond)
    knock = np.random.default_rng(0).normal(0, 0.1, RATE_HZ // 2)
    async with served(backend) as app, calling(app.sdk) as caller:
        await caller.send(pcm(pause(1), knock) + phrases(1))
        assert await caller.transcripts(2) == ["", script(3)]
    assert [query.prompt for query in backend.queries] == ["", ""]


async def test_a_few_words_take_the_language_of_the_speech_before_them(app):
    app.backend.respond = tone_model(language="de")
    async with calling(app.sdk) as caller:
        for count, audio in enumerate([phrases(1), phrases(1, 9), phrases(1), phrases(1, 9)], 1):
            await caller.send(audio)
            await caller.until("completed", count)
    assert [query.language for query in app.backend.queries] == [None, None, "de", None]
    assert caller.events[-1]["languages"] == [{"code": "de"}]


async def test_each_utterance_is_a_live_request_that_counts_from_the_end_of_its_speech(app, clock):
    records = []
    collect_ended(app.dispatcher, records)
    async with calling(app.sdk) as caller:
        await caller.send(pcm(pause(1), words(2)))
        await caller.update()
        clock.advance(0.5)
        await caller.send(pcm(pause(1)))
        (completed,) = await caller.until("completed")
    (record,) = records
    assert (record.id, record.outcome, record.calls) == (completed["item_id"], "completed", 1)
    assert record.attributes.request_class == "live"
    assert record.stages.seconds[Stage.ENDPOINTING] >= 0.5
    assert record.arrived_s == record.stages.captured_s


async def test_a_bad_event_gets_an_error_and_the_session_lives_on_unchanged(app):
    mistakes = [
        ("{", "invalid_json", None),
        ("[" * 9000, "invalid_json", None),
        ("[]", "invalid_event", None),
        (b"\x00\x01", "invalid_event", None),
        ([0] * 20_000, "invalid_event", None),
        ({}, "invalid_value", "type"),
        ({"type": "response.create"}, "invalid_value", "type"),
        ({"type": "input_audio_buffer.append"}, "missing_required_parameter", "audio"),
        ({"type": "input_audio_buffer.append", "audio": "né!"}, "invalid_value", "audio"),
        ({"type": "session.update", "session": {"type": "realtime"}}, "invalid_value", "session.type"),
        (update(voice="alloy"), "unknown_parameter", f"{INPUT}.voice"),
        (update(format={"type": "audio/pcm", "rate": 16000}), "invalid_value", f"{INPUT}.format.rate"),
        (update(format={"type": "audio/pcmu"}), "invalid_value", f"{INPUT}.format"),  # inside an utterance
        (update(turn_detection={"type": "psychic_vad"}), "invalid_value", f"{INPUT}.turn_detection.type"),
        (update(turn_detection={"threshold": 2}), "invalid_value", f"{INPUT}.turn_detection.threshold"),
        (update(transcription={"language": "xx"}), "invalid_value", f"{INPUT}.transcription.language"),
        (
            update(turn_detection=None, transcription={"model": "nova"}),
            "model_not_found",
            f"{INPUT}.transcription.model",
        ),
    ]
    async with calling(app.sdk) as caller:
        await caller.send(pcm(pause(1), words(2)))
        for count, (message, code, param) in enumerate(mistakes, 1):
            is_event = isinstance(message, dict)
            message = message | {"event_id": "mine"} if is_event else message
            await caller.sdk.send_raw(message if isinstance(message, str | bytes) else json.dumps(message))
            error = (await caller.until("error", count))[-1]["error"]
            assert (error["code"], error["param"], error["event_id"]) == (
                code,
                param,
                "mine" if is_event else None,
            )
        await caller.send(pcm(words(2, 2), pause(1)))
        assert await caller.transcripts(1) == [script(4)]


async def test_a_stock_model_refuses_what_it_cannot_do_in_so_many_words():
    async with served(FakeBackend(tone_model(), STOCK)) as app, calling(app.sdk) as caller:
        await caller.send(phrases(1))
        assert (await caller.until("failed"))[0]["error"]["param"] == "language"
        refusal = await caller.update(transcription={"language": "en", "prompt": "Names"})
        assert refusal["error"]["param"] == f"{INPUT}.transcription.prompt"
        await caller.update(transcription={"language": "en"})
        await caller.send(phrases(1))
        assert await caller.transcripts(1) == [script(3)]
