"""Voice commands and recordings for the modelled A100, made from the shipped samples."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.results import FIRST_SEED, ROOT
from controller.audio.samples import RATE_HZ
from controller.capacity.scenario import load_engine
from controller.core.cost.kappa import DEFAULT_KAPPA
from tests.support.jobs import JobClient
from tests.support.served import TRANSCRIPTIONS
from tests.support.sounds import wav
from tests.support.triton import read_speech

ENGINE = load_engine("a100")
WITHIN_S = 0.8
POLICY = f"objectives: [{{name: commands, match: {{max_audio: 5s}}, percentile: 95, within: {WITHIN_S}s}}]"
COMMAND_S = 2


class Answer(NamedTuple):
    latency_s: float  # from its scheduled moment; infinite for a refusal
    tokens: int


def speech(seconds: float) -> bytes:
    return wav(np.resize(read_speech(ROOT / "samples/passage.ogg"), round(seconds * RATE_HZ)))


def engine_s(windows: float, tokens: float) -> float:
    """The time that they take of a full engine. No batching makes it less."""
    return ENGINE.start_s * windows + ENGINE.step_per_window_s * (tokens + windows)


CAPACITY_PER_S = 1 / engine_s(1, COMMAND_S * DEFAULT_KAPPA)


async def send_commands(client: JobClient, per_s: float, goes_on: Callable[[], bool]) -> list[Answer]:
    """Poisson arrivals, the same in every run."""
    content, rng = speech(COMMAND_S), random.Random(FIRST_SEED)

    async def one(at_s: float) -> Answer:
        status, body = await client.post(content, route=TRANSCRIPTIONS, language="en")
        return (
            Answer(time.monotonic() - at_s, len(body["text"].split())) if status == 200 else Answer(np.inf, 0)
        )

    sent, at_s = [], time.monotonic()
    while goes_on():
        at_s += rng.expovariate(per_s)
        await asyncio.sleep(at_s - time.monotonic())
        sent.append(asyncio.create_task(one(at_s)))
    return await asyncio.gather(*sent)
