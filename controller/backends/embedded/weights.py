"""Whisper's weights in the formats of CTranslate2 and ONNX Runtime: downloaded and converted once."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from controller.backends.embedded.environment import (
    EmbeddedTritonError,
    Environment,
    announce,
    build_once,
    run_step,
)
from controller.folders import cache_folder, shipped

_FORMAT = 2  # raise it when `convert` writes something else
_ENCODER_FORMAT = 1  # likewise for `encoder_graph`
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json"]
_WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"]
_WHAT_TO_GIVE = (
    "--model takes a Hugging Face name such as openai/whisper-tiny, openai/whisper-base or "
    "openai/whisper-large-v3, or a folder with config.json, tokenizer.json and model.safetensors."
)


def check_name(weights: str) -> None:
    """Catch what can be caught before anything is installed or downloaded."""
    if weights and _as_folder(weights).is_dir():
        _check_checkpoint(_as_folder(weights), weights)
    elif not _HUB_NAME.fullmatch(weights):
        raise EmbeddedTritonError(f"{weights!r} is neither a folder nor a Hugging Face name. {_WHAT_TO_GIVE}")


def prepare_weights(weights: str, environment: Environment) -> Path:
    """Return the converted model's folder. A local checkpoint is converted again when it changes."""
    local = _as_folder(weights).resolve()
    identity: list[object] = [_FORMAT, weights]
    if local.is_dir():
        files = sorted(file for pattern in _SMALL_FILES + _WEIGHT_FILES for file in local.glob(pattern))
        # A copy or an archive can keep a file's size and time of modification, but not its time of change.
        identity = [_FORMAT, *((str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files)]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
    target = cache_folder() / "models" / f"{local.name}-{digest}"

    def convert() -> None:
        source = _checkpoint(weights)
        announce(f"Converting {weights} for CTranslate2")
        run_tool(environment, "convert", [source, target], failure=f"Could not convert {weights}")

    def usable() -> bool:
        try:
            fingerprint_of(target)
        except (OSError, ValueError):
            return False
        return (target / "model.bin").exists()

    build_once(target, convert, usable=usable)
    return target


def fingerprint_of(converted: Path) -> str:
    """Of the content of the checkpoint that it was converted from."""
    return str(json.loads((converted / "source_config.json").read_bytes())["fingerprint"])


def prepare_short_encoder(weights: str, converted: Path, environment: Environment, *, int8: bool) -> Path:
    """Return the folder of the encoder for short windows. It lies in the model's, and goes when that does."""
    precision = "int8" if int8 else "float32"
    target = converted / f"short-encoder-{_ENCODER_FORMAT}-{precision}"
    checksum = target / "sha256"  # a damaged encoder would also run the full pass that checks a short one

    def build() -> None:
        arguments: list[str | Path] = [_checkpoint(weights), target, precision, fingerprint_of(converted)]
        announce(f"Building the encoder of {weights} for short windows")
        run_tool(environment, "encoder_graph", arguments, failure=f"Could not build the encoder of {weights}")
        checksum.write_bytes(_encoder_digest(target))

    def usable() -> bool:
        try:
            return checksum.read_bytes() == _encoder_digest(target)
        except OSError:
            return False

    build_once(target, build, usable=usable)
    return target


def run_tool(environment: Environment, tool: str, arguments: Sequence[str | Path], *, failure: str) -> None:
    """Run a module of whisper_ct2 in Triton's environment."""
    run_step(
        [environment.python, "-B", "-P", "-Xutf8", "-m", f"triton_models.whisper_ct2.{tool}", *arguments],
        variables=environment.variables | {"PYTHONPATH": str(shipped("triton_models").parent)},
        failure=failure,
    )


def _encoder_digest(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for name in ("encoder.onnx", "weights.bin"):
        with (folder / name).open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.digest()


def _as_folder(weights: str) -> Path:
    return Path(weights).expanduser() if weights.startswith("~/") else Path(weights)


def _checkpoint(weights: str) -> Path:
    local = _as_folder(weights).resolve()
    return local if local.is_dir() else _download(weights)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = [try_to_load_from_cache(name, file) for file in [*_SMALL_FILES, "model.safetensors"]]
    if all(isinstance(path, str) for path in cached):
        folder = Path(str(cached[0])).parent
    else:
        announce(f"Downloading {name} from Hugging Face")
        try:
            # The small files go first, so that gigabytes of some other kind of model are never fetched.
            _check_config(Path(snapshot_download(name, allow_patterns=_SMALL_FILES)), name)
            folder = Path(snapshot_download(name, allow_patterns=_WEIGHT_FILES))
        except EmbeddedTritonError:
            raise
        except Exception as error:  # the hub's failures have no common type
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise EmbeddedTritonError(
                f"Could not download {name}: {cause}\n"
                f"Check the name, and the network, which only a model's first start needs. {_WHAT_TO_GIVE}"
            ) from None
    _check_checkpoint(folder, name)
    return folder


def _check_config(folder: Path, name: str) -> None:
    try:
        kind = json.loads((folder / "config.json").read_bytes())["model_type"]
    except (OSError, KeyError, TypeError, ValueError):
        raise EmbeddedTritonError(
            f"{name} has no config.json of a Hugging Face model. {_WHAT_TO_GIVE}"
        ) from None
    if kind != "whisper":
        raise EmbeddedTritonError(f"{name} is a {kind} model, not Whisper. {_WHAT_TO_GIVE}")


def _check_checkpoint(folder: Path, name: str) -> None:
    _check_config(folder, name)
    if not any((folder / file).exists() for file in _WEIGHT_FILES[:2]):
        raise EmbeddedTritonError(f"{name} has no weights in safetensors format. {_WHAT_TO_GIVE}")
    if not (folder / "tokenizer.json").exists():
        raise EmbeddedTritonError(
            f"{name} has no tokenizer.json. Put it in a folder with the tokenizer.json of the "
            "openai/whisper model that it was tuned from."
        )
