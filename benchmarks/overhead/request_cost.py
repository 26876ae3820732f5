"""The daemon's CPU time for each request and its highest rate, beside LiteLLM's proxy, by format.

Each stands in front of a server that answers at once. For LiteLLM, install `litellm[proxy]` in an
environment of its own, and name its program with --litellm.
"""

import asyncio
import io
import os
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import av
import psutil
import soxr
import uvloop
import yaml

from benchmarks.overhead.instant import CLIP, KEY, MODEL, Form, bare_server, forms, listening, upload
from benchmarks.results import Figure, Measurement
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.server import run_triton
from tests.support.daemon_process import daemon_process
from tests.support.sounds import encode, wav

CLIENTS = 16
TURNS = 3  # for each set-up and format, so that a slow spell of the machine falls on all alike
WARM_UP_S = 1.0
MOST_OF_LITELLM = 0.5  # of its CPU time, for WAV
MOST_OF_EARLIER = 0.5  # likewise, for Opus


class Cost(NamedTuple):
    requests: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, other, strict=True)))

    @property
    def cpu_ms(self) -> float:
        return 1000 * self.cpu_s / self.requests

    @property
    def rate_per_s(self) -> float:
        return self.requests / self.wall_s


def opus() -> bytes:
    """The encoder's default bit rate gives CELT frames, which are no cheaper to decode at 16 kHz."""
    return encode(soxr.resample(CLIP, 16_000, 48_000), "webm", "libopus", piped=True)


def ffmpeg_alone_ms(repeats: int = 20) -> float:
    """The least that an Opus request can cost: its packets, read and decoded."""
    content, started_s = opus(), time.process_time()
    for _ in range(repeats):
        with av.open(io.BytesIO(content)) as file:
            list(file.decode(audio=0))
    return 1000 * (time.process_time() - started_s) / repeats


def uploads() -> dict[str, Iterator[Form]]:
    cd = soxr.resample(CLIP, 16_000, 44_100)
    return {
        "WAV": forms(wav(CLIP), "clip.wav"),
        "MP3": forms(encode(cd, "mp3", "libmp3lame", 44_100), "clip.mp3"),
        "Opus": forms(opus(), "clip.webm"),
    }


@contextmanager
def litellm(program: Path) -> Iterator[tuple[str, int]]:
    """One worker, with no database, cache or callbacks. It fetches nothing and reports nothing."""
    local = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
        "AUTOROUTER_PRESETS",
    )
    environment = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in local}
    environment |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "LITELLM_MASTER_KEY": KEY}
    with bare_server() as url, TemporaryDirectory() as folder:
        target = {"model": "openai/whisper-1", "api_base": f"{url}/v1", "api_key": "none"}
        config = Path(folder, "config.yaml")
        config.write_text(yaml.dump({"model_list": [{"model_name": "whisper-1", "litellm_params": target}]}))
        command = [
            str(program),
            "--config",
            str(config),
            "--telemetry",
            "False",
            "--host",
            "127.0.0.1",
            "--port",
        ]
        with listening(command, environment) as proxy:
            yield proxy


def cpu_s(pid: int) -> float:
    """User and system time, of every thread and every child."""
    root = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:4]) for process in (root, *root.children(recursive=True)))


async def saturate(url: str, pid: int, supply: Iterator[Form], seconds: float) -> Cost:
    """Each client sends its next request as soon as its last is answered."""

    async def client() -> int:
        answered = 0
        while time.monotonic() < started_s + seconds:
            await upload(session, url, supply)
            answered += 1
        return answered

    async with aiohttp.ClientSession() as session:
        before_s, started_s = cpu_s(pid), time.monotonic()
        requests = sum(await asyncio.gather(*(client() for _ in range(CLIENTS))))
        wall_s = time.monotonic() - started_s
    await asyncio.sleep(0.2)  # what is done after a reply counts too
    return Cost(requests, wall_s, cpu_s(pid) - before_s)


async def take_turns(setups: dict[str, tuple[str, int]], seconds: float) -> dict[tuple[str, str], Cost]:
    supplies = uploads()
    costs = {(kind, name): Cost() for kind in supplies for name in setups}
    for kind, name in costs:
        await saturate(*setups[name], supplies[kind], min(WARM_UP_S, seconds))
    for _ in range(TURNS):
        for kind, name in costs:
            turn = await saturate(*setups[name], supplies[kind], seconds / TURNS)
            costs[kind, name] = costs[kind, name].plus(turn)
    return costs


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--litellm", type=Path, help="its program; without it, only the daemon is measured")
    parser.add_argument("--earlier", type=Path, help="a checkout of commit 6a03d27, to measure beside this")
    parser.add_argument("--seconds", type=float, default=6, help="for each set-up and format")


def measure(options: Namespace) -> Measurement:
    with ExitStack() as stack:
        triton = stack.enter_context(run_triton(prepare_environment(), [MODEL]))
        daemon = stack.enter_context(daemon_process(triton=triton))
        rivals = {"LiteLLM": stack.enter_context(litellm(options.litellm))} if options.litellm else {}
        if options.earlier:
            earlier = stack.enter_context(daemon_process(triton=triton, checkout=options.earlier))
            rivals["Earlier"] = earlier.url, earlier.process.pid
        setups = {"shortcue": (daemon.url, daemon.process.pid), **rivals}
        ffmpeg_ms = [ffmpeg_alone_ms()]
        costs = uvloop.run(take_turns(setups, options.seconds))
        ffmpeg_ms.append(ffmpeg_alone_ms())
    times, rates = [], []
    for kind in dict.fromkeys(kind for kind, _ in costs):
        ours = costs[kind, "shortcue"]
        their_ms = {name: costs[kind, name].cpu_ms for name in rivals}
        their_rates = {name: costs[kind, name].rate_per_s for name in rivals}
        target_ms = MOST_OF_LITELLM * their_ms["LiteLLM"] if options.litellm and kind == "WAV" else None
        if options.earlier and kind == "Opus":
            target_ms = MOST_OF_EARLIER * their_ms["Earlier"]
        times.append(Figure(f"{kind}, CPU each", ours.cpu_ms, "ms", their_ms, target=target_ms))
        rates.append(Figure(f"{kind}, rate", ours.rate_per_s, "/s", their_rates, "higher"))
    times.append(Figure("Opus, FFmpeg alone", statistics.mean(ffmpeg_ms), "ms"))
    method = f"For {options.seconds:g} s, {CLIENTS} clients send as fast as they are answered."
    if options.litellm:
        method += " LiteLLM's proxy forwards each file to a stub, whereas shortcue decodes it."
    return Measurement(method, times + rates)
