"""The highest rate of commands and dictation at which both objectives hold, found by `shortcue bench`."""

import json
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks.results import FIRST_SEED, ROOT, Figure, Measurement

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
    parser.add_argument("--step", type=float, default=15, help="seconds at each rate")


def measure(options: Namespace) -> Measurement:
    ours, direct = highest_rate(options, "adaptive", "on"), highest_rate(options, "direct", "off")
    return Measurement(
        f"Locust sends {options.whisper} commands (P95 within 2 s) and dictation, {options.step:g} s at "
        "each rate.",
        [Figure("Goodput", ours, "/s", {"Triton alone, off": direct}, "higher", LEAST_GAIN * direct)],
    )


def highest_rate(options: Namespace, setup: str, short_windows: str) -> float:
    """The search draws its requests from those of the scenario."""
    durations = yaml.safe_load((ROOT / "scenarios/assistant.yaml").read_text("utf-8"))["durations"]
    scenario = {
        "version": 1,
        "policy": {"objectives": [COMMANDS, DICTATION]},
        "durations": durations,
        "load": [{"requests": 2 * len(durations), "rate": 4}],
    }
    with TemporaryDirectory() as folder:
        Path(folder, "mix.yaml").write_text(yaml.safe_dump(scenario), "utf-8")
        command = [
            sys.executable,
            "-m",
            "controller",
            "bench",
            f"{folder}/mix.yaml",
            f"--out={folder}/report",
        ]
        command += [f"--model={options.whisper}", f"--short-windows={short_windows}", f"--setup={setup}"]
        subprocess.run(
            [*command, "--find-rate", f"--step={options.step}", f"--seed={FIRST_SEED}"], check=True
        )
        (engine,) = json.loads(Path(folder, "report.json").read_bytes())["engines"]
    if not (rate_per_s := engine["searches"][0]["highest_per_s"]):
        raise SystemExit(f"With {setup}, the objectives held at no rate.")
    return rate_per_s
