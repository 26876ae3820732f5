"""From an alignment to words, and from words to segments."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_models.shared.engine import Span
from triton_models.shared.segments import group_into_segments, join
from triton_models.whisper_ct2.words import time_words


def words_of(tokens, onsets_s, samples):
    def decode(ids):
        return b"".join(tokens[i] for i in ids).decode(errors="replace")

    path = [(index, round(onset_s * 50)) for index, onset_s in enumerate(onsets_s)]
    return time_words(range(len(tokens)), path, samples, decode)


@pytest.mark.parametrize(
    ("tokens", "texts"),
    [
        ([b" Don", b"'t", b",", b' "', b"go", b'!"'], [" Don't,", ' "go!"']),
        ([b"\xe4\xbd", b"\xa0", b"\xe5\xa5\xbd", b"\xe3\x80\x82"], ["你", "好。"]),
        ([b" Oui", b" ?", b" Non", b" -"], [" Oui ?", " Non -"]),
        ([b" ...", b"\xe4"], [" ...\ufffd"]),
    ],
)
def test_tokens_become_words(tokens, texts):
    words = words_of(tokens, np.arange(len(tokens) + 1) / 10, np.zeros(16_000, dtype=np.float32))
    assert [word.text for word in words] == texts


@pytest.mark.parametrize("gain", [1.0, 0.001])
def test_words_leave_out_the_silence_beside_them(gain):
    samples = np.random.default_rng(0).normal(0, 0.001, 160_000)
    samples[32_000:40_000] *= 100
    samples[96_000:112_000] *= 100
    words = words_of([b" one", b" two"], [0, 2.4, 10], (gain * samples).astype(np.float32))
    assert [(word.start_s, word.end_s) for word in words] == [(2.0, 2.4), (6.0, 7.0)]


@pytest.mark.parametrize(
    ("onsets_s", "second_s"),
    [([0, 0.8, 1.6, 2.0], (1.5, 1.6)), ([0, 0.8, 1.52, 2.0], (0.8, 1.0)), ([0, 0.2, 3.0, 3.0], (0.2, 1.0))],
    ids=["after the tail of the word before", "with a trace of the next", "with a later noise"],
)
def test_a_word_whose_span_holds_a_pause_is_put_on_its_own_side(onsets_s, second_s):
    samples = np.random.default_rng(0).normal(0, 0.1, 48_000).astype(np.float32)
    samples[16_000:24_000] = samples[32_000:] = 0
    word = words_of([b" one", b" two", b" three"], onsets_s, samples)[1]
    assert (word.start_s, word.end_s) == second_s


def spoken(text, word_s=0.2):
    return [Span(f" {word}", i * word_s, (i + 1) * word_s) for i, word in enumerate(text.split())]


def test_segments_end_with_sentences_but_not_with_titles():
    segments = group_into_segments(spoken('Mr. J. Smith said "no." Why? Nobody knows'))
    assert [segment.text for segment in segments] == [' Mr. J. Smith said "no."', " Why?", " Nobody knows"]


def test_a_long_sentence_breaks_at_its_comma():
    first, _ = group_into_segments(spoken("one two three four five, six seven eight nine ten eleven", 1.0))
    assert first.text.endswith("five,")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.text("ab,.好", min_size=1, max_size=12), st.floats(0, 1.5)), min_size=1))
def test_segments_hold_every_word_and_fit_a_subtitle(drawn):
    words, now_s = [], 0.0
    for index, (text, pause_s) in enumerate(drawn * 5):
        words.append(Span(f" {text}", now_s, now_s + 0.3, (index,)))
        now_s += 0.3 + pause_s
    segments = group_into_segments(words)
    assert join(segments) == join(words)
    assert all(len(span.text.strip()) <= 84 and span.end_s - span.start_s <= 7 for span in segments)
