"""All of one model's real Triton servers are killed under load, with overflow and without."""

import asyncio
import json
import time
from argparse import ArgumentParser, Namespace

from benchmarks.results import Figure, Measurement
from controller.simulation.engines import SlotsModel
from tests.support.fleet import Tally, daemon_before, fleet, load_through

LARGE, SMALL = SlotsModel(2, 0.3, 0.005), SlotsModel(8, 0.15, 0.002)
LARGE_CLIENTS, SMALL_CLIENTS = 16, 2
REST_S = 1.0  # or refused clients would return so fast as to slow the others, which share this process
MAX_WAIT_S = 4


async def kill_large(replicas, span_s: float, *, overflows: bool) -> tuple[Tally, Tally, float]:
    """Each model's requests, and the small one's rate after the kill over its rate before."""
    *large, small = replicas
    models = [
        {"name": "large", "triton": [each.address for each in large]},
        {"name": "small", "triton": small.address},
    ]
    models[0] |= {"overflow": {"to": "small"}} if overflows else {}
    async with (
        daemon_before([], f"max_wait: {MAX_WAIT_S}s\nmodels: {json.dumps(models)}") as daemon,
        load_through(daemon, LARGE_CLIENTS, "large", REST_S) as of_large,
        load_through(daemon, SMALL_CLIENTS, "small") as of_small,
    ):
        await asyncio.sleep(1.5 * span_s)
        killed_s = time.monotonic()
        await asyncio.gather(*(each.kill() for each in large), asyncio.sleep(span_s))
    before, after = (of_small.per_s(at_s, at_s + span_s) for at_s in (killed_s - span_s, killed_s))
    return of_large, of_small, after / before


async def both_ways(span_s: float) -> list[Figure]:
    async with fleet(LARGE, LARGE, SMALL) as replicas:
        large, small, _ = await kill_large(replicas, span_s, overflows=True)
        await asyncio.gather(*(each.start() for each in replicas[:-1]))
        _, apart, ratio = await kill_large(replicas, span_s, overflows=False)
    errors = large.errors + small.errors
    print(*set(errors + apart.errors), sep="\n")
    sent = len(large.completed + small.completed + errors)
    return [
        Figure(f"Lost with overflow, of {sent}", len(errors), target=0),
        Figure("The other model's lost without it", len(apart.errors), target=0),
        Figure("Its rate, after over before", ratio, better="higher", target=0.95),
    ]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=8, help="before the kill, and after it")


def measure(options: Namespace) -> Measurement:
    method = "Both replicas of one model are killed, under clients that never retry."
    return Measurement(method, asyncio.run(both_ways(options.seconds)))
