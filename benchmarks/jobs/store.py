"""A daemon with a large store against one with a small store, by turns. The engine is a modelled A100.

Half of the jobs have completed and half are open, so both daemons run jobs throughout. They are due in a
month, or the large backlog would be at risk, and press. They are copies of two real jobs, made in SQLite,
since submitting them would take hours.
"""

import asyncio
import os
import shutil
import sqlite3
import time
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import psutil

from benchmarks.jobs.commands import CAPACITY_PER_S, ENGINE, POLICY, send_commands, speech
from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.backends.embedded import embedded_timed
from controller.jobs.job import new_id
from tests.support.daemon_process import daemon_process
from tests.support.jobs import JobClient

SMALL_JOBS = 1000
RECORDING_S = 300
LINKS_TO_A_FILE = 10_000
LISTINGS = 30
TARGETS = {"Start-up": 2, "Listing": 2, "Memory": 2, "Commands' median latency": 1.1}


async def submit_two(daemon) -> tuple[str, str]:
    async with aiohttp.ClientSession(daemon.url) as http:
        client = JobClient(http)
        await client.until(completed := await client.submit(speech(60), language="en"))
        waiting = await client.submit(speech(RECORDING_S), language="en", due="30d")
        daemon.process.kill()
    return completed, waiting


def fill(state: Path, triton, jobs: int) -> None:
    with daemon_process(policy=POLICY, triton=triton, state=state) as daemon:
        completed, waiting = asyncio.run(submit_two(daemon))
    folder = state / "shortcue/jobs"
    audio = folder / "audio" / waiting
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as db, db:
        db.row_factory = sqlite3.Row
        done, row = (
            dict(db.execute("SELECT * FROM jobs WHERE id = ?", [it]).fetchone())
            for it in (completed, waiting)
        )
        row["status"] = "queued"
        insert = f"INSERT INTO jobs ({', '.join(row)}) VALUES (:{', :'.join(row)})"
        for number in range(jobs // 2 - 1):
            db.execute(
                insert, row | {"id": (job_id := new_id()), "rank": row["rank"].replace(waiting, job_id)}
            )
            if number % LINKS_TO_A_FILE:
                os.link(audio, audio.with_name(job_id))
            else:
                audio = shutil.copy(audio, audio.with_name(job_id))
            db.execute(insert, done | {"id": (job_id := new_id())})
            db.execute("UPDATE jobs SET ended_at = ended_at WHERE id = ?", [job_id])  # which keeps the counts
            db.execute(
                "INSERT INTO transcripts SELECT ?, lines FROM transcripts WHERE job = ?", [job_id, completed]
            )


async def use(url: str, span_s: float) -> tuple[float, float]:
    """The time to list a page of all, of completed and of queued jobs, and the commands' median latency."""
    async with aiohttp.ClientSession(url) as http:
        client, until_s, listings_s = JobClient(http), time.monotonic() + span_s, []
        answers = await send_commands(client, CAPACITY_PER_S / 4, lambda: time.monotonic() < until_s)
        for _ in range(LISTINGS):
            started_s = time.monotonic()
            for query in ({}, {"status": "completed"}, {"status": "queued"}):
                assert len((await client.get(limit=100, **query))["data"]) == 100
            listings_s.append(time.monotonic() - started_s)
    return median(listings_s), median(answer.latency_s for answer in answers)


def one_round(state: Path, triton, span_s: float) -> list[float]:
    started_s = time.monotonic()
    with daemon_process("--drain", "0", policy=POLICY, triton=triton, state=state) as daemon:
        start_up_s = time.monotonic() - started_s
        listing_s, latency_s = asyncio.run(use(daemon.url, span_s))
        return [start_up_s, listing_s, psutil.Process(daemon.process.pid).memory_info().rss, latency_s]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=100_000, help="in the large store")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=25, help="of commands in each round")


def measure(options: Namespace) -> Measurement:
    with embedded_timed(ENGINE, seed=FIRST_SEED) as triton, TemporaryDirectory() as name:
        states = {Path(name, "small"): SMALL_JOBS, Path(name, "large"): options.jobs}
        for state, jobs in states.items():
            fill(state, triton, jobs)
        rounds = [
            [one_round(state, triton, options.seconds) for state in states] for _ in range(options.rounds)
        ]
    print(*rounds, sep="\n")
    return Measurement(
        f"Each figure is that with {options.jobs:,} stored jobs over that with {SMALL_JOBS:,}, half of them "
        f"open, as the median of {options.rounds} rounds.",
        [
            Figure(name, median(large[place] / small[place] for small, large in rounds), target=target)
            for place, (name, target) in enumerate(TARGETS.items())
        ],
    )
