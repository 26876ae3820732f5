"""Runs one of the simulator's engine models on real time.

The model keeps its own schedule, and the loop only wakes to follow it. So a late wake-up delays one
reply by that much, and never slows the engine.
"""

import asyncio
import hashlib
import math
import random
from collections.abc import Mapping

from controller.simulation.engines import EngineModel
from triton_models.shared.engine import (
    MAX_WINDOW_SAMPLES,
    SAMPLE_RATE_HZ,
    Capabilities,
    Span,
    Transcript,
    Window,
)
from triton_models.shared.segments import group_into_segments

# Tokens for each second of read speech: LibriSpeech (Panayotov et al., 2015) for English, and FLEURS
# (Conneau et al., 2022) for the rest. The spread from clip to clip is LibriSpeech's.
_KAPPA = {"en": 2.96, "ko": 3.22, "ja": 3.62, "zh": 3.68, "hi": 11.96}
_TOKEN_NOISE = 0.2
_MAX_TOKENS = 448
# Enough different words that the text never looks like a loop.
_PLACEHOLDERS = [f" {a}{b}{c}" for a in "bdghlmnprstvz" for b in "aeiou" for c in "blmnrvz"]


class TimedEngine:
    def __init__(self, model: EngineModel, *, seed: int, kappa: Mapping[str, float]) -> None:
        self.capabilities = Capabilities(
            weights=f"modelled-{_digest(model, sorted(kappa.items()))[:8]}",
            max_tokens=_MAX_TOKENS,
            languages=None,
            parallel_windows=model.slots if model.kind == "slots" else None,
            short_windows=model.per_audio_second_s > 0,
            fingerprint=_digest(sorted(kappa.items())),  # the engine model stands for hardware, not weights
        )
        self._kappa = _KAPPA | dict(kappa)
        self._engine = model.start(random.Random(f"engine {seed}"))
        self._token_rng = random.Random(f"tokens {seed}")
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def waiting_windows(self) -> int:
        return self._engine.waiting

    async def transcribe(self, window: Window) -> Transcript:
        language = window.language or "en"
        kappa = self._kappa.get("en" if window.task == "translate" else language, self._kappa["en"])
        spoken = max(1, round(kappa * window.audio_s * self._token_rng.gauss(1.0, _TOKEN_NOISE)))
        tokens = min(spoken, window.max_tokens)
        is_short = self.capabilities.short_windows and not window.full_pass
        await self._take_time(tokens, window.audio_s if is_short else MAX_WINDOW_SAMPLES / SAMPLE_RATE_HZ)
        texts = random.Random(tokens).choices(_PLACEHOLDERS, k=tokens)
        words = (
            _evenly_timed(texts, window.audio_s / spoken) if window.want_words or window.want_segments else ()
        )
        return Transcript(
            text="".join(texts),
            tokens=tokens,
            finish="length" if tokens < spoken else "stop",
            language=language,
            segments=group_into_segments(words) if window.want_segments else (),
            words=words if window.want_words else (),
            avg_logprob=0.0,
            no_speech_prob=0.0,
            encoder_pass="short" if is_short else "full",
        )

    async def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()

    async def _take_time(self, tokens: int, audio_s: float) -> None:
        finished: asyncio.Future[None] = self._loop.create_future()
        self._engine.submit(finished, tokens, self._catch_up(), audio_s)
        self._set_alarm()
        try:
            await finished
        except asyncio.CancelledError:
            self._engine.cancel(finished, self._catch_up())
            self._set_alarm()
            raise

    def _catch_up(self) -> float:
        """Play every event that is due, and return the time."""
        now = self._loop.time()
        while self._engine.next_event_s <= now:
            for finished in self._engine.advance():
                if not finished.key.done():
                    finished.key.set_result(None)
        return now

    def _set_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if self._engine.next_event_s < math.inf:
            self._alarm = self._loop.call_at(self._engine.next_event_s, self._wake)

    def _wake(self) -> None:
        self._catch_up()
        self._set_alarm()


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _evenly_timed(texts: list[str], word_s: float) -> tuple[Span, ...]:
    return tuple(
        Span(text, round(index * word_s, 2), round((index + 1) * word_s, 2))
        for index, text in enumerate(texts)
    )
