"""Prints faster-whisper's requests a second on each set of clips, as JSON. It has an environment of its own.

Its arguments are a model's folder, a folder of SET-NUMBER.wav, instances and threads.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

from faster_whisper import WhisperModel
from faster_whisper.feature_extractor import FeatureExtractor

folder, clips, instances, threads = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
model = WhisperModel(folder, device="cpu", compute_type="int8", num_workers=instances, cpu_threads=threads)
model.feature_extractor = FeatureExtractor(model.model.n_mels)  # the folder has no file that tells it


def transcribe(path: Path) -> list:
    """With no timestamps and no retries, which is its fastest."""
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return list(model.transcribe(str(path), **options)[0])


files, rates = sorted(clips.iterdir()), []
transcribe(files[0])  # to warm up
with ThreadPoolExecutor(instances) as pool:
    for _, paths in groupby(files, lambda path: path.name.partition("-")[0]):
        started_s = time.perf_counter()
        rates.append(len(list(pool.map(transcribe, paths))) / (time.perf_counter() - started_s))
print(json.dumps(rates))
