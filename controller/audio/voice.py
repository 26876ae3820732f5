"""Finds speech in a live stream, 20 ms at a time, from the past alone.

As in `speech`, speech is sound that stands above the noise floor, band by band, so neither the level of
the voice nor steady noise matters. Here the floor is that of the last four seconds. Noise that sets in
suddenly is therefore speech for that long, and a held note stops being speech after it.
"""

import math
from collections import deque
from operator import truediv
from typing import NamedTuple

import numpy as np

from controller.audio.pcm import Pcm
from controller.audio.speech import BAND_EDGES, FLOOR_PERCENTILE

FRAMES_A_SECOND = 50
ONSET_FRAMES = 3  # a click is shorter, and a syllable longer
OPENING_FRAMES = 100

_BLOCK_FRAMES = 5  # noise is steady only when averaged over about this many
_REMEMBERED_BLOCKS = 40
_BELOW_PEAK = 10 ** (-35 / 10)  # in a quiet room, breath and echo stand well above the floor

Bands = list[float]  # the power in each


class Frame(NamedTuple):
    level_db: float
    speech_frames: int  # how long the speech that it belongs to has lasted; 0 if it is not speech


class VoiceDetector:
    def __init__(self, rate_hz: int) -> None:
        self.frame_samples = rate_hz // FRAMES_A_SECOND
        self._taper = np.hanning(self.frame_samples)
        # White noise of one step of 16 bits, so that digital zeros do not set the floor.
        self._least_floor: Bands = (np.diff(BAND_EDGES) * (self._taper**2).sum()).tolist()
        self._floor = [math.inf] * len(self._least_floor)
        self._least_power = 0.0
        self._block: list[Bands] = []
        self._blocks: deque[Bands] = deque(maxlen=_REMEMBERED_BLOCKS)
        self._prominences = deque([0.0] * _BLOCK_FRAMES, maxlen=_BLOCK_FRAMES)
        self._speech_frames = 0
        self._opening: list[Bands] | None = []  # the stream's first frames, until one is speech

    def judge(self, pcm: Pcm, margin_db: float) -> list[Frame]:
        """`pcm` is a whole number of frames."""
        spectrum = np.fft.rfft(pcm.reshape(-1, self.frame_samples) * self._taper)[:, : BAND_EDGES[-1]]
        powers = np.add.reduceat(spectrum.real**2 + spectrum.imag**2, BAND_EDGES[:-1], axis=1)
        margin = 10 ** (margin_db / 10)
        return [self._judge(bands, margin) for bands in powers.tolist()]

    def _judge(self, bands: Bands, margin: float) -> Frame:
        power, prominence = sum(bands), self._prominence(bands)
        self._prominences.append(prominence)
        # The average ignores the flicker of noise. The frame itself ends speech when the sound does.
        stands_out = prominence > margin and sum(self._prominences) > margin * _BLOCK_FRAMES
        self._speech_frames = self._speech_frames + 1 if stands_out and power > self._least_power else 0
        self._block.append(bands)
        if len(self._block) == _BLOCK_FRAMES:
            self._follow_floor()
        if self._opening is not None:
            self._review_opening(self._opening, bands, margin)
        return Frame(10 * math.log10(power + self._least_floor[0]), self._speech_frames)

    def _prominence(self, bands: Bands) -> float:
        total: float = sum(map(truediv, bands, self._floor))
        return total / len(bands)

    def _follow_floor(self) -> None:
        self._blocks.append([sum(band) / _BLOCK_FRAMES for band in zip(*self._block, strict=True)])
        self._block.clear()
        rank = (len(self._blocks) - 1) * FLOOR_PERCENTILE // 100
        floor = (sorted(band)[rank] for band in zip(*self._blocks, strict=True))
        self._floor = list(map(max, floor, self._least_floor))
        self._least_power = _BELOW_PEAK * max(map(sum, self._blocks))

    def _review_opening(self, opening: list[Bands], bands: Bands, margin: float) -> None:
        """A stream may open in mid-word, which is known for speech only once something quieter follows."""
        opening.append(bands)
        if not self._block or self._speech_frames >= ONSET_FRAMES:
            prominences = [self._prominence(each) for each in opening]
            for first in range(len(opening) - _BLOCK_FRAMES + 1):
                if min(prominences[first : first + _BLOCK_FRAMES]) > margin:
                    self._speech_frames = max(self._speech_frames, len(opening) - first)
                    break
        if self._speech_frames >= ONSET_FRAMES or len(opening) == OPENING_FRAMES:
            self._opening = None
