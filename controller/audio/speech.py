"""Tells silence, background noise and speech apart, in frames of 20 ms.

Silence is an absolute level, low enough that no recording of a voice is under it. Speech is relative: it
is sound that stands above the recording's own noise floor, judged band by band. So a recording 30 dB down
gives the same answer, and steady noise of any colour or level is not speech. Music and clatter are.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from controller.audio.samples import Samples

FRAME = 320  # samples

Mask = NDArray[np.bool_]  # one value for each frame
Levels = NDArray[np.float32]

BAND_EDGES = np.array([150, 450, 800, 1200, 1700, 2300, 3000, 3800]) // 50  # Hz -> FFT bins
_TAPER = np.hanning(FRAME).astype(np.float32)
FLOOR_PERCENTILE = 10
_LEAST_BAND_POWER = 1e-7  # about that of 16-bit dither, so that digital zeros do not set the floor
_USUAL_POWER = 10 ** (-25 / 10)
_FAINT_POWER = 10 ** (-42 / 10)
_CLEAR_SPEECH_DB = 10  # raising mere noise would only invite invented text


def _frames(samples: Samples) -> Samples:
    if spare := -len(samples) % FRAME:
        samples = np.concatenate([samples, np.full(spare, samples[-1])])
    return samples.reshape(-1, FRAME)


def sounding(samples: Samples, silence_dbfs: float) -> Mask:
    """The cheap energy pass: which frames are above silence. A constant offset is not sound."""
    frames = _frames(samples)
    power = np.einsum("ij,ij->i", frames, frames) / FRAME
    variance = power - (np.einsum("ij->i", frames) / FRAME) ** 2
    mask: Mask = variance > 10 ** (silence_dbfs / 10) + 1e-5 * power  # the last term covers rounding
    return mask


def band_powers(tapered_frames: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
    spectrum = np.fft.rfft(tapered_frames)[:, : BAND_EDGES[-1]]
    return np.add.reduceat(spectrum.real**2 + spectrum.imag**2, BAND_EDGES[:-1], axis=1)


def prominence_db(samples: Samples) -> Levels:
    """How far each frame stands above the noise floor. Steady noise scores 1 to 2, and speech 10 to 40."""
    bands = band_powers(_frames(samples) * _TAPER)
    padded = np.pad(bands, ((2, 2), (0, 0)), mode="edge")
    steadied = sum(padded[shift : shift + len(bands)] for shift in range(5)) / 5 + _LEAST_BAND_POWER
    floors = np.percentile(steadied, FLOOR_PERCENTILE, axis=0)
    above_db: Levels = 10 * np.log10((steadied / floors).mean(axis=1))
    return above_db


def speaking(samples: Samples, margin_db: float) -> Mask:
    return prominence_db(samples) > margin_db


def widen(mask: Mask, *, before: int, after: int) -> Mask:
    """Extend every run of true frames by so many frames on each side."""
    counts = np.concatenate([[0], np.cumsum(mask)])
    index = np.arange(len(mask))
    widened: Mask = counts[np.minimum(index + before + 1, len(mask))] > counts[np.maximum(index - after, 0)]
    return widened


def runs(mask: Mask) -> list[tuple[int, int]]:
    """The start and end of each run of true frames."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def best_pause(prominence: Levels, first: int, last: int, *, ideal: int, db_per_frame: float = 0.01) -> int:
    """Choose the frame from `first` to `last` at which a cut is least likely to split a word.

    The short average keeps the cut away from any sound. The long one prefers the end of a sentence to the
    gap before a consonant. Distance from `ideal` decides between pauses that are about as good.
    """
    cost_db = (_moving_mean(prominence, 6) + _moving_mean(prominence, 30))[first : last + 1]
    cost_db += db_per_frame * np.abs(np.arange(first, first + len(cost_db)) - ideal)
    return first + int(np.argmin(cost_db))


def _moving_mean(levels: Levels, frames: int) -> NDArray[np.float64]:
    """Centred on the start of each frame."""
    return np.convolve(np.pad(levels, frames // 2, mode="edge"), np.full(frames, 1 / frames), mode="valid")


def levelled(samples: Samples) -> Samples:
    """Bring speech at an unusual level to a usual one, since Whisper's features are not normalised.

    Most audio comes back as it is. Power above 1 is a float file that holds integer values.
    """
    power = float(np.einsum("i,i", samples, samples)) / len(samples)
    if power == 0 or _FAINT_POWER <= power <= 1:
        return samples
    if power < _FAINT_POWER and not speaking(samples, _CLEAR_SPEECH_DB).any():
        return samples
    gain = min((_USUAL_POWER / power) ** 0.5, 1 / float(np.abs(samples).max()))
    return samples * np.float32(gain)
