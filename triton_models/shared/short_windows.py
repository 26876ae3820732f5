"""Short windows: encode a window's audio, and not its padding to 30 s. This part is any engine's.

Once for each model, the encoder runs in full on `reference_sound`, and every layer's keys and values and the
final output are kept. For a window, only the first `live_positions` of its usual spectrogram run. In each
layer they attend to themselves and to the kept positions that follow them, and the decoder is given their
output followed by the kept output. So it still sees 1,500 positions; with fewer, Whisper loops.

What is kept depends on no caller's audio. A transcript that `is_doubted` is made again with the full pass.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from triton_models.shared.engine import MAX_TOKENS, MAX_WINDOW_SAMPLES, SAMPLE_RATE_HZ, Transcript, Window

POSITION_SAMPLES = 320  # one position of the encoder: 20 ms
POSITIONS = MAX_WINDOW_SAMPLES // POSITION_SAMPLES
VERDICTS = Path(__file__).with_name("verdicts")  # named by the fingerprints of the weights
VERDICT_VERSION = 1  # raise it, here and in the daemon, with any change to the method

_MARGIN_POSITIONS = 50
_REFERENCE_S = 0.8  # within the margin, so every kept position is padding
_LEAST_LOGPROB = -0.8
_LEAST_LANGUAGE_PROB = 0.8
_LOOP_RATIO = 2.4  # the reference implementation's


def live_positions(samples: int) -> int | None:
    """Those of the audio and of one second more. None if that is all of them."""
    positions = -(-samples // POSITION_SAMPLES) + _MARGIN_POSITIONS
    return positions if positions < POSITIONS else None


def reference_sound() -> NDArray[np.float32]:
    """A falling buzz, as loud as speech.

    Padding takes its level from the loudest sound, and attends to what was heard, so the padding of silence
    is unlike that of speech. Speech cannot serve: its words would appear in other transcripts.
    """
    share = np.linspace(0, 1, round(_REFERENCE_S * SAMPLE_RATE_HZ), endpoint=False)
    phase = 2 * np.pi * np.cumsum(180 - 70 * share) / SAMPLE_RATE_HZ
    harmonics = np.arange(1, 30)[:, None]
    sawtooth = (np.sin(harmonics * phase) / harmonics).sum(axis=0)
    return np.asarray(0.07 * sawtooth * np.sin(np.pi * share), dtype=np.float32)


def is_doubted(window: Window, transcript: Transcript, language_prob: float = 1.0) -> bool:
    """Whether a short pass must be redone. `language_prob` is that of a language that was detected."""
    characters = transcript.text.encode("utf-16-le", "replace")[::2]  # in UTF-8, plain Hindi would loop
    return (
        (transcript.avg_logprob or 0) < _LEAST_LOGPROB
        or language_prob < _LEAST_LANGUAGE_PROB
        or not transcript.text.strip()
        or (transcript.finish == "length" and window.max_tokens == MAX_TOKENS)
        or len(characters) > _LOOP_RATIO * len(zlib.compress(characters))
    )


def is_on(setting: str, fingerprint: str) -> bool:
    """For a model that the daemon does not start. `auto` follows the shipped verdicts."""
    if setting not in ("auto", "on", "off"):
        raise ValueError(f"short windows must be auto, on or off, not {setting!r}")
    if setting != "auto" or not (file := VERDICTS / f"{fingerprint}.json").exists():
        return setting == "on"
    verdict = json.loads(file.read_bytes())
    return bool(verdict["version"] == VERDICT_VERSION and verdict["passed"])
