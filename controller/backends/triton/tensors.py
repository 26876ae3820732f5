"""The client's side of the tensor contract: which models fit it, and how a window goes in and out."""

import hashlib
import json
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from tritonclient.grpc import service_pb2

from controller.backends.backend import (
    MAX_WINDOW_SAMPLES,
    Capabilities,
    EngineCounts,
    UnsuitableModelError,
    WindowQuery,
    WindowReply,
    may_translate,
)

_INPUTS = {"WAV": "FP32", "TEXT_PREFIX": "BYTES", "WAV_LENS": "INT32", "OPTIONS": "BYTES"}
_NEEDED = (
    "inputs WAV (FP32, a row of any length or of 480000), TEXT_PREFIX (BYTES, one value) and, if it likes, "
    "WAV_LENS (INT32, one value), with no other required input; output TRANSCRIPTS (BYTES)"
)
_LEAST_SAMPLES = 400  # one frame of the spectrogram: the stock models fail on less
_NAMES_WEIGHTS = re.compile(r"dir|path|model|weights|checkpoint|n_mels", re.IGNORECASE)
_CAPABILITIES, _REPLY = TypeAdapter(Capabilities), TypeAdapter(WindowReply)


@dataclass(frozen=True, slots=True)
class Layout:
    """The tensors of one model."""

    model: str
    ranks: Mapping[str, int]  # how many dimensions each input has
    decoupled: bool
    extended: bool  # it has OPTIONS and DETAILS
    max_rows: int  # in one request; 0 if the model has no batch dimension of Triton's
    least_samples: int  # in WAV
    parallel_windows: int | None  # as far as the config tells, which is only for a model that blocks
    least_length: int = _LEAST_SAMPLES  # in WAV_LENS

    def window_request(self, query: WindowQuery, max_tokens: int) -> Any:
        options = {
            "detect_language": query.language is None,
            "prompt": query.prompt,
            "temperature": query.temperature,
            "max_tokens": max_tokens,
            "segments": query.want_segments,
            "words": query.want_words,
        }
        if query.beams > 1:
            options["beams"] = query.beams
        if query.full_pass:
            options["full_pass"] = True
        return self._request(query, options)

    def description_request(self) -> Any:
        return self._request(WindowQuery(np.zeros(0, dtype=np.float32)), {"describe": True})

    def _request(self, query: WindowQuery, options: Mapping[str, object]) -> Any:
        request = service_pb2.ModelInferRequest(model_name=self.model)

        def add(name: str, count: int, content: bytes) -> None:
            shape = [1] * (self.ranks[name] - 1) + [count]
            request.inputs.add(name=name, datatype=_INPUTS[name], shape=shape)
            request.raw_input_contents.append(content)

        # Padding goes no further than the model is known to need: some models listen to it.
        count = max(len(query.samples), self.least_samples)
        add("WAV", count, query.samples.astype("<f4", copy=False).tobytes().ljust(4 * count, b"\0"))
        add("TEXT_PREFIX", 1, pack(text_prefix(query).encode()))
        if "WAV_LENS" in self.ranks:
            add("WAV_LENS", 1, struct.pack("<i", max(len(query.samples), self.least_length)))
        request.outputs.add(name="TRANSCRIPTS")
        if self.extended:
            add("OPTIONS", 1, pack(json.dumps(options).encode()))
            request.outputs.add(name="DETAILS")
        return request


@dataclass(frozen=True, slots=True)
class StockModel:
    """A commonly deployed model. Its token cap is in its code, where Triton cannot report it."""

    name: str
    parameters: frozenset[str]  # the keys in its config, by which a renamed copy is known
    max_tokens: int
    features_from: str | None = None  # the inner model that makes the spectrogram, from WAV_LENS samples

    def fitted(self, layout: Layout, config: Any, features_config: Any) -> Layout:
        """Both block an instance for each request, decoupled or not, and run a batch one by one.

        Unless `zero_pad` is true they fill a short spectrogram with zeros, which is not what silence
        looks like, and Whisper mishears more. Padding the audio instead leaves them nothing to fill.
        """
        layout = replace(layout, parallel_windows=instances(config) or None)
        zero_pad = features_config.parameters.get("zero_pad")
        if zero_pad is None or zero_pad.string_value == "true":
            return layout
        least_length = MAX_WINDOW_SAMPLES if self.features_from else layout.least_length
        return replace(layout, least_samples=MAX_WINDOW_SAMPLES, least_length=least_length)


# NVIDIA's (TensorRT-LLM, triton_backend/all_models/whisper) and sherpa's (k2-fsa/sherpa, triton/whisper)
_STOCK_MODELS = (
    StockModel("whisper_bls", frozenset({"engine_dir", "n_mels", "zero_pad"}), 50),
    StockModel("infer_bls", frozenset({"engine_dir"}), 96, features_from="whisper"),
)


def text_prefix(query: WindowQuery) -> str:
    """Never empty, which means English to one stock model and Korean to the other."""
    return f"<|startoftranscript|><|{query.language or 'en'}|><|{query.task}|><|notimestamps|>"


def read_layout(metadata: Any, config: Any) -> Layout:
    """Raise UnsuitableModelError unless a window can be sent to this model."""
    inputs = {tensor.name: tensor for tensor in metadata.inputs}
    outputs = {tensor.name: tensor.datatype for tensor in metadata.outputs}
    fitting = {name for name, tensor in inputs.items() if _fits(tensor)}
    optional = {tensor.name for tensor in config.input if tensor.optional}
    extended = "OPTIONS" in fitting and outputs.get("DETAILS") == "BYTES"
    sent = fitting if extended else fitting - {"OPTIONS"}
    needed = {"WAV", "TEXT_PREFIX"} | (inputs.keys() - optional) | (inputs.keys() & {"WAV_LENS"})
    if not needed <= sent or outputs.get("TRANSCRIPTS") != "BYTES":
        raise UnsuitableModelError(
            f"The Triton model {metadata.name!r} does not have Whisper's tensors. "
            f"Found: inputs {_listed(metadata.inputs)}; outputs {_listed(metadata.outputs)}. "
            f"Needed: {_NEEDED}."
        )
    return Layout(
        model=metadata.name,
        ranks={name: len(inputs[name].shape) for name in sent},
        decoupled=config.model_transaction_policy.decoupled,
        extended=extended,
        max_rows=config.max_batch_size,
        least_samples=max(inputs["WAV"].shape[-1], _LEAST_SAMPLES),
        parallel_windows=_parallel_windows(config),
    )


def read_texts(response: Any, name: str) -> list[str]:
    """The strings of a BYTES output. There are none if the response has no such output."""
    for index, output in enumerate(response.outputs):
        if output.name == name:
            raw = response.raw_output_contents
            values = unpack(raw[index]) if index < len(raw) else output.contents.bytes_contents
            # A model that stops at its token cap may stop in the middle of a character.
            return [value.decode(errors="replace") for value in values]
    return []


def read_text(response: Any, name: str) -> str:
    return next(iter(read_texts(response, name)), "")


def pack(*values: bytes) -> bytes:
    """A BYTES tensor on the wire: each value follows its length."""
    return b"".join(struct.pack("<I", len(value)) + value for value in values)


def unpack(content: bytes) -> Iterator[bytes]:
    start = 4
    while start <= len(content):
        stop = start + int.from_bytes(content[start - 4 : start], "little")
        yield content[start:stop]
        start = stop + 4


def read_capabilities(details: str) -> Capabilities:
    """Keys that a newer model adds are passed over."""
    return _CAPABILITIES.validate_python(json.loads(details)["capabilities"])


def read_counts(details: str) -> EngineCounts | None:
    """None if the description has none: the contract does not demand them."""
    match json.loads(details):
        case {"answered": int(served), "windows": {"running": int(running), "waiting": int(waiting)}}:
            return EngineCounts(served, running, waiting)
        case {"answered": int(served)}:
            return EngineCounts(served)
    return None


def read_reply(text: str, details: str) -> WindowReply:
    given = json.loads(details)
    return _REPLY.validate_python({**given, "text": text, "finish": given["finish"]})  # which has no default


def instances(config: Any) -> int:
    return sum(group.count * max(1, len(group.gpus)) for group in config.instance_group)


def _parallel_windows(config: Any) -> int | None:
    if config.model_transaction_policy.decoupled or not config.instance_group:  # an ensemble has no group
        return None
    wav = next(tensor for tensor in config.input if tensor.name == "WAV")
    # Windows differ in length, so Triton batches them only if they are padded or may be ragged.
    batches = config.HasField("dynamic_batching") and (wav.allow_ragged_batch or wav.dims[-1] > 0)
    return instances(config) * max(1, int(config.max_batch_size) if batches else 1)


def _fits(tensor: Any) -> bool:
    if _INPUTS.get(tensor.name) != tensor.datatype or not tensor.shape:
        return False
    *rows, length = tensor.shape
    fixed_length = MAX_WINDOW_SAMPLES if tensor.name == "WAV" else 1
    return all(row in (-1, 1) for row in rows) and length in (-1, fixed_length)


def _listed(tensors: Any) -> str:
    return ", ".join(f"{each.name} ({each.datatype} {list(each.shape)})" for each in tensors) or "none"


def recognise(config: Any) -> StockModel | None:
    named = [model for model in _STOCK_MODELS if model.name == config.name]
    alike = [model for model in _STOCK_MODELS if model.parameters == set(config.parameters)]
    return next(iter(named or alike), None)


def translates(config: Any) -> bool:
    return all(map(may_translate, (config.name, *(value for _, value in _naming_weights(config)))))


def _naming_weights(config: Any) -> list[tuple[str, str]]:
    keys = sorted(filter(_NAMES_WEIGHTS.search, config.parameters))
    return [(key, config.parameters[key].string_value) for key in keys]


def fingerprint(config: Any) -> str:
    """All that such a model tells of its weights is the parameters that say where they are."""
    named = _naming_weights(config)
    return hashlib.sha256(repr((config.name, named)).encode()).hexdigest() if named else ""
