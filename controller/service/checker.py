"""Sends a window and makes sure that its text is whole: check, then retry or split."""

import asyncio
import zlib
from dataclasses import dataclass, replace

from controller.audio import speech
from controller.audio.level import levelled
from controller.audio.samples import RATE_HZ, to_samples, to_seconds
from controller.audio.windows import MAX_WINDOW, Window
from controller.backends.backend import Capabilities, Finish, WindowQuery, WindowReply
from controller.core.outcome import Outcome
from controller.service.dispatch.ticket import Ticket
from controller.service.failure import RequestError
from controller.service.omissions import find_omission, looks_sparse
from controller.service.options import Options

# From Whisper's reference implementation (openai/whisper, transcribe.py).
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_LOOP_RATIO = 2.4
_LEAST_LOGPROB = -1.0
_NO_SPEECH_PROB = 0.6

_PLANNED_SHARE_OF_CAP = 0.7  # κ is a mean, and a quick speaker is 30% above it
_FULL_SHARE_OF_CAP = 0.9  # a count made from the text can be a few short of what the model emitted
_LEAST_PLANNED_SAMPLES = 2 * RATE_HZ
_LEAST_SPLIT_SAMPLES = RATE_HZ
_LEAST_RECOVERED_BYTES_A_SECOND = 5  # speech has about 15; music and laughter give less
_LEAST_WORD_FRAMES = 10
_RUNAWAY_TOKENS = 100
_RUNAWAY_TOKENS_A_SECOND = 6


def window_samples(max_tokens: int, kappa: float) -> int:
    """The longest window whose text is likely to fit the model's token cap."""
    planned = to_samples(_PLANNED_SHARE_OF_CAP * max_tokens / max(kappa, 0.1))
    return min(max(planned, _LEAST_PLANNED_SAMPLES), MAX_WINDOW)


def loops(text: str) -> bool:
    """The reference's test, but at a byte a character: in UTF-8, plain Hindi or Thai would fail it."""
    characters = text.encode("utf-16-le", "replace")[::2]
    return len(characters) > 40 and len(characters) > _LOOP_RATIO * len(zlib.compress(characters))


@dataclass(frozen=True, slots=True)
class Checked:
    """A window, or a part of one, with its final text."""

    window: Window
    reply: WindowReply
    temperature: float


class WindowChecker:
    """Serves one admitted request, from any door. It also keeps the request to one language."""

    def __init__(
        self, ticket: Ticket, capabilities: Capabilities, options: Options, *, speech_margin_db: float
    ) -> None:
        self.language = options.traits.language  # until it is known, send one window at a time
        self.want_language = options.is_timed  # a backend may pay to name the language that it detects
        self.calls = 0
        self._ticket = ticket
        self._capabilities = capabilities
        self._options = options
        self._margin_db = speech_margin_db
        self._long_form = False
        self._beams = 1
        # Timestamp tokens change the words that Whisper chooses. Aligning afterwards does not, so where
        # the backend can align, every response format gets the same words.
        self._want_words = options.is_timed and capabilities.gives_words
        self._want_segments = options.is_timed and capabilities.gives_segments and not self._want_words

    def use_beams(self, beams: int) -> None:
        self._beams = beams if self._capabilities.searches_beams else 1

    def use_long_form(self, beams: int) -> None:
        """Spend more on each window: search with beams, and check every one for speech left out."""
        self._long_form = True
        self.use_beams(beams)
        self._want_words = self._capabilities.gives_words

    def submit(self, window: Window) -> asyncio.Future[WindowReply]:
        """Queue the window at once, so that windows keep their order. Pass the result to `check`."""
        return self._send(window, self._options.temperature, again=False)

    async def check(self, window: Window, submitted: asyncio.Future[WindowReply]) -> list[Checked]:
        """Return the window's parts in order, each with whole text. There are none if it held no words."""
        return await self._with_omissions(await self._settle(window, submitted, whole=True))

    def _send(self, window: Window, temperature: float, *, again: bool = True) -> asyncio.Future[WindowReply]:
        query = WindowQuery(
            levelled(window.samples),
            self._options.traits.task,
            self.language,
            self._options.prompt,
            temperature,
            self._want_segments,
            self._want_words,
            beams=self._beams,
            want_language=self.want_language,
        )
        self.calls += 1
        return self._ticket.submit(query, again=again)

    async def _settle(
        self, window: Window, future: asyncio.Future[WindowReply], *, whole: bool = False
    ) -> list[Checked]:
        """Retry and split until no text loops or is cut off."""
        checked = Checked(window, await future, self._options.temperature)
        if self._holds_no_words(checked):
            return []
        if self.language is None and checked.reply.language:
            self.language = checked.reply.language
            self._ticket.revise(language=self.language)
        if loops(checked.reply.text):
            if self._capabilities.takes_temperature:
                checked = await self._retry_hotter(checked)
            elif whole and _runs_away(checked):
                return await self._split(window)  # other audio is the only way to another answer
        return await self._split(window) if self._is_cut_off(checked.reply) else [checked]

    def _is_cut_off(self, reply: WindowReply) -> bool:
        full = _FULL_SHARE_OF_CAP * self._capabilities.max_tokens
        return reply.finish is Finish.LENGTH or reply.tokens >= full

    def _holds_no_words(self, checked: Checked) -> bool:
        """Text is taken for invented only if the model doubts it and the detector finds no speech."""
        reply = checked.reply
        if not reply.text.strip():
            return not self._is_cut_off(reply)
        if (reply.no_speech_prob or 0) <= _NO_SPEECH_PROB and (reply.avg_logprob or 0) >= _LEAST_LOGPROB:
            return False
        return bool(speech.speaking(checked.window.samples, self._margin_db).sum() < _LEAST_WORD_FRAMES)

    async def _retry_hotter(self, first: Checked) -> Checked:
        """People do repeat themselves, so text that ended by itself yields only to a confident retry."""
        cut_off = self._is_cut_off(first.reply)
        hotter = [temperature for temperature in _TEMPERATURES if temperature > first.temperature]
        best = first
        for temperature in hotter if cut_off else hotter[:2]:
            retry = replace(first, reply=await self._send(first.window, temperature), temperature=temperature)
            if loops(retry.reply.text) or self._is_cut_off(retry.reply):
                continue
            if (retry.reply.avg_logprob or 0) >= _LEAST_LOGPROB:
                return retry
            if cut_off and best is first:
                best = retry
        return best

    async def _split(self, window: Window) -> list[Checked]:
        if len(window.samples) < _LEAST_SPLIT_SAMPLES:
            raise RequestError(
                Outcome.FAILED,
                f"The model's text for the audio at {to_seconds(window.start):.1f} s reaches its cap of "
                f"{self._capabilities.max_tokens} tokens however the audio is split, so it cannot be whole.",
            )
        return await self._settle_each(*window.halves())

    async def _settle_each(self, *windows: Window) -> list[Checked]:
        sent = [(window, self._send(window, self._options.temperature)) for window in windows]
        return [part for window, future in sent for part in await self._settle(window, future)]

    async def _with_omissions(self, parts: list[Checked]) -> list[Checked]:
        return [piece for part in parts for piece in await self._recover(part)]

    async def _recover(self, checked: Checked) -> list[Checked]:
        """Cut where speech was left out and send both sides. Keep them only if they say enough more."""
        window, reply = checked.window, checked.reply
        if self._capabilities.gives_words and not self._long_form:
            if not looks_sparse(window, reply, self._margin_db):
                return [checked]
            if not reply.words:
                self._want_words = True
                reply = await self._send(window, checked.temperature)
        if not (reply.words or reply.segments) or not (
            omission := find_omission(window, reply, self._margin_db)
        ):
            return [checked]
        parts = await self._settle_each(window.part(0, omission.cut), window.part(omission.cut))
        gained_bytes = sum(map(_text_bytes, parts)) - _text_bytes(checked)
        if gained_bytes < _LEAST_RECOVERED_BYTES_A_SECOND * omission.speech_s:
            return [checked]
        return await self._with_omissions(parts)


def _text_bytes(checked: Checked) -> int:
    return len(checked.reply.text.encode(errors="replace"))


def _runs_away(checked: Checked) -> bool:
    samples = len(checked.window.samples)
    least_tokens = max(_RUNAWAY_TOKENS, _RUNAWAY_TOKENS_A_SECOND * to_seconds(samples))
    return samples >= _LEAST_SPLIT_SAMPLES and checked.reply.tokens > least_tokens
