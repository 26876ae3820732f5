"""How soon a real daemon refuses input past each limit, under a memory cap; and what quitters leave behind.

Triton is real and its engine is modelled. Linux only.
"""

import asyncio
import json
import re
import sys
import time
from pathlib import Path

import psutil

from benchmarks.verdicts import Verdict, at_most, report
from controller.backends.embedded.models import embedded_timed
from controller.simulation.engines import SlotsModel
from tests.support.daemon_process import DaemonProcess, daemon_process
from tests.support.past_limits import MEMORY_CAP_BYTES, MIB, capped_daemon, try_each
from tests.support.quitters import SECTIONS, quit_at_random, spool_files

SEEDS = (1000, 1001, 1002)
QUICKLY_S = 1.0


async def refusals(daemon: DaemonProcess) -> list[Verdict]:
    before_bytes = psutil.Process(daemon.process.pid).memory_info().rss
    verdicts = []
    async for limit, due, answer, late_s in try_each(daemon):
        shown = tuple(answer) if isinstance(answer, tuple) else answer
        met = answer == due and late_s <= QUICKLY_S
        verdicts.append(
            Verdict(limit, f"{shown} in {1000 * late_s:.0f} ms", f"{due} in {QUICKLY_S:g} s", met)
        )
    grown_mib = (peak_bytes(daemon.process.pid) - before_bytes) / MIB
    return [
        *verdicts,
        at_most("peak memory over that at the start, MiB", grown_mib, MEMORY_CAP_BYTES / MIB, ".0f"),
    ]


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def client_descriptors(process: psutil.Process) -> int:
    """Without the one for each decoding process, which starts when it is first needed."""
    return process.num_fds() - sum(
        "controller.audio.process_main" in it.cmdline() for it in process.children()
    )


def leftovers(daemon: DaemonProcess) -> list[Verdict]:
    port, process = int(daemon.url.rpartition(":")[2]), psutil.Process(daemon.process.pid)
    verdicts = []
    for seed in SEEDS:
        descriptors = client_descriptors(process)
        answers = asyncio.run(quit_at_random(port, 1000, seed, spread_s=3))
        time.sleep(1)
        grown = client_descriptors(process) - descriptors
        status = daemon.status()
        print(f"seed {seed}: {process.memory_info().rss / MIB:.0f} MiB resident; {dict(answers)}")
        verdicts += [
            at_most(f"{seed}: slots and places", status["in_flight"] + status["open_requests"], 0, "d"),
            at_most(f"{seed}: spool files", spool_files(process.pid), 0, "d"),
            at_most(f"{seed}: more descriptors", grown, 0, "d"),
        ]
    return verdicts


def main() -> int:
    with capped_daemon() as daemon:
        missed = report("Input past each limit, timed beyond any wait", asyncio.run(refusals(daemon)))
    policy = "\n".join(f"{name}: {json.dumps(keys)}" for name, keys in SECTIONS.items())
    with (
        embedded_timed(SlotsModel(2, 0.03, 0.002)) as triton,
        daemon_process(policy=policy, triton=triton) as daemon,
    ):
        return missed | report("A second after 1,000 clients quit", leftovers(daemon))


if __name__ == "__main__":
    sys.exit(main())
