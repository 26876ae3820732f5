"""whisper_vllm and whisper_trtllm in the real Triton, beyond the contract test. The engines are stand-ins."""

import numpy as np
import pytest

from controller.backends.backend import BackendUnavailableError, EngineCounts, WindowQuery
from controller.backends.embedded import EmbeddedTritonError
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.server import run_triton
from tests.support.gpu_models import GPU_MODELS, large_v3_layout_weights, with_stand_in
from tests.support.triton import HELLO_WORDS, connected, plain_words, read_speech, silence
from tests.support.triton_client import InferenceError, contract_client

pytestmark = pytest.mark.triton

HELLO = read_speech()


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return large_v3_layout_weights(tmp_path_factory.mktemp("gpu") / "large-v3-layout")


@pytest.fixture(scope="module")
def server(weights):
    models = [with_stand_in(model, weights, short_windows="on") for model in GPU_MODELS]
    with run_triton(prepare_environment(), models) as server:
        yield server


@pytest.mark.parametrize("model", GPU_MODELS)
async def test_the_large_v3_layout_until_the_engine_dies(server, model):
    async with contract_client(server.address, model) as client, connected(server.address, model) as backend:
        assert (backend.capabilities.weights, len(backend.capabilities.languages)) == ("large-v3-layout", 100)
        assert len(backend.capabilities.fingerprint) == 64
        plain, timed = await client.one(HELLO, ""), await client.one(HELLO, segments=True)
        assert (plain["language"], plain_words(plain["text"])) == ("en", HELLO_WORDS)
        assert plain["encoder_pass"] == ("short" if model == "whisper_vllm" else "full")
        assert plain_words(timed["text"]) == HELLO_WORDS
        assert timed["segments"][-1]["end_s"] == pytest.approx(len(HELLO) / 16_000, abs=0.5)
        if model == "whisper_vllm":
            assert plain["no_speech_prob"] < 0.2 < (await client.one(silence(2)))["no_speech_prob"]
        expected = EngineCounts(3, 0, 0) if model == "whisper_vllm" else EngineCounts(2)
        assert await backend.counts() == expected

        with pytest.raises(InferenceError, match="CUDA error") as raised:
            await client.one(np.full(16_000, 0.25))
        assert (raised.value.status, (await client.counts())["failed"]) == ("INTERNAL", 1)

        with pytest.raises(BackendUnavailableError):
            await backend.transcribe(WindowQuery(np.full(16_000, 0.5, dtype=np.float32)))
        with pytest.raises(BackendUnavailableError, match="has died"):
            await backend.probe()


def test_an_option_that_the_engine_lacks_stops_the_start_by_name(weights):
    model = with_stand_in("whisper_vllm", weights, options={"max_num_seq": 8})
    with (
        pytest.raises(EmbeddedTritonError, match="'max_num_seq'"),
        run_triton(prepare_environment(), [model]),
    ):
        pass
