"""A request's id, stages and log line, over HTTP."""

import asyncio
import io
import json
import logging
import re
import threading
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
import soundfile

from controller.backends.backend import BackendError, BackendUnavailableError, EncoderPass, WindowReply
from controller.service.events import Ended
from controller.service.record import Stage
from controller.telemetry.log import REQUEST_LOGGER
from tests.support.fake_backend import FakeBackend, state_the_length, until
from tests.support.frontend import collect_ended
from tests.support.intake import usage
from tests.support.served import TRANSCRIPTIONS, served
from tests.support.sounds import tone, wav

CLIP = wav(tone(440, 2))
HELD_S = 0.5
MANUAL = Path(__file__).parents[2] / "docs/monitoring.md"


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "controller")
    return lambda: [json.loads(record.message) for record in caplog.records if record.name == REQUEST_LOGGER]


def timings_ms(response):
    return {
        name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", response.headers["Server-Timing"])
    }


def assert_sums(line):
    assert min(line["stages_ms"].values()) >= 0
    assert sum(line["stages_ms"].values()) == pytest.approx(line["total_ms"], abs=0.005)
    assert line["latency_ms"] == pytest.approx(line["total_ms"] - line["stages_ms"]["capture"], abs=0.002)


async def test_a_reply_has_an_id_and_stages_that_sum_to_its_total(lines):
    async with served(FakeBackend()) as app:
        kept = await app.post(CLIP, headers={"X-Request-Id": "trace-42"})
        replaced = await app.post(CLIP, headers={"X-Request-Id": 'x","outcome":"failed'})
    assert re.fullmatch(r"req_\w{24}", replaced.headers["x-request-id"])
    assert [line["id"] for line in lines()] == ["trace-42", replaced.headers["x-request-id"]]
    assert "x-shortcue-retries" not in kept.headers

    timings, line = timings_ms(kept), lines()[0]
    assert timings.pop("total") == pytest.approx(sum(timings.values()), abs=0.005)
    assert list(timings) == [stage for stage in Stage if stage is not Stage.ENDPOINTING]
    assert timings["inference"] == pytest.approx(line["stages_ms"]["inference"], abs=0.01)
    assert (line["audio_s"], line["sent_audio_s"], line["calls"], line["language"]) == (2, 2, 1, "en")
    assert_sums(line)


async def test_each_hold_up_shows_in_its_own_stage(lines, clock):
    """One request is held in its upload, then for a thread, then in the queue, then at the backend."""
    flac, thread_is_free = io.BytesIO(), threading.Event()
    soundfile.write(flac, tone(440, 2), 16000, format="FLAC")

    async def slow_upload():
        yield flac.getvalue()[:100]
        await until(lambda: usage(app.services.intake)["uploads"])
        clock.advance(HELD_S)
        yield flac.getvalue()[100:]

    async def slow_reply(query):
        await asyncio.sleep(0)  # for the request to be waiting on it
        clock.advance(HELD_S)
        return state_the_length(query)

    async with served(FakeBackend(slow_reply), settings={"in_flight": 1}, audio={"decode_threads": 1}) as app:
        scheduler = app.dispatcher.scheduler
        app.backend.gate.clear()
        ahead = asyncio.create_task(app.post(CLIP))
        await until(lambda: app.backend.in_flight)
        app.services.pools.short.submit(thread_is_free.wait, 30)
        held = asyncio.create_task(app.post(slow_upload(), headers={"X-Request-Id": "held"}))
        await until(lambda: scheduler.open_requests == 2)
        clock.advance(HELD_S)
        thread_is_free.set()
        await until(lambda: len(scheduler.queue))
        app.backend.gate.set()
        await asyncio.gather(ahead, held)
    (line,) = (line for line in lines() if line["id"] == "held")
    for stage in ("capture", "preprocessing_queue", "queueing", "inference"):
        assert line["stages_ms"][stage] > 900 * HELD_S, line
    assert line["stages_ms"]["preprocessing"] > 0
    assert_sums(line)


@pytest.mark.parametrize("stream", ["false", "true"])
async def test_a_client_that_reads_slowly_shows_as_sending(lines, clock, monkeypatch, stream):
    write_eof = aiohttp.http_writer.StreamWriter.write_eof
    write = aiohttp.http_writer.StreamWriter.write

    def slowly(method):
        async def slowed(writer, chunk=b"", **options):
            if b"seconds." in chunk:
                clock.advance(HELD_S)
            await method(writer, chunk, **options)

        return slowed

    monkeypatch.setattr("aiohttp.http_writer.StreamWriter.write_eof", slowly(write_eof))
    monkeypatch.setattr("aiohttp.http_writer.StreamWriter.write", slowly(write))
    async with served(FakeBackend()) as app:
        await app.post(CLIP, {"stream": stream})
    (line,) = lines()
    assert line["stages_ms"]["sending"] >= 1000 * HELD_S
    assert_sums(line)


async def test_a_long_files_stages_sum_although_its_work_overlaps(lines, clock):
    async def slow_reply(query):
        await asyncio.sleep(0)  # for the request to be waiting on it
        clock.advance(HELD_S)
        return state_the_length(query)

    async with served(FakeBackend(slow_reply), settings={"in_flight": 1}) as app:
        await app.post(wav(tone(440, 200)), {"language": "en"})
    (line,) = lines()
    assert line["calls"] == len(app.backend.queries) >= 7
    assert line["stages_ms"]["inference"] >= 1000 * HELD_S * line["calls"]
    assert_sums(line)


async def test_short_and_redone_passes_are_told_to_the_client_and_the_log(lines):
    passes = iter(EncoderPass)
    backend = FakeBackend(lambda query: replace(state_the_length(query), encoder_pass=next(passes)))
    async with served(backend) as app:
        told = [(await app.post(CLIP)).headers.get("x-shortcue-passes") for _ in EncoderPass]
    assert told == [None, "short=1, redone=0", "short=0, redone=1"]
    assert [(line["short_passes"], line["redone_passes"]) for line in lines()] == [(0, 0), (1, 0), (0, 1)]


async def test_a_retry_is_told_to_the_client_and_the_log(lines):
    def lose_the_first(query):
        if len(backend.queries) == 1:
            raise BackendUnavailableError("the connection was lost")
        return state_the_length(query)

    backend = FakeBackend(lose_the_first)
    async with served(backend) as app:
        response = await app.post(CLIP)
    assert (response.status, response.headers["x-shortcue-retries"], lines()[0]["retries"]) == (200, "1", 1)


async def test_each_request_logs_one_line_without_its_words(lines, caplog):
    def fail(_):
        raise BackendError("Out of\nmemory.")

    async with served(FakeBackend(lambda _: WindowReply("confidential", tokens=3, language="en"))) as app:
        await app.post(CLIP, {"prompt": "confidential"}, route=f"{TRANSCRIPTIONS}?key=confidential")
        await app.post(CLIP, {"language": "confidential"})
        await app.http.get("/v1/models")
        await app.http.get("/a%0Ab")
        app.backend.respond = fail
        await app.post(CLIP)
        app.backend.gate.clear()
        abandoned = asyncio.create_task(app.post(CLIP))
        await until(lambda: app.backend.in_flight)
        abandoned.cancel()
        await until(lambda: len(lines()) == 5)
    assert [(line["status"], line["outcome"], line["code"]) for line in lines()] == [
        ("200", "completed", None),
        ("400", "invalid", "invalid_value"),
        ("404", "invalid", "unknown_url"),
        ("502", "failed", "backend_failed"),
        ("499", "cancelled", None),
    ]
    assert "Out of\nmemory." in lines()[3]["cause"]
    assert not any("\n" in record.message for record in caplog.records if record.name == REQUEST_LOGGER)
    assert "confidential" not in caplog.text
    for line in lines():
        assert_sums(line)


async def test_a_socket_that_is_hung_up_is_logged_as_a_socket_and_not_counted(lines):
    counted = []
    async with served(FakeBackend()) as app:
        collect_ended(app.dispatcher, counted)
        async with aiohttp.ClientSession() as http:
            socket = await http.ws_connect(f"http://127.0.0.1:{app.port}/v1/realtime?intent=transcription")
            await socket.receive()
        await until(lines)
    (line,) = lines()
    assert (line["door"], line["status"], line["outcome"], counted) == ("websocket", "101", "completed", [])
    assert line["stages_ms"]["capture"] > 0


async def test_a_listener_that_fails_costs_neither_the_reply_nor_the_other_listeners(caplog):
    heard = []
    async with served(FakeBackend()) as app:
        app.services.events.subscribe(Ended, lambda _: 1 / 0)
        app.services.events.subscribe(Ended, heard.append)
        assert (await app.post(CLIP)).status == 200
    assert len(heard) == 1
    assert "ZeroDivisionError" in caplog.text


async def test_the_manual_has_the_real_stages_and_keys(lines):
    async with served(FakeBackend()) as app:
        response = await app.post(CLIP)
    _, stages, log_line = re.split(
        r"## (?:Stages|The log line|Metrics)\n", MANUAL.read_text(encoding="utf-8")
    )[:3]

    def first_column(section):
        return re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))

    assert first_column(stages) == list(Stage)
    assert re.findall(r"(\w+);dur=", stages) == list(timings_ms(response))
    assert first_column(log_line) == list(json.loads(re.search(r"{\".*}", log_line)[0])) == list(lines()[0])
