"""The GPU models as their Dockerfiles lay them out, with stand-ins in place of the engine libraries."""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.weights import prepare_weights, run_tool
from tests.support.triton import ROOT
from tests.support.triton_checkpoints import write_turbo_layout

GPU_MODELS = ("whisper_vllm", "whisper_trtllm")

_STAND_INS = Path(__file__).with_name("engine_stand_ins")
_SETTINGS_FILES = ["config.json", "generation_config.json", "preprocessor_config.json", "tokenizer.json"]


def instructions(dockerfile):
    """A Dockerfile's instructions, as pairs of keyword and arguments."""
    lines = (ROOT / "deploy" / dockerfile).read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(maxsplit=1)) for line in lines if line.strip() and not line.startswith("#")]


def lay_out_as_in_image(model, root):
    """Play the Dockerfile's `layout` stage with `root` for its file system, and return the model's folder."""
    steps = instructions(f"{model}.Dockerfile")
    first, stop = [index for index, (keyword, _) in enumerate(steps) if keyword == "FROM"][-2:]
    assert steps[first][1].endswith(" AS layout")
    for keyword, arguments in steps[first + 1 : stop]:
        arguments = re.sub(r"(^| )/", rf"\1{root}/", arguments)
        if keyword == "RUN":
            subprocess.run(arguments, shell=True, check=True, cwd=root)
            continue
        assert keyword == "COPY"
        source, target = ROOT / arguments.split()[0], Path(arguments.split()[1])
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    return root / "models" / model


def with_stand_in(model, weights, *, options=None, short_windows="auto"):
    """Return the folder of a model that runs on `weights`, a folder from one of the functions below."""
    folder = lay_out_as_in_image(model, Path(tempfile.mkdtemp(dir=weights.parent)))
    library = "vllm.py" if model == "whisper_vllm" else "tensorrt_llm.py"
    for file in (library, "stand_in_core.py"):
        shutil.copy(_STAND_INS / file, folder / "1")
    shutil.copy(ROOT / "triton_models/whisper_ct2/mel.py", folder / "1/stand_in_mel.py")
    config = (folder / "config.pbtxt").read_text().replace("openai/whisper-large-v3", str(weights))
    config = config.replace('"auto"', f'"{short_windows}"')
    (folder / "config.pbtxt").write_text(config.replace('"{}"', json.dumps(json.dumps(options or {}))))
    return folder


def tiny_settings(folder):
    """whisper-tiny's checkpoint, but for the weights."""
    source = Path(snapshot_download("openai/whisper-tiny", allow_patterns=_SETTINGS_FILES))
    folder.mkdir()
    for file in _SETTINGS_FILES:
        shutil.copyfile(source / file, folder / file)
    return folder


def tiny_weights(folder):
    """80 mel bins and 99 languages."""
    (tiny_settings(folder) / "ct2").symlink_to(prepare_weights("openai/whisper-tiny", prepare_environment()))
    return folder


def large_v3_layout_weights(folder):
    """128 mel bins and 100 languages, so that every task and timestamp token has another id."""
    write_turbo_layout(folder)
    (folder / "preprocessor_config.json").write_text('{"feature_size": 128}')
    run_tool(prepare_environment(), "convert", [folder, folder / "ct2"], failure="Could not convert")
    return folder
