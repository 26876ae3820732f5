"""Keys, quotas, drain, and the bounds on what a connection may hold."""

import asyncio
import json
import logging

import pytest
from websockets.exceptions import InvalidStatus

from controller.core.request import Attributes, Request
from controller.policy import Policy
from tests.support.fake_backend import FakeBackend, until
from tests.support.frontend import collect_ended
from tests.support.realtime import calling, pause, pcm, phrases, words
from tests.support.served import served
from tests.support.sounds import script
from tests.support.tone_model import tone_model

KEY = "a-key-that-is-long-enough"


def daemon(**sections):
    return served(FakeBackend(tone_model()), **sections)


def access(key=KEY, **tenant):
    return {"tenants": [{"name": "app", "keys": [key], **tenant}]}


async def refusal(sdk):
    with pytest.raises(InvalidStatus) as refused:
        async with calling(sdk):
            pass
    response = refused.value.response
    return response.status_code, json.loads(response.body)["error"]["code"]


async def test_a_key_is_needed_and_a_browser_sends_it_as_a_subprotocol(caplog):
    caplog.set_level(logging.INFO)
    offer = f"openai-insecure-api-key.{KEY}"
    async with daemon(access=access()) as app:
        assert await refusal(app.sdk) == (401, "invalid_api_key")
        for protocols, chosen in (([offer, "realtime"], "realtime"), ([offer], offer)):
            async with app.http.ws_connect("/v1/realtime", protocols=protocols) as socket:
                assert (socket.protocol, (await socket.receive_json())["type"]) == (chosen, "session.created")
    assert KEY not in caplog.text


async def test_a_connection_does_not_outlive_its_key():
    async with daemon(access=access()) as app, calling(app.sdk.with_options(api_key=KEY)) as caller:
        app.services.policy.replace(Policy.model_validate({"version": "1", "access": access(KEY + "2")}))
        assert await caller.until_closed() == (1008, "invalid_api_key")


async def test_an_utterance_over_the_quota_fails_and_the_next_is_served():
    async with (
        daemon(access=access(max_requests="1"), realtime={"context": False}) as app,
        calling(app.sdk.with_options(api_key=KEY)) as caller,
    ):
        app.backend.gate.clear()
        await caller.send(phrases(2))
        await caller.update()
        app.backend.gate.set()
        assert (await caller.until("failed"))[0]["error"]["code"] == "quota_exceeded"
        await caller.send(phrases(1))
        assert await caller.transcripts(2) == [script(3)] * 2


async def test_text_that_only_waits_for_its_turn_holds_none_of_the_quota():
    first_may_end = asyncio.Event()

    async def respond(query):
        reply = tone_model()(query)
        if reply.text.strip() == script(3):
            await first_may_end.wait()
        return reply

    async with (
        served(FakeBackend(respond), access=access(max_requests="2"), realtime={"context": False}) as app,
        calling(app.sdk.with_options(api_key=KEY)) as caller,
    ):
        await caller.send(phrases(2))
        await until(lambda: len(app.backend.queries) == 2 and app.dispatcher.scheduler.open_requests == 1)
        await caller.send(pcm(words(3, 6), pause(1)))
        await caller.update()
        first_may_end.set()
        while len(caller.seen("completed") + caller.seen("failed")) < 3:
            await caller.next()
    assert [event["transcript"] for event in caller.seen("completed")] == [script(3, n) for n in (0, 3, 6)]


@pytest.mark.parametrize("turns", range(4))
async def test_a_hang_up_just_as_an_utterance_gets_its_context_leaves_nothing_open(turns):
    async with (
        daemon(access=access(max_requests="2")) as app,
        calling(app.sdk.with_options(api_key=KEY)) as caller,
    ):
        app.backend.gate.clear()
        await caller.send(phrases(2, words_each=10))
        await caller.update()
        (connection,) = app.services.live_sessions
        items = connection._session.items
        items.queue_all()
        for _ in range(turns):
            await asyncio.sleep(0)
        items.cancel()
        await asyncio.sleep(0.05)
        with app.services.intake.quotas.metering(Request(0.0, 0.0, Attributes(tenant="app"))):
            app.services.intake.quotas.check("app")
        assert not app.dispatcher.handles


async def test_what_is_not_a_transcription_socket_is_told_so():
    async with daemon() as app:
        assert (await (await app.http.get("/v1/realtime")).json())["error"]["code"] == "websocket_required"
        with pytest.raises(InvalidStatus, match="400"):
            await app.sdk.realtime.connect(extra_query={"intent": "translation"}).enter()


async def test_connections_are_bounded_and_a_hang_up_frees_all_that_it_held():
    records = []
    async with daemon(realtime={"max_connections": "1"}) as app:
        app.backend.gate.clear()
        async with calling(app.sdk) as caller:
            await caller.send(phrases(6))
            await caller.update()
            assert await refusal(app.sdk) == (429, "too_many_connections")
            collect_ended(app.dispatcher, records)
        await until(lambda: not app.services.live_sessions and not app.dispatcher.scheduler.open_requests)
        assert [record.outcome for record in records] == ["cancelled"] * 6
        async with calling(app.sdk):
            pass


async def test_audio_beyond_the_buffer_is_refused_aloud_and_the_rest_is_kept():
    async with (
        daemon(realtime={"max_buffered": "30s"}) as app,
        calling(app.sdk, turn_detection=None) as caller,
    ):
        app.backend.gate.clear()
        await caller.send(pcm(words(40)))
        await caller.commit()
        audio = pcm(pause(11), words(2, 40))
        await caller.send(audio[:528_001], 10**7)  # an odd length, which must not garble what follows
        await caller.send(audio[528_001:])
        await caller.commit()
        (error,) = await caller.until("error")
        assert error["error"]["code"] == "input_audio_buffer_full"
        assert error["error"]["message"].startswith("11.000 s of audio at 20000 ms were refused")
        app.backend.gate.set()
        first, second = await caller.transcripts(2)
        assert (first, second) == (script(40), script(2, 40))


async def test_a_client_that_sends_too_fast_is_told_so():
    async with daemon(realtime={"max_buffered": "30s", "max_speed": "1"}) as app, calling(app.sdk) as caller:
        await caller.send(pcm(pause(87)), 29 * 48_000)
        assert (await caller.until("error"))[0]["error"]["code"] == "input_audio_too_fast"
        assert (await caller.update())["type"] == "session.updated"


async def test_a_client_that_does_not_read_is_told_so_once_it_does():
    async with daemon() as app, calling(app.sdk, transcription={"prompt": "é" * 8000}) as caller:
        app.backend.gate.clear()
        records = []
        collect_ended(app.dispatcher, records)
        await caller.send(phrases(1))
        for _ in range(1000):  # each is answered with 48 kB
            await caller.sdk.session.update(session={"type": "transcription"})
        await until(lambda: records)
        assert await caller.until_closed() == (1008, "slow_reader")
        assert len(caller.seen("updated")) < 1000


async def test_an_idle_connection_gets_the_text_of_its_last_words_and_is_closed():
    async with daemon() as app, calling(app.sdk) as caller:
        await caller.send(pcm(pause(1), words(2)))
        await caller.update()
        app.services.policy.replace(
            Policy.model_validate({"version": "1", "realtime": {"idle_timeout": "50ms"}})
        )
        assert await caller.until_closed() == (1000, "idle_timeout")
        assert await caller.transcripts(1) == [script(2)]


@pytest.mark.parametrize("turn_detection", [{"type": "server_vad"}, None])
async def test_a_drain_transcribes_what_was_heard_and_then_closes(turn_detection):
    async with daemon() as app, calling(app.sdk, turn_detection=turn_detection) as caller:
        app.backend.gate.clear()
        await caller.send(phrases(1) + pcm(words(2, 3)))
        await caller.update()
        draining = asyncio.create_task(app.services.models.drain(60))
        await until(lambda: app.dispatcher.draining)
        assert await refusal(app.sdk) == (503, "unavailable")
        await caller.send(phrases(1))
        assert not draining.done()
        app.backend.gate.set()
        assert await caller.until_closed() == (1001, "server_stopping")
        await draining
    assert " ".join(event["transcript"] for event in caller.seen("completed")) == script(5)
    assert not caller.seen("error")  # which LiveKit takes as fatal, where it retries a close


async def test_a_drain_queues_at_once_what_was_waiting_for_its_context():
    async with daemon() as app, calling(app.sdk) as caller:
        app.backend.gate.clear()
        await caller.send(phrases(3, 20))
        await caller.update()
        draining = asyncio.create_task(app.services.models.drain(60))
        await until(lambda: app.dispatcher.scheduler.open_requests == 3)
        app.backend.gate.set()
        assert await caller.until_closed() == (1001, "server_stopping")
        await draining
    assert " ".join(await caller.transcripts(3)) == script(60)


async def test_a_drain_that_runs_out_fails_each_utterance():
    async with daemon() as app, calling(app.sdk) as caller:
        app.backend.gate.clear()
        await caller.send(phrases(2) + pcm(words(2)))
        await caller.update()
        await app.services.models.drain(0)
        assert await caller.until_closed() == (1001, "server_stopping")
    assert [event["error"]["code"] for event in caller.seen("failed")] == ["unavailable"] * 3


async def test_one_tenant_cannot_take_every_connection():
    tenants = [{"name": name, "keys": [KEY + name]} for name in ("flood", "other")]
    async with daemon(access={"tenants": tenants}, realtime={"max_connections": "4"}) as app:
        flood, other = (app.sdk.with_options(api_key=KEY + name) for name in ("flood", "other"))
        async with calling(flood), calling(flood), calling(flood):
            assert await refusal(flood) == (429, "too_many_connections")
            async with calling(other):
                assert len(app.services.live_sessions) == 4
