"""Turns the alignment of tokens with audio into timed words.

The alignment gives every moment to some token, so a word beside a pause comes out as long as the
pause. Each word is therefore shrunk to the sound inside its span.
"""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from triton_models.shared.engine import SAMPLE_RATE_HZ, Span

_STEP_SAMPLES = 320  # one position of the encoder: 20 ms
_STEP_S = _STEP_SAMPLES / SAMPLE_RATE_HZ
_LEAST_PAUSE_STEPS = 15
_LEAST_WORD_STEPS = 3
_SOUND_RANGE_DB = 35
_ABOVE_NOISE_DB = 6
_LEAST_PROBABILITY = 1e-30  # JSON has no infinity
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "MYANMAR", "KHMER", "TIBETAN")

Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True, slots=True)
class _Piece:
    """The fewest tokens that decode to whole characters."""

    text: str
    first: int
    stop: int

    @property
    def is_spoken(self) -> bool:
        return any(unicodedata.category(character)[0] in "LMN" for character in self.text)


def time_words(
    token_ids: Sequence[int], path: Sequence[tuple[int, int]], samples: NDArray[np.float32], decode: Decode
) -> tuple[Span, ...]:
    """`path` is the alignment's rising pairs of (token, step); it runs on to the end-of-text token."""
    sound = _sound(samples)
    tokens, steps = np.array(path).T
    reached = np.minimum(np.searchsorted(tokens, np.arange(len(token_ids) + 1)), len(steps) - 1)
    onsets = np.minimum(steps[reached], len(sound))
    words = []
    for pieces in _words(_pieces(token_ids, decode)):
        spoken = [piece for piece in pieces if piece.is_spoken] or pieces
        start, end = _shrink(int(onsets[spoken[0].first]), int(onsets[spoken[-1].stop]), sound)
        text = "".join(piece.text for piece in pieces)
        own_ids = tuple(token_ids[pieces[0].first : pieces[-1].stop])
        words.append(Span(text, round(start * _STEP_S, 2), round(end * _STEP_S, 2), own_ids))
    return tuple(words)


def score_words(words: Sequence[Span], token_probabilities: Sequence[float]) -> tuple[Span, ...]:
    logprobs = iter(np.log(np.fmax(token_probabilities, _LEAST_PROBABILITY)).tolist())
    return tuple(replace(it, logprob=round(sum(islice(logprobs, len(it.token_ids))), 4)) for it in words)


def _pieces(token_ids: Sequence[int], decode: Decode) -> Iterator[_Piece]:
    first = 0
    for stop in range(1, len(token_ids) + 1):
        text = decode(token_ids[first:stop])
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or stop == len(token_ids):
            yield _Piece(text, first, stop)
            first = stop


def _words(pieces: Iterator[_Piece]) -> list[list[_Piece]]:
    """Punctuation joins the word before it, or the one after if a space sets it off."""
    words: list[list[_Piece]] = []
    for piece in pieces:
        if not words or (_opens_word(piece) and any(earlier.is_spoken for earlier in words[-1])):
            words.append([])
        words[-1].append(piece)
    if len(words) > 1 and not any(piece.is_spoken for piece in words[-1]):
        words[-2:] = [words[-2] + words[-1]]
    return words


def _opens_word(piece: _Piece) -> bool:
    head = piece.text[:1]
    if head.isspace():
        return piece.text.strip() not in ("?", "!", ":", ";", "%", "\u00bb")  # French spaces these off
    return head.isalpha() and unicodedata.name(head, "").startswith(_UNSPACED_SCRIPTS)


def _sound(samples: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Which steps are not silent, judged against this window's own loudness and noise."""
    steps = samples[: len(samples) // _STEP_SAMPLES * _STEP_SAMPLES].reshape(-1, _STEP_SAMPLES)
    if not len(steps):
        return np.zeros(0, dtype=np.bool_)
    level_db = 10 * np.log10(steps.var(axis=1) + 1e-12)
    noise_db, loud_db = np.percentile(level_db, [5, 99])
    return np.asarray(level_db > max(loud_db - _SOUND_RANGE_DB, noise_db + _ABOVE_NOISE_DB))


def _shrink(start: int, end: int, sound: NDArray[np.bool_]) -> tuple[int, int]:
    """Keep one stretch of sound that no pause interrupts: that at the span's end, or else the longest.

    The alignment runs early, so the span of a word after a pause begins with the tail of the word before,
    which may be the longer sound.
    """
    heard = start + np.flatnonzero(sound[start:end])
    if not len(heard):
        return start, end
    stretches = np.split(heard, np.flatnonzero(np.diff(heard) > _LEAST_PAUSE_STEPS) + 1)
    ends_in_sound = len(stretches[-1]) >= _LEAST_WORD_STEPS and heard[-1] >= end - _LEAST_WORD_STEPS
    stretch = stretches[-1] if ends_in_sound else max(stretches, key=len)
    return int(stretch[0]), int(stretch[-1]) + 1
