"""KServe v2's REST bodies, to and from its gRPC messages, which are what the daemon and Triton speak.

With Triton's binary extension, a body is JSON of a stated length, followed by raw tensors in their order.
"""

import json
from collections.abc import Mapping, MutableSequence
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from tritonclient.grpc import service_pb2

from controller.backends.triton.tensors import pack, unpack
from controller.service.errors import InvalidRequestError

JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_JSON_BYTES = 2**24  # parsing holds up every other request; this is enough for 30 s of audio as text
_MAX_JSON_VALUES = 2**20  # each may be two bytes in the body, and a hundred while it is parsed
_SIZE, _AS_BINARY, _ALL_AS_BINARY = "binary_data_size", "binary_data", "binary_data_output"
_NUMBERS = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class _Parameterised(BaseModel, strict=True):
    parameters: dict[str, bool | _Int64 | float | str] = {}

    def passed_on(self) -> dict[str, Any]:
        return {
            name: service_pb2.InferParameter(**{_PARAMETER_FIELDS[type(value)]: value})
            for name, value in self.parameters.items()
            if name not in (_SIZE, _AS_BINARY, _ALL_AS_BINARY)
        }


class _Output(_Parameterised):
    name: str


class _Input(_Parameterised):
    name: str
    datatype: str
    shape: list[_Int64]
    data: list[Any] | None = None


class _Request(_Parameterised):
    id: str = ""
    inputs: list[_Input] = Field(max_length=1024)
    outputs: list[_Output] = Field([], max_length=1024)


class Encoding:
    """Which outputs the client wants as raw bytes."""

    def __init__(self, request: _Request) -> None:
        self._usual = request.parameters.get(_ALL_AS_BINARY) is True
        self._stated = {each.name: each.parameters.get(_AS_BINARY, self._usual) for each in request.outputs}

    def is_binary(self, output: str) -> bool:
        return self._stated.get(output, self._usual) is True


def read_request(body: bytearray, json_bytes: int) -> tuple[Any, Encoding]:
    """A ModelInferRequest, with no model's name yet. Triton is left to judge shapes and names."""
    start = json_bytes
    try:
        given = _Request.model_validate_json(body[:start])
    except ValidationError as errors:
        error = errors.errors(include_input=False)[0]
        place = ".".join(map(str, error["loc"]))[:100] or "The body"
        raise InvalidRequestError(f"{place}: {error['msg']}.") from None
    request = service_pb2.ModelInferRequest(id=given.id, parameters=given.passed_on())
    for output in given.outputs:
        request.outputs.add(name=output.name, parameters=output.passed_on())
    if any("shared_memory_region" in each.parameters for each in (*given.inputs, *given.outputs)):
        raise InvalidRequestError("Tensors in shared memory are taken only on the gRPC port.")
    for each in given.inputs:
        request.inputs.add(
            name=each.name, datatype=each.datatype, shape=each.shape, parameters=each.passed_on()
        )
        size = each.parameters.get(_SIZE)
        if size is None:
            request.raw_input_contents.append(_to_raw(each))
        elif type(size) is int and 0 <= size <= len(body) - start:
            request.raw_input_contents.append(bytes(memoryview(body)[start : start + size]))
            start += size
        else:
            raise InvalidRequestError(f"The {_SIZE} of {each.name[:100]!r} does not fit the body.")
    if start != len(body):
        raise InvalidRequestError(f"The body has {len(body) - start} bytes that belong to no input.")
    return request, Encoding(given)


def write_response(response: Any, encoding: Encoding) -> tuple[bytes, list[bytes]]:
    """The JSON, and the raw tensors that follow it."""
    outputs, tensors = [], []
    for output, content in zip(response.outputs, response.raw_output_contents, strict=True):
        described = {"name": output.name, "datatype": output.datatype, "shape": list(output.shape)}
        if encoding.is_binary(output.name):
            outputs.append(described | {"parameters": {_SIZE: len(content)}})
            tensors.append(content)
        else:
            outputs.append(described | {"data": _from_raw(output, content)})
    body = {"id": response.id} if response.id else {}
    body |= {"model_name": response.model_name, "model_version": response.model_version, "outputs": outputs}
    if response.parameters:
        values = {name: as_json(value).values() for name, value in response.parameters.items()}
        body["parameters"] = {name: next(iter(value), None) for name, value in values.items()}
    return json.dumps(body, separators=(",", ":")).encode(), tensors


def as_json(message: Any) -> dict[str, Any]:
    """As Triton writes it. Protobuf's own JSON would put 64-bit numbers, and so every shape, in quotes."""
    return {
        field.name: _value_as_json(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _value_as_json(field: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        of_values = field.message_type.fields_by_name["value"]
        return {key: _value_as_json(of_values, each) for key, each in value.items()}
    if isinstance(value, MutableSequence):
        return [_value_as_json(field, each) for each in value]
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return as_json(value) if field.message_type else value


def json_bytes_of(body: bytearray, stated: str | None) -> int:
    if stated is not None and not (stated.isdecimal() and len(stated) < 20 and 0 < int(stated) <= len(body)):
        raise InvalidRequestError(f"{JSON_LENGTH} must be the length of the JSON that starts the body.")
    length = len(body) if stated is None else int(stated)
    if length > _MAX_JSON_BYTES or sum(body.count(mark, 0, length) for mark in b",[{") > _MAX_JSON_VALUES:
        bounds = f"{_MAX_JSON_BYTES >> 20} MiB or {_MAX_JSON_VALUES:,} values"
        raise InvalidRequestError(f"The JSON is over {bounds}. Send the tensors as binary data.")
    return length


def _to_raw(tensor: _Input) -> bytes:
    if tensor.data is None:
        raise InvalidRequestError(f"The input {tensor.name[:100]!r} has neither data nor {_SIZE}.")
    with suppress(ValueError, OverflowError):
        values = np.array(tensor.data, object).ravel().tolist()  # it may be nested, row by row
        types, dtype = set(map(type, values)), _NUMBERS.get(tensor.datatype)
        if tensor.datatype == "BYTES" and types <= {str}:
            return pack(*(value.encode() for value in values))
        if dtype is not None and types <= _JSON_TYPES[dtype.kind]:
            return np.array(values, dtype).tobytes()
    raise InvalidRequestError(f"The data of {tensor.name[:100]!r} is not an array of {tensor.datatype[:20]}.")


def _from_raw(output: Any, content: bytes) -> Any:
    if output.datatype == "BYTES":
        return [value.decode(errors="replace") for value in unpack(content)]
    if output.datatype not in _NUMBERS:
        raise InvalidRequestError(
            f"JSON cannot hold {output.datatype}. Ask for {output.name} as binary data."
        )
    return np.frombuffer(content, _NUMBERS[output.datatype]).tolist()
