"""Whisper through the daemon, on the real Triton: the same replies, by way of the queue."""

import asyncio
import json

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_client

from controller.backends.triton.tensors import read_texts
from controller.core.request import Attributes, Outcome, Task
from tests.support.fake_backend import until
from tests.support.kserve import inputs, proxy_to, request, stub_at, with_client
from tests.support.sounds import say, silence
from tests.support.stock_whisper import tone_text
from tests.support.triton import HELLO_WORDS, plain_words, read_speech

pytestmark = pytest.mark.triton

GERMAN = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
KOREAN, THAI = GERMAN.replace("de|>", "ko|>"), GERMAN.replace("de|>", "th|>")


async def status_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        await call
    return caught.value.code(), caught.value.details()


async def test_tritonclient_transcribes_real_speech_as_it_does_without_the_daemon(tiny_triton):
    def infer(client):
        clips = inputs(read_speech(), read_speech()[:9000], padded_to=160_000)
        wanted = [triton_client.InferRequestedOutput("TRANSCRIPTS")]
        return client.infer(tiny_triton.model, clips, outputs=wanted, request_id="7")

    async with proxy_to(tiny_triton, tiny_triton.model) as proxy:
        result = await with_client(proxy.address, infer)
    assert plain_words(result.as_numpy("TRANSCRIPTS")[0].decode()) == HELLO_WORDS
    assert result.get_response() == (await with_client(tiny_triton.address, infer)).get_response()
    assert proxy.outcomes == [Outcome.COMPLETED]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("words", [(3,), (2, 5, 1)])
async def test_a_stock_reply_is_tritons_own_and_its_size_is_wav_lens(server, words, typed):
    sent = request("infer_bls", *map(say, words), id="mine", typed=typed, padded_to=160_000)
    async with proxy_to(server, "infer_bls") as proxy, stub_at(server.address) as direct:
        assert await proxy.stub.ModelInfer(sent) == await direct.ModelInfer(sent)
    assert [(each.audio_s, each.attributes.language) for each in proxy.ended] == [(sum(words) / 2, "en")]


async def test_short_clips_go_first_however_they_are_padded(server, engine):
    async with proxy_to(server, "infer_bls") as proxy:
        engine.hold()
        calls = []
        for name, words in {"first": 4, "long": 12, "middling": 6, "short": 1}.items():
            calls.append(proxy.stub.ModelInfer(request("infer_bls", say(words), id=name, padded_to=160_000)))
            await until(lambda: proxy.in_flight + proxy.queued == len(calls))
        assert proxy.in_flight == 1
        engine.release()
        await asyncio.gather(*calls)
    assert engine.begun() == ["first", "short", "middling", "long"]


@pytest.mark.parametrize("outputs", [(), ("TRANSCRIPTS",), ("DETAILS",)])
async def test_kappa_is_learned_whatever_outputs_the_client_asks_for(server, outputs):
    sent = request("whisper_timed", *[silence(5)] * 8, prefix=GERMAN, outputs=outputs)
    async with proxy_to(server, "whisper_timed") as proxy:
        for _ in range(3):
            response = await proxy.stub.ModelInfer(sent)
        assert proxy.dispatcher.kappa(Attributes(Task.TRANSCRIBE, "de")) == pytest.approx(9, rel=0.25)
    names = outputs or ("DETAILS", "TRANSCRIPTS")
    assert sorted((each.name, list(each.shape)) for each in response.outputs) == [(n, [8]) for n in names]
    assert all(len(read_texts(response, name)) == 8 for name in names)
    assert not response.parameters


async def test_the_rows_of_a_batch_count_against_the_limit_and_keep_their_order(server):
    sent = request("slow", silence(1.3), silence(0.1), typed=True)
    async with proxy_to(server, "slow") as proxy:
        call = proxy.stub.ModelInfer(sent)
        await until(lambda: proxy.in_flight)
        assert (proxy.in_flight, proxy.queued) == (1, 1)
        longer, shorter = (json.loads(text)["tokens"] for text in read_texts(await call, "DETAILS"))
    assert longer > shorter


@pytest.mark.parametrize("model", ["infer_bls", "whisper_bls"])
async def test_text_that_a_stock_model_cut_off_is_completed_unless_the_policy_says_not(server, model):
    clips = [say(2), say(50)] if model == "infer_bls" else [say(50)]
    async with proxy_to(server, model, max_tokens=50) as proxy:
        texts = read_texts(await proxy.stub.ModelInfer(request(model, *clips)), "TRANSCRIPTS")
    assert [text.strip() for text in texts] == [tone_text(len(clip) // 8000) for clip in clips]
    async with proxy_to(server, model, max_tokens=50, complete_text=False) as proxy:
        texts = read_texts(await proxy.stub.ModelInfer(request(model, *clips)), "TRANSCRIPTS")
    assert texts[-1].strip() == tone_text(17)[:-1]


@pytest.mark.parametrize("model", ["infer_bls", "whisper_bls"])
async def test_a_row_over_30_s_is_cut_into_windows(server, model):
    async with proxy_to(server, model, max_tokens=50) as proxy:
        [text] = read_texts(await proxy.stub.ModelInfer(request(model, say(93))), "TRANSCRIPTS")
    assert text.strip() == tone_text(93)
    assert proxy.ended[0].audio_s == 46.5


async def test_a_row_is_whole_though_its_model_has_a_cap_that_nobody_stated(server):
    async with proxy_to(server, "nameless") as proxy:
        [text] = read_texts(await proxy.stub.ModelInfer(request("nameless", say(19))), "TRANSCRIPTS")
    assert text.strip() == tone_text(19)


async def test_text_that_fills_the_cap_however_it_is_split_is_an_error(server):
    sent = request("other", np.full(160_000, 0.5, np.float32))
    async with proxy_to(server, "other", max_tokens=50) as proxy:
        code, details = await status_of(proxy.stub.ModelInfer(sent))
    assert (code, proxy.outcomes) == (grpc.StatusCode.INTERNAL, [Outcome.FAILED])
    assert "cannot be whole" in details


async def test_cut_text_is_an_error_if_its_audio_cannot_be_read_to_be_split(server):
    samples = say(50)
    samples[-1] = np.nan
    async with proxy_to(server, "infer_bls", max_tokens=50) as proxy:
        assert (
            "cut its text off" in (await status_of(proxy.stub.ModelInfer(request("infer_bls", samples))))[1]
        )


@pytest.mark.parametrize("typed", [False, True])
async def test_the_details_of_a_mended_row_describe_all_of_it(server, typed):
    sent = request("whisper_timed", say(100), typed=typed, options={"words": True})
    async with proxy_to(server, "whisper_timed") as proxy:
        response = await proxy.stub.ModelInfer(sent)
    [text], [details] = read_texts(response, "TRANSCRIPTS"), map(json.loads, read_texts(response, "DETAILS"))
    assert "".join(word["text"] for word in details["words"]) == text
    assert (details["tokens"], details["finish"], details["segments"]) == (len(text.split()), "stop", [])
    assert details["words"][-1]["end_s"] == pytest.approx(50, abs=0.5)


async def test_the_halves_of_a_row_that_was_cut_off_get_a_full_pass(server):
    async with proxy_to(server, "whisper_timed") as proxy:
        await proxy.stub.ModelInfer(request("whisper_timed", say(50), prefix=THAI))
    [record] = proxy.ended
    assert (record.served_windows >= 3, record.short_passes) == (True, 1)


async def test_a_cap_that_the_client_sets_is_kept(server):
    async with proxy_to(server, "whisper_timed") as proxy:
        response = await proxy.stub.ModelInfer(request("whisper_timed", say(40), options={"max_tokens": 3}))
    [details] = map(json.loads, read_texts(response, "DETAILS"))
    assert (details["tokens"], details["finish"]) == (3, "length")


def misnamed(sent):
    sent.inputs[0].name = "AUDIO"


def cut_short(sent):
    sent.raw_input_contents[0] = b"abc"


def misshapen(sent):
    sent.inputs[0].shape[:] = [2**40, -5]


def unknown_version(sent):
    sent.model_version = "7"


def bare(sent):
    sent.ClearField("inputs")


@pytest.mark.parametrize("spoil", [misnamed, cut_short, misshapen, unknown_version, bare])
async def test_a_bad_request_gets_tritons_status_and_leaves_the_replica_up(server, spoil):
    sent = request("infer_bls", say(1))
    spoil(sent)
    async with proxy_to(server, "infer_bls") as proxy, stub_at(server.address) as direct:
        assert await status_of(proxy.stub.ModelInfer(sent)) == await status_of(direct.ModelInfer(sent))
        assert proxy.dispatcher.ready
    assert proxy.outcomes == [Outcome.INVALID]


async def test_a_decoupled_models_refusal_is_the_clients_mistake(server):
    async with proxy_to(server, "whisper_timed") as proxy:
        code, details = await status_of(
            proxy.stub.ModelInfer(request("whisper_timed", silence(1), prefix="English"))
        )
    assert code is grpc.StatusCode.INVALID_ARGUMENT
    assert "TEXT_PREFIX must look like" in details


async def test_a_model_that_raises_is_internal(server):
    async with proxy_to(server, "other") as proxy:
        code, details = await status_of(proxy.stub.ModelInfer(request("other", np.full(400, 0.25))))
    assert (code, proxy.outcomes) == (grpc.StatusCode.INTERNAL, [Outcome.FAILED])
    assert "No engine" in details


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"max_requests": 1}, "Exceeds maximum queue size"), ({"max_wait_s": 0.05}, "Request timeout expired")],
)
async def test_the_queues_refusals_are_worded_as_tritons(server, engine, settings, words):
    async with proxy_to(server, "infer_bls", settings=settings) as proxy:
        engine.hold()
        running = proxy.stub.ModelInfer(request("infer_bls", say(1)))
        await until(lambda: proxy.in_flight)
        refused = proxy.stub.ModelInfer(request("infer_bls", say(1)))
        code, details = await status_of(refused)
        engine.release()
        await running
    assert (code, details[: len(words)]) == (grpc.StatusCode.UNAVAILABLE, words)
    assert int((await refused.trailing_metadata())["grpc-retry-pushback-ms"]) >= 1000


async def test_a_deadline_takes_a_request_out_of_the_queue_but_a_stock_model_keeps_its_slot(server, engine):
    async with proxy_to(server, "infer_bls") as proxy:
        engine.hold()
        running = proxy.stub.ModelInfer(request("infer_bls", say(1), id="running"))
        await until(engine.begun)
        late = proxy.stub.ModelInfer(request("infer_bls", say(1), id="late"), timeout=0.3)
        assert (await status_of(late))[0] is grpc.StatusCode.DEADLINE_EXCEEDED
        running.cancel()
        await until(lambda: len(proxy.outcomes) == 2)
        assert set(proxy.outcomes) <= {Outcome.CANCELLED, Outcome.EXPIRED}  # gRPC's timer, or the queue's
        assert (proxy.in_flight, proxy.queued) == (1, 0)
        engine.release()
        await until(lambda: not proxy.in_flight)
    assert engine.begun() == ["running"]


async def test_cancelling_reaches_an_engine_that_can_stop(server):
    async with proxy_to(server, "slow") as proxy:
        endless = proxy.stub.ModelInfer(request("slow", silence(2), prefix=KOREAN))
        await until(lambda: proxy.in_flight)
        await asyncio.sleep(0.1)  # for it to take the engine's one slot
        endless.cancel()
        await proxy.stub.ModelInfer(request("slow", silence(0.1)), timeout=15)
    assert proxy.outcomes == [Outcome.CANCELLED, Outcome.COMPLETED]


async def test_a_request_may_pass_4_mib_but_not_the_policys_limit(server):
    async with proxy_to(server, "infer_bls", max_message="6MiB") as proxy:
        await proxy.stub.ModelInfer(request("infer_bls", *[say(1)] * 3, padded_to=480_000))
        too_large = proxy.stub.ModelInfer(request("infer_bls", *[say(1)] * 4, padded_to=480_000))
        assert (await status_of(too_large))[0] is grpc.StatusCode.RESOURCE_EXHAUSTED
