"""A vLLM plug-in: Whisper whose encoder computes only the positions that it is given a spectrogram for.

shared/short_windows.py has the method. The decoder gets all 1,500 positions, so the scheduler, the caches and
the decoder's CUDA graphs are vLLM's own. deploy/lay-out declares `register` as an entry point, which vLLM
calls in each of its processes.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import WhisperFeatureExtractor
from vllm import ModelRegistry
from vllm.model_executor.models.utils import cast_overflow_tensors
from vllm.model_executor.models.whisper import WhisperForConditionalGeneration

from triton_models.shared.engine import SAMPLE_RATE_HZ
from triton_models.shared.short_windows import reference_sound


class _Encoding(NamedTuple):
    output: Tensor  # [position, width]
    keys_and_values: list[Tensor]  # for each layer, [position, key or value, head, head width]


class ShortWindowWhisper(WhisperForConditionalGeneration):  # type: ignore[misc]
    def embed_multimodal(self, **kwargs: Any) -> list[Tensor]:
        """Each spectrogram is whole, or has two frames for each position and two that it looks ahead to."""
        encoder, reference = self.model.encoder, self._reference
        mels = [mel.to(self.dtype) for mel in kwargs["input_features"]]
        whole_frames = 2 * encoder.max_source_positions
        full = [mel for mel in mels if mel.shape[-1] == whole_frames]
        short = [_embedded(encoder, mel)[:-1] for mel in mels if mel.shape[-1] < whole_frames]
        fulls = iter(encoder(full) if full else ())
        shorts = iter(_encode_short(encoder, short, reference) if short else ())
        return [next(fulls if mel.shape[-1] == whole_frames else shorts) for mel in mels]

    @cached_property
    def _reference(self) -> _Encoding:
        """First asked for while vLLM measures its need of memory, which so counts it."""
        encoder = self.model.encoder
        extract = WhisperFeatureExtractor(feature_size=encoder.num_mel_bins)
        (mel,) = extract(reference_sound(), sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt").input_features
        x = _embedded(encoder, mel.to(encoder.conv1.weight))
        kept = []
        for layer in encoder.layers:
            kept.append(_projected(layer, x)[:, 1:].clone())
            x = layer(x[None])[0]
        return _Encoding(encoder.layer_norm(x), kept)


def register() -> None:
    ModelRegistry.register_model(ShortWindowWhisper.__name__, ShortWindowWhisper)


def _embedded(encoder: Any, mel: Tensor) -> Tensor:
    x = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(mel)))).T
    return (x + encoder.embed_positions.weight[: len(x)]).to(x.dtype)


def _projected(layer: Any, x: Tensor) -> Tensor:
    """[position, query or key or value, head, head width]"""
    qkv, _ = layer.self_attn.qkv_proj(layer.self_attn_layer_norm(x))
    return qkv.unflatten(-1, (3, -1, layer.self_attn.head_dim))


def _encode_short(encoder: Any, windows: Sequence[Tensor], reference: _Encoding) -> Tensor:
    """The windows' positions are laid end to end, and each window has a row of its own to attend in."""
    x, count, longest = torch.cat(list(windows)), len(windows), max(map(len, windows))
    rows = torch.cat([torch.full((len(each),), row) for row, each in enumerate(windows)]).to(x.device)
    positions = torch.cat([torch.arange(len(each)) for each in windows]).to(x.device)

    def laid_over(kept: Tensor, live: Tensor) -> Tensor:
        return kept.expand(count, *kept.shape).index_put((rows, positions), live)

    for layer, kept in zip(encoder.layers, reference.keys_and_values, strict=True):
        qkv = _projected(layer, x)
        queries = laid_over(torch.zeros_like(kept[:longest, 0]), qkv[:, 0]).transpose(1, 2)
        keys, values = laid_over(kept, qkv[:, 1:]).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)
        x = x + layer.self_attn.out_proj(mixed[rows, positions].flatten(1))[0]
        x = cast_overflow_tensors(x + layer.mlp(layer.final_layer_norm(x)))
    return laid_over(reference.output, encoder.layer_norm(x))
