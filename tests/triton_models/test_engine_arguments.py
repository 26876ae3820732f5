"""What whisper_vllm and whisper_trtllm ask of their engines, which are mocks here."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from triton_models.shared.pretrained import engine_options

ENGINE_MODULES = (
    "tensorrt_llm.llmapi",
    "vllm.engine.arg_utils",
    "vllm.renderers.inputs.preprocess",
    "vllm.sampling_params",
    "vllm.v1.engine.async_llm",
    "vllm.v1.metrics.reader",
    "vllm.v1.sample.logits_processor",
)
ENCODER_POSITIONS = 1500


@pytest.fixture
def load_generator(monkeypatch):
    for name in ENGINE_MODULES:
        monkeypatch.setitem(sys.modules, name, MagicMock())
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # so that it is restored afterwards

    def load(model):
        path = Path(__file__).parents[2] / "triton_models" / model / "generator.py"
        spec = importlib.util.spec_from_file_location(model, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


def test_a_step_of_vllm_has_room_to_encode_several_windows(load_generator):
    vllm = load_generator("whisper_vllm")
    vllm.VllmGenerator(MagicMock(), engine_options({}, vllm.DEFAULT_OPTIONS), short_windows=False)
    assert vllm.AsyncEngineArgs.call_args.kwargs["max_num_batched_tokens"] // ENCODER_POSITIONS == 8


@pytest.mark.parametrize(
    ("config", "given", "dtype"),
    [
        ({"torch_dtype": "float32"}, {}, "float16"),
        ({"dtype": "float32"}, {"dtype": "auto"}, "float16"),
        ({}, {}, "float16"),
        ({"torch_dtype": "bfloat16"}, {}, "bfloat16"),
        ({"dtype": "bfloat16"}, {}, "bfloat16"),
        ({"torch_dtype": "float16"}, {"dtype": "float32"}, "float32"),
        ({"torch_dtype": "float32"}, {"model_kwargs": {"torch_dtype": "bfloat16", "other": 1}}, "bfloat16"),
    ],
)
def test_tensorrt_llm_runs_in_half_precision_unless_told(load_generator, tmp_path, config, given, dtype):
    (tmp_path / "config.json").write_text(json.dumps(config))
    trtllm = load_generator("whisper_trtllm")
    options = engine_options({"engine_options": json.dumps(given)}, trtllm.DEFAULT_OPTIONS)
    trtllm.TrtllmGenerator(MagicMock(folder=tmp_path), options)
    arguments = trtllm.LLM.call_args.kwargs
    assert arguments["dtype"] == dtype
    assert arguments["model_kwargs"] == given.get("model_kwargs", {}) | {"torch_dtype": dtype}
