"""Whisper on a general text-generation engine, such as vLLM or TensorRT-LLM.

Such an engine continues a list of tokens, given the audio, and batches whatever it is asked at once. What
is particular to Whisper is here: the prefix, language detection, timestamps and the token cap.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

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
from triton_models.shared.pretrained import Pretrained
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


class Generator(Protocol):
    """Each call is one request to the engine. Cancelling the task must abort it.

    It may also have `waiting_windows`, as an `Engine` may.
    """

    takes_prompt: bool  # its prefix may have tokens before <|startoftranscript|>
    takes_timestamps: bool  # its prefix may end in <|0.00|>

    async def likeliest_language(self, samples: Samples) -> int:
        """The likeliest language token after <|startoftranscript|>."""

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
        samples = np.pad(window.samples, (0, max(0, _LEAST_SAMPLES - len(window.samples))))
        language = window.language or await self._detect_language(samples)
        prefix = self._prefix(window, language)
        cap = min(window.max_tokens, CONTEXT_TOKENS - len(prefix))
        whole = await self._generator.generate(
            samples, prefix, max_tokens=cap, temperature=window.temperature
        )
        segments: list[Span] = []
        if window.want_segments:
            whole, segments = await self._to_the_end(window, prefix, cap, whole)
            text = "".join(segment.text for segment in segments)
        else:
            text = self._vocabulary.decode([i for i in whole.token_ids if i < self._vocabulary.end_of_text])
        return Transcript(
            text=text,
            tokens=len(whole.token_ids),
            finish="length" if whole.cut_off else "stop",
            language=language,
            segments=tuple(segments),
            avg_logprob=whole.logprob / (len(whole.token_ids) + 1),
            no_speech_prob=whole.no_speech_prob,
        )

    async def close(self) -> None:
        await self._generator.close()

    async def _detect_language(self, samples: Samples) -> str:
        if len(self._vocabulary.languages) == 1:
            return self._vocabulary.languages[0]
        return self._vocabulary.language_of[await self._generator.likeliest_language(samples)]

    def _prefix(self, window: Window, language: str) -> list[int]:
        """Left to choose, Whisper would often write <|notimestamps|> itself, so the first time is given."""
        vocabulary = self._vocabulary
        last = vocabulary.first_timestamp if window.want_segments else vocabulary.no_timestamps
        return [*vocabulary.context(window.prompt), *vocabulary.start_sequence(language, window.task), last]

    async def _to_the_end(
        self, window: Window, prefix: Sequence[int], cap: int, first: Generation
    ) -> tuple[Generation, list[Span]]:
        """With timestamps, Whisper may leave the last segment unwritten. Go on from there, under one cap."""
        whole, part, start_s = first, first, 0.0
        segments = read_segments(first.token_ids, self._vocabulary, start_s, window.audio_s)
        while not part.cut_off:
            done_s = unfinished_from_s(part.token_ids, self._vocabulary) or 0.0
            start_s += done_s
            if min(done_s, window.audio_s - start_s) < _LEAST_STRETCH_S:
                break
            if len(whole.token_ids) >= cap:
                return replace(whole, cut_off=True), segments
            part = await self._generator.generate(
                window.samples[round(start_s * SAMPLE_RATE_HZ) :],
                prefix,
                max_tokens=cap - len(whole.token_ids),
                temperature=window.temperature,
            )
            segments += read_segments(part.token_ids, self._vocabulary, start_s, window.audio_s)
            whole = Generation(
                whole.token_ids + part.token_ids,
                whole.logprob + part.logprob,
                part.cut_off,
                first.no_speech_prob,
            )
        return whole, segments
