"""Word errors, loops, languages and word times with short windows, against the same weights without.

The manifest's texts of one word count as single words. With --verdicts, this writes those that ship. They
are from LibriSpeech (Panayotov et al.), FLEURS (Conneau et al.) in seven languages, LJ Speech (Ito and
Johnson) and takes 10 and 11 of the Free Spoken Digit Dataset (Jackson et al.). The method was tuned on
other clips.
"""

import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.results import Figure, Measurement
from benchmarks.short_windows import transcripts
from benchmarks.short_windows.transcripts import CLEAN, NOISE_BELOW_DB, NOISY, WORD, Utterance
from controller.backends.embedded import verdicts
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.weights import fingerprint_of, prepare_weights
from controller.bench.comparison import MOST_EXTRA_ERROR_POINTS, Comparison, Finding, Heard, Trial
from controller.bench.qualification import LEAST_WORDS
from controller.languages import parse_language

# The most clips of each kind, since full passes are slow. Weights can fail on a part, but pass only on all.
COUNTS = {"tiny": None, "base": None, "small": 40, "large-v3-turbo": 14}
DIGITS = dict(enumerate(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]))


def add_options(parser: ArgumentParser) -> None:
    transcripts.add_data_option(parser)
    parser.add_argument("--sizes", nargs="+", choices=COUNTS, default=list(COUNTS))
    parser.add_argument("--count", type=int, help="of each kind of clip; by default, fewer for large models")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the replies here, and reuse them")
    parser.add_argument("--verdicts", type=Path, metavar="FOLDER", help="write each model's verdict here")


def measure(options: Namespace) -> Measurement:
    figures, counts, unqualified = [], [], []
    for size in options.sizes:
        whisper = f"openai/whisper-{size}"
        spoken = transcripts.utterances(options.data, options.count or COUNTS[size])
        with TemporaryDirectory() as scratch:
            full, short = (
                transcripts.transcribe(whisper, setting, spoken, options.keep or Path(scratch))
                for setting in ("off", "on")
            )
        trials = [
            Trial(Heard(each.text, each.language), _heard(before, each), _heard(after, each))
            for each, before, after in zip(spoken, full, short, strict=True)
        ]
        kinds = {
            kind: Comparison([trial for trial, each in zip(trials, spoken, strict=True) if each.kind == kind])
            for kind in (CLEAN, NOISY)
        }
        findings = _findings(kinds, Comparison(trials), spoken, short)
        print(whisper, *(f"{'ok  ' if each.holds else 'FAIL'} {each.text}" for each in findings), sep="\n")
        passed = all(each.holds for each in findings)
        is_open = passed and len(spoken) < len(transcripts.utterances(options.data, None))
        if options.verdicts and not is_open:
            fingerprint = fingerprint_of(prepare_weights(whisper, prepare_environment()))
            texts = tuple(each.text for each in findings)
            today = datetime.now(UTC).date().isoformat()
            verdicts.Verdict(verdicts.VERSION, whisper, fingerprint, today, passed, texts).write(
                options.verdicts
            )
        figures += [
            Figure(f"{size}, {kind}", each.extra_error_points, target=MOST_EXTRA_ERROR_POINTS)
            for kind, each in kinds.items()
        ]
        unqualified += [] if passed and not is_open else [size]
        counts.append(str(sum(each.kind == CLEAN for each in spoken)))
    return Measurement(
        f"Points of word errors added, in {', '.join(counts)} sentences. Noise is {NOISE_BELOW_DB} dB down."
        + f" Not qualified: {', '.join(unqualified)}." * bool(unqualified),
        figures,
    )


def _findings(
    kinds: dict[str, Comparison], whole: Comparison, spoken: list[Utterance], short: list[dict]
) -> list[Finding]:
    findings = []
    for kind, comparison in kinds.items():
        holds, text = comparison.findings()[0]
        findings.append(Finding(holds and comparison.words > 0, f"{kind.capitalize()}: {text}"))
    clips = Counter(each.kind for each in spoken)
    redone = Counter(
        each.kind
        for each, reply in zip(spoken, short, strict=True)
        if re.search("redone=[1-9]", reply["passes"])
    )
    told = ", ".join(f"{redone[kind]} of {count} {kind}" for kind, count in clips.items())
    findings.append(
        Finding(whole.words >= LEAST_WORDS, f"Words in all: {whole.words} (at least {LEAST_WORDS}).")
    )
    return [*findings, *whole.findings()[1:], Finding(True, f"Clips with a pass redone: {told}.")]


def _heard(reply: dict, utterance: Utterance) -> Heard:
    text = reply["text"]
    if utterance.kind == WORD and (figure := text.strip(" .!?")).isdecimal():
        text = DIGITS.get(int(figure), text)
    language = None if reply["language"] in ("", "unknown") else parse_language(reply["language"])
    return Heard(text, language, [(it["word"], it["start"], it["end"]) for it in reply.get("words", ())])
