"""Triton's clients, where the policy lists several models."""

import json
from contextlib import asynccontextmanager
from unittest.mock import patch

import grpc
import pytest
from tritonclient.grpc import service_pb2

from controller.backends.triton.tensors import read_text
from controller.daemon import running_daemon
from controller.policy import load_policy
from controller.service.live_policy import watch_policy
from controller.service.sources import Flags
from controller.worker import AsyncWorker
from tests.support.fake_backend import until
from tests.support.kserve import request, stub_at
from tests.support.sounds import say
from tests.support.stock_whisper import tone_text
from tests.support.whole_daemon import policy_of

pytestmark = pytest.mark.triton
HEADER = "x-shortcue-model"


@asynccontextmanager
async def serving(policy, folder):
    sources = Flags().sources
    running = running_daemon(policy, sources(policy), "127.0.0.1", 0, folder, sources=sources, grpc_port=0)
    with patch.object(AsyncWorker, "start"):
        async with running as daemon, stub_at(daemon.grpc_address) as stub:
            yield daemon, stub


@asynccontextmanager
async def large_and_small(server, folder, small, **keys):
    models = [
        {"name": "large", "triton": server.address, "model": "infer_bls", "overflow": {"to": "small"}},
        {"name": "small", "triton": server.address, "model": small, "aliases": "tiny"},
    ]
    async with serving(policy_of(models=models, order="fcfs", **keys), folder) as (daemon, stub):
        yield daemon.services.models.serving["large"], stub


async def served_by(call):
    response = await call
    assert read_text(response, "TRANSCRIPTS").strip() == tone_text(3)
    assert (await call.initial_metadata())[HEADER] == response.parameters[HEADER].string_param
    return response.model_name, response.parameters[HEADER].string_param


async def test_a_model_answers_to_its_name_here_and_at_its_server(server, engine, tmp_path):
    async with large_and_small(server, tmp_path, "whisper_bls") as (large, stub):
        names = {"large": "large", "infer_bls": "large", "tiny": "small", "whisper_bls": "small"}
        for name, served in names.items():
            assert await served_by(stub.ModelInfer(request(name, say(3)))) == (name, served)
        config = (await stub.ModelConfig(service_pb2.ModelConfigRequest(name="small"))).config
        assert config.name == "whisper_bls"
        assert not (await stub.ModelInfer(request("other", say(3)))).parameters.get(HEADER)
        large.fleet.endpoints[0].eject("It was stopped.", 60)
        with pytest.raises(grpc.RpcError, match="No backend is up") as refused:  # only small is decoupled
            await stub.ModelInfer(request("large", say(3)))
        assert refused.value.trailing_metadata()[HEADER] == "large"


@pytest.mark.parametrize("checked", [True, False])
async def test_queued_calls_leave_a_model_that_goes_down(server, engine, tmp_path, checked):
    async with large_and_small(server, tmp_path, "nameless", grpc={"complete_text": checked}) as (
        large,
        stub,
    ):
        engine.hold()
        first = stub.ModelInfer(request("large", say(3), id="first"))
        await until(engine.begun)
        queued = [stub.ModelInfer(request("large", *[say(3)] * rows)) for rows in (1, 2)]
        await until(lambda: len(large.scheduler.queue) == 2)
        large.fleet.endpoints[0].eject("It was stopped.", 60)
        await until(lambda: not large.scheduler.queue)
        engine.release()
        assert await served_by(queued[0]) == ("large", "small")
        assert (await queued[1]).outputs[0].shape[0] == 2
        await served_by(first)
        with pytest.raises(grpc.RpcError, match="No backend is up"):
            await stub.ModelInfer(request("large", say(3)), metadata=[("x-shortcue-overflow", "false")])


async def test_a_failure_on_a_stream_names_its_model(server, tmp_path):
    async with large_and_small(server, tmp_path, "whisper_bls") as (large, stub):
        large.fleet.endpoints[0].eject("It was stopped.", 60)
        [failure] = [each async for each in stub.ModelStreamInfer(iter([request("infer_bls", say(3))]))]
    assert "No backend is up" in failure.error_message
    assert failure.infer_response.parameters[HEADER].string_param == "large"


@pytest.mark.parametrize(("replacement", "is_alike"), [("nameless", True), ("whisper_bls", False)])
async def test_a_queued_call_goes_to_its_models_replacement_only_if_the_tensors_are_alike(
    server, engine, tmp_path, replacement, is_alike
):
    file = tmp_path / "policy.yaml"

    def write(model):
        models = [{"name": "large", "triton": server.address, "model": model}]
        file.write_text(json.dumps({"version": 1, "order": "fcfs", "in_flight": 1, "models": models}))

    write("infer_bls")
    async with serving(load_policy(str(file)), tmp_path) as (daemon, stub):
        old, watch = daemon.dispatcher, watch_policy(daemon.services.policy, file)
        engine.hold()
        first = stub.ModelInfer(request("large", say(3), id="first"))
        await until(engine.begun)
        queued = stub.ModelInfer(request("large", say(3)))
        await until(lambda: old.scheduler.queue)
        write(replacement)
        watch.ask()
        await watch.poll()
        assert daemon.dispatcher.model == replacement
        _, waiting = old.handles.values()
        assert waiting.flee() is is_alike  # as it would if the old server went down
        engine.release()
        assert [await served_by(call) for call in (first, queued)] == [("large", "large")] * 2
