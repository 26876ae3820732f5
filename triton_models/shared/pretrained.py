"""A Hugging Face checkpoint of Whisper, and the settings that a GPU model is started with."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_models.shared.vocabulary import Vocabulary

_LEAST_MULTILINGUAL_TOKENS = 51_865
_TIMESTAMPS = 1501
# Left alone, an engine may also fetch large-v3's float32, PyTorch and Flax copies of the weights.
_FILES = ["*.json", "merges.txt", "model.safetensors", "model-*-of-*.safetensors"]
# Of these, an engine loads the first that the folder has.
_WEIGHT_FILES = [
    "model.safetensors",
    "model-*-of-*.safetensors",
    "*.safetensors",
    "pytorch_model*.bin",
    "*.pt",
]


@dataclass(frozen=True, slots=True)
class Pretrained:
    name: str  # any client may ask for it, so a folder's path stays out of it
    folder: Path
    vocabulary: Vocabulary
    translates: bool
    suppressed: tuple[int, ...]  # tokens that are never speech
    fingerprint: str


def setting(parameters: Mapping[str, str], name: str) -> str:
    return os.environ.get(f"SHORTCUE_{name.upper()}") or parameters.get(name, "")


def open_weights(parameters: Mapping[str, str]) -> Pretrained:
    """The folder or Hugging Face name in SHORTCUE_WEIGHTS, or else in the parameter `weights`."""
    weights = setting(parameters, "weights")
    if weights and Path(weights).is_dir():
        return _read(Path(weights), Path(weights).resolve().name)
    if not weights or weights.startswith(("/", ".", "~")):
        raise ValueError(f"the weights must be a folder or a Hugging Face name, and {weights!r} is neither")
    from huggingface_hub import snapshot_download

    return _read(Path(snapshot_download(weights, allow_patterns=_FILES)), weights)


def engine_options(parameters: Mapping[str, str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the JSON in SHORTCUE_ENGINE_OPTIONS, or else in the parameter `engine_options`, over `defaults`."""
    try:
        given = json.loads(setting(parameters, "engine_options") or "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"the engine options are not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError("the engine options must be a JSON object")
    return _merged(defaults, given)


def can_translate(config: Mapping[str, Any]) -> bool:
    """Turbo and the distilled models cut the decoder down, and were then trained only to transcribe."""
    return _is_multilingual(config) and config["decoder_layers"] >= config["encoder_layers"]


def fingerprint(folder: Path) -> str:
    """A digest of a checkpoint's weight files, which every copy of it has under any name."""
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest() if files else ""


def _is_multilingual(config: Mapping[str, Any]) -> bool:
    return bool(config["vocab_size"] >= _LEAST_MULTILINGUAL_TOKENS)


def _merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for key, value in given.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if nested else value
    return merged


def _read(folder: Path, name: str) -> Pretrained:
    for file in ("config.json", "preprocessor_config.json", "tokenizer.json"):
        if not (folder / file).is_file():
            raise ValueError(f"{name} has no {file}; if it is fine-tuned, copy its base model's")
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "whisper":
        raise ValueError(f"{name} is a {config.get('model_type')} model, not Whisper")
    # The engines size the spectrogram by one file and the encoder by the other.
    mel_bins = json.loads((folder / "preprocessor_config.json").read_bytes()).get("feature_size")
    if mel_bins != config["num_mel_bins"]:
        raise ValueError(
            f"{name} takes {config['num_mel_bins']} mel bins; its preprocessor_config.json makes {mel_bins}"
        )
    vocabulary = Vocabulary(folder / "tokenizer.json", multilingual=_is_multilingual(config))
    tokens = max(vocabulary.first_timestamp + _TIMESTAMPS, max(vocabulary.special_names) + 1)
    # Whisper's versions differ by a token or two. One token off, <|transcribe|> would mean <|translate|>.
    if abs(tokens - config["vocab_size"]) in (1, 2):
        raise ValueError(f"{name} has {config['vocab_size']} tokens, but its tokenizer.json has {tokens}")
    generation = folder / "generation_config.json"
    settings = config | (json.loads(generation.read_bytes()) if generation.is_file() else {})
    control = range(vocabulary.start_of_transcript, vocabulary.first_timestamp)
    suppressed = tuple(sorted({*(settings.get("suppress_tokens") or ()), *control}))
    return Pretrained(name, folder, vocabulary, can_translate(config), suppressed, fingerprint(folder))
