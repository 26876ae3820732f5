"""Requests a second with short windows, without them, and on faster-whisper with the same weights.

All run int8 and greedy on the same threads, and are told the language. Ours go through the daemon and Triton,
and always align their words for the transcript checks. faster-whisper is called directly, and does not.
"""

import asyncio
import csv
import json
import subprocess
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from uv import find_uv_bin

from benchmarks.results import Figure, Measurement
from benchmarks.short_windows import transcripts
from benchmarks.transcripts import speech
from benchmarks.transcripts.word_errors import FASTER_WHISPER
from controller.audio.samples import Samples, to_samples
from controller.backends.embedded import Tuning, embedded_whisper
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.weights import prepare_weights
from controller.cores import usable_cores
from tests.support.daemon_process import daemon_process
from tests.support.sounds import wav

SHORT, LIBRISPEECH, WHOLE = "Up to 5 s", "LibriSpeech", "30 s"

Plan = dict[str, tuple[int, float]]  # for each kind of clip: how many are sent, and the least gain


def add_options(parser: ArgumentParser, whisper: str = "openai/whisper-base") -> None:
    transcripts.add_data_option(parser)
    parser.add_argument("--whisper", default=whisper, metavar="MODEL")
    parser.add_argument("--count", type=int, help="of each kind of clip")


def measure(options: Namespace) -> Measurement:
    return compare(options, {SHORT: (36, 2.5), LIBRISPEECH: (20, 1.6), WHOLE: (4, 1.0)})


def compare(options: Namespace, plan: Plan) -> Measurement:
    whisper, tuning = options.whisper, Tuning(short_windows="on").fitted("cpu", usable_cores())
    sets = [choose(options.data, kind, options.count or count) for kind, (count, _) in plan.items()]
    on, off = (through_the_daemon(whisper, setting, sets, tuning) for setting in ("on", "off"))
    theirs = on_faster_whisper(whisper, sets, tuning)
    figures = []
    for index, (kind, (_, gain)) in enumerate(plan.items()):
        baselines = {"Off": off[index], "faster-whisper": theirs[index]}
        figures.append(Figure(kind, on[index], "/s", baselines, "higher", gain * max(baselines.values())))
    return Measurement(f"{whisper} in int8, on {sum(map(len, sets))} clips of real speech.", figures)


def choose(data: Path, kind: str, count: int) -> list[Samples]:
    """Whole sentences at even quantiles of the kind's lengths, or sentences joined to fill a window."""
    clips = [clip for clip in speech.short_english(data) if " " in clip.text]
    if kind == WHOLE:
        joined = np.concatenate([clip.samples() for clip in clips if clip.path.suffix == ".flac"])
        return list(joined[: count * to_samples(29.5)].reshape(count, -1))
    if kind == SHORT:
        lengths_s = [clip.duration_s for clip in clips if clip.duration_s <= 5]
    else:
        rows = csv.DictReader((data / "durations/librispeech_test_clean.csv").read_text("utf-8").splitlines())
        lengths_s = [float(row["duration_s"]) for row in rows]
    wanted_s = np.quantile(lengths_s, (np.arange(count) + 0.5) / count)
    return [min(clips, key=lambda clip: abs(clip.duration_s - each_s)).samples() for each_s in wanted_s]


def through_the_daemon(whisper: str, setting: str, sets: list[list[Samples]], fitted: Tuning) -> list[float]:
    """Each instance has a request waiting behind the one that it runs."""
    rates = []
    with (
        embedded_whisper(whisper, tuning=replace(fitted, short_windows=setting)) as triton,
        daemon_process(triton=triton) as daemon,
    ):
        clients = 2 * fitted.instances
        asyncio.run(speech.transcribe(daemon.url, sets[0][: fitted.instances], clients))  # to warm up
        for clips in sets:
            started_s = time.perf_counter()
            texts = asyncio.run(speech.transcribe(daemon.url, clips, clients, language="en"))
            rates.append(len(clips) / (time.perf_counter() - started_s))
            print(f"Short windows {setting}: {rates[-1]:.3g} requests a second", flush=True)
            if speech.FAILED in texts:
                raise SystemExit("A request failed.")
    return rates


def on_faster_whisper(whisper: str, sets: list[list[Samples]], fitted: Tuning) -> list[float]:
    with TemporaryDirectory() as folder:
        for index, clips in enumerate(sets):
            for number, clip in enumerate(clips):
                Path(folder, f"{index}-{number}.wav").write_bytes(wav(clip))
        command = [find_uv_bin(), "run", "-q", "--isolated", "--no-project"]
        command += [f"--with=faster-whisper=={FASTER_WHISPER}", "python"]
        command += [Path(__file__).with_name("faster_whisper_rates.py")]
        command += [prepare_weights(whisper, prepare_environment()), folder]
        return json.loads(subprocess.check_output([*command, str(fitted.instances), str(fitted.threads)]))
