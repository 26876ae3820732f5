"""Triton's entry point for Whisper on vLLM."""

from collections.abc import Mapping

from triton_models.shared.generating import GeneratingEngine
from triton_models.shared.pretrained import engine_options, open_weights, setting
from triton_models.shared.serving import WhisperModel
from triton_models.shared.short_windows import is_on
from triton_models.whisper_vllm.generator import DEFAULT_OPTIONS, SHORT_WINDOW_OPTIONS, VllmGenerator


class TritonPythonModel(WhisperModel):
    async def open_engine(self, parameters: Mapping[str, str]) -> GeneratingEngine:
        pretrained = open_weights(parameters)
        short = is_on(setting(parameters, "short_windows") or "auto", pretrained.fingerprint)
        options = engine_options(parameters, DEFAULT_OPTIONS | (SHORT_WINDOW_OPTIONS if short else {}))
        generator = VllmGenerator(pretrained, options, short_windows=short)
        return await GeneratingEngine(generator, pretrained).warmed_up()
