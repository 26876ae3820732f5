"""Every request ends exactly once, whole and from one model or with an error, in bounded time.

The real dispatchers run on virtual time, through seeded faults, hang-ups and reloads.
"""

import logging
import traceback
from argparse import ArgumentParser, Namespace
from collections import Counter

from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.capacity.simulate import spread
from tests.support.chaos import run_episode

EPISODE_REQUESTS = 10_000


def episode(seed: int, requests: int) -> Counter[str]:
    logging.disable(logging.WARNING)
    try:
        return run_episode(seed, requests, several=True)
    except Exception:
        traceback.print_exc()
        return Counter(broken=1)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=1_000_000)


def measure(options: Namespace) -> Measurement:
    each = min(options.requests, EPISODE_REQUESTS)
    episodes = [(FIRST_SEED + number, each) for number in range(options.requests // each)]
    tally = Counter[str]()
    for done, counted in enumerate(spread(episode, episodes), 1):
        tally += counted
        print(f"{done * each:,} requests, {tally['broken']} broken episodes", flush=True)
    print(*(f"{what}: {count:,}" for what, count in sorted(tally.items())), sep="\n")
    return Measurement(
        f"{len(episodes) * each:,} requests meet faults, hang-ups and {tally['models']:,} reloads of up to "
        f"three models, and {tally['overflowed']:,} overflow. Each must end once, whole or with an error.",
        [Figure(f"Broken episodes, of {len(episodes)}", tally["broken"], target=0)],
    )
