"""Clips of real speech, of any length: an engine's time depends on the tokens that it emits."""

import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from controller.audio.decode import Decoder
from controller.audio.errors import BadAudioError
from controller.audio.recording import Recording
from controller.audio.samples import RATE_HZ, Samples, to_samples
from controller.shipped import shipped

_MAX_SAMPLES = 600 * RATE_HZ
_LEAST_SHARE_SAMPLES = 30 * RATE_HZ  # of each file
_MAX_FILE_BYTES = 2**30
_ANY_DURATION_S = 1e9  # only the start is decoded


class CalibrationError(Exception):
    """The message says what went wrong, and what to do about it."""


class Speech:
    """Up to ten minutes from the starts of the files, joined in a loop."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.skipped: list[str] = []  # files of a folder that are not audio, each with the cause
        self._rng = random.Random(0)
        files = list(_files(paths))
        share = max(_LEAST_SHARE_SAMPLES, _MAX_SAMPLES // max(1, len(files)))
        parts: list[Samples] = []
        for file in files:
            if sum(map(len, parts)) >= _MAX_SAMPLES:
                break
            try:
                parts.append(_start_of(file, share))
            except (BadAudioError, OSError) as error:
                cause = f"{file}: {getattr(error, 'strerror', None) or error}"
                if file in paths:
                    raise CalibrationError(cause) from None
                self.skipped.append(cause)
        if not parts:
            raise CalibrationError(f"There is no audio in {', '.join(map(str, paths))}.")
        self.loop = np.concatenate(parts)

    def clip(self, audio_s: float) -> Samples:
        """No two are the same, since an engine may cache what it has encoded."""
        start = self._rng.randrange(len(self.loop))
        head = self.loop[start : start + to_samples(audio_s)]
        rest = np.resize(self.loop[: to_samples(audio_s)], to_samples(audio_s) - len(head))
        return np.concatenate([head, rest]) * np.float32(self._rng.uniform(0.8, 1.0))


def sample_files() -> list[Path]:
    """The speech that ships with the package."""
    return sorted(file for file in shipped("samples").iterdir() if file.suffix in (".ogg", ".wav"))


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            yield from sorted(each for each in path.rglob("[!.]*") if each.is_file())
        else:
            yield path


def _start_of(file: Path, samples: int) -> Samples:
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise BadAudioError("The file is over 1 GiB; give a part of it.")
    parts, count = [], 0
    with closing(Decoder(Recording(file.read_bytes()), max_duration_s=_ANY_DURATION_S).blocks()) as blocks:
        for block in blocks:
            parts.append(block[0])
            if (count := count + block.shape[1]) >= samples:
                break
    return np.concatenate(parts)[:samples]
