"""Triton's entry point for Whisper on CTranslate2."""

from collections.abc import Mapping
from pathlib import Path

import triton_python_backend_utils as triton

from triton_models.shared.serving import WhisperModel
from triton_models.whisper_ct2.engine import BatchingEngine
from triton_models.whisper_ct2.recogniser import Recogniser


class TritonPythonModel(WhisperModel):
    async def open_engine(self, parameters: Mapping[str, str]) -> BatchingEngine:
        instances = int(parameters["instances"])
        recogniser = Recogniser(
            Path(parameters["folder"]),
            weights=parameters["weights"],
            device=parameters["device"],
            compute_type=parameters["compute_type"],
            instances=instances,
            threads=int(parameters["threads"]),
            short_encoder=Path(parameters["short_encoder"]) if "short_encoder" in parameters else None,
        )
        recogniser.warm_up()
        triton.Logger.log_info(f"Runtime: {recogniser.runtime}")
        return BatchingEngine(recogniser, instances=instances, batch=int(parameters["batch"]))
