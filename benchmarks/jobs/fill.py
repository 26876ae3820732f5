"""Commands at half of capacity beside hours of jobs. Triton is real and its engine is a modelled A100.

The engine's use is the work that it did, costed as if every batch were full, over the time that passed.
"""

import asyncio
import time
from argparse import ArgumentParser, Namespace

import aiohttp
import numpy as np

from benchmarks.jobs.commands import CAPACITY_PER_S, ENGINE, POLICY, WITHIN_S, engine_s, send_commands, speech
from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.backends.embedded import embedded_timed
from tests.support.daemon_process import daemon_process
from tests.support.jobs import JobClient
from tests.support.prometheus import samples

RECORDING_S = 600
LOOK_EVERY_S = 1.0


async def run(url: str, recordings: int) -> list[Figure]:
    async with aiohttp.ClientSession(url) as http:
        client, content, is_done = JobClient(http), speech(RECORDING_S), False
        started_at = time.time()
        commands = asyncio.create_task(send_commands(client, CAPACITY_PER_S / 2, lambda: not is_done))
        ids = [await client.submit(content, due="6h", language="en") for _ in range(recordings)]
        forecasts = []  # when it was made, the share of the work that was done, and the expected end
        while not is_done:
            await asyncio.sleep(LOOK_EVERY_S)
            pages = [await client.get(id=ids[first : first + 100]) for first in range(0, len(ids), 100)]
            jobs = [job for page in pages for job in page["data"]]
            if expected := [job["expected_at"] for job in jobs if not job["ended_at"]]:
                forecasts.append((time.time(), np.mean([job["progress"] for job in jobs]), max(expected)))
            is_done = not expected
        answers = await commands
        elapsed_s, ended_at = time.time() - started_at, max(job["ended_at"] for job in jobs)
        tokens = sum(it.tokens for it in answers) + sum([len((await client.text(it)).split()) for it in ids])
        windows = samples((await client.call("GET", "/metrics"))[1])["window_seconds_count",]

    made_at, done, expected_at = np.array([each for each in forecasts if each[1] >= 0.1]).T
    errors_s = np.abs(expected_at - ended_at)
    of_time_left = 100 * errors_s / (ended_at - made_at)
    print(f"The jobs took {ended_at - started_at:.0f} s, in {windows - len(answers):.0f} windows.")
    print(
        "Error by tenths, s:",
        *(
            f"{(expected_at - ended_at)[done >= it / 10][0]:+.0f}"
            for it in range(1, 10)
            if done[-1] >= it / 10
        ),
    )
    on_time = 100 * np.mean([answer.latency_s <= WITHIN_S for answer in answers])
    return [
        Figure("Commands on time", on_time, "%", better="higher", target=95),
        Figure("Engine used", 100 * engine_s(windows, tokens) / elapsed_s, "%", better="higher", target=85),
        Figure("Error of `expected_at` at a tenth, over the time left", of_time_left[0], "%", target=15),
        Figure(
            "Worst from then on, over the whole time",
            100 * errors_s.max() / (ended_at - started_at),
            "%",
            target=15,
        ),
    ]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--hours", type=float, default=10, help="of audio in the jobs")


def measure(options: Namespace) -> Measurement:
    with (
        embedded_timed(ENGINE, seed=FIRST_SEED) as triton,
        daemon_process(policy=POLICY, triton=triton) as daemon,
    ):
        figures = asyncio.run(run(daemon.url, round(options.hours * 3600 / RECORDING_S)))
    return Measurement(
        f"Commands due in {WITHIN_S:g} s take half of the `a100` model, beside {options.hours:g} hours of "
        "jobs. The daemon starts with nothing learned.",
        figures,
    )
