from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.audio.windows import MAX_WINDOW, CutRules, Skip, Window, WindowCutter
from tests.support.sounds import RATE_HZ, listen, noise, say, script, silence, tone


def cut(samples, rules=CutRules(), max_samples=MAX_WINDOW, piece=160_000):  # noqa: B008
    cutter = WindowCutter(rules, max_samples)
    pieces = (samples[first : first + piece] for first in range(0, len(samples), piece))
    return [window for each in pieces for window in cutter.feed(each)] + cutter.flush()


def words(windows):
    return " ".join(word for window in windows for word, _, _ in listen(window.samples))


def spans_s(windows):
    return [position / RATE_HZ for window in windows for position in (window.start, window.end)]


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    stretches=st.lists(st.tuples(st.booleans(), st.floats(0.002, 40)), min_size=1, max_size=8),
    max_s=st.floats(2, 45),
    piece=st.integers(3_000, 900_000),
    rules=st.builds(
        CutRules,
        skip=st.sampled_from([Skip.NOTHING, Skip.SILENCE]),
        lead_s=st.floats(0, 5),
        hangover_s=st.floats(0, 5),
        max_pause_s=st.floats(0.01, 40),
    ),
)
def test_windows_cover_the_sound_exactly_once_and_never_pass_their_limit(stretches, max_s, piece, rules):
    samples = np.concatenate([noise(length_s, -40) * sounds for sounds, length_s in stretches])
    windows = cut(samples, rules, int(max_s * RATE_HZ), piece)
    covered = np.zeros(len(samples), int)
    for window in windows:
        assert 0 < len(window.samples) <= min(max_s, 30) * RATE_HZ
        assert np.array_equal(window.samples, samples[window.start : window.end])
        assert np.count_nonzero(window.closed_up()) == np.count_nonzero(window.samples)
        covered[window.start : window.end] += 1
    assert all(earlier.end <= later.start for earlier, later in pairwise(windows))
    assert (covered[(samples != 0) | (rules.skip is Skip.NOTHING)] == 1).all()


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    turns=st.lists(st.tuples(st.integers(1, 80), st.floats(0, 12)), min_size=1, max_size=4),
    max_s=st.floats(4, 30),
    skip=st.sampled_from(Skip),
    gain_db=st.floats(-40, 0),
)
def test_no_word_is_lost_repeated_or_cut_in_two(turns, max_s, skip, gain_db):
    parts, count = [], 0
    for length, pause_s in turns:
        parts += [say(length, first=count), silence(pause_s)]
        count += length
    samples = np.concatenate(parts) * np.float32(10 ** (gain_db / 20))
    assert words(cut(samples, CutRules(skip), int(max_s * RATE_HZ))) == script(count)


def test_cuts_fall_in_pauses_under_steady_noise():
    samples = say(200) + noise(100, -35)
    assert words(cut(samples)) == script(200)


def test_a_long_pause_beats_a_later_short_one():
    samples = np.concatenate([say(44), silence(0.8), say(40)]) + noise(42.8, -50)
    assert 21.8 < cut(samples)[0].end / RATE_HZ < 22.8


def test_a_deep_early_pause_does_not_cost_an_extra_window_when_a_clear_one_comes_late():
    early, late = (say(words) + noise(words / 2, -50) for words in (32, 22))
    samples = np.concatenate([early, noise(0.8, -57), late, noise(0.8, -50), early])
    assert 27.6 < cut(samples)[0].end / RATE_HZ < 28.6


def test_windows_do_not_depend_on_how_the_samples_arrive():
    samples = np.concatenate([say(70), silence(50), say(90)])
    assert spans_s(cut(samples, piece=1600)) == spans_s(cut(samples, piece=len(samples)))


def test_a_clip_of_thirty_seconds_is_one_window_and_is_not_copied():
    samples = tone(440, 30)
    [window] = cut(samples, piece=len(samples))
    assert len(window.samples) == len(samples)
    assert np.shares_memory(window.samples, samples)


def test_a_clip_just_too_long_leaves_no_sliver():
    assert min(len(window.samples) for window in cut(tone(440, 30.05))) > 2.9 * RATE_HZ


@pytest.mark.parametrize("seconds", [0.001, 5, 100])
@pytest.mark.parametrize("kind", ["zeros", "dither", "offset"])
def test_true_silence_gives_no_window(kind, seconds):
    samples = {"zeros": silence(seconds), "dither": noise(seconds, -92), "offset": silence(seconds) + 0.01}
    assert cut(samples[kind]) == []


def test_very_faint_speech_is_kept():
    assert spans_s(cut(say(10) * np.float32(1e-3))) == [0, 5]  # -73 dBFS


def test_noise_is_skipped_only_when_asked():
    samples = np.concatenate([silence(40), say(10), silence(40)]) + noise(85, -45)
    assert sum(len(window.samples) for window in cut(samples)) == len(samples)
    assert spans_s(cut(samples, CutRules(Skip.NON_SPEECH))) == pytest.approx([39.8, 45.1], abs=0.1)


def test_lead_and_hangover_pad_the_speech():
    samples = np.concatenate([silence(40), tone(440, 2), silence(10), tone(440, 1), silence(10)])
    windows = cut(samples, CutRules(lead_s=0.5, hangover_s=1))
    assert spans_s(windows) == pytest.approx([39.5, 43, 51.5, 54])


def test_positions_keep_counting_after_a_flush():
    cutter = WindowCutter(CutRules())
    turns = [cutter.feed(say(4)) + cutter.flush() for _ in range(2)]
    assert [spans_s(turn) for turn in turns] == [[0, 2], [2, 4]]


def test_halves_part_in_a_pause_and_keep_their_place():
    first, second = Window(1000, say(9), channel=1).halves()
    assert (first.start, first.end, second.end, second.channel) == (1000, second.start, 73_000, 1)
    assert words([first, second]) == script(9)
