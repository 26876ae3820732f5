"""Four real Triton servers, with modelled engines of unequal speed, behind one daemon that starts cold."""

import asyncio
import time
from argparse import ArgumentParser, Namespace

from benchmarks.results import Figure, Measurement
from controller.simulation.engines import BatchingModel, SlotsModel
from tests.support.fleet import capacity_per_s, daemon_before, fleet, light_load_through

# Slow enough that one core also carries the four servers, the daemon and its clients.
ENGINES = (
    SlotsModel(slots=1, fixed_s=0.6, per_token_s=0.02),
    SlotsModel(slots=2, fixed_s=0.4, per_token_s=0.016),
    SlotsModel(slots=8, fixed_s=0.6, per_token_s=0.02),
    BatchingModel(step_s=0.03, step_per_window_s=0.002, start_s=0.04, max_batch=16),
)
CLIENTS_ALONE = 24  # more than any of them serves at once
CLIENTS = 80


async def alone_and_together(span_s):
    async with fleet(*ENGINES) as replicas:
        alone = await asyncio.gather(*(capacity_per_s(each, CLIENTS_ALONE, span_s) for each in replicas))
        async with daemon_before(replicas) as daemon, light_load_through(daemon, CLIENTS) as tally:
            await asyncio.sleep(span_s / 2)
            began_s, statuses = time.monotonic(), []
            while (ended_s := time.monotonic()) < began_s + span_s:
                statuses.append(await asyncio.to_thread(daemon.status))
                await asyncio.sleep(0.5)
    together, quarter_s = tally.per_s(began_s, ended_s), (ended_s - began_s) / 4
    quarters = [tally.per_s(began_s + n * quarter_s, began_s + (n + 1) * quarter_s) for n in range(4)]
    limits = [entry["in_flight_limit"] for entry in statuses[-1]["replicas"]]
    print(f"alone: {' + '.join(f'{rate:.1f}' for rate in alone)} = {sum(alone):.1f} requests/s")
    print(f"through the daemon: {together:.1f} requests/s, with limits {limits}")
    print(f"in each quarter: {' '.join(f'{rate:.1f}' for rate in quarters)}")
    print(
        f"the queue was empty at {sum(not s['queued_requests'] for s in statuses)} of {len(statuses)} looks"
    )
    return [
        Figure(
            "Share of their summed throughput", 100 * together / sum(alone), "%", better="higher", target=95
        ),
        Figure("Requests lost", len(tally.errors), target=0),
    ]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=30, help="of each measurement")


def measure(options: Namespace) -> Measurement:
    return Measurement(
        f"{CLIENTS} clients keep four replicas busy for {options.seconds:g} s, after the daemon has had "
        f"{options.seconds / 2:g} s to learn them.",
        asyncio.run(alone_and_together(options.seconds)),
    )
