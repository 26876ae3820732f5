"""The stock models' hidden caps and habits, on the real Triton and through the whole daemon."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from controller.backends.backend import WindowQuery
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.server import run_triton
from controller.backends.triton.backend import TritonBackend
from controller.backends.triton.tensors import fingerprint
from controller.core.request import Attributes
from tests.support.served import served
from tests.support.sounds import say, wav
from tests.support.stock_whisper import stock_tones, stock_whisper, tone_text
from tests.support.triton import HELLO_WORDS, connected, plain_words, read_speech, silence, stock_model

pytestmark = pytest.mark.triton


def with_parameters(model, **parameters):
    return replace(model, parameters=parameters)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    nvidias = {"engine_dir": "engines", "n_mels": 128}
    models = [
        stock_tones("whisper_bls", tmp_path_factory.mktemp("tones"), decoupled=True),
        stock_whisper("real", 24, zero_pad="false"),
        with_parameters(stock_model("like_nvidias", decoupled=True), **nvidias, zero_pad="false"),
        with_parameters(stock_model("like_sherpas"), engine_dir="/engines/large-v3-Turbo"),
        with_parameters(stock_model("fine_tuned"), **nvidias, zero_pad="true"),
        with_parameters(stock_model("whisper", wav="INNER"), zero_pad="false"),
    ]
    with run_triton(prepare_environment(), models) as triton:
        yield triton


async def test_no_word_is_lost_to_the_cap_and_windows_shrink_to_fit_it(server):
    async with served(TritonBackend(server.address, "whisper_bls")) as app:
        for _ in range(2):  # while κ is still half of the truth, and once it is learned
            assert (await app.transcribe(wav(say(96)), language="en")).text == tone_text(96)
        assert app.dispatcher.kappa(Attributes(language="en")) == pytest.approx(6, rel=0.2)


async def test_real_whisper_says_every_sentence_though_it_stops_at_its_cap(server):
    speech = np.concatenate([read_speech(), silence(0.7)] * 2)
    async with served(TritonBackend(server.address, "real", max_tokens=24)) as app:
        at_once = await app.backend.transcribe(WindowQuery(speech, language="en"))
        text = (await app.transcribe(wav(speech), language="en")).text
    sentence = HELLO_WORDS.removeprefix("hello ")  # whisper-tiny may hear "below"
    assert (plain_words(at_once.text).count(sentence), plain_words(text).count(sentence)) == (1, 2)


@pytest.mark.parametrize(
    ("model", "cap", "samples", "length"),
    [
        ("like_nvidias", 50, 480_000, 8000),
        ("like_sherpas", 96, 480_000, 480_000),
        ("fine_tuned", 50, 8000, 8000),
    ],
)
async def test_a_renamed_copy_is_recognised_and_padded_as_its_weights_need(
    server, model, cap, samples, length
):
    async with connected(server.address, model) as backend:
        heard = json.loads((await backend.transcribe(WindowQuery(np.ones(8000, "f4"), language="en"))).text)
        assert (backend.capabilities.max_tokens, backend.capabilities.parallel_windows) == (cap, 1)
        assert backend.capabilities.translates == (model != "like_sherpas")  # which has turbo's weights
    assert (heard["samples"], heard["length"], heard["sum"]) == (samples, length, 8000)


@pytest.mark.parametrize(("stated", "warnings"), [(None, 1), (24, 0)])
async def test_the_operator_is_told_when_the_cap_is_not_known(server, caplog, stated, warnings):
    with caplog.at_level(logging.WARNING):
        async with connected(server.address, "real", max_tokens=stated):
            assert caplog.text.count("Set backend.max_tokens") == warnings


def test_stock_models_are_told_apart_by_the_parameters_that_locate_their_weights():
    def of(**parameters):
        given = {key: {"string_value": value} for key, value in parameters.items()}
        return fingerprint(ModelConfig(name="whisper_bls", parameters=given))

    assert of(engine_dir="/large", zero_pad="true") == of(engine_dir="/large") != of(engine_dir="/turbo")
