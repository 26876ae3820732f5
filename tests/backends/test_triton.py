"""The adapter against the real Triton, hosting models that have only the stock tensors."""

import json
import socket
from dataclasses import replace

import numpy as np
import pytest
import tritonclient.grpc as stock_client

from controller.backends.backend import (
    BackendError,
    BackendUnavailableError,
    Capabilities,
    Finish,
    UnsuitableModelError,
    WindowQuery,
)
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.server import run_triton
from controller.backends.triton.backend import TritonBackend
from controller.core.request import Task
from tests.support.triton import connected, stock_model

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module")
def server():
    models = [
        stock_model("infer_bls", instances=2),
        stock_model("whisper_bls", decoupled=True),
        stock_model("fixed", batched=False, samples=480_000),
        stock_model("classifier", wav="AUDIO"),
    ]
    flags = ["--model-control-mode=explicit", "--load-model=*"]
    with run_triton(prepare_environment(), models, flags=flags) as triton:
        yield triton


def query(level=1.0, samples=16_000, **fields):
    return WindowQuery(np.full(samples, level, dtype=np.float32), **{"language": "en"} | fields)


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("infer_bls", 12_345, 12_345),
        ("infer_bls", 480_000, 480_000),
        ("whisper_bls", 12_345, 12_345),
        ("fixed", 12_345, 480_000),
    ],
)
async def test_a_window_arrives_whole_and_its_last_text_comes_back(server, model, given, sent):
    async with connected(server.address, model) as backend:
        reply = await backend.transcribe(query(samples=given, language="de", task=Task.TRANSLATE))
    assert json.loads(reply.text) == {
        "prefix": "<|startoftranscript|><|de|><|translate|><|notimestamps|>",
        "samples": sent,
        "length": given,
        "sum": given,
    }


@pytest.mark.parametrize("model", ["infer_bls", "whisper_bls"])
async def test_triton_counts_each_window_once_whoever_sent_it(server, model):
    async with connected(server.address, model) as backend, connected(server.address, model) as other:
        before = (await backend.counts()).served
        for sender in (backend, other, other):
            await sender.transcribe(query())
        served = before
        while served < before + 3:  # Triton counts just after it has replied
            served = (await backend.counts()).served
        assert served <= before + 4  # and so an earlier test's last window may be among them


async def test_an_empty_window_is_padded_to_one_frame(server):
    async with connected(server.address, "infer_bls") as backend:
        assert json.loads((await backend.transcribe(query(samples=0))).text)["length"] == 400


@pytest.mark.parametrize(
    ("model", "stated", "cap", "finish"),
    [
        ("whisper_bls", None, 50, Finish.LENGTH),
        ("infer_bls", None, 96, Finish.STOP),
        ("whisper_bls", 200, 200, Finish.STOP),
        ("fixed", None, 448, Finish.STOP),
    ],
)
async def test_stock_text_is_counted_and_judged_against_the_cap(server, model, stated, cap, finish):
    async with connected(server.address, model, max_tokens=stated) as backend:
        reply = await backend.transcribe(query(0.5))
        assert replace(backend.capabilities, parallel_windows=None) == Capabilities(max_tokens=cap)
    assert reply.tokens == pytest.approx(50, abs=2)
    assert reply.finish is finish


@pytest.mark.parametrize(("model", "windows"), [("infer_bls", 2), ("fixed", 1), ("whisper_bls", 1)])
async def test_a_blocking_model_runs_a_window_on_each_instance(server, model, windows):
    async with connected(server.address, model) as backend:
        assert backend.capabilities.parallel_windows == windows


async def test_text_that_ends_inside_a_character_is_kept(server):
    async with connected(server.address, "infer_bls") as backend:
        assert (await backend.transcribe(query(0.75))).text.startswith("你")


async def test_a_stock_model_is_never_left_to_guess_the_language(server):
    async with connected(server.address, "infer_bls") as backend:
        with pytest.raises(BackendError, match="cannot detect the language"):
            await backend.transcribe(query(language=None))


@pytest.mark.parametrize("model", ["infer_bls", "whisper_bls"])
async def test_a_failure_names_its_cause_but_no_server_path(server, model):
    async with connected(server.address, model) as backend:
        with pytest.raises(BackendError, match="No engine") as caught:
            await backend.transcribe(query(0.25))
        assert (await backend.transcribe(query(0.5))).text
    assert not isinstance(caught.value, BackendUnavailableError)
    assert "/" not in str(caught.value)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("classifier", r"Found: inputs .*AUDIO \(FP32 \[-1, -1\]\).* Needed: inputs WAV"),
        ("whisper", "no model named 'whisper'. It has classifier, fixed, infer_bls, whisper_bls"),
        (None, "several Whisper models: fixed, infer_bls, whisper_bls"),
    ],
)
async def test_an_unsuitable_choice_of_model_is_explained(server, model, message):
    with pytest.raises(UnsuitableModelError, match=message):
        async with connected(server.address, model):
            pass


async def test_an_unloaded_model_is_unavailable_until_it_is_back(server):
    async with connected(server.address, "fixed") as backend, connected(server.address, "infer_bls") as other:
        with stock_client.InferenceServerClient(server.address) as operator:
            operator.unload_model("fixed")
            with pytest.raises(BackendUnavailableError):
                await backend.transcribe(query())
            with pytest.raises(BackendUnavailableError, match="not ready"):
                await backend.probe()
            await other.probe()
            operator.load_model("fixed")
        await backend.probe()
        assert (await backend.transcribe(query(0.5))).text


async def test_a_server_that_is_down_is_unavailable():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        backend = TritonBackend(f"127.0.0.1:{closed.getsockname()[1]}", None)
        with pytest.raises(BackendUnavailableError, match="no connection"):
            await backend.probe()
        with pytest.raises(BackendUnavailableError):
            await backend.transcribe(query())
        await backend.close()
