"""Runs `shortcue simulate`, for the benchmarks that work on virtual time."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.results import FIRST_SEED


def simulate(scenario: str, orders: str, seeds: int, *flags: str) -> dict[str, dict[str, float]]:
    """The median summary under each of `orders`, and under `direct`, which has no daemon."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [sys.executable, "-m", "controller", "simulate", scenario, f"--orders={orders}", *flags]
        subprocess.run([*command, f"--seed={FIRST_SEED}", f"--seeds={seeds}", f"--json={path}"], check=True)
        return {name: each["median"] for name, each in json.loads(path.read_bytes())["setups"].items()}
