"""Sends a window and holds its text to one rule, whatever the protocol.

Speech that was sent is in the text, or the request fails with the cause. Text with no speech under it is
not returned. The remedy is nearly always the same: cut the window, and send the parts.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from controller.audio import silero
from controller.audio.errors import AudioWarning
from controller.audio.samples import RATE_HZ, to_seconds
from controller.audio.speech import levelled
from controller.audio.windows import Window
from controller.backends.backend import Segment, WindowQuery, WindowReply
from controller.core.request import Attributes, Outcome
from controller.service import coverage
from controller.service.coverage import Omission, find_omission, guess_omission, spoken_letters, words_in
from controller.service.dispatcher import Dispatcher
from controller.service.errors import RequestError
from controller.service.options import Options
from controller.service.plausibility import (
    LEAST_LOGPROB,
    HiddenCap,
    has_poor_scores,
    is_cut_off,
    is_doubted,
    is_sure,
    least_speech_s,
    loops,
    runs_away,
)
from controller.service.segments import Checked

# Whisper often mistakes the language of a few words, so less than this takes that of the speech around it.
LEAST_DETECTED_AUDIO_S = 4.0
UNTRANSCRIBED = "speech_not_transcribed"

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)  # as in Whisper's reference
_LEAST_SPLIT_SAMPLES = RATE_HZ
_LEAST_LETTERS_A_SECOND, _LEAST_GAINED_LETTERS_A_SECOND = 2, 4  # speech has about 12
_LEAST_SENTENCE_S = 0.6  # less may be an "uh", which Whisper leaves out on purpose
_LEAST_FAILING_SPEECH_S = 2.0  # less, in a longer window, may be a laugh or a cough
_LEAST_FIXING_SPEECH_S = 1.0


class Submit(Protocol):
    def __call__(self, query: WindowQuery, *, again: bool = False) -> asyncio.Future[WindowReply]: ...


@dataclass(slots=True)
class Sent:
    window: Window
    query: WindowQuery
    reply: asyncio.Future[WindowReply]
    _sought_s: float = 0.0
    _speech: silero.Speech = field(default_factory=silero.Speech)

    async def speech_onset(self, least_s: float = _LEAST_FIXING_SPEECH_S) -> int | None:
        """None if the window holds less speech than that. The detector is not asked what it has answered."""
        if self._sought_s <= self._speech.length_s < least_s:
            self._speech, self._sought_s = await silero.find_speech(self.window.samples, least_s), least_s
        return self._speech.onset if self._speech.length_s >= least_s else None


class WindowChecker:
    """Serves one channel of one admitted request, and keeps it to one language."""

    def __init__(
        self,
        submit: Submit,
        dispatcher: Dispatcher,
        hidden_cap: HiddenCap,
        options: Options,
        *,
        speech_margin_db: float,
    ) -> None:
        self.language = options.attributes.language  # given, or fixed on speech
        self.untranscribed_s: list[tuple[float, float]] = []  # starts and ends, if the request allows any
        self._submit = submit
        self._dispatcher = dispatcher
        self._hidden_cap = hidden_cap
        self._capabilities = dispatcher.capabilities
        self._options = options
        self._margin_db = speech_margin_db

    def submit(self, window: Window) -> Sent:
        """Queue the window at once, so that windows keep their order. Pass the result to `check`."""
        options, can = self._options, self._capabilities
        # Timestamp tokens change the words that Whisper chooses. Aligning afterwards does not.
        wants_segments = not can.gives_words and (can.times_are_free or options.is_timed)
        query = WindowQuery(
            window.samples,
            options.attributes.task,
            self.language,
            options.prompt,
            options.temperature,
            want_segments=can.gives_segments and wants_segments,
            want_words=can.gives_words,
            want_language=options.is_timed or options.fixes_language or options.names_language,
            beams=options.beams if can.searches_beams else 1,
        )
        return self._send(self.as_first_sent(window), query, again=False)

    def as_first_sent(self, window: Window) -> Window:
        """With only the pauses that are to be closed up.

        Whisper runs one segment across a closed pause, and only the times of words can part it again.
        """
        can = self._capabilities
        closes = can.short_windows and (can.gives_words or not self._options.is_timed)
        return window if closes else replace(window, pauses=())

    async def check(self, sent: Sent) -> list[Checked]:
        """Return the window's parts in order, each with whole text. There are none if it held no words."""
        fixes_language = self._options.fixes_language and self.language is None
        reply = await sent.reply
        may_be_swayed = sent.query.language is None and (fixes_language or has_poor_scores(reply))
        onset = await sent.speech_onset() if may_be_swayed else None
        if onset and (cut := coverage.cut_off_lead_in(sent.window, onset)):
            parts = await self._settle_each(cut, sent.query)
        else:
            parts = await self._settle(sent)
        parts = [piece for part in parts for piece in await self._covering(part)]
        if fixes_language and parts and await sent.speech_onset() is not None:
            self.language = self.language or max(parts, key=_letters).reply.language
        return parts

    def _send(self, window: Window, like: WindowQuery, *, again: bool = True) -> Sent:
        """Only a first try saves on the encoder: a short pass, or a closed pause, may be what went wrong."""
        if again:
            window = replace(window, pauses=())
        query = replace(like, samples=levelled(window.closed_up()), full_pass=again)
        return Sent(window, query, self._submit(query, again=again))

    async def _settle(self, sent: Sent) -> list[Checked]:
        """Drop invented text, and retry and split until none loops or is cut off."""
        checked = Checked(sent.window, _reopened(await sent.reply, sent.window), sent.query)
        if is_doubted(checked) and await sent.speech_onset(least_speech_s(checked.reply)) is None:
            return []
        if self._capabilities.takes_temperature and loops(checked.reply.text):
            checked = await self._retry_hotter(checked)
        if not is_cut_off(checked.reply, self._capabilities.max_tokens) and not runs_away(checked):
            return [checked]
        if len(sent.window.samples) < _LEAST_SPLIT_SAMPLES:
            raise RequestError(
                Outcome.FAILED,
                f"The model's text for the audio at {to_seconds(sent.window.start):.1f} s repeats itself, or "
                f"reaches its cap of {self._capabilities.max_tokens} tokens, however the audio is split, so "
                "it cannot be whole.",
            )
        return await self._settle_each(sent.window.halves(), _in_language_of(checked, sent.query))

    async def _settle_each(self, windows: Iterable[Window], like: WindowQuery) -> list[Checked]:
        return await self._settle_all([self._send(window, like) for window in windows])

    async def _settle_all(self, sent: list[Sent]) -> list[Checked]:
        return [part for each in sent for part in await self._settle(each)]

    async def _retry_hotter(self, first: Checked) -> Checked:
        """People do repeat themselves, so text that ended by itself yields only to a confident retry."""
        cut_off = is_cut_off(first.reply, self._capabilities.max_tokens)
        hotter = [temperature for temperature in _TEMPERATURES if temperature > first.query.temperature]
        best = first
        for temperature in hotter if cut_off else hotter[:2]:
            like = replace(_in_language_of(first, first.query), temperature=temperature)
            sent = self._send(first.window, like)
            retry = Checked(first.window, await sent.reply, sent.query)
            if loops(retry.reply.text) or is_cut_off(retry.reply, self._capabilities.max_tokens):
                continue
            if (retry.reply.avg_logprob or 0) >= LEAST_LOGPROB:
                return retry
            if cut_off and best is first:
                best = retry
        return best

    async def _covering(self, checked: Checked, *, patient: bool = True) -> list[Checked]:
        """Its parts, with words where the speech is and nowhere else.

        Parts replace the whole only if they say more, since the times may be what is wrong. A part can lose
        the same sentence again, so a vain cut is followed by one in the gap's middle, then at its other edge.
        """
        like = replace(_in_language_of(checked, checked.query), temperature=self._options.temperature)
        if omission := await self._omission(checked, trusts_edges=patient):
            parts = first_parts = await self._settle_all(self._send_apart(omission, like))
            is_last_try = not patient and not _says_more(parts, checked, omission)
            if is_last_try and (edge := await self._omission(checked, trusts_edges=True)) and edge.holder:
                parts = await self._settle_all(self._send_apart(edge, like))
            gains = _says_more(parts, checked, omission)
            if gains or (patient and omission.speech_s >= _LEAST_SENTENCE_S):
                parts = [piece for part in parts for piece in await self._covering(part, patient=gains)]
            if _says_more(parts, checked, omission):
                return parts
            for attempt in (checked, *first_parts):
                if await _is_wordless(attempt, omission):
                    self._give_up(omission)
                    break
        if halves := await _cut_off_suspect_words(checked):
            parts = await self._settle_each(halves, like)
            return [piece for part in parts for piece in await self._covering(part)]
        return [checked] if checked.reply.text.strip() else []

    async def _omission(self, checked: Checked, *, trusts_edges: bool) -> Omission | None:
        window, reply = checked.window, checked.reply
        omission = await find_omission(window, reply, self._margin_db, trusts_edges=trusts_edges)
        if omission and reply.words and omission.speech_s < _LEAST_SENTENCE_S:
            # It may be a breath, and two hearings can differ by a word, so a word must turn up in the gap.
            like = replace(_in_language_of(checked, checked.query), prompt="")
            sent = [self._send(part, like) for part in omission.parts if omission.is_in(part)]
            if not any([words_in(omission.stretch, it.window, await it.reply) for it in sent]):
                return None
        if omission or reply.words:
            return omission
        can_split = len(window.samples) >= _LEAST_SPLIT_SAMPLES
        if self._hidden_cap.may_have_cut(reply, self._capabilities) and can_split:
            return Omission(window, window.halves())
        attributes = Attributes(checked.query.task, checked.query.language or reply.language)
        return await guess_omission(window, reply, self._margin_db, self._dispatcher.kappa(attributes))

    def _send_apart(self, omission: Omission, like: WindowQuery) -> list[Sent]:
        """Whisper passes over what the prompt already says, and over a language other than the window's."""
        if not omission.speech_s:
            return [self._send(part, like) for part in omission.parts]
        sent = []
        for part in omission.parts:
            query = replace(like, prompt="") if omission.is_in(part) else like
            is_long = to_seconds(len(part.samples)) >= LEAST_DETECTED_AUDIO_S
            if self._options.attributes.language is None and is_long:
                query = replace(query, language=None, want_language=True)
            sent.append(self._send(part, query))
        return sent

    def _give_up(self, omission: Omission) -> None:
        start_s, end_s = to_seconds(omission.stretch.start), to_seconds(omission.stretch.end)
        if not self._options.allow_damaged:
            message = (
                f"There is speech from {start_s:.1f} s to {end_s:.1f} s, and the model gives no words for "
                "it, even when it is sent alone."
            )
            raise RequestError(Outcome.FAILED, message, code=UNTRANSCRIBED)
        # Its parts may have been given up already.
        outside_s = [it for it in self.untranscribed_s if it[1] <= start_s or it[0] >= end_s]
        self.untranscribed_s = [*outside_s, (start_s, end_s)]


def untranscribed_warning(checkers: Iterable[WindowChecker]) -> list[AudioWarning]:
    stretches_s = sorted(stretch for checker in checkers for stretch in checker.untranscribed_s)
    message = "The model gives no words for some of the speech."
    return [AudioWarning(UNTRANSCRIBED, message, tuple(stretches_s))] if stretches_s else []


async def _cut_off_suspect_words(checked: Checked) -> tuple[Window, Window] | None:
    window, reply = checked.window, checked.reply
    if is_sure(reply):
        return None
    return coverage.cut_off_faint_words(window, reply) or await coverage.cut_off_stray_words(window, reply)


def _reopened(reply: WindowReply, window: Window) -> WindowReply:
    """With its times on the window's own clock, where the checks and the segments expect them."""

    def moved(spans: tuple[Segment, ...]) -> tuple[Segment, ...]:
        return tuple(
            replace(
                it,
                start_s=window.reopened_s(it.start_s, is_end=False),
                end_s=window.reopened_s(it.end_s, is_end=it.end_s > it.start_s),
            )
            for it in spans
        )

    return (
        replace(reply, words=moved(reply.words), segments=moved(reply.segments)) if window.pauses else reply
    )


def _in_language_of(checked: Checked, query: WindowQuery) -> WindowQuery:
    return replace(query, language=query.language or checked.reply.language)


def _letters(checked: Checked) -> int:
    return spoken_letters(checked.reply.text)


def _says_more(parts: list[Checked], whole: Checked, omission: Omission) -> bool:
    gained = sum(map(_letters, parts)) - _letters(whole)
    return gained > _LEAST_GAINED_LETTERS_A_SECOND * max(omission.speech_s, _LEAST_SENTENCE_S)


async def _is_wordless(checked: Checked, omission: Omission) -> bool:
    """Whether it holds the omitted speech, or much of it, and has next to no text."""
    samples, reply = checked.window.samples, checked.reply
    least_s = min(_LEAST_FAILING_SPEECH_S, to_seconds(len(samples)) / 2)
    told_s = _letters(checked) / _LEAST_LETTERS_A_SECOND
    # With no times, the omission was only a guess, so any word at all will do.
    if told_s and not (reply.words or reply.segments):
        return False
    needed_s = max(least_s, told_s)
    return needed_s <= omission.speech_s and await silero.has_speech(samples, needed_s)
