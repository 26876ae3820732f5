"""Prints the ONNX encoder's relative errors as JSON. It runs in Triton's environment.

Its arguments are the folders of a converted model and of its short encoder, and a .npy file of speech.
"""

import json
import sys
from pathlib import Path

import ctranslate2
import numpy as np

from triton_models.shared.short_windows import POSITIONS, live_positions, reference_sound
from triton_models.whisper_ct2.mel import log_mel
from triton_models.whisper_ct2.short_encoder import ShortEncoder

whisper = ctranslate2.models.Whisper(sys.argv[1], compute_type="float32", intra_threads=1)
encoder = ShortEncoder(Path(sys.argv[2]), bins=80, width=384, threads=1)
speech, reference = np.load(sys.argv[3]), reference_sound()


def short(samples):
    return encoder.encode(samples, live_positions(len(samples)))


def error(found, wanted):
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


theirs = np.array(whisper.encode(ctranslate2.StorageView.from_array(log_mel(speech, 80)[np.newaxis])))[0]
spoken = len(speech) // 320
errors = {
    "full": error(encoder.encode(speech, POSITIONS), theirs),
    "short": error(short(speech)[:spoken], theirs[:spoken]),
    "short_on_reference": error(short(reference), encoder.encode(reference, POSITIONS)),
}
print(json.dumps(errors))
