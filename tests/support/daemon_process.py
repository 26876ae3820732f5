"""`shortcue serve` as a real process, on a free loopback port."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

SAMPLE = Path(__file__).parents[2] / "samples/hello.wav"


@dataclass
class DaemonProcess:
    process: subprocess.Popen
    url: str
    folder: Path

    @property
    def log(self):
        return (self.folder / "log").read_text(encoding="utf-8")

    def status(self):
        with urllib.request.urlopen(f"{self.url}/status", timeout=30) as response:
            return json.load(response)


@contextmanager
def daemon_process(*arguments, policy="", triton=None, state=None, checkout=None):
    """`policy` is YAML without its version. Learned state is thrown away unless `state` is a folder.

    `checkout` is a folder with another commit's code, to run in place of this one's.
    """
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "policy.yaml").write_text(f"version: 1\n{policy}\n", encoding="utf-8")
        command = [
            sys.executable,
            "-m",
            "controller",
            "serve",
            "--port",
            "0",
            "--policy",
            folder / "policy.yaml",
        ]
        command += ["--triton", triton.address, "--model", triton.model] if triton else []
        environment = os.environ | {"XDG_STATE_HOME": str(state or folder)}
        environment |= {"PYTHONPATH": str(checkout.resolve())} if checkout else {}
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [*command, *arguments], stdout=log, stderr=log, env=environment, cwd=checkout
            )
        daemon = DaemonProcess(process, "", folder)
        try:
            deadline_s = time.monotonic() + 280
            while not (listening := re.search(r"listening on (\S+)\n", daemon.log)):
                assert process.poll() is None and time.monotonic() < deadline_s, daemon.log
                time.sleep(0.05)
            daemon.url = listening[1]
            yield daemon
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()
