"""Models of a user's own, whose shapes and habits are not quite the stock models', on the real Triton."""

from pathlib import Path

import numpy as np
import pytest

from controller.backends.backend import BackendError, WindowQuery
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.repository import HostedModel
from controller.backends.embedded.server import run_triton
from controller.backends.triton_tensors import pack, read_texts
from tests.support.kserve import door_to, request, stub_at
from tests.support.triton import ENGLISH_PREFIX, connected, silence

pytestmark = pytest.mark.triton


def odd_model(name, *, wav_dims="[-1]", max_rows=0, decoupled=False):
    config = f"""
        backend: "python"
        max_batch_size: {max_rows}
        model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}
        input [
          {{ name: "WAV", data_type: TYPE_FP32, dims: {wav_dims} }},
          {{ name: "WAV_LENS", data_type: TYPE_INT32, dims: [1] }},
          {{ name: "TEXT_PREFIX", data_type: TYPE_STRING, dims: [1] }},
          {{ name: "BEAMS", data_type: TYPE_INT32, dims: [1], optional: true }}
        ]
        output [{{ name: "TRANSCRIPTS", data_type: TYPE_STRING, dims: [-1] }}]
        instance_group [{{ kind: KIND_CPU }}]
    """
    return HostedModel(name, Path(__file__).parents[1] / "support/triton_odd_model.py", config)


@pytest.fixture(scope="module")
def server():
    models = [odd_model("streaming", wav_dims="[1, -1]", decoupled=True), odd_model("batched", max_rows=4)]
    with run_triton(prepare_environment(), models) as triton:
        yield triton


def query(level):
    return WindowQuery(np.full(16_000, level, np.float32), language="de")


@pytest.mark.parametrize(("level", "text"), [(0, " de 1 word"), (1, ""), (2, " One two")])
async def test_inputs_may_differ_in_rank_and_a_stream_may_be_empty_or_end_empty(server, caplog, level, text):
    async with connected(server.address, "streaming") as backend:
        assert (await backend.transcribe(query(level))).text == text
    assert "in pieces" not in caplog.text


async def test_the_operator_is_told_once_of_text_that_is_not_cumulative(server, caplog):
    async with connected(server.address, "streaming") as backend:
        for _ in range(2):
            await backend.transcribe(query(3))
    assert caplog.text.count("seems to send its text in pieces") == 1


async def test_several_texts_for_one_window_are_an_error_and_not_a_part_of_the_words(server):
    async with connected(server.address, "batched") as backend:
        with pytest.raises(BackendError, match="2 texts for one window"):
            await backend.transcribe(query(4))


async def test_the_door_completes_a_row_with_its_own_other_inputs(server):
    sent = request("batched", silence(1), silence(20))
    sent.raw_input_contents[2] = pack(ENGLISH_PREFIX.encode(), ENGLISH_PREFIX.replace("en|", "de|").encode())
    sent.inputs.add(name="BEAMS", datatype="INT32", shape=[2, 1])
    sent.raw_input_contents.append(np.array([1, 5], "<i4").tobytes())
    async with door_to(server, "batched", max_tokens=22) as door:
        whole, completed = read_texts(await door.stub.ModelInfer(sent), "TRANSCRIPTS")
    assert whole == " en 1 word"
    assert completed.replace(" word", "") == " de 5 de 5"


async def test_the_door_leaves_alone_the_text_of_a_row_over_30_s(server):
    sent = request("batched", silence(40))
    async with door_to(server, "batched", max_tokens=22) as door, stub_at(server.address) as direct:
        assert await door.stub.ModelInfer(sent) == await direct.ModelInfer(sent)
