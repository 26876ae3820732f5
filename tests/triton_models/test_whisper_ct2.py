"""Real speech through the real Triton."""

import asyncio
import csv
import json
import subprocess
from pathlib import Path

import jiwer
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tritonclient.utils import InferenceServerException

from controller.backends.backend import BackendError, EncoderPass, Finish, WindowQuery
from controller.backends.embedded import Tuning, embedded_whisper
from controller.backends.embedded.environment import EmbeddedTritonError, prepare_environment
from controller.backends.embedded.weights import prepare_short_encoder, prepare_weights
from controller.core.request import Task
from tests.support import triton_checkpoints
from tests.support.triton import (
    ENGLISH_PREFIX,
    HELLO_WORDS,
    ROOT,
    connected,
    infer_as_stock_client,
    plain_words,
    read_speech,
    silence,
)
from triton_models.shared.pretrained import fingerprint

pytestmark = pytest.mark.triton

HELLO = read_speech()
AUDIO = ROOT.parent / "shared" / "data" / "audio"
needs_recordings = pytest.mark.skipif(not AUDIO.is_dir(), reason="the recordings are not here")


@pytest.fixture
async def tiny(tiny_triton):
    async with connected(tiny_triton.address) as backend:
        yield backend


@pytest.fixture
def own_model_cache(tmp_path, monkeypatch):
    """Keeps throwaway conversions out of the user's cache, without building another environment."""
    prepare_environment()
    monkeypatch.setattr("controller.backends.embedded.weights.cache_folder", lambda: tmp_path / "a cäche")


async def test_the_model_is_found_and_describes_itself(tiny):
    can = tiny.capabilities
    assert (tiny.model, can.weights, can.max_tokens) == ("whisper_ct2", "openai/whisper-tiny", 224)
    assert len(can.languages) == 99
    assert can.fingerprint == fingerprint(
        Path(hf_hub_download("openai/whisper-tiny", "model.safetensors")).parent
    )
    assert len(can.fingerprint) == 64
    assert all((can.translates, can.detects_language, can.takes_prompt, can.gives_words, can.cancels))


async def test_speech_is_transcribed_and_its_language_detected(tiny):
    reply = await tiny.transcribe(WindowQuery(HELLO))
    assert plain_words(reply.text) == HELLO_WORDS
    assert (reply.language, reply.finish, reply.words, reply.segments) == ("en", Finish.STOP, (), ())
    assert 13 <= reply.tokens <= 17
    assert -0.7 < reply.avg_logprob < 0
    assert reply.no_speech_prob < 0.2 < (await tiny.transcribe(WindowQuery(silence(2)))).no_speech_prob


@pytest.mark.parametrize(("int8", "most_error"), [(False, 0.001), (True, 0.1)])
def test_the_short_encoder_computes_what_ctranslate2_does(int8, most_error, tmp_path):
    """The kept tensors are those of the reference sound, so on that a short pass is exact."""
    environment = prepare_environment()
    folder = prepare_weights("openai/whisper-tiny", environment)
    encoder = prepare_short_encoder("openai/whisper-tiny", folder, environment, int8=int8)
    np.save(speech := tmp_path / "speech.npy", HELLO)
    command = [
        environment.python,
        "-P",
        ROOT / "tests/support/triton_encoder_errors.py",
        folder,
        encoder,
        speech,
    ]
    errors = json.loads(subprocess.check_output(command, env=environment.variables | {"PYTHONPATH": ROOT}))
    assert max(errors["full"], errors["short_on_reference"]) < most_error
    assert errors["short"] < 0.2


def test_an_encoder_is_never_built_for_the_decoder_of_other_weights(tmp_path):
    (tmp_path / "source_config.json").write_text('{"fingerprint": "of an earlier revision"}')
    with pytest.raises(EmbeddedTritonError, match="weights have changed"):
        prepare_short_encoder("openai/whisper-tiny", tmp_path, prepare_environment(), int8=True)


async def test_the_pass_is_short_unless_it_is_doubted_or_declined_or_the_window_is_full(tiny):
    queries = [
        WindowQuery(HELLO, beams=2),
        WindowQuery(silence(1)),
        WindowQuery(HELLO, full_pass=True),
        WindowQuery(np.concatenate([HELLO, silence(25.5)])),
    ]
    replies = await asyncio.gather(*map(tiny.transcribe, queries))
    assert [reply.encoder_pass for reply in replies] == ["short", "redone", "full", "full"]
    assert {plain_words(reply.text) for reply in (replies[0], *replies[2:])} == {HELLO_WORDS}


async def test_times_find_speech_where_it_was_put_and_change_no_word(tiny):
    samples = np.concatenate([silence(5), HELLO, silence(8)])
    reply = await tiny.transcribe(WindowQuery(samples, language="en", want_segments=True, want_words=True))
    assert reply.text == (await tiny.transcribe(WindowQuery(samples, language="en"))).text
    for spans in (reply.words, reply.segments):
        assert "".join(span.text for span in spans) == reply.text
        assert sum(len(span.token_ids) for span in spans) == reply.tokens
        times = [time_s for span in spans for time_s in (span.start_s, span.end_s)]
        assert times == sorted(times)
        assert (times[0], times[-1]) == pytest.approx((5, 5 + len(HELLO) / 16_000), abs=0.5)
    assert len(reply.words) == len(reply.text.split())


async def test_a_cap_is_exact_and_reported_even_behind_a_long_prompt(tiny_triton):
    async with connected(tiny_triton.address, max_tokens=5) as capped:
        for prompt in (
            "",
            "<|startoftranscript|> The lights in the hall are on, and so is the heating. " * 50,
        ):
            reply = await capped.transcribe(WindowQuery(HELLO, language="en", prompt=prompt))
            assert (reply.tokens, reply.finish) == (5, Finish.LENGTH)


async def test_a_prompt_steers_the_spelling(tiny):
    prompt = "hello there please turn off the radio and close the door"
    assert (await tiny.transcribe(WindowQuery(HELLO, language="en", prompt=prompt))).text.islower()


async def test_a_high_temperature_samples(tiny_triton):
    async with connected(tiny_triton.address, max_tokens=12) as backend:
        reply = await backend.transcribe(WindowQuery(HELLO, language="en", temperature=2.0))
    assert not HELLO_WORDS.startswith(plain_words(reply.text))


@pytest.mark.parametrize("samples", [0, 500])
async def test_the_shortest_windows_can_be_timed(tiny, samples):
    reply = await tiny.transcribe(WindowQuery(HELLO[8000 : 8000 + samples], language="en", want_words=True))
    assert "".join(word.text for word in reply.words) == reply.text
    assert all(0 <= word.start_s <= word.end_s <= 0.04 for word in reply.words)


def test_a_client_of_the_stock_models_works_unchanged(tiny_triton):
    whole, half = infer_as_stock_client(tiny_triton, [HELLO, HELLO[:32_000]], [ENGLISH_PREFIX, ""])
    assert plain_words(whole) == HELLO_WORDS
    assert plain_words(half).startswith("hello please turn")
    assert "window" not in half
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*language 'xx'"):
        infer_as_stock_client(tiny_triton, [HELLO], [ENGLISH_PREFIX.replace("|en|", "|xx|")])


async def test_large_v3_turbo_layout_in_bfloat16_shards_and_in_batches(tmp_path, own_model_cache):
    triton_checkpoints.write_turbo_layout(tmp_path / "my turbo")
    tuning = Tuning(instances=1, batch=4, short_windows="on")
    with embedded_whisper(str(tmp_path / "my turbo"), tuning=tuning) as server:
        async with connected(server.address, max_tokens=30) as backend:
            can = backend.capabilities
            assert (can.weights, len(can.languages), can.translates) == ("my turbo", 100, False)
            assert can.parallel_windows == 4
            later = np.concatenate([silence(3), HELLO])
            queries = [
                WindowQuery(HELLO, language="en"),
                WindowQuery(HELLO, want_words=True),
                WindowQuery(HELLO[:16_000], language="de", want_words=True),
                WindowQuery(later, language="en", want_words=True),
            ]
            plain, detected, german, delayed = await asyncio.gather(*map(backend.transcribe, queries))
            with pytest.raises(BackendError, match="cannot translate"):
                await backend.transcribe(WindowQuery(HELLO, Task.TRANSLATE))
    assert {plain_words(reply.text) for reply in (plain, detected, delayed)} == {HELLO_WORDS}
    assert plain.encoder_pass is detected.encoder_pass is EncoderPass.SHORT
    assert (detected.language, german.language, plain.words) == ("en", "de", ())
    assert delayed.words[-1].end_s - detected.words[-1].end_s == pytest.approx(3, abs=0.3)


async def test_english_only_layout(tmp_path, own_model_cache, capsys):
    triton_checkpoints.write_english_only_layout(tmp_path / "english")
    with embedded_whisper(str(tmp_path / "english")) as server:
        async with connected(server.address) as backend:
            assert (backend.capabilities.languages, backend.capabilities.translates) == ({"en"}, False)
            reply = await backend.transcribe(WindowQuery(HELLO, want_words=True))
    assert reply.encoder_pass is EncoderPass.FULL
    assert "Short windows are off: these weights have no verdict" in capsys.readouterr().err
    # These weights were never trained without a language token, and stumble on the first word.
    # It comes out as one word or two, depending on the CPU's int8 kernels.
    assert plain_words(reply.text).endswith(HELLO_WORDS.removeprefix("hello"))
    assert (reply.language, [word.text.strip() for word in reply.words]) == ("en", reply.text.split())
    assert len(reply.words) in (13, 14)

    (tmp_path / "english" / "model.safetensors").write_text("version: a pointer that Git LFS left here")
    with pytest.raises(EmbeddedTritonError, match="Git LFS"), embedded_whisper(str(tmp_path / "english")):
        pass


@needs_recordings
async def test_french_is_kept_or_translated(tiny):
    samples = read_speech(AUDIO / "fleurs_fr_001.ogg")
    kept, translated = [await tiny.transcribe(WindowQuery(samples, task)) for task in Task]
    assert kept.language == translated.language == "fr"
    assert "the" in plain_words(translated.text).split()
    assert "the" not in plain_words(kept.text).split()


async def test_word_error_rate_on_the_samples(tiny):
    rows = list(csv.DictReader((ROOT / "samples/manifest.csv").read_text("utf-8").splitlines()))
    heard = []
    for row in rows:
        speech = read_speech(ROOT / "samples" / row["file"])
        windows = np.array_split(speech, len(speech) // (30 * 16_000) + 1)
        heard.append(" ".join([(await tiny.transcribe(WindowQuery(each))).text for each in windows]))
    assert jiwer.wer([plain_words(row["text"]) for row in rows], list(map(plain_words, heard))) <= 0.1


@needs_recordings
async def test_word_error_rate_on_english_recordings(tiny):
    rows = csv.DictReader((AUDIO / "manifest.csv").read_text("utf-8").splitlines())
    clips = [row for row in rows if row["language"] == "en" and float(row["duration_s"]) <= 30]
    heard = [await tiny.transcribe(WindowQuery(read_speech(AUDIO / row["file"]))) for row in clips]
    rate = jiwer.wer(
        [plain_words(row["text"]) for row in clips], [plain_words(reply.text) for reply in heard]
    )
    print(f"word error rate {rate:.1%} on {len(clips)} clips")
    assert rate <= 0.22
