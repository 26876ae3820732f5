"""Everything but Whisper's inference, through the daemon to the real Triton."""

import asyncio
import os
import re
import signal
import socket
import sys
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, shared_memory

from controller.api.kserve.calls import INFERENCE
from controller.api.kserve.passthrough import HEALTH_CHECK, METHODS
from tests.support.kserve import inputs, proxy_to, request, with_client
from tests.support.sounds import say
from tests.support.stock_whisper import tone_text

pytestmark = pytest.mark.triton

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def test_every_method_of_tritons_service_has_a_way_through():
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    unrouted = {INFERENCE + method.name for method in methods} - set(METHODS)
    assert unrouted == {f"{INFERENCE}ModelInfer", f"{INFERENCE}ModelStreamInfer"}


def questions(client):
    return (
        (client.is_server_live(), client.is_server_ready(), client.is_model_ready("infer_bls")),
        client.get_server_metadata(),
        client.get_model_metadata("infer_bls"),
        client.get_model_config("other"),
        client.get_inference_statistics("whisper_bls"),
        client.get_trace_settings(),
        client.infer("other", inputs(say(1))).get_response(),
    )


async def test_questions_and_other_models_get_tritons_answers_without_queueing(server):
    async with proxy_to(server, "infer_bls") as proxy:
        assert await with_client(proxy.address, questions) == await with_client(server.address, questions)
        with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*unknown model"):
            await with_client(proxy.address, lambda client: client.get_model_config("absent"))
    assert not proxy.ended


async def test_a_deadline_reaches_another_model(server, engine):
    async with proxy_to(server, "other") as proxy:
        engine.hold()
        with pytest.raises(grpc.RpcError) as caught:
            await proxy.stub.ModelInfer(request("infer_bls", say(1)), timeout=0.1)
    assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED


def infer_from_shared_memory(client):
    wav, *others = inputs(say(3))
    return client.infer("infer_bls", [wav.set_shared_memory("clip", say(3).nbytes), *others])


@pytest.mark.parametrize(
    ("use", "key"),
    [
        (lambda client: client.get_model_repository_index(), "allow_admin"),
        (lambda client: client.unload_model("other"), "allow_admin"),
        (lambda client: client.load_model("other"), "allow_admin"),
        (lambda client: client.update_log_settings({"log_info": True}), "allow_admin"),
        (lambda client: client.update_trace_settings(settings={"trace_rate": "9"}), "allow_admin"),
        (lambda client: client.get_system_shared_memory_status(), "allow_shared_memory"),
        (lambda client: client.unregister_cuda_shared_memory(), "allow_shared_memory"),
        (infer_from_shared_memory, "allow_shared_memory"),
    ],
)
async def test_admin_and_shared_memory_are_refused_with_the_key_that_allows_them(server, use, key):
    others = {name: name != key for name in ("allow_admin", "allow_shared_memory")}
    async with proxy_to(server, "infer_bls", **others) as proxy:
        with pytest.raises(InferenceServerException, match=f"PERMISSION_DENIED.*grpc.{key}"):
            await with_client(proxy.address, use)


async def test_the_policy_can_allow_admin_calls(server):
    def reload(client):
        client.unload_model("other")
        client.load_model("other")
        return {model.name for model in client.get_model_repository_index().models if model.state == "READY"}

    async with proxy_to(server, "infer_bls", allow_admin=True) as proxy:
        assert "other" in await with_client(proxy.address, reload)


async def test_audio_in_shared_memory_is_queued_where_the_policy_allows_it(server):
    def infer(client):
        key = f"/shortcue-test-{os.getpid()}"
        region = shared_memory.create_shared_memory_region("clip", key, say(3).nbytes)
        try:
            shared_memory.set_shared_memory_region(region, [say(3)[np.newaxis]])
            client.register_system_shared_memory("clip", key, say(3).nbytes)
            return infer_from_shared_memory(client).as_numpy("TRANSCRIPTS")[0].decode()
        finally:
            client.unregister_system_shared_memory("clip")
            shared_memory.destroy_shared_memory_region(region)

    async with proxy_to(server, "infer_bls", allow_shared_memory=True) as proxy:
        assert (await with_client(proxy.address, infer)).strip() == tone_text(3)
    assert [each.audio_s for each in proxy.ended] == [1.5]


async def test_a_draining_daemon_is_live_but_not_ready(server):
    async with proxy_to(server, "infer_bls") as proxy, grpc.aio.insecure_channel(proxy.address) as channel:
        check = channel.unary_unary(HEALTH_CHECK)
        assert await check(b"") == SERVING
        await proxy.services.models.drain(0)
        assert await check(b"") == NOT_SERVING
        assert (await with_client(proxy.address, questions))[0] == (True, False, False)
        with pytest.raises(grpc.RpcError, match="stopping"):
            await proxy.stub.ModelInfer(request("infer_bls", say(1)))


async def test_bytes_that_are_no_request_are_an_invalid_argument(server):
    async with proxy_to(server, "infer_bls") as proxy, grpc.aio.insecure_channel(proxy.address) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            await channel.unary_unary(f"{INFERENCE}ModelInfer")(b"\xff\xff\xff")
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("model", ["infer_bls", None])
async def test_with_triton_down_every_call_is_unavailable_and_names_no_replica(model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with proxy_to(SimpleNamespace(address=f"127.0.0.1:{closed.getsockname()[1]}"), model) as proxy:
            for use in (questions, lambda client: client.infer("infer_bls", inputs(say(1)))):
                with pytest.raises(InferenceServerException, match="UNAVAILABLE") as caught:
                    await with_client(proxy.address, use)
                assert "127.0.0.1" not in str(caught.value)


async def test_a_replica_that_is_down_is_passed_over_but_an_admin_call_tells_that_it_missed_it(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = [f"127.0.0.1:{closed.getsockname()[1]}"]
        async with proxy_to(server, "infer_bls", after=down, allow_admin=True) as proxy:
            assert (await with_client(proxy.address, questions))[0] == (True, True, True)
            await proxy.stub.ModelInfer(request("infer_bls", say(1)))
            with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
                await with_client(
                    proxy.address, lambda client: client.update_log_settings({"log_info": True})
                )


async def test_serve_listens_for_grpc_and_stops_on_sigterm(server, tmp_path):
    options = ["--triton", server.address, "--model", "infer_bls", "--port", "0", "--grpc-port", "0"]
    daemon = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "controller", "serve", *options),
        env=os.environ | {"XDG_STATE_HOME": str(tmp_path)},
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        log = (await asyncio.wait_for(daemon.stderr.readuntil(b"gRPC clients on "), 60)).decode()
        address = (await daemon.stderr.readline()).decode().strip()
        # Its detector is the real one, which would take a few tones' words for invented.
        result = await with_client(address, lambda client: client.infer("infer_bls", inputs(say(12))))
    finally:
        daemon.send_signal(signal.SIGTERM)
        log += (await daemon.communicate())[1].decode()
    assert result.as_numpy("TRANSCRIPTS")[0].decode().strip() == tone_text(12)
    assert re.search(r'"door":"grpc".*"outcome":"completed".*"language":"en","audio_s":6.0,', log)
    assert daemon.returncode == 0
    assert "Traceback" not in log
