"""The files in deploy/ agree with each other and with the daemon. No image is built."""

import json
import subprocess
from importlib.metadata import distributions

import pytest
import yaml
from typer.main import get_command

from controller.cli import app
from tests.support.gpu_models import GPU_MODELS, instructions, lay_out_as_in_image
from tests.support.triton import ROOT
from triton_models.shared.short_windows import VERDICTS


def serve_options(command):
    assert command[0] == "serve"
    return get_command(app).commands["serve"].make_context("serve", command[1:]).params


@pytest.mark.parametrize("model", GPU_MODELS)
def test_compose_points_the_daemon_at_the_model_that_the_image_holds(model):
    compose = ROOT / "deploy" / f"compose.{model.removeprefix('whisper_')}.yaml"
    services = yaml.safe_load(compose.read_text())["services"]
    options = serve_options(services["shortcue"]["command"])
    assert (options["model"], list(options["triton"]), options["host"]) == (model, ["triton:8001"], "0.0.0.0")
    assert services["triton"]["build"]["dockerfile"] == f"deploy/{model}.Dockerfile"
    last = dict(instructions(f"{model}.Dockerfile"))
    assert f"/v2/models/{model}/ready" in last["HEALTHCHECK"]
    assert "--model-repository=/models" in json.loads(last["CMD"])


@pytest.mark.parametrize("image", [*GPU_MODELS, "shortcue"])
def test_no_image_runs_as_root(image):
    assert dict(instructions(f"{image}.Dockerfile"))["USER"] not in ("root", "0")


def test_vllm_can_find_the_plugin_and_the_model_its_verdicts(tmp_path):
    folder = lay_out_as_in_image("whisper_vllm", tmp_path) / "1"
    [[entry]] = [package.entry_points for package in distributions(path=[str(folder)])]
    assert entry.group == "vllm.general_plugins"
    assert f"\ndef {entry.attr}()" in (folder / f"{entry.module.replace('.', '/')}.py").read_text()
    copied = (folder / VERDICTS.relative_to(ROOT)).glob("*")
    assert {file.name for file in copied} == {file.name for file in VERDICTS.glob("*")}


def test_laying_out_keeps_a_model_that_is_there_and_refuses_other_names(tmp_path):
    def lay_out(model):
        command = [ROOT / "deploy/lay-out", model, "my models"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert lay_out("whisper_vllm").returncode == 0
    config = tmp_path / "my models/whisper_vllm/config.pbtxt"
    config.write_text("edited")
    assert "exists" in lay_out("whisper_vllm").stderr
    assert config.read_text() == "edited"
    assert "usage" in lay_out("whisper_ct2").stderr
