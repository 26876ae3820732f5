"""Builds an ONNX graph of Whisper's encoder that can attend to kept keys and values, without torch.

python -m triton_models.whisper_ct2.encoder_graph SOURCE TARGET int8|float32 FINGERPRINT

In: `mel`, at least two frames for each live position; `live`, how many those are; and for each layer
`kept_keys.N` and `kept_values.N`, of the other positions.
Out: `encoded`, of the live positions; and for each layer `keys.N` and `values.N`, of all.
"""

import json
import sys
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, helper, numpy_helper

from triton_models.shared.pretrained import fingerprint
from triton_models.whisper_ct2.checkpoint import read_checkpoint

_RUNTIME_OPERATORS = "com.microsoft"
_WEIGHTS_FILE = "weights.bin"  # beside the graph, which cannot hold more than 2 GB
_PAGE_BYTES = 4096


def write_encoder(source: Path, target: Path, *, int8: bool) -> None:
    target.mkdir(parents=True, exist_ok=True)
    with (target / _WEIGHTS_FILE).open("wb") as weights:
        graph = _Builder(source, weights, int8=int8).encoder()
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_RUNTIME_OPERATORS, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (target / "encoder.onnx").write_bytes(model.SerializeToString())


class _Builder:
    """Each method adds nodes to the graph, and returns the name of their result."""

    def __init__(self, source: Path, weights: BinaryIO, *, int8: bool) -> None:
        self._config = json.loads((source / "config.json").read_bytes())
        self._tensors = read_checkpoint(source)
        self._weights = weights
        self._int8 = int8
        self._graph = GraphProto(name="encoder")

    def encoder(self) -> GraphProto:
        x = self._embed(self._input("mel"), self._input("live", TensorProto.INT64))
        for index in range(self._config["encoder_layers"]):
            x = self._add("Add", x, self._attend(x, index))
            x = self._add("Add", x, self._feed_forward(x, f"layers.{index}"))
        self._add("LayerNormalization", x, *self._parameters("layer_norm"), output="encoded")
        return self._graph

    def _embed(self, mel: str, live: str) -> str:
        x = self._add("Gelu", self._add("Conv", mel, *self._parameters("conv1"), pads=[1, 1]))
        x = self._add("Gelu", self._add("Conv", x, *self._parameters("conv2"), pads=[1, 1], strides=[2]))
        first_live = (np.array([0]), live, np.array([1]))  # start, end and axis
        x = self._add("Slice", self._add("Transpose", x, perm=[0, 2, 1]), *first_live)
        positions = self._parameters("embed_positions")[0][np.newaxis]
        return self._add("Add", x, self._add("Slice", positions, *first_live))

    def _attend(self, x: str, index: int) -> str:
        name = f"layers.{index}.self_attn"
        x = self._add("LayerNormalization", x, *self._parameters(f"{name}_layer_norm"))
        queries, *live = self._linears(x, f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        keys, values = (
            self._add("Concat", own, self._input(f"kept_{kind}.{index}"), axis=1, output=f"{kind}.{index}")
            for kind, own in zip(("keys", "values"), live, strict=True)
        )
        heads = self._config["encoder_attention_heads"]
        x = self._add("MultiHeadAttention", queries, keys, values, num_heads=heads, domain=_RUNTIME_OPERATORS)
        return self._linears(x, f"{name}.out_proj")[0]

    def _feed_forward(self, x: str, layer: str) -> str:
        x = self._add("LayerNormalization", x, *self._parameters(f"{layer}.final_layer_norm"))
        x = self._add("Gelu", *self._linears(x, f"{layer}.fc1"))
        return self._linears(x, f"{layer}.fc2")[0]

    def _linears(self, x: str, *names: str) -> list[str]:
        layers = [self._parameters(name) for name in names]
        products = (self._int8_products if self._int8 else self._products)(x, [it[0].T for it in layers])
        return [
            self._add("Add", product, *bias) if bias else product  # keys have none
            for product, (_, *bias) in zip(products, layers, strict=True)
        ]

    def _products(self, x: str, matrices: list[NDArray[np.float32]]) -> list[str]:
        return [self._add("MatMul", x, matrix) for matrix in matrices]

    def _int8_products(self, x: str, matrices: list[NDArray[np.float32]]) -> list[str]:
        """ONNX Runtime quantises all of `x` on one scale, and a few positions dwarf the rest.

        So each position is brought to a peak of 1 first, and scaled back afterwards.
        """
        tiny = np.array(1e-12, dtype=np.float32)
        peaks = self._add("Max", self._add("ReduceMax", self._add("Abs", x), np.array([-1])), tiny)
        x = self._add("Div", x, peaks)
        products = []
        for matrix in matrices:
            scales = np.maximum(np.abs(matrix).max(axis=0), tiny) / np.float32(127)
            steps = np.rint(matrix / scales).astype(np.int8)
            product = self._add("DynamicQuantizeMatMul", x, steps, scales, domain=_RUNTIME_OPERATORS)
            products.append(self._add("Mul", product, peaks))
        return products

    def _parameters(self, module: str) -> list[NDArray[np.float32]]:
        """Its weight, and its bias if it has one."""
        weight, bias = self._tensors[f"encoder.{module}.weight"], self._tensors.get(f"encoder.{module}.bias")
        return [each.astype(np.float32) for each in (weight, bias) if each is not None]

    def _input(self, name: str, kind: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, None))
        return name

    def _add(self, operator: str, *inputs: str | NDArray[Any], output: str = "", **attributes: Any) -> str:
        """With `output`, the result is one of the graph's."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = output or f"{operator}.{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, names, [result], **attributes))
        if output:
            self._graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, None))
        return result

    def _constant(self, array: NDArray[Any]) -> str:
        tensor = numpy_helper.from_array(array, f"constant.{len(self._graph.initializer)}")
        if array.ndim > 1:
            offset = self._weights.seek(-self._weights.tell() % _PAGE_BYTES, 1)  # aligned, it can be mapped
            place = {"location": _WEIGHTS_FILE, "offset": offset, "length": array.nbytes}
            self._weights.write(tensor.raw_data)
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
        self._graph.initializer.append(tensor)
        return str(tensor.name)


if __name__ == "__main__":
    source, target, precision, decoders_fingerprint = sys.argv[1:]
    try:
        if fingerprint(Path(source)) != decoders_fingerprint:  # a name on the hub can get other weights
            sys.exit(f"its weights have changed since they were converted. Delete {Path(target).parent}.")
        write_encoder(Path(source), Path(target), int8=precision == "int8")
    except (OSError, TypeError, ValueError) as error:
        sys.exit(str(error))
