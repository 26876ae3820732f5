"""The part of TensorRT-LLM 1.3 that whisper_trtllm uses, with its defaults. Anything else is an error."""

import asyncio
import math
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from stand_in_core import Core
from tokenizers import Tokenizer

_TASKS = ("transcribe", "translate")
_ARGUMENTS = {
    "attn_backend",
    "disable_overlap_scheduler",
    "dtype",
    "enable_chunked_prefill",
    "max_batch_size",
    "max_input_len",
    "max_num_tokens",
    "model_kwargs",
    "scheduler_config",
}


@dataclass(kw_only=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float = 0.9
    cross_kv_cache_fraction: float | None = None


@dataclass(kw_only=True)
class SchedulerConfig:
    use_python_scheduler: bool = False


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    temperature: float | None = None
    logprobs: int | None = None
    detokenize: bool = True
    logits_processor: list | None = None


@dataclass
class SuppressTokens:
    token_ids: list

    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        logits[..., self.token_ids] = -math.inf


class RequestOutput:
    def __init__(self, task, logprobs):
        self._task, self._logprobs = task, logprobs
        self.error = None
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[], finish_reason=None)]

    async def aresult(self):
        try:
            decoded = await asyncio.shield(self._task)
        except RuntimeError as error:
            self.error = str(error)
            return self
        (output,) = self.outputs
        output.token_ids, output.finish_reason = decoded.token_ids, decoded.finish_reason
        if self._logprobs is not None:
            output.logprobs = [
                dict(list(step.items())[: max(1, self._logprobs)]) for step in decoded.rankings
            ]
        return self

    def abort(self):
        self._task.cancel()


class LLM:
    def __init__(self, model, *, kv_cache_config, **arguments):
        if unknown := arguments.keys() - _ARGUMENTS:
            raise ValueError(f"unsupported arguments: {sorted(unknown)}")
        if kv_cache_config.cross_kv_cache_fraction is None:
            raise ValueError("an encoder-decoder model needs cross_kv_cache_fraction")
        self._core = Core(model)
        self._tokenizer = Tokenizer.from_file(Path(model) / "tokenizer.json").compile()

    def generate_async(self, inputs, sampling_params):
        prefix = self._tokenizer.encode(inputs["prompt"], add_special_tokens=False).ids
        if prefix[0] != self._core.ids["<|startoftranscript|>"]:
            raise ValueError("the prompt must begin with <|startoftranscript|>")
        (audio,) = inputs["multi_modal_data"]["audio"]
        processors = pickle.loads(
            pickle.dumps(self._prepare_sampling_params(sampling_params).logits_processor)
        )

        def process(written, logits):
            for processor in processors:
                processor(0, logits[None, None], [[*prefix, *written]], None, None)

        task = self._core.start(audio, prefix, sampling_params, process)
        return RequestOutput(task, sampling_params.logprobs)

    def _prepare_sampling_params(self, sampling_params):
        processors = sampling_params.logits_processor = sampling_params.logits_processor or []
        if not any(isinstance(each, SuppressTokens) for each in processors):
            processors.append(SuppressTokens([self._core.ids[f"<|{task}|>"] for task in _TASKS]))
        return sampling_params

    def _check_health(self):
        return self._core.alive

    def shutdown(self):
        self._core.alive = False


sys.modules["tensorrt_llm.llmapi"] = sys.modules[__name__]
