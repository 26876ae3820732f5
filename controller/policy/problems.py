"""What is wrong with a file, where, and what a mistyped word was meant to be."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
KeyPath = tuple[str | int, ...]

_MOST_PROBLEMS_SHOWN = 40
_LONGEST_PART = 300


@dataclass(frozen=True, slots=True)
class Problem:
    cause: str
    line: int | None = None  # from 1; None when it concerns the whole file
    path: KeyPath = ()

    @property
    def key(self) -> str:
        """Such as `objectives[0].match.max_audio`."""
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return "".join(parts).removeprefix(".")


class PolicyError(ValueError):
    """A file cannot be used. The message has a line for each problem: `file:line: key: cause`."""

    def __init__(self, file: str, problems: Iterable[Problem]) -> None:
        self.file = file
        self.problems = tuple(sorted(problems, key=lambda problem: problem.line or 0))
        super().__init__(self.file, self.problems)

    def __str__(self) -> str:
        lines = []
        for problem in self.problems[:_MOST_PROBLEMS_SHOWN]:
            place = f"{self.file}:{problem.line}" if problem.line else self.file
            lines.append(": ".join([place, *map(_shortened, filter(None, (problem.key, problem.cause)))]))
        if unshown := len(self.problems) - len(lines):
            lines.append(f"{self.file}: and {unshown} more")
        return "\n".join(lines)


def unusable(file: Path | str, cause: str, line: int | None = None, path: KeyPath = ()) -> PolicyError:
    return PolicyError(str(file), [Problem(cause, line, path)])


def _shortened(text: str) -> str:
    if len(text) > _LONGEST_PART:
        text = f"{text[: _LONGEST_PART // 2]}...{text[-_LONGEST_PART // 2 :]}"
    return printable(text)


def printable(text: str) -> str:
    """Text quoted from a file must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def folded(word: str) -> str:
    """The form in which words are compared: `Max-Wait` and `max wait` both become `max_wait`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", word).strip().casefold())


def nearest(word: str, valid: Iterable[str]) -> str | None:
    by_folded = {folded(each): each for each in valid}
    close = difflib.get_close_matches(folded(word), by_folded, n=1, cutoff=0.6)
    return by_folded[close[0]] if close else None


def advice(word: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest valid one, or else all of them."""
    valid = list(valid)
    meant = nearest(word, valid)
    return f"did you mean {meant!r}?" if meant else f"expected one of {', '.join(valid)}"


def choose(word: str, choices: Iterable[T], noun: str = "value") -> T:
    """The choice that is spelled so, in any case. Raises ValueError."""
    by_folded = {folded(str(choice)): choice for choice in choices}
    if folded(word) not in by_folded:
        raise ValueError(f"unknown {noun} {word!r}; {advice(word, map(str, by_folded.values()))}")
    return by_folded[folded(word)]
