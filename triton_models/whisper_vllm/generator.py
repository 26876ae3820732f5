"""Every call into vLLM. docs/backends.md names the versions that they were checked against."""

import asyncio
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.reader import get_metrics_snapshot
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from triton_models.shared.engine import CONTEXT_TOKENS, SAMPLE_RATE_HZ, EngineStoppedError
from triton_models.shared.generating import Generation, Samples
from triton_models.shared.opening import Opening
from triton_models.shared.pretrained import Pretrained

DEFAULT_OPTIONS = {
    "max_model_len": CONTEXT_TOKENS,
    # A window takes 1,500 of these in the step that encodes it, so vLLM's own 2,048 never batches encoders.
    "max_num_batched_tokens": 8 * 1500,
    "limit_mm_per_prompt": {"audio": 1},
    "mm_processor_cache_gb": 0,  # the same audio seldom comes twice
    "logits_processors": [f"{__name__}:OpeningProcessor"],
}
# By its own name, since vLLM only logs a plug-in that fails to load, and would go on with the stock model.
SHORT_WINDOW_OPTIONS = {"hf_overrides": {"architectures": ["ShortWindowWhisper"]}}

_SUPPRESSING_BIAS = -100.0
_RANKED_AFTER_START = 5  # <|nospeech|> matters only when it is likely, and then it is among these


class OpeningProcessor(AdapterLogitsProcessor):  # type: ignore[misc]
    """Runs in vLLM's core, after its own logits processors."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[[Sequence[int], Any], Any] | None:
        if not params.extra_args:
            return None
        opening = Opening(**params.extra_args)

        def process(written: Sequence[int], logits: Any) -> Any:
            opening.constrain(len(written), logits)
            return logits

        return process


class VllmGenerator:
    takes_prompt = True
    takes_timestamps = True

    def __init__(self, pretrained: Pretrained, options: Mapping[str, Any], *, short_windows: bool) -> None:
        """Call it on the event loop that will use it."""
        self.short_windows = short_windows
        # vLLM starts its core in another process, and a fork would copy the locks of Triton's threads.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(pretrained.folder), **options))
        self._vocabulary = pretrained.vocabulary
        self._bias = dict.fromkeys(pretrained.suppressed, _SUPPRESSING_BIAS)  # vLLM ignores the model's list
        self._request_numbers = itertools.count()

    @property
    def waiting_windows(self) -> int | None:
        """As of its scheduler's last step. None with the option `disable_log_stats`."""
        engines = [each.value for each in get_metrics_snapshot() if each.name == "vllm:num_requests_waiting"]
        return round(sum(engines)) if engines else None

    async def generate(
        self,
        samples: Samples,
        prefix: Sequence[int],
        *,
        max_tokens: int,
        temperature: float,
        opening: Opening | None = None,
        positions: int | None = None,
    ) -> Generation:
        vocabulary = self._vocabulary
        result = await self._run(
            await self._render(samples, prefix, positions),
            max_tokens=max_tokens,
            min_tokens=1,  # as in the reference, which never lets the first token be the last
            temperature=temperature,
            logit_bias=self._bias,
            logprobs=_RANKED_AFTER_START if opening else 0,  # besides the chosen token's
            prompt_logprobs=None if opening else _RANKED_AFTER_START,
            extra_args=opening._asdict() if opening else None,
        )
        output = result.outputs[0]
        ranks = [*(result.prompt_logprobs or [None]), *output.logprobs]
        no_speech = ranks[prefix.index(vocabulary.start_of_transcript) + 1].get(vocabulary.no_speech)
        no_speech_prob = 0.0 if no_speech is None else math.exp(no_speech.logprob)
        return Generation.of(output, vocabulary.end_of_text, no_speech_prob)

    async def close(self) -> None:
        self._llm.shutdown()

    async def _run(self, prompt: Any, **sampling: Any) -> Any:
        settings = SamplingParams(**sampling, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
        request_id = f"window-{next(self._request_numbers)}"
        try:
            *_, result = [result async for result in self._llm.generate(prompt, settings, request_id)]
        except asyncio.CancelledError:
            await self._llm.abort(request_id)  # `generate` does so itself only once the request is queued
            raise
        except Exception as error:
            if self._llm.errored:
                raise EngineStoppedError("vLLM's core has died") from error
            raise
        if (reason := result.outputs[0].finish_reason) not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended the window with {reason!r}")
        return result

    async def _render(self, samples: Samples, prefix: Sequence[int], positions: int | None) -> Any:
        """vLLM makes the spectrogram here, on a thread of its own."""
        prompt = {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (samples, SAMPLE_RATE_HZ)}},
            "decoder_prompt": {"prompt_token_ids": list(prefix)},
        }
        parsed = parse_model_prompt(self._llm.model_config, prompt)
        (rendered,) = await self._llm.renderer.render_cmpl_async([parsed])
        # vLLM 0.24 puts another <|startoftranscript|> before earlier text, where Whisper never saw one.
        rendered["decoder_prompt"]["prompt_token_ids"] = list(prefix)
        if positions is not None:  # the plug-in encodes as much as it is given
            mel = rendered["decoder_prompt"]["mm_kwargs"]["audio"][0]["input_features"]
            mel.data = mel.data[:, : 2 * positions + 2]
        return rendered
