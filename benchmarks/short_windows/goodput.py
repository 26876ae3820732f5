"""The highest rate of commands and dictation at which both objectives hold, under Locust.

A few steps only bracket each rate, so ours is the highest that held and Triton's the lowest that did not.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks.results import FIRST_SEED, ROOT, Figure, Measurement
from controller.backends.embedded import Tuning
from controller.bench.benchmark import step_of
from controller.bench.engine import Engine, EngineChoice
from controller.bench.loads import Load, RateSearch, Step, steady_load
from controller.bench.record import record_of
from controller.bench.run import Setup, choose_setups, run_load
from controller.capacity.calibration_sweep import Speech, sample_files

LEAST_REQUESTS = 20
LEAST_GAIN = 2
COMMANDS = {"name": "commands", "match": {"max_audio": "3s"}, "percentile": 95, "within": "2s"}
DICTATION = {
    "name": "dictation",
    "match": {"min_audio": "3.001s"},
    "percentile": 95,
    "within": "3s",
    "per_audio_second": "0.1s",
}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--whisper", default="openai/whisper-base", metavar="MODEL")
    parser.add_argument("--step", type=float, default=25, help="seconds at each rate")


def measure(options: Namespace) -> Measurement:
    durations = yaml.safe_load((ROOT / "scenarios/assistant.yaml").read_text("utf-8"))["durations"]
    scenario = {
        "version": 1,
        "policy": {"objectives": [COMMANDS, DICTATION]},
        "durations": durations,
        "load": [{"requests": 1000, "rate": 1}],  # each step draws its requests from these
    }
    with TemporaryDirectory() as folder:
        (file := Path(folder, "mix.yaml")).write_text(yaml.safe_dump(scenario), "utf-8")
        mix = Load(str(file), FIRST_SEED)
        with closing(searching(options, mix, "adaptive", "on")) as steps:
            ours = next(it.highest_per_s for it in steps if len(it.steps) >= 4 and it.highest_per_s)
        with closing(searching(options, mix, "direct", "off")) as steps:
            direct = next(it.fails_at_per_s for it in steps if len(it.steps) >= 4 and it.fails_at_per_s)
    return Measurement(
        f"Locust sends {options.whisper} commands (P95 within 2 s) and dictation, for {options.step:g} s or "
        f"{LEAST_REQUESTS} requests at each rate. Triton's is the lowest rate that failed.",
        [Figure("Goodput", ours, "/s", {"Triton alone, off": direct}, "higher", LEAST_GAIN * direct)],
    )


def searching(options: Namespace, mix: Load, setup_name: str, short_windows: str) -> Iterator[RateSearch]:
    """The search after each of its steps. It starts at half of the engine's capacity."""
    (setup,) = choose_setups([setup_name], mix.read().policy)
    search = RateSearch(setup_name, options.step)
    with ExitStack() as stack:
        choice = EngineChoice(None, None, options.whisper, Tuning("cpu", short_windows=short_windows), None)
        engine = Engine(choice, mix, stack)
        capacity = engine.measure_capacity(Speech(sample_files()), mix.read().durations_s)
        while rate_per_s := search.next_rate(capacity.windows_per_s / 2):
            search.add(
                try_rate(mix, setup, engine, rate_per_s, max(options.step, LEAST_REQUESTS / rate_per_s))
            )
            print(f"{setup_name} at {rate_per_s:g} a second: {search.steps[-1].verdict}", flush=True)
            yield search
    raise SystemExit(f"The search found no bound for {setup_name}.")


def try_rate(mix: Load, setup: Setup, engine: Engine, rate_per_s: float, span_s: float) -> Step:
    with TemporaryDirectory() as folder:
        load = steady_load(mix, rate_per_s, span_s, Path(folder))
        run = run_load(load, setup, {"": engine}, lambda _: None)
        record = record_of(run, setup.name, mix.read().settings.objectives, load.warm_up_ends_s())
    if run.cut_short_by or record is None:
        raise SystemExit(f"Locust did not finish: {run.cut_short_by}")
    return step_of(rate_per_s, record)
