"""The part of vLLM 0.24 that whisper_vllm uses, with vLLM's own defaults. Anything else is an error."""

import asyncio
import enum
import math
import sys
from dataclasses import dataclass
from types import SimpleNamespace

from stand_in_core import Core, Logprob

RequestOutputKind = enum.Enum("RequestOutputKind", "CUMULATIVE DELTA FINAL_ONLY")


@dataclass(kw_only=True)
class AsyncEngineArgs:
    model: str
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    limit_mm_per_prompt: dict | None = None
    mm_processor_cache_gb: float = 4


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict | None = None
    allowed_token_ids: list | None = None
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self):
        if max(len(self.logit_bias or ()), len(self.allowed_token_ids or ())) > 1024:
            raise ValueError("too many token ids")


def parse_model_prompt(model_config, prompt):
    return {part: prompt[part] for part in ("encoder_prompt", "decoder_prompt")}


def get_metrics_snapshot():
    """The count of those that wait is stale, as vLLM's is between two steps."""
    return [
        SimpleNamespace(name="vllm:num_requests_waiting", labels={"engine": "0"}, value=1.0),
        SimpleNamespace(name="vllm:e2e_request_latency_seconds", labels={}, count=0, sum=0.0, buckets={}),
    ]


class AsyncLLM:
    model_config = None

    @classmethod
    def from_engine_args(cls, engine_args):
        return cls(Core(engine_args.model))

    def __init__(self, core):
        self._core = core
        self._running = {}
        self.renderer = SimpleNamespace(render_cmpl_async=self._render)

    @property
    def errored(self):
        return not self._core.alive

    async def _render(self, prompts):
        (prompt,) = prompts
        start = self._core.ids["<|startoftranscript|>"]
        prefix = prompt["decoder_prompt"]["prompt_token_ids"]
        decoder_prompt = {
            "prompt_token_ids": prefix if prefix[0] == start else [start, *prefix],
            "mm_kwargs": prompt["encoder_prompt"]["multi_modal_data"],
        }
        return [{"type": "enc_dec", "decoder_prompt": decoder_prompt}]

    async def generate(self, prompt, sampling_params, request_id):
        """Unlike vLLM's, it never aborts by itself, as if every cancellation came before it had begun."""
        assert prompt["type"] == "enc_dec" and request_id not in self._running
        prefix, start = prompt["decoder_prompt"]["prompt_token_ids"], self._core.ids["<|startoftranscript|>"]
        assert prefix.count(start) == 1
        audio = prompt["decoder_prompt"]["mm_kwargs"]["audio"]
        self._running[request_id] = self._core.start(audio, prefix, sampling_params)
        decoded = await asyncio.shield(self._running[request_id])
        del self._running[request_id]
        token_ids = decoded.token_ids
        if allowed := sampling_params.allowed_token_ids:
            token_ids = [max(allowed, key=lambda token_id: decoded.rankings[0][token_id].logprob)]
        total = sum(step[i].logprob for i, step in zip(token_ids, decoded.rankings, strict=True))
        output = SimpleNamespace(
            token_ids=token_ids,
            finish_reason=decoded.finish_reason,
            cumulative_logprob=None if sampling_params.logprobs is None else total,
        )
        prompt_logprobs = [None, *({token_id: Logprob(0.0)} for token_id in prefix[1:])]
        if decoded.no_speech_prob > 0.1:
            no_speech = self._core.ids["<|notimestamps|>"] - 1
            prompt_logprobs[prefix.index(start) + 1][no_speech] = Logprob(math.log(decoded.no_speech_prob))
        yield SimpleNamespace(
            outputs=[output], prompt_logprobs=prompt_logprobs if sampling_params.prompt_logprobs else None
        )

    async def abort(self, request_id):
        if task := self._running.pop(request_id, None):
            task.cancel()

    def shutdown(self):
        self._core.alive = False


for _module in (
    "engine",
    "engine.arg_utils",
    "renderers",
    "renderers.inputs",
    "renderers.inputs.preprocess",
    "sampling_params",
    "v1",
    "v1.engine",
    "v1.engine.async_llm",
    "v1.metrics",
    "v1.metrics.reader",
):
    sys.modules[f"vllm.{_module}"] = sys.modules[__name__]
