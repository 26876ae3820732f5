"""What a model must supply: an engine that turns one window of audio into its transcript.

The daemon has types much like these. They cannot be shared: Triton's environment cannot import it.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE_HZ = 16_000
MAX_WINDOW_SAMPLES = 30 * SAMPLE_RATE_HZ
CONTEXT_TOKENS = 448  # of Whisper's decoder, prompt included
MAX_TOKENS = CONTEXT_TOKENS // 2  # for one window, as in the reference

# How a window was encoded: all 30 s, only its audio, or only its audio and then, on doubt, all 30 s.
EncoderPass = Literal["full", "short", "redone"]


class EngineStoppedError(RuntimeError):
    """The engine has died, and only loading the model again brings it back."""


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What an engine can do. Requests are checked against it, and clients can ask for it."""

    weights: str  # tells apart models that are served under one name
    max_tokens: int
    languages: tuple[str, ...] | None  # None: any
    parallel_windows: int | None = None  # how many it runs at once; None under continuous batching
    translates: bool = True
    detects_language: bool = True
    takes_prompt: bool = True
    takes_temperature: bool = True
    gives_segments: bool = True
    gives_words: bool = True
    searches_beams: bool = False
    cancels: bool = True
    short_windows: bool = False  # it may encode only a window's audio, and not the padding
    fingerprint: str = ""  # of the weights' content; the daemon pools only replicas that have the same


@dataclass(frozen=True, slots=True)
class Window:
    samples: NDArray[np.float32]  # 16 kHz mono, without padding
    max_tokens: int
    task: str = "transcribe"
    language: str | None = None  # None: detect it
    prompt: str = ""
    temperature: float = 0.0
    want_segments: bool = False
    want_words: bool = False
    beams: int = 1
    full_pass: bool = False  # True: no short pass is tried

    @property
    def audio_s(self) -> float:
        return len(self.samples) / SAMPLE_RATE_HZ


@dataclass(frozen=True, slots=True)
class Span:
    """A word or a segment. Its text keeps its leading space, so that spans join to the transcript."""

    text: str
    start_s: float
    end_s: float
    token_ids: tuple[int, ...] = ()
    logprob: float | None = None  # of a word: the sum over its tokens


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    tokens: int
    finish: Literal["stop", "length"]
    language: str
    segments: tuple[Span, ...] = ()
    words: tuple[Span, ...] = ()
    avg_logprob: float | None = None
    no_speech_prob: float | None = None
    encoder_pass: EncoderPass = "full"


class Engine(Protocol):
    """It may also have `waiting_windows`: how many it has not started yet. Another thread reads that."""

    @property
    def capabilities(self) -> Capabilities: ...

    async def transcribe(self, window: Window) -> Transcript:
        """Called for many windows at once. Cancelling the task must abort the work."""

    async def close(self) -> None: ...
