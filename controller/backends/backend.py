"""What the daemon asks of any backend: one window in, its text out."""

import re
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from controller.core.request import Task

SAMPLE_RATE_HZ = 16_000
MAX_WINDOW_SAMPLES = 30 * SAMPLE_RATE_HZ
_HOST = re.compile(r"^(\w+://)?[^:/]+")
_MAX_REASON_CHARACTERS = 300
_SERVER_PATH = re.compile(r"(?<![\w:/])(?:\.{0,2}/[\w.@+~-]+)+/?|(?:[\w.@+~-]+/){2,}[\w.@+~-]+")


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a backend's model can do. The defaults describe one with only the stock tensors."""

    max_tokens: int = 448  # the most that it emits for one window
    languages: frozenset[str] | None = None  # None: unknown, so any of Whisper's
    translates: bool = True
    detects_language: bool = False
    takes_prompt: bool = False
    takes_temperature: bool = False
    gives_segments: bool = False
    gives_words: bool = False
    times_are_free: bool = True  # False: they may take a second call, so they are asked for only if wanted
    searches_beams: bool = False
    cancels: bool = False  # False: a window runs to its end, so its slot is held until the reply
    short_windows: bool = False  # it may encode only a window's audio, and not the padding
    parallel_windows: int | None = None  # how many it runs at once; None if unknown or not fixed
    weights: str = ""  # such as openai/whisper-base, if the model says; tells apart models of one name
    fingerprint: str = ""  # equal for replicas that have the same weights, whatever those are called

    def shared_with(self, other: "Capabilities") -> "Capabilities":
        """What both can do. Replicas with the same weights may still run them on different engines."""
        unable: dict[str, Any] = {it.name: False for it in fields(other) if getattr(other, it.name) is False}
        return replace(self, max_tokens=min(self.max_tokens, other.max_tokens), **unable)


@dataclass(frozen=True, slots=True)
class WindowQuery:
    samples: NDArray[np.float32]  # 16 kHz mono, at most MAX_WINDOW_SAMPLES
    task: Task = Task.TRANSCRIBE
    language: str | None = None  # None: detect it
    prompt: str = ""
    temperature: float = 0.0
    want_segments: bool = False
    want_words: bool = False
    want_language: bool = True  # False: a backend that would pay to name the language it detects need not
    want_score: bool = False  # True: a backend that must pay for `avg_logprob` does
    beams: int = 1  # above 1 only for a backend that `searches_beams`
    full_pass: bool = False  # True: a backend that has `short_windows` does not use them
    trace_headers: tuple[tuple[str, str], ...] = ()  # the W3C trace context of this call, if it is traced

    @property
    def audio_s(self) -> float:
        return len(self.samples) / SAMPLE_RATE_HZ

    @property
    def repeatable(self) -> bool:
        """Whether it may be sent again after a fault."""
        return True


@dataclass(frozen=True, slots=True)
class Segment:
    text: str
    start_s: float  # from the start of the window
    end_s: float
    token_ids: tuple[int, ...] = ()
    logprob: float | None = None  # of a word: the sum over its tokens


Word = Segment  # of one word


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"  # cut off at the token cap


class EncoderPass(StrEnum):
    FULL = "full"  # over all 30 s, padding included
    SHORT = "short"  # over the audio only
    REDONE = "redone"  # short, and then full because the model doubted the result


@dataclass(frozen=True, slots=True)
class WindowReply:
    text: str
    tokens: int  # emitted for this window, timestamps included; counted from the text if the model is silent
    finish: Finish = Finish.STOP
    language: str | None = None
    segments: tuple[Segment, ...] = ()
    words: tuple[Word, ...] = ()
    avg_logprob: float | None = None
    no_speech_prob: float | None = None
    encoder_pass: EncoderPass = EncoderPass.FULL
    fingerprint: str = ""  # of the weights that made it, if the model says


@dataclass(frozen=True, slots=True)
class EngineCounts:
    """By the server's own count, for all of its clients. None is what it does not tell."""

    served: int | None = None  # calls that the model has answered
    running: int | None = None  # windows, now
    waiting: int | None = None  # windows that are queued inside the engine


class BackendError(Exception):
    """A window failed. The message is safe to show to a client: no traceback and no server path."""


class BackendUnavailableError(BackendError):
    """The backend cannot be reached, is not ready, or died with the window."""


class BackendOverloadedError(BackendUnavailableError):
    """The backend is well, but its own queue had no room for the window."""


class InvalidWindowError(BackendError):
    """The backend refused what the client sent, so sending it again is of no use."""


class AddressError(Exception):
    """A server cannot be reached as it was named. The message names the option and what is wrong with it."""


class UnsuitableModelError(Exception):
    """The backend's model cannot be served. The message says what was found and what is needed."""


class Backend(Protocol):
    """One replica."""

    address: str
    model: str
    capabilities: Capabilities  # known once `probe` has succeeded

    async def probe(self) -> None:
        """Return if the model is ready; else raise BackendUnavailableError or UnsuitableModelError."""

    async def transcribe(self, query: WindowQuery) -> WindowReply:
        """Run one window, or raise BackendError. Cancelling the task cancels the call."""

    async def counts(self) -> EngineCounts:
        """One small call. If that fails, nothing is known."""

    async def close(self) -> None: ...


def at_ip(location: str, ip: str | None) -> str:
    """`HOST:PORT` or a URL, with `ip` in the place of its DNS name."""
    if ip is None:
        return location
    return _HOST.sub(lambda match: (match[1] or "") + (f"[{ip}]" if ":" in ip else ip), location)


def may_translate(weights: str) -> bool:
    """By a name or path, for a server that does not say. The others would transcribe, and report success."""
    return not re.search(r"turbo|distil|\.en\b", weights, re.IGNORECASE)


def without_paths(message: str) -> str:
    """The first line of a server's error, which comes before any traceback, with file paths taken out."""
    lines = message.strip().splitlines() or [""]
    line = lines[-1] if "Traceback (most recent call last)" in lines[0] else lines[0]
    return _SERVER_PATH.sub("<path>", line[:_MAX_REASON_CHARACTERS]).rstrip(". ")
