"""Places a window's text on the recording's timeline, in segments that suit subtitles.

Segments are slices of the window's text, so every response format holds the same words.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from controller.audio import speech
from controller.audio.samples import RATE_HZ, to_samples
from controller.audio.windows import Window
from controller.backends.backend import Segment, WindowQuery, WindowReply

_MAX_CHARACTERS = 84  # two lines of a subtitle
_MAX_SAMPLES = 7 * RATE_HZ
_LONG_PAUSE_SAMPLES = RATE_HZ
_SPILL_SAMPLES = RATE_HZ // 2
_SPACES_AND_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_SENTENCE_END = re.compile(r"[.?!…\u3002\uff01\uff1f\u061f\u0964][\"'”»」)]*$")
_TITLE = re.compile(r"\s*(Mr|Mrs|Ms|Dr|St|Prof|Sr|Sra|[A-Z])\.$")
_CLAUSE_ENDS = (",", ";", ":", "\u3001", "\uff0c", "\u060c")
_WRITTEN_WITHOUT_SPACES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})


@dataclass(frozen=True, slots=True)
class Checked:
    """A window, or a part of one, with its final text."""

    window: Window
    reply: WindowReply
    query: WindowQuery


@dataclass(frozen=True, slots=True)
class Span:
    """Text between two sample positions. It keeps the space that comes before it."""

    text: str
    start: int
    end: int
    token_ids: tuple[int, ...] = ()
    logprob: float | None = None


@dataclass(frozen=True, slots=True)
class TimedSegment:
    text: str  # with the space that parts it from the segment before, in languages that have spaces
    start: int  # samples from the start of the recording
    end: int
    channel: int | None
    words: tuple[Span, ...]
    token_ids: tuple[int, ...]
    window_start: int
    temperature: float
    avg_logprob: float | None
    no_speech_prob: float | None


def separator_for(language: str | None) -> str:
    """What goes between two stretches of text."""
    return "" if language in _WRITTEN_WITHOUT_SPACES else " "


def ends_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text.rstrip())) and not _TITLE.match(text)


def to_segments(
    checked: Checked, *, timed: bool, separator: str, speech_margin_db: float
) -> list[TimedSegment]:
    """Unless `timed`, or if the backend gave no times, the window is one segment."""
    window, reply = checked.window, checked.reply
    text = separator + _one_line(reply.text)
    if not text.strip():
        return []
    phrases: list[tuple[Span, list[Span]]]
    if timed and (words := _locate(reply.words, text, checked)):
        voiced = _voiced_stretches(checked, speech_margin_db)
        words = [_tighten(word, voiced) for word in _with_rest_in_last(words, text)]
        phrases = [(_tighten(_join(group), voiced), group) for group in _phrases(words)]
    elif timed and (spans := _locate(reply.segments, text, checked)):
        voiced = _voiced_stretches(checked, speech_margin_db)
        phrases = [(_tighten(span, voiced), []) for span in _with_rest_apart(spans, text, window.end)]
    else:
        phrases = [(Span(text, window.start, window.end), [])]
    return [
        TimedSegment(
            phrase.text,
            phrase.start,
            phrase.end,
            window.channel,
            tuple(_within(word, phrase.start, phrase.end) for word in group),
            phrase.token_ids,
            window.start,
            checked.query.temperature,
            reply.avg_logprob,
            reply.no_speech_prob,
        )
        for phrase, group in phrases
    ]


def _one_line(text: str) -> str:
    return _SPACES_AND_CONTROLS.sub(" ", text).strip()


def _locate(marks: Iterable[Segment], text: str, checked: Checked) -> list[Span]:
    """Find each timed word or segment in the text. The times are made to run forward, inside the window."""
    window = checked.window
    spans: list[Span] = []
    cursor, earliest = 0, window.start
    for mark in marks:
        wanted = _one_line(mark.text)
        found = text.find(wanted, cursor)
        if wanted and found >= 0:
            start, end = window.start + to_samples(mark.start_s), window.start + to_samples(mark.end_s)
            span = Span(text[cursor : found + len(wanted)], start, end, mark.token_ids, mark.logprob)
            spans.append(_within(span, earliest, window.end))
            cursor, earliest = found + len(wanted), spans[-1].end
    return spans


def _within(span: Span, earliest: int, latest: int) -> Span:
    start = min(max(span.start, earliest), latest)
    return Span(span.text, start, min(max(span.end, start), latest), span.token_ids, span.logprob)


def _rest(spans: list[Span], text: str) -> str:
    return text[sum(len(span.text) for span in spans) :]


def _with_rest_in_last(words: list[Span], text: str) -> list[Span]:
    return [*words[:-1], replace(words[-1], text=words[-1].text + _rest(words, text))]


def _with_rest_apart(spans: list[Span], text: str, end: int) -> list[Span]:
    rest = _rest(spans, text)
    if rest.startswith(" ") and spans[-1].end < end:
        return [*spans, Span(rest, spans[-1].end, end)]
    return _with_rest_in_last(spans, text)


def _join(words: list[Span]) -> Span:
    token_ids = tuple(token for word in words for token in word.token_ids)
    return Span("".join(word.text for word in words), words[0].start, words[-1].end, token_ids)


def _phrases(words: list[Span]) -> Iterator[list[Span]]:
    """Break at the ends of sentences and at long pauses, and then wherever a line is too long."""
    first = 0
    for index, (word, following) in enumerate(pairwise(words), 1):
        mid_word = word.text[-1].isascii() and not following.text.startswith(" ")
        if not mid_word and (ends_sentence(word.text) or following.start - word.end >= _LONG_PAUSE_SAMPLES):
            yield from _lines(words[first:index])
            first = index
    yield from _lines(words[first:])


def _lines(words: list[Span]) -> list[list[Span]]:
    whole = _join(words)
    if len(words) < 4 or (len(whole.text) <= _MAX_CHARACTERS and whole.end - whole.start <= _MAX_SAMPLES):
        return [words]

    def merit(index: int) -> float:
        before, after = words[index - 1], words[index]
        return (
            2 * after.text.startswith(" ")
            + 0.5 * before.text.endswith(_CLAUSE_ENDS)
            + (after.start - before.end) / RATE_HZ
            - 1.5 * abs(index / len(words) - 0.5)
        )

    cut = max(range(2, len(words) - 1), key=merit)
    return _lines(words[:cut]) + _lines(words[cut:])


def _voiced_stretches(checked: Checked, margin_db: float) -> list[tuple[int, int]]:
    """Where the window has speech, ignoring gaps under 0.3 s."""
    stretches: list[tuple[int, int]] = []
    for first, last in speech.runs(speech.speaking(checked.window.samples, margin_db)):
        start, end = (checked.window.start + frame * speech.FRAME for frame in (first, last))
        if stretches and start - stretches[-1][1] < 0.3 * RATE_HZ:
            start = stretches.pop()[0]
        stretches.append((start, end))
    return [(start, end) for start, end in stretches if end - start > 0.12 * RATE_HZ]


def _tighten(span: Span, voiced: list[tuple[int, int]]) -> Span:
    """Whisper's times run on through pauses, and a little into the speech beyond. Pull them back."""
    inside = [(start, end) for start, end in voiced if start < span.end and end > span.start]

    def overlap(index: int) -> int:
        return min(inside[index][1], span.end) - max(inside[index][0], span.start)

    for edge in sorted((0, -1), key=overlap) if len(inside) > 1 else ():
        start, end = inside[edge]
        if len(inside) > 1 and overlap(edge) < min(_SPILL_SAMPLES, (end - start) / 2):
            del inside[edge]
    return _within(span, inside[0][0], inside[-1][1]) if inside else span
