"""The gRPC API on a loopback port, and the calls that an existing Triton client makes."""

import asyncio
import json
import queue
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
import numpy as np
import tritonclient.grpc as triton_client
from tritonclient.grpc import service_pb2, service_pb2_grpc

from controller.api.connections import Listening
from controller.api.kserve.server import start_server
from controller.backends.triton.backend import TritonBackend
from controller.backends.triton.tensors import pack
from controller.core.orders import OrderName
from controller.core.settings import Settings
from controller.policy import Policy
from controller.service.dispatcher import Dispatcher
from controller.service.live_policy import LivePolicy
from controller.service.models import Models
from controller.service.services import Services
from controller.telemetry.log import log_requests
from tests.support.frontend import collect_ended
from tests.support.triton import ENGLISH_PREFIX


@dataclass
class Proxy:
    address: str
    dispatcher: Dispatcher
    ended: list
    stub: object  # of the proxy, for asyncio
    services: Services

    @property
    def outcomes(self):
        return [request.outcome for request in self.ended]

    @property
    def in_flight(self):
        return sum(len(replica.running) for replica in self.dispatcher.scheduler.replicas)

    @property
    def queued(self):
        return len(self.dispatcher.scheduler.queue.waiting_since_s)


@asynccontextmanager
async def proxy_to(
    server, model, *, settings=None, max_tokens=None, after=(), access=None, api=None, **policy
):
    """`after` has the addresses of replicas that come before `server`."""
    defaults = {"pinned_order": OrderName.SJF, "in_flight": 1}
    backends = [TritonBackend(each, model, max_tokens=max_tokens) for each in (*after, server.address)]
    dispatcher, ended = Dispatcher(Settings(**defaults | (settings or {})), backends), []
    collect_ended(dispatcher, ended)
    log_requests(dispatcher.events)
    whole = Policy(version=1, grpc=policy, access=access, api=api)
    services = Services(LivePolicy(whole), Models(whole, [dispatcher]))
    listening = Listening(grpc_port=0)
    await dispatcher.start()
    proxy = await start_server(services, listening)
    try:
        address = listening.address(listening.grpc_port)
        async with stub_at(address) as stub:
            yield Proxy(address, dispatcher, ended, stub, services)
    finally:
        await dispatcher.close()
        await proxy.stop(0)


@asynccontextmanager
async def stub_at(address):
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def arrays(*clips, prefix=ENGLISH_PREFIX, padded_to=0, options=None):
    wav = np.zeros((len(clips), max(padded_to, *map(len, clips))), np.float32)
    for row, clip in zip(wav, clips, strict=True):
        row[: len(clip)] = clip
    return (
        ("WAV", "FP32", wav),
        ("WAV_LENS", "INT32", np.array([[len(clip)] for clip in clips], np.int32)),
        ("TEXT_PREFIX", "BYTES", np.array([[prefix.encode()]] * len(clips), object)),
        *(
            [("OPTIONS", "BYTES", np.array([[json.dumps(options).encode()]] * len(clips), object))]
            if options
            else []
        ),
    )


def inputs(*clips, **options):
    return [
        triton_client.InferInput(name, list(array.shape), kind).set_data_from_numpy(array)
        for name, kind, array in arrays(*clips, **options)
    ]


def request(model, *clips, id="", outputs=(), typed=False, wants_marker=False, **options):
    """As clients in other languages build it. `typed` uses `contents` instead of raw bytes."""
    message = service_pb2.ModelInferRequest(model_name=model, id=id)
    for name, kind, array in arrays(*clips, **options):
        tensor = message.inputs.add(name=name, datatype=kind, shape=array.shape)
        if typed:
            field = {"FP32": "fp32_contents", "INT32": "int_contents", "BYTES": "bytes_contents"}[kind]
            getattr(tensor.contents, field).extend(array.ravel().tolist())
        else:
            message.raw_input_contents.append(pack(*array.ravel()) if kind == "BYTES" else array.tobytes())
    for name in outputs:
        message.outputs.add(name=name)
    if wants_marker:
        message.parameters["triton_enable_empty_final_response"].bool_param = True
    return message


async def with_client(address, use):
    """Run `use(client)` with NVIDIA's blocking client, off the loop that serves it."""

    def run():
        with triton_client.InferenceServerClient(address) as client:
            return use(client)

    return await asyncio.to_thread(run)


def stream_texts(client, model, clip):
    """Every response's text, as NVIDIA's streaming client collects them."""
    results, texts = queue.Queue(), []
    client.start_stream(lambda result, error: results.put(error or result))
    client.async_stream_infer(model, inputs(clip), request_id="a", enable_empty_final_response=True)
    while True:
        result = results.get(timeout=20)
        if isinstance(result, Exception):
            raise result
        if (transcripts := result.as_numpy("TRANSCRIPTS")) is not None:
            texts.append(transcripts[0].decode())
        if result.get_response().parameters["triton_final_response"].bool_param:
            client.stop_stream()
            return texts
