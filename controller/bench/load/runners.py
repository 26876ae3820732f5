"""The master and the workers of `locustfiles/scenario.py`, which send one schedule.

The master draws the schedule, splits it among the workers, starts them together and writes their rows. When
Locust has no worker processes, one of each runs in its only process. Each round goes:

    master: a share -> worker: "ready" -> master: go -> worker: a "row" for each request, then "done"
"""

import itertools
import json
import logging
import math
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gevent
from gevent.event import Event
from gevent.queue import Empty, Queue
from locust.env import Environment
from locust.runners import STATE_MISSING, LocalRunner, MasterRunner

from controller.bench.load.options import API_KEY, Target, rounds_of
from controller.bench.load.rows import ALLOWED_LAG_S, Row, RowWriter, summarise_rows
from controller.bench.load.schedule import Planned, draw_schedule
from controller.capacity.scenario import Scenario, ScenarioError
from controller.capacity.summary import percentile
from controller.capacity.tables import print_objectives, print_table, seconds
from controller.core.request import WINDOW_AUDIO_S
from controller.policy import PolicyError

log = logging.getLogger("shortcue")

TO_MASTER, TO_WORKER = "shortcue_to_master", "shortcue_to_worker"

_USAGE_EXIT_CODE = 2
_CHECK_WORKERS_EVERY_S = 1.0
_MOST_CAUSES = 5
_COMMAND_AUDIO_S = 5.0
_LAST_ROWS_S = 5.0


class Master:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        assert isinstance(environment.runner, LocalRunner | MasterRunner)
        self._runner = environment.runner
        self._options: Any = environment.parsed_options
        self.workers: int = self._runner.worker_count
        self._messages: Queue = Queue()
        self._nodes: list[str] = []
        self._writer: RowWriter | None = None
        self._rounds: list[tuple[str, Scenario, list[Row]]] = []
        self._started_s = math.inf
        environment.process_exit_code = None  # an earlier run in the web UI may have set it
        self._greenlet = gevent.spawn(self._run)

    @property
    def finished(self) -> bool:
        return bool(self._greenlet.dead)

    @property
    def out_of_time(self) -> bool:
        """`--run-time` leaves out the preparing of audio."""
        return time.monotonic() - self._started_s >= (self._options.run_time or math.inf)

    def receive(self, node: str, kind: str, content: Any) -> None:
        if kind != "row":
            self._messages.put((node, kind, content))
        elif self._writer:
            row = Row(**content)
            self._rounds[-1][2].append(row)
            self._writer.write(row)

    def close(self) -> None:
        """Report on what was sent, even if that was not all."""
        self._greenlet.kill()
        if self._writer:
            self._writer.close()
            self._writer = None
            _report(self._rounds, self._options.rows)

    def _run(self) -> None:
        try:
            target, rounds = Target.of(self._environment.host, self._options), rounds_of(self._options)
            schedules = [draw_schedule(scenario, self._options.seed, target.codecs) for _, scenario in rounds]
            if not self.workers:
                raise ScenarioError("No worker is connected.")
            self._nodes = self._await_all("joined")
            self._writer = _open_rows(self._options.rows)
            for (rate, scenario), schedule in zip(rounds, schedules, strict=True):
                self._rounds.append((scenario.name + (f" at {rate:g}/s" if rate else ""), scenario, []))
                self._run_round(rate, schedule)
        except (PolicyError, ScenarioError, OSError) as error:
            log.error("%s", error)
            self._environment.process_exit_code = _USAGE_EXIT_CODE

    def _run_round(self, rate: float | None, schedule: list[Planned]) -> None:
        if any(planned.codec != "wav" for planned in schedule):
            log.info("Encoding the clips that are not cached yet")
        for place, node in enumerate(self._nodes):
            share = {"rate": rate, "schedule": schedule[place :: self.workers]}
            self._runner.send_message(TO_WORKER, share, client_id=node)
        self._await_all("ready")
        log.info("Sending %d requests over %.0f s", len(schedule), schedule[-1].offset_s)
        self._started_s = min(self._started_s, time.monotonic())
        # Each counts from when it hears this, so the workers' clocks need not agree.
        for node in self._nodes:
            self._runner.send_message(TO_WORKER, {"go": True}, client_id=node)
        self._await_all("done")

    def _await_all(self, wanted: str) -> list[str]:
        heard: list[str] = []
        while len(heard) < self.workers:
            try:
                node, kind, content = self._messages.get(timeout=_CHECK_WORKERS_EVERY_S)
            except Empty:
                self._check_workers()
                continue
            if kind == "error":
                raise ScenarioError(content)
            if kind != wanted:
                raise ScenarioError(
                    "A worker connected in mid-run and Locust moved a share, so the run is void."
                )
            heard.append(node)
        return heard

    def _check_workers(self) -> None:
        if isinstance(self._runner, MasterRunner):
            present = {node.id for node in self._runner.clients.all if node.state != STATE_MISSING}
            if len(present) < self.workers or not present >= set(self._nodes):
                raise ScenarioError("A worker was lost with its share of the load, so the run is void.")


def _open_rows(path: str) -> RowWriter:
    try:
        return RowWriter(Path(path))
    except OSError as error:
        raise ScenarioError(f"--rows: cannot write {path}: {error.strerror}") from None


def _report(rounds: list[tuple[str, Scenario, list[Row]]], path: str) -> None:
    lines, attainments = [], {}
    for name, scenario, rows in rounds:
        ended = [row for row in rows if row.outcome != "stopped"]
        if any(row.scored for row in ended):
            summary = summarise_rows(ended, scenario.settings.objectives)
            times_s = (summary.p50_s, summary.p90_s, summary.p95_s, summary.p99_s, summary.first_token_p50_s)
            counts = (f"{summary.throughput_per_s:.2f}", f"{summary.miss_rate:.1%}", f"{summary.refused:.0f}")
            lines.append((name, f"{summary.requests:.0f}", *map(seconds, times_s), *counts))
            attainments[name] = summary.objectives
    times = ("P50 s", "P90 s", "P95 s", "P99 s", "first text s")
    if lines:
        print_table(
            "Scored requests", ("", "requests", *times, "done/s", "missed", "refused or failed"), lines
        )
        print_objectives(attainments)
    everything = [row for _, _, rows in rounds for row in rows]
    if overflowed := sum(row.overflowed for row in everything):
        print(f"{overflowed} moved to another model, which is {overflowed / len(everything):.1%}.")
    causes = Counter((row.outcome, row.error) for row in everything if row.outcome != "completed")
    for (outcome, error), count in causes.most_common(_MOST_CAUSES):
        print(f"{count} {outcome}" + (f": {error!r}" if error else " before their answers came"))
    if everything:
        lag_s = percentile([row.lag_s for row in everything], 99)
        advice = " That is in every latency: give it more CPU or workers." if lag_s > ALLOWED_LAG_S else ""
        print(f"The generator's own lag was {1000 * lag_s:.1f} ms at P99.{advice}")
    print(f"Wrote {len(everything)} rows to {path}.")
    sys.stdout.flush()


class Worker:
    """Passes messages between the master and a `generator`, which says why it is a process of its own."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._runner: Any = environment.runner

    def run(self, inbox: Queue) -> None:
        """Until Locust stops this user."""
        try:
            target = Target.of(self._environment.host, self._environment.parsed_options)
            self._relay([asdict(target), "" if target.is_triton else API_KEY.for_host(target.url)], inbox)
        except ScenarioError as error:
            self._runner.send_message(TO_MASTER, ["error", str(error)])
        Event().wait()  # or Locust would start this task again

    def _relay(self, settings: object, inbox: Queue) -> None:
        command = [sys.executable, "-P", "-m", "controller.bench.load.generator"]
        # Out of a terminal's Ctrl-C, since it has rows to hand in first.
        generator: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        listening = gevent.spawn(self._listen, generator.stdout)
        listening.link(lambda _: inbox.put(StopIteration))
        try:
            with suppress(BrokenPipeError):
                for message in itertools.chain([settings], inbox):
                    print(json.dumps(message), file=generator.stdin, flush=True)
        finally:
            with suppress(BrokenPipeError):
                generator.stdin.close()
            listening.join(_LAST_ROWS_S)
            generator.kill()
        raise ScenarioError("The process that sends the requests has stopped.")

    def _listen(self, lines: Iterable[str]) -> None:
        for kind, content in map(json.loads, lines):
            if kind == "row":
                content["worker"] = self._runner.worker_index
                self._count(Row(**content))
            self._runner.send_message(TO_MASTER, [kind, content])

    def _count(self, row: Row) -> None:
        if row.outcome != "stopped":
            self._environment.events.request.fire(
                request_type="gRPC" if row.codec == "samples" else "POST",
                name=_stats_name(row) + (f", at {row.rate:g}/s" if row.rate else ""),
                response_time=1000 * row.latency_s,
                response_length=row.bytes,
                exception=None if row.outcome == "completed" else RuntimeError(row.cause),
            )


def _stats_name(row: Row) -> str:
    if not row.scored:
        return "warm-up"
    if row.audio_s <= _COMMAND_AUDIO_S:
        return f"up to {_COMMAND_AUDIO_S:g} s"
    return f"{'up to' if row.audio_s <= WINDOW_AUDIO_S else 'over'} {WINDOW_AUDIO_S:g} s"
