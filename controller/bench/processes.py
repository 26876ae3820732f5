"""The child processes of a benchmark: the daemon and Locust. Each lasts as long as a `with` block."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from controller.bench.load.options import TENANT_HEADER
from controller.folders import shipped
from controller.policy import Policy

_FETCH_TIMEOUT_S = 5.0
_MAX_FETCHED_BYTES = 16 * 2**20
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_STOP_TIMEOUT_S = 10.0
_QUOTED_LINES = 12
_OUR_ERROR = "/ERROR/shortcue: "
_START_TIMEOUT_S = 120.0
_POLL_S = 0.05
# A benchmark's load has no keys, and must not end up in a production trace.
# Nor may it reach the servers that a policy names.
_LEFT_OUT: dict[str, Any] = dict.fromkeys(("access", "jobs", "trace"), True) | {
    "models": {"__all__": {"triton", "openai", "key_variable", "embedded", "model"}}
}

# Becomes the command, which is sent SIGTERM when its parent goes, even if the parent is killed.
# `preexec_fn` could do the same, but is not safe in a parent that has gRPC's threads.
_WITH_PARENT_DEATH_SIGNAL = """
import ctypes, os, signal, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG
os.execvp(sys.argv[1], sys.argv[1:])
"""


class BenchError(Exception):
    """Something that a benchmark needs would not start, or stopped. The message gives the cause."""


@dataclass(frozen=True, slots=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log_path: Path  # all that it prints

    def log(self) -> str:
        return self.log_path.read_text("utf-8", errors="replace")

    def failure(self, what: str) -> BenchError:
        last_lines = self.log().strip().splitlines()[-_QUOTED_LINES:]
        return BenchError("\n".join([f"{self.name} {what}.", *last_lines]))


@contextmanager
def running(
    name: str, command: Sequence[str | Path], log_path: Path, variables: Mapping[str, str] | None = None
) -> Iterator[Child]:
    """It gets a session of its own, out of a terminal's Ctrl-C, so that things stop in the right order."""
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITH_PARENT_DEATH_SIGNAL, *command],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield Child(name, process, log_path)
    finally:
        if process.poll() is None:
            process.terminate()
            try:
                process.wait(_STOP_TIMEOUT_S)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def locust_command(host: str, scenario: str | Path, rows: Path, **flags: object) -> list[str]:
    """`api_key="k"` is `--api-key=k`. True is a bare flag; None and False are left out."""
    command = [sys.executable, "-m", "locust", "-f", str(shipped("locustfiles") / "scenario.py")]
    command += ["--headless", "--only-summary", "--exit-code-on-error=0"]
    for name, value in {"host": host, "scenario": scenario, "rows": rows, **flags}.items():
        if value is not None and value is not False:
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return command


def why_failed(log: str) -> str:
    lines = log.splitlines()
    causes = [line.partition(_OUR_ERROR)[2] for line in lines if _OUR_ERROR in line]
    return "\n".join(causes or ["Locust failed:", *lines[-_QUOTED_LINES:]])


def policy_document(policy: Policy) -> dict[str, Any]:
    """What a policy file would hold."""
    return policy.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=_LEFT_OUT)


def access_document(policy: Policy, classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Lets each tenant ask for its `classes` with no key. As in a simulation, only its weight is kept."""
    weights = policy.access.weights()
    tenants = [
        {"name": name, "weight": weights.get(name, 1), "classes": its} for name, its in classes.items()
    ]
    return {"tenant_header": TENANT_HEADER, "tenants": tenants}


@dataclass(frozen=True, slots=True)
class DaemonProcess:
    url: str
    child: Child

    def status(self, model: str = "") -> dict[str, Any]:
        """Raise OSError if it does not answer."""
        return dict(json.loads(fetch(f"{self.url}/status" + f"?model={quote(model)}" * bool(model))))


@contextmanager
def daemon_process(
    policy: Policy,
    triton: str,
    model: str,
    classes: Mapping[str, Sequence[str]] | None = None,
    servers: Mapping[str, tuple[str, str]] | None = None,
) -> Iterator[DaemonProcess]:
    """`shortcue serve` on a free loopback port, once it is ready. It starts with nothing learned.

    `classes` are those that its load will ask for, by tenant. `servers` has the `triton` and `model` of
    those of the policy's models that differ.
    """
    document: dict[str, Any] = policy_document(policy)
    document |= {"access": access_document(policy, classes)} if classes else {}
    for listed in document.get("models", []):
        listed["triton"], listed["model"] = (servers or {}).get(listed["name"], (triton, model))
    with tempfile.TemporaryDirectory(prefix="shortcue-bench-") as name:
        policy_path = Path(name, "policy.yaml")
        policy_path.write_text(json.dumps(document, ensure_ascii=False), "utf-8")
        command = [sys.executable, "-P", "-m", "controller", "serve", "--port", "0", "--drain", "0"]
        command += ["--policy", str(policy_path)]
        command += [] if policy.models else ["--triton", triton, "--model", model]
        variables = os.environ | {"XDG_STATE_HOME": name}
        with running("The daemon", command, Path(name, "log"), variables) as child:
            yield _once_ready(child)


def _once_ready(child: Child) -> DaemonProcess:
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while child.process.poll() is None:
        if listening := re.search(r"listening on (http://[\d.]+:\d+)\D", child.log()):
            daemon = DaemonProcess(listening[1], child)
            with suppress(OSError):
                if (status := daemon.status())["ready"] and all(it["replicas_up"] for it in status["models"]):
                    return daemon
        if time.monotonic() > deadline_s:
            raise child.failure(f"was not ready after {_START_TIMEOUT_S:g} s")
        time.sleep(_POLL_S)
    raise child.failure("did not start")


def fetch(url: str) -> bytes:
    """A blocking GET. Raise OSError if there is no good answer."""
    try:
        with _NO_PROXY.open(url, timeout=_FETCH_TIMEOUT_S) as response:
            return bytes(response.read(_MAX_FETCHED_BYTES))
    except http.client.HTTPException as error:
        raise OSError(f"the answer is not HTTP ({type(error).__name__})") from None
