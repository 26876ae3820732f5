"""Whisper on a general text-generation engine, such as vLLM or TensorRT-LLM.

Such an engine continues a list of tokens, given the audio, and batches whatever it is asked at once. What
is particular to Whisper is here: the prefix, language detection, short windows, timestamps and the token cap.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from triton_models.shared.engine import (
    CONTEXT_TOKENS,
    MAX_TOKENS,
    SAMPLE_RATE_HZ,
    Capabilities,
    Span,
    Transcript,
    Window,
)
from triton_models.shared.opening import Opening
from triton_models.shared.pretrained import Pretrained
from triton_models.shared.short_windows import is_doubted, live_positions
from triton_models.shared.timestamps import read_segments, unfinished_from_s

Samples = NDArray[np.float32]

_LEAST_SAMPLES = SAMPLE_RATE_HZ // 10  # Whisper pads with silence anyway, and an engine may refuse no audio
_LEAST_STRETCH_S = 1.0  # of a window that is decoded again from where Whisper broke off


@dataclass(frozen=True, slots=True)
class Generation:
    token_ids: tuple[int, ...]  # without the end token
    logprob: float  # of them all, and of the end token
    cut_off: bool
    no_speech_prob: float | None = None
    token_logprobs: tuple[float, ...] = ()  # the terms of `logprob`, which only an opening needs

    @classmethod
    def of(cls, output: Any, end_of_text: int, no_speech_prob: float | None = None) -> "Generation":
        """From a `CompletionOutput`, which vLLM and TensorRT-LLM shape alike."""
        logprobs = tuple(step[i].logprob for i, step in zip(output.token_ids, output.logprobs, strict=True))
        token_ids = tuple(i for i in output.token_ids if i != end_of_text)
        return cls(token_ids, sum(logprobs), output.finish_reason == "length", no_speech_prob, logprobs)


class Generator(Protocol):
    """Each call is one request to the engine. Cancelling the task must abort it.

    It detects the language in one of two ways. Any engine can have `async likeliest_language(samples)`, which
    returns the likeliest language token after <|startoftranscript|>, for an encoder pass of its own. Without
    that method, `generate` must take the keyword `opening`, and begin with that `Opening`.

    If it sets `short_windows`, `generate` takes the keyword `positions`: how many the encoder computes.
    It may also have `waiting_windows`, as an `Engine` may.
    """

    takes_prompt: bool  # its prefix may have tokens before <|startoftranscript|>
    takes_timestamps: bool  # its prefix may end in <|0.00|>

    async def generate(
        self, samples: Samples, prefix: Sequence[int], *, max_tokens: int, temperature: float
    ) -> Generation: ...

    async def close(self) -> None: ...


class GeneratingEngine:
    def __init__(self, generator: Generator, pretrained: Pretrained) -> None:
        self._generator = generator
        self._vocabulary = pretrained.vocabulary
        self.capabilities = Capabilities(
            weights=pretrained.name,
            max_tokens=MAX_TOKENS,
            languages=self._vocabulary.languages,
            translates=pretrained.translates,
            takes_prompt=generator.takes_prompt,
            gives_segments=generator.takes_timestamps,
            gives_words=False,  # they need the cross-attention weights, which these engines do not return
            short_windows=getattr(generator, "short_windows", False),
            fingerprint=pretrained.fingerprint,
        )

    @property
    def waiting_windows(self) -> int | None:
        return getattr(self._generator, "waiting_windows", None)

    async def warmed_up(self) -> "GeneratingEngine":
        """Pay for lazy initialisation, and meet any call that the engine refuses, before a client does."""
        try:
            await self.transcribe(Window(np.zeros(SAMPLE_RATE_HZ, dtype=np.float32), max_tokens=2))
        except Exception:
            await self.close()
            raise
        return self

    async def transcribe(self, window: Window) -> Transcript:
        if not self.capabilities.short_windows or live_positions(len(window.samples)) is None:
            window = replace(window, full_pass=True)
        transcript, language_prob = await self._transcribe(window)
        if window.full_pass:
            return transcript
        if not is_doubted(window, transcript, language_prob):
            return replace(transcript, encoder_pass="short")
        transcript, _ = await self._transcribe(replace(window, full_pass=True))
        return replace(transcript, encoder_pass="redone")

    async def close(self) -> None:
        await self._generator.close()

    async def _transcribe(self, window: Window) -> tuple[Transcript, float]:
        """With the probability of its language, which is 1 if that was given."""
        vocabulary, language, language_prob = self._vocabulary, window.language, 1.0
        if len(vocabulary.languages) == 1:
            (language,) = vocabulary.languages
        elif language is None and hasattr(self._generator, "likeliest_language"):
            language = vocabulary.language_of[await self._generator.likeliest_language(_padded(window))]
        elif language is None and vocabulary.context(window.prompt):  # earlier text would sway the language
            _, language, language_prob = await self._detect(replace(window, max_tokens=1))
        if language is None:
            whole, language, language_prob = await self._detect(window)
        else:
            whole = await self._generate(window, self._prefix(window, language))
        segments: list[Span] = []
        if window.want_segments:
            whole, segments = await self._to_the_end(window, self._prefix(window, language), whole)
            text = "".join(segment.text for segment in segments)
        else:
            text = vocabulary.decode([i for i in whole.token_ids if i < vocabulary.end_of_text])
        transcript = Transcript(
            text=text,
            tokens=len(whole.token_ids),
            finish="length" if whole.cut_off else "stop",
            language=language,
            segments=tuple(segments),
            avg_logprob=whole.logprob / (len(whole.token_ids) + 1),
            no_speech_prob=whole.no_speech_prob,
        )
        return transcript, language_prob

    async def _detect(self, window: Window) -> tuple[Generation, str, float]:
        """Transcribe with no earlier text, in the likeliest language. Returns that and its probability."""
        vocabulary = self._vocabulary
        start, _, *rest = self._prefix(replace(window, prompt=""), vocabulary.languages[0])
        opening = Opening(list(vocabulary.language_of), rest, vocabulary.end_of_text)
        found = await self._generate(window, [start], opening)
        if not opening.begins(found.token_ids):
            raise RuntimeError("the engine did not apply the logits processor that detects the language")
        token_ids, logprobs = found.token_ids, found.token_logprobs
        text = replace(found, token_ids=token_ids[opening.tokens :], logprob=sum(logprobs[opening.tokens :]))
        speech_prob = max(1 - (found.no_speech_prob or 0), 1e-6)  # which the languages share
        return text, vocabulary.language_of[token_ids[0]], math.exp(logprobs[0]) / speech_prob

    async def _generate(
        self, window: Window, prefix: Sequence[int], opening: Opening | None = None
    ) -> Generation:
        samples = _padded(window)
        cap = min(window.max_tokens + (opening.tokens if opening else 0), CONTEXT_TOKENS - len(prefix))
        optional: dict[str, Any] = {"opening": opening} if opening else {}
        if not window.full_pass:
            optional["positions"] = live_positions(len(samples))
        return await self._generator.generate(
            samples, prefix, max_tokens=cap, temperature=window.temperature, **optional
        )

    def _prefix(self, window: Window, language: str) -> list[int]:
        """Left to choose, Whisper would often write <|notimestamps|> itself, so the first time is given."""
        vocabulary = self._vocabulary
        last = vocabulary.first_timestamp if window.want_segments else vocabulary.no_timestamps
        return [*vocabulary.context(window.prompt), *vocabulary.start_sequence(language, window.task), last]

    async def _to_the_end(
        self, window: Window, prefix: Sequence[int], first: Generation
    ) -> tuple[Generation, list[Span]]:
        """With timestamps, Whisper may leave the last segment unwritten. Go on from there, under one cap."""
        whole, part, start_s = first, first, 0.0
        cap = min(window.max_tokens, CONTEXT_TOKENS - len(prefix))
        segments = read_segments(first.token_ids, self._vocabulary, start_s, window.audio_s)
        while not part.cut_off:
            done_s = unfinished_from_s(part.token_ids, self._vocabulary) or 0.0
            start_s += done_s
            if min(done_s, window.audio_s - start_s) < _LEAST_STRETCH_S:
                break
            if len(whole.token_ids) >= cap:
                return replace(whole, cut_off=True), segments
            rest = window.samples[round(start_s * SAMPLE_RATE_HZ) :]
            part = await self._generate(
                replace(window, samples=rest, max_tokens=cap - len(whole.token_ids)), prefix
            )
            segments += read_segments(part.token_ids, self._vocabulary, start_s, window.audio_s)
            whole = Generation(
                whole.token_ids + part.token_ids,
                whole.logprob + part.logprob,
                part.cut_off,
                first.no_speech_prob,
            )
        return whole, segments


def _padded(window: Window) -> Samples:
    return np.pad(window.samples, (0, max(0, _LEAST_SAMPLES - len(window.samples))))
