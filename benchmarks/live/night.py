"""Voice commands beside recordings that are due in hours, through Locust and real Triton."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import yaml

from benchmarks.results import FIRST_SEED, Figure, Measurement
from controller.backends.embedded import embedded_timed
from controller.bench.load.rows import summarise_rows
from controller.bench.processes import daemon_process
from controller.capacity.scenario import load_scenario
from tests.support.locust_run import run_locust

OBJECTIVES = [
    {"name": "commands", "match": {"class": "command"}, "percentile": 95, "within": "800ms"},
    {"name": "nightly", "match": {"class": "batch"}, "percentile": 99, "within": "6h"},
]
COMMAND_LENGTHS = [f"{tenths / 10}s" for tenths in range(10, 31)]
ENGINE_S_A_CALL = 2  # about what `a100` needs, so commands come for as long as the recordings run
MOST_SLOWDOWN = 1.2


class Outcome(NamedTuple):
    commands: int
    on_time_percent: float
    refused: float  # or failed
    recordings_s: float  # until the last one ended


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--calls", type=int, default=40, help="how many recordings")
    parser.add_argument("--seed", type=int, default=FIRST_SEED)


def write_scenario(path: Path, calls: int) -> None:
    commands = {"for": f"{ENGINE_S_A_CALL * calls}s", "rate": 2, "durations": COMMAND_LENGTHS}
    document = {
        "version": 1,
        "engine": "a100",
        "policy": {"classes": ["default", "command", "batch"], "objectives": OBJECTIVES},
        "load": [commands | {"class": "command"}],
        "besides": [{"audio": "10min", "count": calls, "at": "0s", "class": "batch"}],
    }
    path.write_text(yaml.safe_dump(document), "utf-8")


def play(path: Path, seed: int, *, direct: bool) -> Outcome:
    scenario = load_scenario(str(path))
    with ExitStack() as stack:
        triton = stack.enter_context(embedded_timed(scenario.engine, seed=seed))
        host = f"grpc://{triton.address}"
        if not direct:
            host = stack.enter_context(daemon_process(scenario.policy, triton.address, triton.model)).url
        rows = run_locust(host, path, path.with_suffix(".csv"), seed=seed)
    summary = summarise_rows(rows, scenario.settings.objectives)
    commands, _ = summary.objectives
    recordings_s = max(row.ended_s for row in rows if row.request_class == "batch")
    return Outcome(commands.requests, 100 * (commands.on_time or 0), summary.refused, recordings_s)


def measure(options: Namespace) -> Measurement:
    with TemporaryDirectory() as folder:
        write_scenario(path := Path(folder, "night.yaml"), options.calls)
        # In turn, since sending hours of audio at once would starve the other of CPU.
        ours, theirs = (play(path, options.seed, direct=direct) for direct in (False, True))
    on_time, most_s = {"No daemon": theirs.on_time_percent}, MOST_SLOWDOWN * theirs.recordings_s
    return Measurement(
        f"Locust sends `a100` the load of `night`: {options.calls} recordings and {ours.commands} commands.",
        [
            Figure("Commands on time", ours.on_time_percent, "%", on_time, "higher", target=97),
            Figure("Refused or failed", ours.refused, "", {"No daemon": theirs.refused}, target=0),
            Figure(
                "Recordings done", ours.recordings_s, "s", {"No daemon": theirs.recordings_s}, target=most_s
            ),
        ],
    )
