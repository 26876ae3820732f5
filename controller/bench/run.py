"""One load through one set-up, and all that was seen of it: the rows, the daemon's log, and samples."""

import json
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from controller.bench.engine import Engine
from controller.bench.load.rows import Row, read_rows
from controller.bench.load.schedule import classes_by_tenant
from controller.bench.loads import Load
from controller.bench.machine import UsageSample, sample_usage
from controller.bench.processes import BenchError, DaemonProcess, daemon_process, running, why_failed
from controller.capacity.scenario import check_listed, without_overflow
from controller.capacity.simulate import ADAPTIVE, DIRECT, NO_OVERFLOW, SETUPS
from controller.core.orders import OrderName
from controller.policy import Policy, ready_policies
from controller.policy.document import find_file, read_document

_SAMPLE_EVERY_S = 0.25
_USAGE_EVERY_S = 1.0


@dataclass(frozen=True, slots=True)
class Setup:
    name: str
    policy: Policy | None  # None: no daemon


def choose_setups(names: Sequence[str], base: Policy) -> list[Setup]:
    """A name is `direct`, or a change to the `base` policy such as an order, or a policy of its own."""
    setups: dict[str, Setup] = {}
    for name in dict.fromkeys(names):
        word = name.lower()
        if word == DIRECT:
            setup = Setup(word, None)
        elif word == NO_OVERFLOW:
            setup = Setup(word, without_overflow(base).model_copy(update={"order": ADAPTIVE}))
        elif word in SETUPS:
            setup = Setup(
                word, base.model_copy(update={"order": word if word == ADAPTIVE else OrderName(word)})
            )
        else:
            path = find_file(name, dict.fromkeys(SETUPS, Path()) | ready_policies(), "set-up")
            label = name if path.stem in (*SETUPS, *setups) else path.stem
            own = read_document(path, Policy)
            for model in own.models:  # only those of `base` are given an engine
                check_listed(model.name, base)
            setup = Setup(label, own.model_copy(update={"models": own.models or base.models}))
        setups[setup.name] = setup
    return list(setups.values())


@dataclass(frozen=True, slots=True)
class QueueSample:
    """With no daemon, only what the engine counts is known, and that is windows. The names are /status's."""

    unix_s: float
    open_requests: int
    in_flight: int
    queued_requests: int | None = None
    oldest_wait_s: float | None = None
    in_flight_limit: int | None = None
    order: str | None = None
    switches: int = 0
    kappa: dict[str, float] = field(default_factory=dict)


class LoggedRequest(NamedTuple):
    """The daemon's own line about a request. A streamed reply's headers leave before these are known."""

    windows: int
    sent_audio_s: float
    queue_s: float
    inference_s: float
    retries: int


@dataclass(frozen=True, slots=True)
class Run:
    setup: Setup
    rows: list[Row]
    logged: dict[str, LoggedRequest]  # by request id
    queue: list[QueueSample]
    usage: list[UsageSample]
    foreign_windows: int | None  # in the engine before the first request
    cut_short_by: BenchError | KeyboardInterrupt | None = None

    def logged_for(self, rows: Sequence[Row]) -> list[LoggedRequest]:
        return [self.logged[row.request_id] for row in rows if row.request_id in self.logged]


def run_load(load: Load, setup: Setup, engines: Mapping[str, Engine], on_ended: Callable[[int], None]) -> Run:
    """Once Locust has started, a failure or Ctrl-C is returned with the run, so that its rows are kept.

    `engines` are by model. All that is sampled is the first's, but for the count of open requests.
    """
    engine = next(iter(engines.values()))
    foreign_windows = engine.wait_until_idle()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shortcue-bench-")))
        rows_path = folder / "rows.csv"
        rows = stack.enter_context(rows_path.open("w+b"))
        pids = {"engine": engine.pid} if engine.pid else {}
        daemon = None
        if setup.policy:
            classes = classes_by_tenant(load.draw().arrivals)
            servers = {name: (each.address, each.model) for name, each in engines.items()}
            serving = daemon_process(setup.policy, engine.address, engine.model, classes, servers)
            daemon = stack.enter_context(serving)
            pids["daemon"] = daemon.child.process.pid
        # By the model's own name, which no policy's `api.aliases` can take away.
        command = load.command(daemon.url if daemon else f"grpc://{engine.address}", engine.model, rows_path)
        queue: list[QueueSample] = []
        usage: list[UsageSample] = []
        lines, cut_short_by = 0, None
        with running("Locust", command, folder / "log") as locust:
            pids["generator"] = locust.process.pid
            psutil.cpu_percent()  # starts its first interval
            try:
                while locust.process.poll() is None:
                    time.sleep(_SAMPLE_EVERY_S)
                    for each in engines.values():
                        each.check_running()
                    if daemon and (status := daemon.child.process.poll()) is not None:
                        raise BenchError(f"The daemon stopped, with status {status}.")
                    if sample := _sample_queue(engine, daemon):
                        queue.append(sample)
                    if not usage or time.time() - usage[-1].unix_s >= _USAGE_EVERY_S:
                        usage.append(sample_usage(pids, engine.read_gpus))
                    lines += rows.read().count(b"\n")
                    on_ended(max(0, lines - 1))
                if locust.process.returncode:
                    raise BenchError(why_failed(locust.log()))
            except (BenchError, KeyboardInterrupt) as cause:
                cut_short_by = cause
        logged = _logged_requests(daemon.child.log()) if daemon else {}
        return Run(setup, read_rows(rows_path), logged, queue, usage, foreign_windows, cut_short_by)


def _sample_queue(engine: Engine, daemon: DaemonProcess | None) -> QueueSample | None:
    if daemon is None:
        windows = engine.open_windows()
        return None if windows is None else QueueSample(time.time(), windows, windows)
    with suppress(OSError):  # whatever failed shows in the requests
        status: dict[str, Any] = daemon.status() | {"unix_s": time.time()}
        status["open_requests"] += sum(
            daemon.status(it["name"])["open_requests"] for it in status["models"][1:]
        )
        return QueueSample(*(status[each.name] for each in fields(QueueSample)))
    return None


def _logged_requests(log: str) -> dict[str, LoggedRequest]:
    logged = {}
    for line in log.splitlines():
        with suppress(KeyError, TypeError, ValueError):  # the log has other lines too
            entry = json.loads(line)
            queue_s, inference_s = (entry["stages_ms"][stage] / 1000 for stage in ("queueing", "inference"))
            logged[entry["id"]] = LoggedRequest(
                entry["calls"], entry["sent_audio_s"], queue_s, inference_s, entry["retries"]
            )
    return logged
