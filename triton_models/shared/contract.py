"""Reads a request's tensors into windows, and writes DETAILS. docs/backends.md is the reference."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_models.shared.engine import MAX_WINDOW_SAMPLES, Capabilities, Transcript, Window

Tensors = Mapping[str, NDArray[Any]]

_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "describe": (bool,),
    "detect_language": (bool,),
    "prompt": (str,),
    "temperature": (float, int),
    "beams": (int,),
    "max_tokens": (int,),
    "segments": (bool,),
    "words": (bool,),
    "full_pass": (bool,),
}
_MAX_TEMPERATURE = 2.0
_MAX_BEAMS = 16
_PREFIX = re.compile(
    r"(?:<\|startofprev\|>(?P<prompt>.*))?<\|startoftranscript\|>(?:<\|(?P<language>[a-z]{2,3})\|>)?"
    r"(?:<\|(?P<task>transcribe|translate)\|>)?(?:<\|notimestamps\|>)?",
    re.DOTALL,
)


class ContractError(ValueError):
    """The client's request is at fault."""


@dataclass(frozen=True, slots=True)
class Prefix:
    language: str | None = None
    task: str = "transcribe"
    prompt: str = ""


@dataclass(slots=True)
class WindowCounts:
    """Since the model was loaded. Triton's own metrics lose sight of a window once the engine has it."""

    open: int = 0
    finished: int = 0
    cancelled: int = 0
    failed: int = 0


def asks_for_description(tensors: Tensors) -> bool:
    return bool(_options(tensors, 0).get("describe"))


def read_windows(tensors: Tensors, capabilities: Capabilities) -> list[Window]:
    """One window for each row. The samples are copied, so the tensors may be freed."""
    windows = [_window(tensors, row, capabilities) for row in range(len(tensors["WAV"]))]
    for window in windows:
        _check_supported(window, capabilities)
    return windows


def read_prefix(text: str) -> Prefix:
    if not text.strip():
        return Prefix()
    match = _PREFIX.fullmatch(text.strip())
    if match is None:
        raise ContractError(
            "TEXT_PREFIX must look like <|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        )
    return Prefix(match["language"], match["task"] or "transcribe", match["prompt"] or "")


def write_details(transcript: Transcript, capabilities: Capabilities) -> str:
    details = asdict(transcript) | {"fingerprint": capabilities.fingerprint}
    del details["text"]
    return json.dumps(details)


def write_description(
    capabilities: Capabilities, counts: WindowCounts, answered: int, waiting: int | None
) -> str:
    """`answered` counts requests, of any number of rows. `waiting` is None if the engine does not tell."""
    windows: dict[str, Any] = asdict(counts) | {"running": None, "waiting": None}
    if waiting is not None:
        waiting = min(waiting, windows["open"])  # the engine's count may lag behind ours
        windows |= {"running": windows["open"] - waiting, "waiting": waiting}
    return json.dumps({"capabilities": asdict(capabilities), "windows": windows, "answered": answered})


def _window(tensors: Tensors, row: int, capabilities: Capabilities) -> Window:
    prefix = read_prefix(_text(tensors, "TEXT_PREFIX", row))
    options = _options(tensors, row)
    temperature = options.get("temperature", 0.0)
    if not 0 <= temperature <= _MAX_TEMPERATURE:
        raise ContractError(f"temperature must be from 0 to {_MAX_TEMPERATURE:g}, not {temperature}")
    max_tokens = options.get("max_tokens", capabilities.max_tokens)
    if max_tokens < 1:
        raise ContractError(f"max_tokens must be at least 1, not {max_tokens}")
    beams = options.get("beams", 1)
    if not 1 <= beams <= _MAX_BEAMS:
        raise ContractError(f"beams must be from 1 to {_MAX_BEAMS}, not {beams}")
    return Window(
        samples=_samples(tensors, row),
        max_tokens=min(max_tokens, capabilities.max_tokens),
        task=prefix.task,
        language=None if options.get("detect_language") else prefix.language,
        prompt=options.get("prompt", prefix.prompt),
        temperature=float(temperature),
        want_segments=options.get("segments", False),
        want_words=options.get("words", False),
        beams=1 if temperature else beams,
        full_pass=options.get("full_pass", False),
    )


def _samples(tensors: Tensors, row: int) -> NDArray[np.float32]:
    padded = tensors["WAV"][row]
    length = int(tensors["WAV_LENS"][row, 0]) if "WAV_LENS" in tensors else len(padded)
    if not 0 <= length <= len(padded):
        raise ContractError(f"WAV_LENS is {length}, but WAV has {len(padded)} samples")
    if length > MAX_WINDOW_SAMPLES:
        raise ContractError(f"a window is at most {MAX_WINDOW_SAMPLES} samples (30 s), not {length}")
    samples = np.array(padded[:length], dtype=np.float32)
    if not np.isfinite(samples).all():
        raise ContractError("WAV holds samples that are NaN or infinite")
    return samples


def _text(tensors: Tensors, name: str, row: int) -> str:
    try:
        return bytes(tensors[name][row, 0]).decode() if name in tensors else ""
    except UnicodeDecodeError:
        raise ContractError(f"{name} is not UTF-8") from None


def _options(tensors: Tensors, row: int) -> dict[str, Any]:
    try:
        options = json.loads(_text(tensors, "OPTIONS", row) or "{}")
    except json.JSONDecodeError as error:
        raise ContractError(f"OPTIONS is not JSON: {error}") from None
    if not isinstance(options, dict):
        raise ContractError("OPTIONS must be a JSON object")
    for key, value in options.items():
        if key not in _OPTION_TYPES:
            raise ContractError(f"OPTIONS has no key {key!r}; its keys are {', '.join(_OPTION_TYPES)}")
        if type(value) not in _OPTION_TYPES[key]:
            raise ContractError(f"{key} in OPTIONS must be of type {_OPTION_TYPES[key][0].__name__}")
    return options


def _check_supported(window: Window, can: Capabilities) -> None:
    if window.language and can.languages is not None and window.language not in can.languages:
        raise ContractError(f"this model does not know the language {window.language!r}")
    for asked, able, what in (
        (window.task == "translate", can.translates, "translate"),
        (window.language is None, can.detects_language, "detect the language"),
        (bool(window.prompt), can.takes_prompt, "take a prompt"),
        (window.temperature > 0, can.takes_temperature, "take a temperature"),
        (window.want_segments, can.gives_segments, "give segment times"),
        (window.want_words, can.gives_words, "give word times"),
        (window.beams > 1, can.searches_beams, "search with beams"),
    ):
        if asked and not able:
            raise ContractError(f"this model cannot {what}")
