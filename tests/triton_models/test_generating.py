"""What the GPU models share, on a generator that plays a script."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.gpu_models import tiny_settings
from tests.support.triton import silence
from tests.support.triton_checkpoints import write_english_only_layout
from triton_models.shared.engine import Window
from triton_models.shared.generating import GeneratingEngine, Generation
from triton_models.shared.pretrained import engine_options, open_weights
from triton_models.shared.timestamps import read_segments

ONE, TWO, THREE = 472, 732, 1045  # " one", " two", " three"
GERMAN, FRENCH = [50261, 50359, 50363], [50265, 50359, 50363]  # with the task, and no timestamps


def at(seconds):
    return 50364 + round(seconds * 50)


class Scripted:
    takes_prompt = takes_timestamps = True

    def __init__(self, *decodings, short_windows=False, logprobs=(-0.1,) * 9):
        """`logprobs` has one for each request, which each of its tokens gets."""
        self._decodings, self._logprobs = iter(decodings), iter(logprobs)
        self.short_windows, self.calls, self.positions = short_windows, [], []

    async def generate(self, samples, prefix, *, max_tokens, temperature, opening=None, positions=None):
        self.calls.append((len(samples) / 16_000, prefix, max_tokens))
        self.positions.append(positions)
        whole = next(self._decodings)
        token_ids = tuple(whole[:max_tokens])
        logprobs = (next(self._logprobs),) * len(token_ids)
        return Generation(token_ids, sum(logprobs), len(whole) > len(token_ids), token_logprobs=logprobs)


class Plain:
    """All that a generator needs. It hears French, and writes " one" only when told so."""

    takes_prompt = takes_timestamps = True

    async def likeliest_language(self, samples):
        return FRENCH[0]

    async def generate(self, samples, prefix, *, max_tokens, temperature):
        return Generation((ONE if prefix[-3:] == FRENCH else TWO,), logprob=-0.5, cut_off=False)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return open_weights({"weights": str(tiny_settings(tmp_path_factory.mktemp("weights") / "tiny"))})


async def transcribe(pretrained, generator, *, seconds=10, max_tokens=224, **fields):
    window = Window(silence(seconds), max_tokens, **{"language": "en"} | fields)
    return await GeneratingEngine(generator, pretrained).transcribe(window)


async def test_a_segment_that_whisper_leaves_unwritten_is_decoded_from_where_it_broke_off(tiny):
    generator = Scripted([ONE, at(2), at(3), TWO, at(6), at(6.5)], [THREE, at(3.5)])
    transcript = await transcribe(tiny, generator, want_segments=True)
    assert [(span.text, span.start_s, span.end_s) for span in transcript.segments] == [
        (" one", 0, 2),
        (" two", 3, 6),
        (" three", 6, 9.5),
    ]
    assert (transcript.text, transcript.tokens, transcript.finish) == (" one two three", 8, "stop")
    prefix = [50258, 50259, 50359, at(0)]
    assert generator.calls == [(10, prefix, 224), (4, prefix, 218)]


@pytest.mark.parametrize("ending", [[at(6)], [at(9.5), at(9.5)], [at(0), at(0)], [at(28), at(28)], []])
async def test_it_goes_on_only_where_audio_is_left_and_progress_was_made(tiny, ending):
    assert (await transcribe(tiny, Scripted([ONE, *ending]), want_segments=True)).text == " one"


@pytest.mark.parametrize("cap", [3, 4])
async def test_audio_that_the_cap_leaves_unheard_is_reported(tiny, cap):
    generator = Scripted([ONE, at(2), at(2)], [TWO, THREE, at(3)])
    transcript = await transcribe(tiny, generator, max_tokens=cap, want_segments=True)
    assert (transcript.tokens, transcript.finish) == (cap, "length")


async def test_a_long_prompt_stays_text_and_leaves_room_for_the_reply(tiny):
    generator = Scripted([ONE, at(1)])
    transcript = await transcribe(tiny, generator, seconds=0, prompt="<|translate|> word " * 200)
    ((audio_s, prefix, cap),) = generator.calls
    assert (prefix[0], prefix[-4:], len(prefix) + cap) == (50361, [50258, 50259, 50359, 50363], 448)
    assert max(prefix[1:-4]) < 50257
    assert (transcript.text, audio_s) == (" one", 0.1)


async def test_an_english_only_model_is_given_no_language_and_asked_for_none(tmp_path):
    write_english_only_layout(tmp_path / "en")
    (tmp_path / "en/preprocessor_config.json").write_text('{"feature_size": 80}')
    generator = Scripted([ONE])
    engine = GeneratingEngine(generator, open_weights({"weights": str(tmp_path / "en")}))
    assert (await engine.transcribe(Window(silence(1), 224))).language == "en"
    assert (generator.calls[0][1], engine.capabilities.translates) == ([50257, 50362], False)


async def test_one_request_detects_the_language_and_transcribes_up_to_the_cap(tiny):
    generator = Scripted([*GERMAN, ONE, TWO, THREE])
    transcript = await transcribe(tiny, generator, language=None, max_tokens=2)
    assert (transcript.language, transcript.text, transcript.finish) == ("de", " one two", "length")
    assert generator.calls == [(10, [50258], 5)]
    assert transcript.avg_logprob == pytest.approx(2 * -0.1 / 3)  # the opening is no part of the text


@pytest.mark.parametrize("prompt", ["", "three"])
async def test_a_generator_needs_no_logits_processor_and_no_short_windows(tiny, prompt):
    transcript = await transcribe(tiny, Plain(), language=None, prompt=prompt)
    assert (transcript.language, transcript.text, transcript.avg_logprob) == ("fr", " one", -0.25)


async def test_a_prompt_has_no_say_in_the_language(tiny):
    generator = Scripted([*GERMAN, ONE], [TWO])
    assert (await transcribe(tiny, generator, language=None, prompt="three")).text == " two"
    assert [prefix for _, prefix, _ in generator.calls] == [[50258], [50361, THREE, 50258, *GERMAN]]


async def test_an_engine_that_ignores_the_opening_gives_no_transcript(tiny):
    with pytest.raises(RuntimeError, match="logits processor"):
        await transcribe(tiny, Scripted([50261, ONE, TWO, THREE]), language=None)


@pytest.mark.parametrize(
    ("fields", "logprob", "positions", "encoder_pass", "language"),
    [
        ({}, -0.1, [150], "short", "de"),
        ({}, -0.5, [150, None], "redone", "fr"),  # the words would do, but not the language
        ({"language": "de"}, -0.5, [150], "short", "de"),
        ({"language": "de"}, -2.0, [150, None], "redone", "de"),
        ({"full_pass": True}, -2.0, [None], "full", "de"),
        ({"seconds": 29.5}, -2.0, [None], "full", "de"),
    ],
)
async def test_a_short_pass_stands_unless_it_is_doubted(
    tiny, fields, logprob, positions, encoder_pass, language
):
    generator = Scripted([*GERMAN, ONE], [*FRENCH, TWO], short_windows=True, logprobs=(logprob, -0.1))
    transcript = await transcribe(tiny, generator, **{"seconds": 2, "language": None} | fields)
    assert generator.positions == positions
    assert (transcript.encoder_pass, transcript.language) == (encoder_pass, language)
    assert transcript.text == (" two" if encoder_pass == "redone" else " one")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([ONE, TWO, 50259]) | st.integers(at(0), at(30))))
def test_any_decoding_keeps_its_words_in_segments_that_run_forward(tiny, token_ids):
    segments = read_segments(token_ids, tiny.vocabulary, 2.0, 20.0)
    assert [i for span in segments for i in span.token_ids] == [i for i in token_ids if i in (ONE, TWO)]
    times_s = [2.0, *(time_s for span in segments for time_s in (span.start_s, span.end_s)), 20.0]
    assert times_s == sorted(times_s)


def test_control_tokens_are_suppressed_but_not_the_end_or_the_timestamps(tiny):
    assert {1, 50258, 50259, 50363} <= set(tiny.suppressed)
    assert not {ONE, 50257, at(0)} & set(tiny.suppressed)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("preprocessor_config.json", {"feature_size": 128}, "takes 80 mel bins; .* makes 128"),
        ("config.json", {"vocab_size": 51866}, "51866 tokens, but its tokenizer.json has 51865"),
        ("config.json", {"model_type": "bart"}, "a bart model"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_a_checkpoint_whose_files_disagree_is_refused(tmp_path, file, change, cause):
    path = tiny_settings(tmp_path / "tuned") / file
    if change is None:
        path.unlink()
    else:
        path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(ValueError, match=cause):
        open_weights({"weights": str(path.parent)})


def test_the_fingerprint_follows_the_weights_and_not_their_folder(tmp_path):
    def of(folder, *shards):
        for number, content in enumerate(shards):
            (folder / f"model-{number}-of-2.safetensors").write_bytes(content)
        return open_weights({"weights": str(folder)}).fingerprint

    first, copy = tiny_settings(tmp_path / "first"), tiny_settings(tmp_path / "copy")
    (copy / "optimizer.pt").write_bytes(b"left by training")
    assert of(first, b"one", b"two") == of(copy, b"one", b"two") != of(copy, b"one", b"tWo")


def test_the_environment_outranks_the_config_unless_it_is_empty(monkeypatch):
    monkeypatch.setenv("SHORTCUE_WEIGHTS", "/not/mounted")
    with pytest.raises(ValueError, match="'/not/mounted' is neither"):
        open_weights({"weights": "openai/whisper-tiny"})
    monkeypatch.setenv("SHORTCUE_ENGINE_OPTIONS", "")
    options = engine_options({"engine_options": '{"cache": {"a": 2}}'}, {"cache": {"a": 1, "b": 1}, "c": 1})
    assert options == {"cache": {"a": 2, "b": 1}, "c": 1}
    for text, cause in (("{a: 1}", "not JSON"), ("[]", "a JSON object")):
        monkeypatch.setenv("SHORTCUE_ENGINE_OPTIONS", text)
        with pytest.raises(ValueError, match=cause):
            engine_options({}, {})
