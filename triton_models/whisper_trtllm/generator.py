"""Every call into TensorRT-LLM. docs/backends.md says how they were checked."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorrt_llm.llmapi import LLM, KvCacheConfig, SamplingParams, SchedulerConfig

from triton_models.shared.engine import SAMPLE_RATE_HZ, EngineStoppedError
from triton_models.shared.generating import Generation, Samples
from triton_models.shared.opening import Opening
from triton_models.shared.pretrained import Pretrained

_ENCODER_POSITIONS = 1500  # of every window, however short

# After NVIDIA's guide to encoder-decoder models, and its tests of Whisper.
DEFAULT_OPTIONS = {
    "attn_backend": "TRTLLM",
    "max_batch_size": 64,
    "max_input_len": _ENCODER_POSITIONS,
    "max_num_tokens": 8 * _ENCODER_POSITIONS,  # so one step encodes up to 8 windows
    "enable_chunked_prefill": False,
    "disable_overlap_scheduler": True,
    "scheduler_config": {"use_python_scheduler": True},
    "kv_cache_config": {
        "enable_block_reuse": False,  # the same tokens stand for other audio
        "free_gpu_memory_fraction": 0.8,
        "cross_kv_cache_fraction": 0.8,  # a window holds 1,500 positions of audio and about 230 of text
    },
}


class OpeningProcessor:
    """Serves one request, in TensorRT-LLM's worker."""

    def __init__(self, opening: Opening) -> None:
        self._opening = opening
        self._written = 0  # `token_ids` lags a step under the overlap scheduler

    def __call__(self, req_id: int, logits: Any, token_ids: Any, stream_ptr: Any, client_id: Any) -> None:
        self._opening.constrain(self._written, logits[0, 0])
        self._written += 1


class TrtllmGenerator:
    """TensorRT-LLM applies the model's suppressed tokens itself, which also hides <|nospeech|>."""

    takes_prompt = False  # it refuses a prefix that does not begin with <|startoftranscript|>

    def __init__(self, pretrained: Pretrained, options: Mapping[str, Any]) -> None:
        self._vocabulary = pretrained.vocabulary
        # It takes the prefix as text, so it can be given only the tokens that its tokenizer can spell.
        self.takes_timestamps = self._vocabulary.first_timestamp in self._vocabulary.special_names
        configs = {
            "kv_cache_config": KvCacheConfig(**options["kv_cache_config"]),
            "scheduler_config": SchedulerConfig(**options["scheduler_config"]),
            **_precision(pretrained.folder, options),
        }
        self._llm = LLM(model=str(pretrained.folder), **{**options, **configs})

    async def generate(
        self,
        samples: Samples,
        prefix: Sequence[int],
        *,
        max_tokens: int,
        temperature: float,
        opening: Opening | None = None,
    ) -> Generation:
        sampling = SamplingParams(
            max_tokens=max_tokens, temperature=temperature, logprobs=0, detokenize=False
        )
        if opening:
            # The processor that suppresses tokens, the tasks among them, must come before ours. This call
            # appends it, and the same call in `generate_async` then finds it there.
            sampling.logits_processor = []
            self._llm._prepare_sampling_params(sampling)
            sampling.logits_processor.append(OpeningProcessor(opening))
        return Generation.of(await self._run(samples, prefix, sampling), self._vocabulary.end_of_text)

    async def close(self) -> None:
        await asyncio.to_thread(self._llm.shutdown)

    async def _run(self, samples: Samples, prefix: Sequence[int], sampling: Any) -> Any:
        inputs = {
            "prompt": "".join(self._vocabulary.special_names[token_id] for token_id in prefix),
            "multi_modal_data": {"audio": [(samples, SAMPLE_RATE_HZ)]},
        }
        try:
            # On the event loop, since a result can be awaited only on the loop that asked for it. The
            # call is quick: it pads the audio, and leaves the spectrogram to the GPU.
            result = self._llm.generate_async(inputs, sampling)
            return await _finished(result)
        except Exception as error:
            if not self._llm._check_health():  # it has no public counterpart
                raise EngineStoppedError("TensorRT-LLM's executor has died") from error
            raise


def _precision(folder: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Half, unless the options say otherwise: in float32 the decoder gets no CUDA graphs.

    The checkpoint's own type outranks the argument `dtype`, and only `model_kwargs` replaces it.
    """
    overrides = options.get("model_kwargs") or {}
    dtype = overrides.get("torch_dtype") or options.get("dtype", "auto")
    if dtype == "auto":
        config = json.loads((folder / "config.json").read_bytes())
        saved = config.get("dtype") or config.get("torch_dtype")  # transformers has renamed it
        dtype = "bfloat16" if saved == "bfloat16" else "float16"
    return {"dtype": dtype, "model_kwargs": {**overrides, "torch_dtype": dtype}}


async def _finished(result: Any) -> Any:
    try:
        await result.aresult()
    except asyncio.CancelledError:
        result.abort()
        raise
    output = result.outputs[0]
    if output.finish_reason not in ("stop", "length"):  # a request that fails does not always raise
        raise RuntimeError(f"TensorRT-LLM did not finish the window: {result.error or output.finish_reason}")
    return output
