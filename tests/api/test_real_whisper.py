import numpy as np
import pytest
import soxr

from controller.backends.triton.backend import TritonBackend
from controller.backends.triton.tensors import read_text
from tests.support.kserve import proxy_to, request
from tests.support.realtime import calling, pcm
from tests.support.served import served
from tests.support.sounds import encode, silence, wav
from tests.support.triton import plain_words, read_speech
from tests.support.voices import down, hello, ringing

pytestmark = [pytest.mark.triton, pytest.mark.silero]

SENTENCE = "turn on the lights in the kitchen and open the window"


@pytest.fixture
async def app(tiny_triton):
    async with served(TritonBackend(tiny_triton.address, tiny_triton.model)) as app:
        yield app


async def test_a_browser_recording_with_its_channels_in_opposite_phase(app):
    speech = soxr.resample(read_speech(), 16_000, 48_000)
    content = encode([speech, -speech], "webm", "libopus", piped=True)
    reply = await app.transcribe(
        content, model="openai/whisper-tiny", response_format="verbose_json", include=["logprobs"]
    )
    assert "".join(word["token"] for word in reply.logprobs).strip() == reply.text
    scores = [word["logprob"] for word in reply.logprobs]
    assert -5 < min(scores) < max(scores) <= 0
    assert SENTENCE in plain_words(reply.text)
    assert reply.language == "english"
    assert all(segment.tokens and segment.avg_logprob < 0 for segment in reply.segments)


async def test_a_long_recording_is_timed_and_streamed_with_the_same_words(app):
    speech = read_speech()
    content = wav(np.concatenate([silence(7), speech, silence(60 - len(speech) / 16_000), speech]))
    timed = await app.transcribe(content, response_format="verbose_json", timestamp_granularities=["word"])
    events = [event async for event in await app.transcribe(content, stream=True)]
    assert plain_words(timed.text).count(SENTENCE) == 2
    starts_s = [timed.words[0].start, next(word.start for word in timed.words if word.start > 30)]
    assert starts_s == pytest.approx([7, 67], abs=0.5)
    assert "".join(event.delta for event in events[:-1]) == timed.text


async def over_http(app, _, samples):
    return (await app.transcribe(wav(samples))).text


async def over_a_websocket(app, _, samples):
    async with calling(app.sdk, turn_detection=None) as caller:
        await caller.send(pcm(soxr.resample(samples, 16_000, 24_000)))
        await caller.commit()
        return (await caller.transcripts(1))[0]


async def over_grpc(_, triton, samples):
    async with proxy_to(triton, triton.model) as proxy:
        return read_text(await proxy.stub.ModelInfer(request(triton.model, samples)), "TRANSCRIPTS")


@pytest.mark.parametrize("send", [over_http, over_a_websocket, over_grpc])
async def test_every_protocol_returns_all_the_speech_and_nothing_else(app, tiny_triton, send):
    said_twice = plain_words(await send(app, tiny_triton, np.concatenate([hello(), down(hello(), 30)])))
    assert said_twice.count("lights in the kitchen") == 2
    assert await send(app, tiny_triton, ringing(4)) == ""
