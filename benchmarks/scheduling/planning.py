"""The CPU time of `shortcue plan`, start-up included, beside that of release cb09dd7."""

import random
import resource
import shlex
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.capacity.scenario import DURATIONS_S

RATE_PER_S = 25  # 1.4 times the capacity of `a100`
MOST_SHARE = 0.1  # of the release's time


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=600, help="how many")
    parser.add_argument("--runs", type=int, default=3, help="of which the fastest counts")
    parser.add_argument("--release", metavar="COMMAND", help="runs the `shortcue` of cb09dd7")


def cpu_s(shortcue: list[str], trace: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*shortcue, "plan", str(trace), "--engine", "a100"], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(options: Namespace) -> Measurement:
    rng = random.Random(FIRST_SEED)
    times_s = accumulate(rng.expovariate(RATE_PER_S) for _ in range(options.requests))
    rows = "".join(f"{at_s:.3f},{rng.choice(DURATIONS_S):.2f}\n" for at_s in times_s)
    commands = [[sys.executable, "-m", "controller"]]
    commands += [shlex.split(options.release)] if options.release else []
    with TemporaryDirectory() as folder:
        (trace := Path(folder, "trace.csv")).write_text(f"offset,audio_s\n{rows}", "utf-8")
        rounds = [[cpu_s(each, trace) for each in commands] for _ in range(options.runs)]
    ours_s, *theirs_s = map(min, zip(*rounds, strict=True))
    released, target_s = ({"cb09dd7": theirs_s[0]}, MOST_SHARE * theirs_s[0]) if theirs_s else ({}, None)
    return Measurement(
        f"`plan` sizes `a100` for a burst of {options.requests} requests.",
        [Figure("CPU", ours_s, "s", released, target=target_s)],
    )
