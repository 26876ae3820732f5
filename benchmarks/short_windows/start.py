"""How long `shortcue serve` takes to give its first transcript, with empty caches and then with full ones."""

import asyncio
import time
from argparse import ArgumentParser, Namespace
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.results import ROOT, Figure, Measurement, commit_of
from benchmarks.transcripts import speech
from tests.support.daemon_process import daemon_process
from tests.support.triton import read_speech

MOST_SLOWDOWN = 2


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--whisper", default="openai/whisper-base", metavar="MODEL")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="a commit before short windows")


def measure(options: Namespace) -> Measurement:
    if options.baseline:
        name, theirs = commit_of(options.baseline), starts_s(options.baseline.resolve(), options.whisper)
    else:
        name, theirs = "Off", starts_s(ROOT, options.whisper, "--short-windows=off")
    ours = starts_s(ROOT, options.whisper)
    return Measurement(
        "Until the first transcript, with downloads from a nearby mirror.",
        [
            Figure(start, our_s, "s", {name: their_s}, target=MOST_SLOWDOWN * their_s)
            for start, our_s, their_s in zip(("First start", "Later"), ours, theirs, strict=True)
        ],
    )


def starts_s(checkout: Path, whisper: str, *arguments: str) -> list[float]:
    times_s = []
    with TemporaryDirectory() as cache, chdir(checkout):
        empty = {"XDG_CACHE_HOME": cache, "HF_HOME": f"{cache}/hub", "UV_CACHE_DIR": f"{cache}/uv"}
        with patch.dict("os.environ", empty, PYTHONPATH=str(checkout)):
            for _ in range(2):
                started_s = time.perf_counter()
                with daemon_process("--model", whisper, *arguments) as daemon:
                    if speech.FAILED in asyncio.run(speech.transcribe(daemon.url, [read_speech()])):
                        raise SystemExit("The first request failed.")
                    times_s.append(time.perf_counter() - started_s)
    return times_s
