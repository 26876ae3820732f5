"""Sentences, noisy sentences and single words, and what real Whisper makes of them through the daemon."""

import csv
import hashlib
import json
import random
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openai
from scipy.signal import lfilter

from benchmarks.results import FIRST_SEED, ROOT
from controller.backends.embedded import Tuning, embedded_whisper
from tests.support.daemon_process import daemon_process
from tests.support.sounds import wav
from tests.support.triton import read_speech

CLEAN, NOISY, WORD = "clean", "noisy", "word"
NOISE_BELOW_DB = 10
_PATIENT = "max_wait: 30min\nbackend: {timeout: 30min}"


class Utterance(NamedTuple):
    kind: str
    path: Path
    language: str
    text: str

    def as_wav(self) -> bytes:
        samples = np.asarray(read_speech(self.path), np.float32)
        if self.kind == NOISY:
            white = np.random.default_rng([FIRST_SEED, len(samples)]).normal(size=len(samples))
            noise = lfilter([1], [1, -0.9], white)  # most of its power lies where that of speech does
            samples = samples + noise * samples.std() / noise.std() * 10 ** (-NOISE_BELOW_DB / 20)
        return wav(samples / max(1, np.abs(samples).max()))


def add_data_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT.parent / "shared/data",
        help="a folder with audio/manifest.csv (file, duration_s, language, text) and the files it lists",
    )


def utterances(data: Path, count: int | None) -> list[Utterance]:
    """Up to `count` of each kind, in turn. Noise starts from the other end of the sentences."""
    manifest = data / "audio/manifest.csv"
    if not manifest.is_file():
        raise SystemExit(f"{manifest} does not exist; see --help.")
    rows = [
        row
        for row in csv.DictReader(manifest.read_text("utf-8-sig").splitlines())
        if float(row["duration_s"]) <= 30
    ]
    random.Random(FIRST_SEED).shuffle(rows)
    words = [row for row in rows if row["text"].isascii() and len(row["text"].split()) == 1]
    sentences = [row for row in rows if row not in words]
    kinds = {CLEAN: sentences, NOISY: sentences[::-1], WORD: words}
    return [
        Utterance(kind, manifest.parent / row["file"], row["language"], row["text"])
        for index in range(count or len(rows))
        for kind, listed in kinds.items()
        for row in listed[index : index + 1]
    ]


def transcribe(whisper: str, short_windows: str, spoken: Sequence[Utterance], kept: Path) -> list[dict]:
    """Each reply's `verbose_json`, with its `passes`. Those that are already in `kept` are not made again."""
    folder = kept / f"{Path(whisper).name}-{short_windows}"
    folder.mkdir(parents=True, exist_ok=True)
    replies, sdk = [], None
    with ExitStack() as stack:
        for utterance in spoken:
            audio = utterance.as_wav()
            file = folder / f"{hashlib.sha256(audio).hexdigest()[:20]}.json"
            if not file.exists():
                if sdk is None:
                    tuning = Tuning(short_windows=short_windows)
                    triton = stack.enter_context(embedded_whisper(whisper, tuning=tuning))
                    daemon = stack.enter_context(daemon_process(triton=triton, policy=_PATIENT))
                    sdk = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", timeout=1800)
                file.write_text(json.dumps(_ask(sdk, audio, utterance)))
            replies.append(json.loads(file.read_text()))
    return replies


def _ask(sdk: openai.OpenAI, audio: bytes, utterance: Utterance) -> dict:
    """Half a second is too little to tell a language by, so a word's is given."""
    try:
        reply = sdk.audio.transcriptions.with_raw_response.create(
            file=audio,
            model="whisper-1",
            language=utterance.language if utterance.kind == WORD else openai.omit,
            response_format="verbose_json",
            timestamp_granularities=["word", "segment"],
        )
    except openai.APIStatusError as error:
        return {"text": "", "language": "", "words": [], "passes": "", "error": error.code}
    return json.loads(reply.content) | {"passes": reply.headers.get("x-shortcue-passes", "")}
