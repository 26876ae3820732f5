"""The part of vLLM 0.24 that whisper_vllm uses, with vLLM's own defaults. Anything else is an error."""

import asyncio
import enum
import math
import pkgutil
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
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
    logits_processors: list | None = None
    hf_overrides: dict | None = None


class AdapterLogitsProcessor:
    """A subclass has `new_req_logits_processor`."""


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict | None = None
    extra_args: dict | None = None
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self):
        if len(self.logit_bias or ()) > 1024:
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
        return cls(Core(engine_args.model), engine_args)

    def __init__(self, core, engine_args):
        self._processors = [pkgutil.resolve_name(name)() for name in engine_args.logits_processors or ()]
        self._has_plugin = engine_args.hf_overrides == {"architectures": ["ShortWindowWhisper"]}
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
        audio = prompt["encoder_prompt"]["multi_modal_data"]["audio"]
        features = SimpleNamespace(data=np.empty((0, 3000)), audio=audio)
        decoder_prompt = {
            "prompt_token_ids": prefix if prefix[0] == start else [start, *prefix],
            "mm_kwargs": {"audio": [{"input_features": features}]},
        }
        return [{"type": "enc_dec", "decoder_prompt": decoder_prompt}]

    async def generate(self, prompt, sampling_params, request_id):
        """Unlike vLLM's, it never aborts by itself, as if every cancellation came before it had begun."""
        assert prompt["type"] == "enc_dec" and request_id not in self._running
        prefix, start = prompt["decoder_prompt"]["prompt_token_ids"], self._core.ids["<|startoftranscript|>"]
        assert prefix.count(start) == 1
        features = prompt["decoder_prompt"]["mm_kwargs"]["audio"][0]["input_features"]
        frames, (samples, rate_hz) = features.data.shape[1], features.audio
        assert frames == 3000 or self._has_plugin
        processors = [each.new_req_logits_processor(sampling_params) for each in self._processors]

        def process(written, logits):
            for processor in filter(None, processors):
                processor(written, logits)

        heard = (samples[: 160 * frames], rate_hz)
        self._running[request_id] = self._core.start(heard, prefix, sampling_params, process)
        decoded = await asyncio.shield(self._running[request_id])
        del self._running[request_id]
        ranks = [None, *({token_id: Logprob(0.0)} for token_id in prefix[1:]), *map(dict, decoded.rankings)]
        if decoded.no_speech_prob > 0.1:
            no_speech = self._core.ids["<|notimestamps|>"] - 1
            ranks[prefix.index(start) + 1][no_speech] = Logprob(math.log(decoded.no_speech_prob))
        output = SimpleNamespace(
            token_ids=decoded.token_ids,
            finish_reason=decoded.finish_reason,
            logprobs=None if sampling_params.logprobs is None else ranks[len(prefix) :],
        )
        prompt_logprobs = ranks[: len(prefix)] if sampling_params.prompt_logprobs else None
        yield SimpleNamespace(outputs=[output], prompt_logprobs=prompt_logprobs)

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
    "v1.sample",
    "v1.sample.logits_processor",
):
    sys.modules[f"vllm.{_module}"] = sys.modules[__name__]
