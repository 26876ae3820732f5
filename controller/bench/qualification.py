"""Tries short windows on an operator's weights and audio, with no reference text.

Counting where the two passes differ would not do, since Whisper wavers between near-equal readings at the
least change. So the reference is a third opinion: the full pass on the same clip, slightly delayed. Each pass
differs from that by its wavering, and a pass that also mishears differs by more.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from controller.audio.samples import RATE_HZ, Samples, to_samples
from controller.audio.speech import levelled
from controller.audio.windows import MAX_WINDOW, Window
from controller.backends.backend import Capabilities, EncoderPass, WindowQuery, WindowReply
from controller.backends.embedded import EmbeddedTriton, Tuning, embedded_whisper
from controller.backends.triton.backend import TritonBackend
from controller.bench.accuracy import words_of
from controller.bench.comparison import Comparison, Finding, Heard, Trial
from controller.capacity.calibration_sweep import CalibrationError, Speech
from controller.service.plausibility import loops

LEAST_WORDS = 1000  # of which half a point is five
_LEAST_AUDIO_S = LEAST_WORDS / 5  # nobody speaks faster
_LONGEST_CLIP_S = 12  # the shorter a clip, the more a short window leaves out
_DELAY_S = 0.11  # no whole number of the encoder's positions

Progress = Callable[[Sequence[Samples], str], Iterator[Samples]]


class QualificationError(Exception):
    """The audio allows no verdict. The message says why."""


@dataclass(frozen=True, slots=True)
class Qualification:
    capabilities: Capabilities
    findings: list[Finding]


def read_clips(folder: Path, most_s: float, skip: Callable[[str], None]) -> list[Samples]:
    """From the starts of the files, each with a fair share of `most_s` and at most ten minutes."""
    files = sorted(filter(Path.is_file, folder.rglob("[!.]*")))
    random.Random(0).shuffle(files)
    clips: list[Samples] = []
    left = to_samples(most_s)
    for place, file in enumerate(files):
        if left <= 0:
            break
        try:
            samples = Speech([file]).loop[: max(MAX_WINDOW, left // (len(files) - place))]
        except CalibrationError as error:
            skip(f"Passed over {error}")
            continue
        clips += map(levelled, _pieces(Window(0, samples)))
        left -= len(samples)
    if (audio_s := sum(map(len, clips)) / RATE_HZ) < _LEAST_AUDIO_S:
        raise _too_little(f"{audio_s:.0f} s of audio in {folder}")
    return clips


def qualify(
    weights: str, clips: Sequence[Samples], language: str | None, progress: Progress
) -> Qualification:
    delay = np.zeros(to_samples(_DELAY_S), dtype=np.float32)
    delayed = [np.concatenate([delay, clip]) for clip in clips]
    with embedded_whisper(weights, tuning=Tuning("cpu", short_windows="on")) as triton:
        capabilities, short = asyncio.run(_transcribe(triton, progress(clips, "Short windows"), language))
    if not capabilities.fingerprint:
        raise QualificationError(f"A verdict needs {weights} to keep its safetensors beside its config.json.")
    _require_words(reply.text for reply in short)  # before the slow passes
    with embedded_whisper(weights, tuning=Tuning("cpu", short_windows="off")) as triton:
        _, full = asyncio.run(_transcribe(triton, progress(clips, "Full windows"), language))
        _, references = asyncio.run(_transcribe(triton, progress(delayed, "The reference"), language))
    trials = [Trial(*map(_heard, replies)) for replies in zip(references, full, short, strict=True)]
    # One such loop would outweigh hundreds of the short pass's errors, and the daemon would repair it.
    trials = [trial for trial in trials if not (loops(trial.reference.text) or loops(trial.full.text))]
    _require_words(trial.reference.text for trial in trials)
    passes = Counter(reply.encoder_pass for reply in short)
    kept = Finding(
        passes[EncoderPass.SHORT] >= len(clips) / 2,  # or else it saves little, and has hardly been tried
        f"Short passes redone in full: {passes[EncoderPass.REDONE]} of {len(clips)} (at most half).",
    )
    return Qualification(capabilities, [*Comparison(trials).findings(), kept])


async def _transcribe(
    triton: EmbeddedTriton, clips: Iterator[Samples], language: str | None
) -> tuple[Capabilities, list[WindowReply]]:
    backend = TritonBackend(triton.address, triton.model)
    replies: dict[int, WindowReply] = {}
    numbered = enumerate(clips)

    async def send_in_turn() -> None:
        for number, clip in numbered:
            named = language if number % 2 else None  # the verdict also serves clients who name none
            replies[number] = await backend.transcribe(WindowQuery(clip, language=named, want_words=True))

    try:
        await backend.probe()
        await asyncio.gather(*(send_in_turn() for _ in range(backend.capabilities.parallel_windows or 1)))
    finally:
        await backend.close()
    return backend.capabilities, [replies[number] for number in sorted(replies)]


def _heard(reply: WindowReply) -> Heard:
    return Heard(reply.text, reply.language, [(word.text, word.start_s, word.end_s) for word in reply.words])


def _pieces(window: Window) -> Iterator[Samples]:
    if len(window.samples) <= _LONGEST_CLIP_S * RATE_HZ:
        yield window.samples
    else:
        for half in window.halves():
            yield from _pieces(half)


def _require_words(texts: Iterable[str]) -> None:
    """Copies of a file show nothing new, nor does the phrase that Whisper makes of every noise."""
    different = {tuple(words_of(text)) for text in texts if not loops(text)}
    if (words := sum(map(len, different))) < LEAST_WORDS:
        raise _too_little(f"{words} words, repeats aside")


def _too_little(found: str) -> QualificationError:
    return QualificationError(
        f"A verdict needs {LEAST_WORDS} words, or about eight minutes of speech, and there are only {found}."
    )
