import asyncio
import math
import socket
import time
from contextlib import AsyncExitStack

import numpy as np
import openai
import pytest

from controller.api.openai.routes import patience_of
from controller.backends.backend import WindowReply
from controller.policy import Policy
from controller.service.errors import InvalidRequestError
from tests.support.fake_backend import FakeBackend, until
from tests.support.frontend import collect_ended
from tests.support.intake import usage
from tests.support.raw_http import answer_to, connected, form, head, upload
from tests.support.served import served
from tests.support.sounds import say, script, wav
from tests.support.tone_model import tone_model

MIB = 2**20
CLIP = wav(say(4))
LONG = wav(say(140), container="FLAC")
TWO_TENANTS = {"tenant_header": "X-Tenant", "tenants": [{"name": "other"}]}


async def test_a_full_queue_is_refused_unread_and_the_sdk_sees_the_429():
    async with served(FakeBackend(), settings={"max_requests": 1}) as app:
        app.backend.gate.clear()
        async with connected(app.port, upload(CLIP)):
            await until(lambda: app.backend.in_flight)
            assert await answer_to(app.port, head(MIB)) == (429, "queue_full")
            with (
                openai.OpenAI(base_url=app.sdk.base_url, api_key="unused", max_retries=0) as sdk,
                pytest.raises(openai.RateLimitError),
            ):
                await asyncio.to_thread(sdk.audio.transcriptions.create, file=bytes(32 * MIB), model="m")


@pytest.mark.parametrize(
    ("uploads", "begun", "held", "code"),
    [
        ({"max_open": 8}, head(MIB), (6, 0), "too_many_uploads"),
        # It stops after the file's closing marker, so that no byte of the file is held back unspooled.
        ({"max_spool": "17MiB", "max_memory": 1}, upload(bytes(12 * MIB))[:-4], (1, 12 * MIB), "spool_full"),
    ],
    ids=["uploads", "spool"],
)
async def test_a_flood_of_uploads_leaves_room_for_another_tenant(uploads, begun, held, code):
    large = wav(say(58), subtype="FLOAT")
    policy = {"uploads": uploads, "access": TWO_TENANTS, "api": {"upload_stall": "1h"}}
    async with served(FakeBackend(), **policy) as app, AsyncExitStack() as flood:
        for _ in range(held[0]):
            await flood.enter_async_context(connected(app.port, begun))
        # All of the flood must be in. While it still arrives, it may be the one to find the spool full.
        intake = app.services.intake
        await until(lambda: (intake.uploads.used, intake.spool.used) == held, timeout_s=None)
        assert await answer_to(app.port, upload(large)) == (429, code)
        assert await answer_to(app.port, upload(large, {"X-Tenant": "other"})) == (200, None)


async def test_long_recordings_wait_for_memory_undecoded_and_clips_pass_them():
    settings = {"in_flight": 64}
    async with served(FakeBackend(tone_model()), settings=settings, uploads={"max_decoded": "48MiB"}) as app:
        intake = app.services.intake
        app.backend.gate.clear()
        long = [asyncio.create_task(app.transcribe(LONG, language="en")) for _ in range(5)]
        await until(lambda: app.dispatcher.scheduler.open_requests == 5 and not intake.clips.used)
        await until(lambda: app.backend.in_flight == 2 * 3)
        clip = asyncio.create_task(app.transcribe(wav(say(4), container="FLAC"), language="en"))
        await until(lambda: app.backend.in_flight == 2 * 3 + 1)
        assert usage(intake)["decoded_bytes"] == 24 * MIB + 4 * len(say(4))
        app.backend.gate.set()
        assert [each.text for each in await asyncio.gather(clip, *long)] == [script(4)] + [script(140)] * 5
        await until(lambda: not any(usage(intake).values()))


async def test_the_wait_to_be_decoded_ends_at_max_wait():
    async with served(FakeBackend(), settings={"max_wait_s": 0.05}) as app:
        app.services.intake.clips.add("default", app.services.intake.clips.total)
        assert await answer_to(app.port, upload(CLIP)) == (503, "queue_timeout")


@pytest.mark.parametrize("content", [CLIP, LONG], ids=["clip", "long"])
async def test_a_request_that_ends_while_it_waits_to_be_decoded_is_told_at_once(content):
    async with served(FakeBackend(), settings={"max_wait_s": 3600}) as app:
        intake = app.services.intake
        full = intake.clips if content is CLIP else intake.long_recordings
        full.add("default", full.total)
        async with asyncio.timeout(30), connected(app.port, upload(content)) as client:
            await until(lambda: full._waiters)
            await app.services.models.drain(0)
            assert await client.answer() == (503, "unavailable")
        full.add("default", -full.total)
        await until(lambda: not any(usage(intake).values()))


async def test_an_empty_field_with_no_line_of_its_own_does_not_swallow_the_next():
    body = form(CLIP, prompt="").replace(b"\r\n\r\n\r\n", b"\r\n\r\n", 1)
    async with served(FakeBackend()) as app:
        assert await answer_to(app.port, head(len(body)) + body) == (200, None)


async def test_headers_may_not_go_on_and_idle_connections_may_not_pile_up():
    async with served(FakeBackend(), api={"max_idle_connections": 1}) as app, asyncio.timeout(30):
        endless = head(1, {f"x{n}": "x" * 8000 for n in range(10)})[:-2]
        assert await answer_to(app.port, endless) == (431, None)
        async with connected(app.port) as older, connected(app.port):
            assert await older.answer() is None


async def test_no_body_is_taken_for_endless_headers_on_a_connection_that_is_used_again():
    large, refused = upload(wav(say(20))), upload(bytes(MIB), {"Content-Encoding": "gzip"})
    async with served(FakeBackend()) as app, asyncio.timeout(30), connected(app.port, large) as client:
        assert await client.answer() == (200, None)
        await client.send(refused + large + large)
        assert [(await client.answer()).status for _ in range(3)] == [415, 200, 200]
        await client.send(b"\r\n\r\n" + head(1, {f"x{n}": "x" * 8000 for n in range(10)})[:-2])
        assert await client.answer() == (431, None)


async def test_a_stream_that_is_not_read_loses_its_place():
    words = np.random.default_rng(0).integers(97, 123, 4 * MIB, np.uint8).tobytes().decode()
    backend = FakeBackend(lambda _: WindowReply(words, tokens=10, language="en"))
    async with served(backend) as app:
        records = []
        backend.gate.clear()
        collect_ended(app.dispatcher, records)
        with socket.create_connection(("127.0.0.1", app.port)) as client:
            await asyncio.to_thread(client.sendall, upload(CLIP, stream="true"))
            await until(lambda: backend.in_flight)
            app.services.policy.replace(Policy(version=1, api={"idle_timeout": "50ms"}))
            backend.gate.set()
            await until(lambda: records, 30)
        assert (records[0].status, app.dispatcher.scheduler.open_requests) == (499, 0)


@pytest.mark.parametrize(
    ("headers", "stream", "deadline_s"),
    [
        ({}, False, math.inf),
        ({"x-shortcue-timeout": "30", "x-stainless-read-timeout": "5"}, False, 130),
        ({"x-shortcue-timeout": "500ms"}, True, 100.5),
        ({"x-stainless-read-timeout": "5.0"}, False, 115),
        ({"x-stainless-read-timeout": "5.0"}, True, math.inf),
        ({"x-stainless-timeout": "60"}, False, 161),
        ({"x-stainless-read-timeout": "NOT_GIVEN", "x-stainless-timeout": "0"}, False, math.inf),
    ],
)
def test_the_deadline_of_a_request_that_began_at_100_and_was_uploaded_at_110(headers, stream, deadline_s):
    assert patience_of(headers).deadline_s(100, 110, stream=stream) == deadline_s


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_timeout_that_is_no_time_is_refused(text):
    with pytest.raises(InvalidRequestError, match="X-Shortcue-Timeout"):
        patience_of({"x-shortcue-timeout": text})


async def test_the_sdks_timeout_is_the_deadline_and_a_stream_is_kept_alive_within_it():
    async with served(FakeBackend()) as app:
        records, before_s = [], time.monotonic()
        collect_ended(app.dispatcher, records)
        await app.transcribe(CLIP, timeout=40)
        await until(lambda: records)
        assert before_s + 40 < records[0].client_deadline_s < time.monotonic() + 40

        app.backend.gate.clear()
        hint = {"x-stainless-read-timeout": "0.2"}
        async with asyncio.timeout(10), await app.transcribe(CLIP, stream=True, extra_headers=hint) as stream:
            assert [(await anext(stream)).delta for _ in range(3)] == [""] * 3
