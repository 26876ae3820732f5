"""KServe v2 over REST, with NVIDIA's own HTTP client, on the real Triton."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from controller.api.kserve.rest_messages import json_bytes_of
from controller.backends.triton.backend import TritonBackend
from controller.core.request import Outcome
from controller.service.errors import InvalidRequestError
from tests.support.fake_backend import FakeBackend, until
from tests.support.frontend import collect_ended
from tests.support.kserve import arrays, inputs, with_client
from tests.support.served import served
from tests.support.sounds import say
from tests.support.stock_whisper import tone_text
from tests.support.triton import HELLO_WORDS, plain_words, read_speech

pytestmark = pytest.mark.triton

INFER = "/v2/models/infer_bls/infer"


def daemon(server, model="infer_bls", max_tokens=50, **sections):
    return served(TritonBackend(server.address, model, max_tokens=max_tokens), grpc_port=0, **sections)


async def over_rest(app, use):
    def run():
        with triton_http.InferenceServerClient(f"127.0.0.1:{app.port}") as client:
            return use(client)

    return await asyncio.to_thread(run)


def infer(model, *clips, binary=True, **options):
    tensors = [
        triton_http.InferInput(name, list(array.shape), kind).set_data_from_numpy(array, binary)
        for name, kind, array in arrays(*clips)
    ]
    outputs = None if binary else [triton_http.InferRequestedOutput("TRANSCRIPTS", binary_data=False)]
    return lambda client: client.infer(model, tensors, outputs=outputs, **options)


def texts(result):
    return [text if isinstance(text, str) else text.decode() for text in result.as_numpy("TRANSCRIPTS")]


async def refusal(app, use):
    with pytest.raises(InferenceServerException) as caught:
        await over_rest(app, use)
    return str(caught.value)


async def test_real_speech_gets_the_same_text_as_over_grpc(tiny_triton):
    model, speech = tiny_triton.model, read_speech()
    async with daemon(tiny_triton, model, None) as app:
        over_grpc = await with_client(
            f"127.0.0.1:{app.grpc_port}", lambda it: it.infer(model, inputs(speech))
        )
        assert texts(await over_rest(app, infer(model, speech))) == texts(over_grpc)
    assert plain_words(texts(over_grpc)[0]) == HELLO_WORDS


@pytest.mark.parametrize(("binary", "words"), [(True, 18), (False, 1)])
async def test_a_batch_is_queued_and_text_that_is_cut_off_completed(server, binary, words):
    async with daemon(server) as app:
        collect_ended(app.dispatcher, ended := [])
        options = {"request_id": "mine", "model_version": "1", "priority": 1, "timeout": 10**8}
        result = await over_rest(app, infer("infer_bls", say(2), say(words), binary=binary, **options))
        await until(lambda: ended)
    assert [text.strip() for text in texts(result)] == [tone_text(2), tone_text(words)]
    assert result.get_response()["id"] == "mine"
    assert [(each.outcome, each.audio_s) for each in ended] == [(Outcome.COMPLETED, 1 + words / 2)]


async def test_a_decoupled_whisper_answers_and_another_model_skips_the_queue(server):
    async with daemon(server, "whisper_bls") as app:
        collect_ended(app.dispatcher, ended := [])
        assert json.loads(texts(await over_rest(app, infer("other", say(1))))[0])["samples"] == 8000
        assert texts(await over_rest(app, infer("whisper_bls", say(3)))) == [tone_text(3)]
        await until(lambda: ended)
    assert len(ended) == 1


async def test_health_and_metadata_are_tritons(server):
    def ask(client):
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("other", "1")
        assert not client.is_model_ready("absent")
        assert client.get_server_metadata()["name"] == "triton"
        wav = {"name": "WAV", "datatype": "FP32", "shape": [-1, -1]}
        assert wav in client.get_model_metadata("infer_bls")["inputs"]
        config = client.get_model_config("infer_bls")
        assert ("TYPE_FP32", [-1]) in [(each["data_type"], each["dims"]) for each in config["input"]]
        assert config["parameters"]["folder"]["string_value"]
        assert [each["name"] for each in client.get_inference_statistics("other")["model_stats"]] == ["other"]

    async with daemon(server) as app:
        await over_rest(app, ask)
        await app.services.models.drain(0)
        assert not await over_rest(app, lambda client: client.is_server_ready())


async def test_the_client_can_print_each_refusal(server, engine):
    access, key = {"tenants": [{"keys": "k", "may": "transcribe"}]}, {"x-api-key": "k"}
    async with daemon(server, access=access, settings={"max_requests": 1}) as app:
        assert "[401] Send an API key" in await refusal(app, infer("infer_bls", say(1)))
        assert "[404] Request for unknown model" in await refusal(
            app, infer("absent", say(1), headers=dict(key))
        )
        loading = await refusal(app, lambda client: client.load_model("other", headers=key))
        assert f"gRPC port, {app.grpc_port}" in loading
        zipped = infer("infer_bls", say(1), headers=dict(key), request_compression_algorithm="gzip")
        assert "[415]" in await refusal(app, zipped)
        engine.hold()
        first = asyncio.create_task(
            over_rest(app, infer("infer_bls", say(1), headers=dict(key), request_id="a"))
        )
        await until(engine.begun)
        assert "[503] Exceeds maximum queue size" in await refusal(
            app, infer("infer_bls", say(1), headers=dict(key))
        )
        engine.release()
        await first
        assert (await app.http.get("/v2/models/other", headers=key)).status == 200


async def test_nothing_of_triton_is_served_unless_the_operator_asks():
    async with served(FakeBackend()) as app:
        assert "--grpc-port" in await refusal(app, infer("infer_bls", say(1)))
        assert "--grpc-port" in await refusal(app, lambda client: client.get_server_metadata())


async def test_a_bad_body_is_refused_with_its_cause(server):
    def body(**changes):
        return json.dumps({"inputs": [{"name": "WAV", "datatype": "FP32", "shape": [1, 2]} | changes]})

    binary = body(parameters={"binary_data_size": 8})
    async with daemon(server, grpc={"max_message": "100kB"}) as app:
        for content, json_length, status, cause in [
            ("{", None, 400, "Invalid JSON"),
            ("{}", None, 400, "inputs: Field required"),
            (body(shape=[2**70]), None, 400, "inputs.0.shape.0"),
            (body(), None, 400, "neither data nor"),
            (body(data=[0, "1"]), None, 400, "not an array of FP32"),
            (body(data=[[0], [1, 2]]), None, 400, "not an array of FP32"),
            (body(data=[0.5], datatype="INT32"), None, 400, "not an array of INT32"),
            (body(data=[0, 1]), None, 400, "missing required input"),  # Triton's own
            (body(parameters={"shared_memory_region": "a"}), None, 400, "only on the gRPC port"),
            (binary + "1234", len(binary), 400, "does not fit"),
            (binary + "123456789", len(binary), 400, "belong to no input"),
            (binary, "many", 400, "must be the length"),
            (np.zeros(30_000).tobytes(), None, 413, "100kB"),
            (body(data=[0] * 30_000), None, 413, "100kB"),
        ]:
            headers = {"Inference-Header-Content-Length": str(json_length)} if json_length else {}
            reply = await app.http.post(INFER, data=content, headers=headers)
            error = (await reply.json())["error"]
            assert (reply.status, cause in error) == (status, True), error


def test_json_of_very_many_small_values_is_refused_before_it_is_parsed():
    assert json_bytes_of(bytearray(b"0.0, " * 480_000 + b"," * 2**21), "2400000")
    with pytest.raises(InvalidRequestError, match="values"):
        json_bytes_of(bytearray(b"[]," * 600_000), None)
