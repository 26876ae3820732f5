"""Whisper base and tiny in one `shortcue serve`, and a burst that is beyond base.

Each burst is sent twice to the same daemon, once with the header that forbids overflow.
"""

import asyncio
import json
import random
import time
from argparse import ArgumentParser, Namespace
from itertools import accumulate
from typing import NamedTuple

import openai

from benchmarks.results import FIRST_SEED, Figure, Measurement
from benchmarks.transcripts import speech
from tests.support.daemon_process import daemon_process
from tests.support.sounds import wav

SMALL = "openai/whisper-tiny"
WITHIN_S = 5
LOAD = 1.8  # of the large model's capacity
WARM_UP_CLIPS = 12
LONGEST_S = 12


class Reply(NamedTuple):
    reference: str
    text: str
    model: str | None
    latency_s: float


async def send(
    sdk: openai.AsyncOpenAI, clip: speech.Clip, model: str, after_s: float = 0, *, overflows: bool = False
) -> Reply:
    content, headers = wav(clip.samples()), {"X-Shortcue-Overflow": str(overflows)}
    await asyncio.sleep(after_s)
    started_s, create = time.monotonic(), sdk.audio.transcriptions.with_raw_response.create
    try:
        raw = await create(file=content, model=model, language="en", extra_headers=headers)
    except openai.APIError:
        return Reply(clip.text, "", None, float("inf"))
    return Reply(clip.text, raw.parse().text, raw.headers["x-shortcue-model"], time.monotonic() - started_s)


async def capacity_per_s(sdk: openai.AsyncOpenAI, clips: list[speech.Clip], model: str) -> float:
    await send(sdk, clips[0], model)  # wakes it
    started_s = time.monotonic()
    replies = await asyncio.gather(*(send(sdk, clip, model) for clip in clips))
    if {each.model for each in replies} != {model}:
        raise SystemExit(f"Not every request for {model} was served by it: {replies}")
    return len(clips) / (time.monotonic() - started_s)


async def bursts(url: str, clips: list[speech.Clip], options: Namespace) -> dict[bool, list[Reply]]:
    replies: dict[bool, list[Reply]] = {True: [], False: []}
    async with speech.client(url) as sdk:
        sample = random.Random(0).sample(clips, WARM_UP_CLIPS)
        rates = await asyncio.gather(*(capacity_per_s(sdk, sample, name) for name in ("large", "small")))
        print(f"Clips a second: {rates[0]:.2f} on the large model, {rates[1]:.2f} on the small")
        rate_per_s = LOAD * rates[0]
        for seed in range(FIRST_SEED, FIRST_SEED + options.bursts):
            rng = random.Random(seed)
            chosen = rng.choices(clips, k=round(rate_per_s * options.seconds))
            times_s = list(accumulate(rng.expovariate(rate_per_s) for _ in chosen))
            for overflows in (False, True):
                sent = (
                    send(sdk, it, "large", at_s, overflows=overflows)
                    for it, at_s in zip(chosen, times_s, strict=True)
                )
                replies[overflows] += await asyncio.gather(*sent)
    return replies


def add_options(parser: ArgumentParser) -> None:
    speech.add_options(parser, "openai/whisper-base")
    parser.add_argument("--threads", type=int, default=1, help="of each model")
    parser.add_argument("--bursts", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=25, help="of each burst")


def measure(options: Namespace) -> Measurement:
    clips = [clip for clip in speech.short_english(options.data) if clip.duration_s <= LONGEST_S]
    models = [
        {"name": "large", "embedded": options.whisper, "overflow": {"to": "small"}},
        {"name": "small", "embedded": SMALL},
    ]
    policy = f"objectives: [{{within: {WITHIN_S}s}}]\nmodels: {json.dumps(models)}"
    with daemon_process("--instances=1", f"--threads={options.threads}", policy=policy) as daemon:
        replies = asyncio.run(bursts(daemon.url, clips, options))

    def figure(name, of, unit, better="lower") -> Figure:
        return Figure(name, of(replies[True]), unit, {"No overflow": of(replies[False])}, better)

    def on_time(some: list[Reply]) -> int:
        return sum(each.latency_s <= WITHIN_S for each in some)

    def word_errors(some: list[Reply]) -> float:
        return speech.word_error_percent([it.reference for it in some], [it.text for it in some])

    count, span_s = len(replies[True]), options.bursts * options.seconds
    moved = sum(each.model == "small" for each in replies[True])
    return Measurement(
        f"{count} clips, due in {WITHIN_S} s, reach {options.whisper} at {LOAD} times its capacity. "
        f"{moved} overflow to {SMALL}.",
        [
            figure("Goodput", lambda some: on_time(some) / span_s, "/s", "higher"),
            figure("On time", lambda some: 100 * on_time(some) / count, "%", "higher"),
            figure("Word errors", word_errors, "%"),
        ],
    )
