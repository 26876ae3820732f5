"""Reads what the queue needs from a client's request, and takes a batch apart and together again.

Only what is no message at all is refused. A request that cannot be read is queued at a guessed
length, and gets Triton's own error.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from controller.backends.backend import MAX_WINDOW_SAMPLES, SAMPLE_RATE_HZ
from controller.backends.triton_tensors import pack, unpack
from controller.core.traits import Task, Traits
from controller.languages import LANGUAGES
from controller.service.invalid import InvalidRequestError

_LANGUAGE_TOKEN = re.compile(r"<\|startoftranscript\|><\|([a-z]{2,3})\|>")
_MAX_ROWS = 1024  # a shape is only a claim
_MAX_TEXTS = 16 * _MAX_ROWS  # read, of one input
_MAX_TEXT_BYTES = 64 * 2**10  # looked at, of a prefix or of OPTIONS


def parse_request(content: bytes, kind: Any = service_pb2.ModelInferRequest) -> Any:
    try:
        return kind.FromString(content)
    except DecodeError:
        raise InvalidRequestError("The request is not a message of this method.") from None


def uses_shared_memory(request: Any) -> bool:
    return any("shared_memory_region" in tensor.parameters for tensor in (*request.inputs, *request.outputs))


def asks_for_description(request: Any) -> bool:
    return _options(request).get("describe") is True


def traits_of(request: Any) -> Traits:
    """Those of its first row."""
    prefix = _first_text(request, "TEXT_PREFIX")
    named = _LANGUAGE_TOKEN.search(prefix)
    known = named and named[1] in LANGUAGES and _options(request).get("detect_language") is not True
    task = Task.TRANSLATE if "<|translate|>" in prefix else Task.TRANSCRIBE
    return Traits(task, named[1] if named and known else None)


def audio_s_of(request: Any) -> float:
    """By WAV_LENS, since clients pad WAV."""
    return sum(_lengths(request)) / SAMPLE_RATE_HZ


def count_rows(request: Any) -> int:
    return len(_lengths(request))


def samples_of(request: Any, row: int) -> NDArray[np.float32]:
    """All of one row's audio, without its padding. Only for a request that Triton has accepted."""
    lengths = _lengths(request, most=None)
    return np.frombuffer(_content(request, "WAV"), "<f4").reshape(len(lengths), -1)[row, : lengths[row]]


def with_samples(request: Any, row: int, samples: NDArray[np.float32]) -> Any:
    """A request of that one row, with other audio.

    It is padded as far as the client's own was, which suits any model that the client suits.
    """
    part, count = _without_inputs(request), count_rows(request)
    for tensor in request.inputs:
        is_batched = count > 1 and tensor.shape[:1] == [count]
        if tensor.name == "WAV":
            content = samples.tobytes().ljust(4 * tensor.shape[-1], b"\0")
        elif tensor.name == "WAV_LENS":
            content = np.array(len(samples), "<i4").tobytes()
        else:
            content = _content(request, tensor.name)
            content = _pieces(tensor, content, count)[row] if is_batched else content
        _add_input(part, tensor, content, one_row=is_batched)
    return part


def split_rows(request: Any, max_rows: int) -> list[Any]:
    """One request for each row, or the request itself if it is not a well-formed batch."""
    counts = {tensor.shape[0] if len(tensor.shape) == 2 else 0 for tensor in request.inputs}
    if len(counts) != 1 or not 1 < (count := counts.pop()) <= max_rows or uses_shared_memory(request):
        return [request]
    rows = [_without_inputs(request) for _ in range(count)]
    for tensor in request.inputs:
        content = _content(request, tensor.name)
        pieces = _pieces(tensor, content, count)
        if sum(map(len, pieces)) != len(content):
            return [request]
        for row, piece in zip(rows, pieces, strict=True):
            _add_input(row, tensor, piece, one_row=True)
    return rows


def join_rows(responses: Sequence[Any]) -> Any:
    """The response to a batch, from those to its rows. The first becomes it."""
    joined, *others = responses
    for other in others:
        for index, output in enumerate(other.outputs):
            joined.outputs[index].shape[0] += output.shape[0]
            joined.raw_output_contents[index] += other.raw_output_contents[index]
    return joined


def replace_text(response: Any, row: int, text: str) -> None:
    index = [output.name for output in response.outputs].index("TRANSCRIPTS")
    values = list(unpack(response.raw_output_contents[index]))
    values[row] = text.encode()
    response.raw_output_contents[index] = pack(*values)


def drop_output(response: Any, name: str) -> None:
    for index, output in enumerate(response.outputs):
        if output.name == name:
            del response.outputs[index]
            del response.raw_output_contents[index : index + 1]
            return


def _lengths(request: Any, most: int | None = MAX_WINDOW_SAMPLES) -> list[int]:
    shapes = {tensor.name: tensor.shape for tensor in request.inputs}
    *rows, padded = shapes.get("WAV") or [0]
    count = max(1, min(rows[0] if rows else 1, _MAX_ROWS))
    longest = max(0, min(padded, most or padded))
    content = _content(request, "WAV_LENS")
    if len(content) != 4 * count:
        return [longest] * count
    return list(map(int, np.frombuffer(content, "<i4").clip(0, longest)))


def _content(request: Any, name: str) -> bytes:
    """An input as raw bytes, however it was sent. Empty if it is absent or in shared memory."""
    sent = [tensor for tensor in request.inputs if "shared_memory_region" not in tensor.parameters]
    for index, tensor in enumerate(sent):
        if tensor.name != name:
            continue
        if index < len(request.raw_input_contents):
            return bytes(request.raw_input_contents[index])
        if tensor.datatype == "BYTES":
            return pack(*tensor.contents.bytes_contents)
        if tensor.datatype == "FP32":
            return np.array(tensor.contents.fp32_contents, "<f4").tobytes()
        return np.array(tensor.contents.int_contents, "<i4").tobytes()
    return b""


def _first_text(request: Any, name: str) -> str:
    return next(unpack(_content(request, name)), b"")[:_MAX_TEXT_BYTES].decode(errors="replace")


def _options(request: Any) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(options := json.loads(_first_text(request, "OPTIONS") or "{}"), dict):
            return options
    return {}


def _without_inputs(request: Any) -> Any:
    return service_pb2.ModelInferRequest(
        model_name=request.model_name,
        model_version=request.model_version,
        id=request.id,
        parameters=request.parameters,
        outputs=request.outputs,
    )


def _pieces(tensor: Any, content: bytes, count: int) -> list[bytes]:
    """An input's content for each of `count` rows."""
    if tensor.datatype != "BYTES":
        size = len(content) // count
        return [content[size * row : size * (row + 1)] for row in range(count)]
    values = list(islice(unpack(content), _MAX_TEXTS))
    size = len(values) // count
    return [pack(*values[size * row : size * (row + 1)]) for row in range(count)]


def _add_input(request: Any, like: Any, content: bytes, *, one_row: bool) -> None:
    shape = [1, *like.shape[1:]] if one_row else like.shape
    request.inputs.add(name=like.name, datatype=like.datatype, shape=shape)
    request.raw_input_contents.append(content)
