"""Judges transcripts made with short windows against those made without, given a reference for both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jiwer
from scipy.stats import binomtest

from controller.bench.accuracy import words_of
from controller.service.plausibility import loops

MOST_EXTRA_ERROR_POINTS = 0.5
MOST_EXTRA_LANGUAGE_POINTS = 1.0  # chance alone would excuse four, however few the foreign sentences
MOST_MOVED_PERCENT = 5.0
MOVED_S = 0.2
_CHANCE = 0.05


class Heard(NamedTuple):
    text: str
    language: str | None
    words: Sequence[tuple[str, float, float]] = ()  # each with its start and end


class Trial(NamedTuple):
    reference: Heard
    full: Heard
    short: Heard


class Finding(NamedTuple):
    holds: bool
    text: str


@dataclass(frozen=True, slots=True)
class Mistakes:
    """Of each pass, in each of the same trials."""

    full: Sequence[int]
    short: Sequence[int]

    @property
    def is_worse_beyond_chance(self) -> bool:
        """A one-sided sign test on the trials in which they differ."""
        worse = [short > full for full, short in zip(self.full, self.short, strict=True) if short != full]
        return bool(worse) and binomtest(sum(worse), len(worse), alternative="greater").pvalue < _CHANCE

    def __str__(self) -> str:
        return f"{sum(self.short)} with short windows, {sum(self.full)} without"


class Comparison:
    def __init__(self, trials: Sequence[Trial]) -> None:
        lengths = [len(words_of(trial.reference.text)) for trial in trials]
        sentences = [trial for trial, length in zip(trials, lengths, strict=True) if length > 1]
        singles = [trial for trial, length in zip(trials, lengths, strict=True) if length <= 1]
        self.words = sum(length for length in lengths if length > 1)
        self.word_errors = _word_errors(sentences)
        self.single_word_errors = _word_errors(singles)
        self.wrong_languages = Mistakes(
            [trial.full.language != trial.reference.language for trial in sentences],
            [trial.short.language != trial.reference.language for trial in sentences],
        )
        self.new_loops = sum(
            loops(trial.short.text) and not (loops(trial.full.text) or loops(trial.reference.text))
            for trial in trials
        )
        shifts_s = [shift_s for trial in trials for shift_s in _shifts_s(trial.full, trial.short)]
        self.moved_percent = 100 * sum(shift_s > MOVED_S for shift_s in shifts_s) / max(1, len(shifts_s))

    @property
    def extra_error_points(self) -> float:
        return 100 * (sum(self.word_errors.short) - sum(self.word_errors.full)) / max(1, self.words)

    def findings(self) -> list[Finding]:
        singles, languages = self.single_word_errors, self.wrong_languages
        extra_language_points = (
            100 * (sum(languages.short) - sum(languages.full)) / max(1, len(languages.full))
        )
        return [
            Finding(
                self.extra_error_points <= MOST_EXTRA_ERROR_POINTS,
                f"Errors in {self.words} words of sentences: {self.word_errors} "
                f"({self.extra_error_points:+.2f} points; at most +{MOST_EXTRA_ERROR_POINTS}).",
            ),
            Finding(
                not singles.is_worse_beyond_chance,
                f"Errors in {len(singles.full)} clips of one word or none: {singles}.",
            ),
            Finding(
                extra_language_points <= MOST_EXTRA_LANGUAGE_POINTS and not languages.is_worse_beyond_chance,
                f"Wrong languages in {len(languages.full)} sentences: {languages}.",
            ),
            Finding(not self.new_loops, f"New loops: {self.new_loops}."),
            Finding(
                self.moved_percent <= MOST_MOVED_PERCENT,
                f"Words that moved by over {MOVED_S} s: {self.moved_percent:.1f}% "
                f"(at most {MOST_MOVED_PERCENT:g}%).",
            ),
        ]


def _word_errors(trials: Sequence[Trial]) -> Mistakes:
    def errors(reference: Heard, heard: Heard) -> int:
        found = jiwer.process_words(" ".join(words_of(reference.text)), " ".join(words_of(heard.text)))
        return found.substitutions + found.deletions + found.insertions

    return Mistakes(
        [errors(trial.reference, trial.full) for trial in trials],
        [errors(trial.reference, trial.short) for trial in trials],
    )


def _shifts_s(full: Heard, short: Heard) -> list[float]:
    """For each word that both have, how far its start or end has moved."""
    old, new = (" ".join("".join(words_of(text)) or "_" for text, *_ in it.words) for it in (full, short))
    return [
        round(max(abs(before[1] - after[1]), abs(before[2] - after[2])), 3)
        for run in jiwer.process_words(old, new).alignments[0]
        if run.type == "equal"
        for before, after in zip(
            full.words[run.ref_start_idx : run.ref_end_idx],
            short.words[run.hyp_start_idx : run.hyp_end_idx],
            strict=True,
        )
    ]
