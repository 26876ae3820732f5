"""A 10 s WAV through `shortcue serve`, beside one bare aiohttp upload and one bare gRPC call.

Triton is real, and its model answers at once. The three take turns, one call at a time, in a shuffled order.
"""

import argparse
import asyncio
import random
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp
import grpc
import numpy as np
import uvloop
from tritonclient.grpc import service_pb2_grpc

from benchmarks.instant import CLIP, MODEL, bare_server, form, upload
from benchmarks.verdicts import at_most, report
from controller.backends.backend import WindowQuery
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.server import run_triton
from controller.experiments.tables import print_table
from tests.support.daemon_process import daemon_process
from tests.support.sounds import wav
from tests.support.triton import connected

WARM_UP_ROUNDS = 200


async def take_turns(calls: dict[str, Callable[[], Awaitable]], rounds: int) -> dict[str, list[float]]:
    times_ms = {name: [] for name in calls}
    order = random.Random(1000)
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name in order.sample(list(calls), len(calls)):
            started_s = time.perf_counter()
            await calls[name]()
            times_ms[name].append(1000 * (time.perf_counter() - started_s))
            await asyncio.sleep(0.002)  # so that none pays for what another does after its reply
    return {name: times[WARM_UP_ROUNDS:] for name, times in times_ms.items()}


async def measure(triton: str, bare_url: str, daemon_url: str, rounds: int) -> dict[str, list[float]]:
    async with connected(triton, MODEL.name) as backend:
        request = backend.layout.window_request(WindowQuery(CLIP, language="en"), 448)
    body = form(wav(CLIP), "clip.wav")
    async with aiohttp.ClientSession() as session, grpc.aio.insecure_channel(triton) as channel:
        calls = {
            "bare upload": partial(upload, session, bare_url, body),
            "bare gRPC call": partial(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer, request),
            "shortcue": partial(upload, session, daemon_url, body),
        }
        return await take_turns(calls, rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    rounds = parser.parse_args().rounds
    with (
        run_triton(prepare_environment(), [MODEL]) as triton,
        bare_server() as bare_url,
        daemon_process(triton=triton) as daemon,
    ):
        times_ms = uvloop.run(measure(triton.address, bare_url, daemon.url, rounds))
    rows = [
        (name, *(f"{ms:.2f}" for ms in np.percentile(times, (50, 90, 99))))
        for name, times in times_ms.items()
    ]
    print_table(f"{rounds} calls each", ("", "P50 ms", "P90 ms", "P99 ms"), rows)
    upload_ms, call_ms, daemon_ms = map(np.median, times_ms.values())
    return report(
        "Overhead", [at_most("P50 over the sum of the bare", daemon_ms / (upload_ms + call_ms), 2, ".2f")]
    )


if __name__ == "__main__":
    sys.exit(main())
