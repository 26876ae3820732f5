"""Whether short windows are safe with given weights: the verdicts that ship, and this machine's own."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from controller.folders import shipped, state_folder

VERSION = 1  # that of triton_models/shared/short_windows.py: a verdict holds for one method


@dataclass(frozen=True, slots=True)
class Verdict:
    version: int
    weights: str  # for people; only the fingerprint identifies them
    fingerprint: str
    date: str
    passed: bool
    findings: tuple[str, ...]

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        file = folder / f"{self.fingerprint}.json"
        file.write_bytes(_VERDICT.dump_json(self, indent=2) + b"\n")
        return file


_VERDICT = TypeAdapter(Verdict)


def own_verdicts() -> Path:
    return state_folder() / "verdicts"


def shipped_verdicts() -> Path:
    return shipped("triton_models") / "shared" / "verdicts"


def why_unqualified(fingerprint: str) -> str | None:
    """None if these weights have passed. This machine's verdict overrules a shipped one, even if damaged."""
    for folder in (own_verdicts(), shipped_verdicts()):
        file = folder / f"{fingerprint}.json"
        try:
            verdict = _VERDICT.validate_json(file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError):
            return f"the verdict in {file} cannot be read"
        if verdict.version != VERSION:
            return f"the verdict in {file} is of version {verdict.version}, not {VERSION}"
        return None if verdict.passed else f"these weights did not pass on {verdict.date}"
    return "these weights have no verdict"
