"""For each engine: measure it alone, then send the load through each set-up, then search for its limit.

A sweep does so for tunings of the embedded Whisper that each differ from a baseline in one setting.
"""

import asyncio
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from controller.backends.embedded import EmbeddedTritonError, Tuning
from controller.bench import report
from controller.bench.accuracy import measure_accuracy, read_references
from controller.bench.engine import Engine, EngineChoice
from controller.bench.load.schedule import classes_by_tenant
from controller.bench.loads import Load, RateSearch, Step, kept_up, steady_load
from controller.bench.machine import peak_memory_bytes, this_machine
from controller.bench.processes import BenchError, daemon_process
from controller.bench.record import Record, record_of
from controller.bench.results import EngineResults, LoadFacts, Results
from controller.bench.run import Setup, choose_setups, run_load
from controller.capacity.calibration_sweep import CalibrationError, Speech, sample_files
from controller.capacity.progress import Progress
from controller.capacity.scenario import ScenarioError
from controller.folders import shipped
from controller.policy import Policy
from controller.policy.problems import advice
from controller.policy.schema import VERSION

_USUAL_SETUPS = ("direct", "fcfs", "sjf", "adaptive")
_ANY_CAPACITY_PER_S = 10.0
_FIRST_STEP_LOAD = 0.8  # of the engine's capacity
_LEAST_STEP_REQUESTS = 20
_SETTINGS = ("instances", "threads", "batch", "compute-type")
_BATCHES = (1, 2, 4, 8)
_COMPUTE_TYPES = {"cpu": ("int8", "float32"), "cuda": ("int8_float16", "float16")}

Axes = dict[str, list[int | str]]  # a sweep's values by setting; none means the usual ones


class Benchmark:
    """Fills `results` and saves them as it goes, so that they are worth keeping wherever it stops."""

    def __init__(
        self,
        engine: EngineChoice,
        load: Load,
        setups: Sequence[str],
        axes: Axes,
        search_step_s: float | None,  # None: no search for the highest rate
        page: Path,
    ) -> None:
        """Reads all that the user gave, and starts nothing. Raises CalibrationError for the audio."""
        load.fit(_ANY_CAPACITY_PER_S)
        classes_by_tenant(load.draw().arrivals)
        scenario = load.read().on(engine.modelled) if engine.modelled else load.read()
        self._setups = choose_setups(setups or (["adaptive"] if axes else _USUAL_SETUPS), scenario.policy)
        self._speech = Speech([load.audio] if load.audio else sample_files())
        is_real = engine.model or engine.triton
        self._references = read_references(load.audio or shipped("samples")) if is_real else []
        if axes and not self._references:
            raise CalibrationError(
                "a sweep needs the recordings' texts for its word error rate: a manifest.csv with the "
                "columns file and text, or NAME.txt beside each recording"
            )
        self._engine, self._load, self._axes = engine, load, axes
        self._search_step_s, self._page = search_step_s, page
        self._progress = Progress()
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        self.results = Results(started, shlex.join(["shortcue", *sys.argv[1:]]), this_machine())

    def run(self) -> BaseException | None:
        """Returns what stopped it early."""
        try:
            with self._progress:
                self._measure_each_tuning()
        except (KeyboardInterrupt, BenchError, EmbeddedTritonError, ScenarioError) as cause:
            self.results.unfinished = str(cause) or "It was interrupted."
            return cause
        self.results.unfinished = None
        return None

    def _measure_each_tuning(self) -> None:
        baseline = EngineResults("baseline")
        self._measure(self._engine, baseline)
        if self._axes and (facts := baseline.facts):
            fitted = replace(
                Tuning(facts.device, facts.instances, facts.threads, facts.batch, facts.compute_type),
                short_windows=self._engine.tuning.short_windows,
            )
            cores = self.results.machine.usable_cores or 1
            for label, tuning in variations(fitted, self._axes, cores).items():
                variant = EngineResults(label)
                try:
                    self._measure(replace(self._engine, tuning=tuning), variant)
                except (BenchError, EmbeddedTritonError) as error:  # such as a compute type that it lacks
                    variant.failure = str(error)
                    self._measured(f"{label}: {error}")

    def _measure(self, choice: EngineChoice, found: EngineResults) -> None:
        self.results.engines.append(found)
        with ExitStack() as stack:
            self._progress.begin("Starting the engine")
            engine = Engine(choice, self._load, stack)
            found.facts, found.gpu_source = engine.facts, engine.gpu_source
            name = found.label if self._axes else engine.facts.name + " (modelled)" * engine.facts.modelled
            self._progress.announce(f"{name}: measuring its capacity")
            found.capacity = engine.measure_capacity(self._speech, self._load.read().durations_s)
            requests_per_s = found.capacity.windows_per_s / self._load.windows_a_request()
            if self.results.load is None:
                self._load.fit(requests_per_s)
                self.results.load = LoadFacts.of(self._load)
            self._measured(f"{name}: {found.capacity.windows_per_s:.3g} windows a second when full")
            for setup in self._setups:
                record = self._send(self._load, setup, engine, self._label(found, setup), found.runs)
                self._measured(
                    f"{record.label}: P50 {record.latency_s.p50:.2f} s, P95 {record.latency_s.p95:.2f} s, "
                    f"{record.miss_rate:.1%} missed"
                )
            if self._references and not engine.facts.modelled:
                self._score(engine, found, name, found.capacity.in_flight)
            found.peak_memory_bytes = peak_memory_bytes(engine.pid) if engine.pid else None
            if self._search_step_s:
                for setup in self._setups:
                    found.searches.append(RateSearch(self._label(found, setup), self._search_step_s))
                    self._search(found.searches[-1], setup, engine, requests_per_s)

    def _measured(self, finding: str) -> None:
        report.save(self.results, self._page)
        self._progress.say(finding)

    def _label(self, found: EngineResults, setup: Setup) -> str:
        if not self._axes:
            return setup.name
        return found.label if len(self._setups) == 1 else f"{found.label}, {setup.name}"

    def _send(self, load: Load, setup: Setup, engine: Engine, label: str, records: list[Record]) -> Record:
        """A run that is cut short is added to `records` too, before its cause is raised."""
        requests, ended = len(load.draw().arrivals), 0

        def count(so_far: int) -> None:
            nonlocal ended
            ended = so_far

        self._progress.announce(f"{label}: sending {requests:,} requests", lambda: ended / requests)
        run = run_load(load, setup, engine, count)
        record = record_of(run, label, self._load.read().settings.objectives, load.warm_up_ends_s())
        if record:
            records.append(record)
        if run.cut_short_by or record is None:
            raise run.cut_short_by or BenchError(f"{label}: Locust ended before any scored request had.")
        return record

    def _score(self, engine: Engine, found: EngineResults, name: str, at_once: int) -> None:
        references = self._references
        self._progress.announce(f"{name}: transcribing {len(references)} recordings for the word error rate")
        base = self._load.read().policy
        # Only what decides the words is kept, so that no recording is refused for waiting.
        policy = Policy(version=VERSION, audio=base.audio, backend=base.backend, in_flight=at_once)
        with daemon_process(policy, engine.address, engine.model) as daemon:
            found.accuracy = asyncio.run(measure_accuracy(daemon.url, references, at_once))
        self._measured(f"{name}: word error rate {found.accuracy.word_error_rate:.1%}")

    def _search(self, search: RateSearch, setup: Setup, engine: Engine, capacity_per_s: float) -> None:
        while rate_per_s := search.next_rate(_FIRST_STEP_LOAD * capacity_per_s):
            span_s = max(search.step_s, _LEAST_STEP_REQUESTS / rate_per_s)
            with tempfile.TemporaryDirectory(prefix="shortcue-bench-") as folder:
                load = steady_load(self._load, rate_per_s, span_s, Path(folder))
                record = self._send(load, setup, engine, f"{search.label} at {rate_per_s:g} a second", [])
            step = _step(rate_per_s, record)
            search.add(step)
            self._measured(f"{record.label}: {step.verdict}")


def _step(rate_per_s: float, record: Record) -> Step:
    stays = [(each.offset_s, each.offset_s + each.latency_s) for each in record.requests]
    return Step(
        rate_per_s=rate_per_s,
        requests=record.scored_requests,
        p50_s=record.latency_s.p50,
        p95_s=record.latency_s.p95,
        broken=[verdict.objective for verdict in record.objectives if verdict.holds is False],
        kept_up=kept_up(stays, record.warm_up_s),
        generator_kept_up=record.generator_kept_up,
    )


def parse_axes(texts: Sequence[str]) -> Axes:
    """Each text is `threads=1,2,4`, or only `threads`. Raise ValueError with the cause."""
    axes: Axes = {}
    for text in texts:
        name, _, listed = text.lower().partition("=")
        name = name.strip().replace("_", "-")
        if name not in _SETTINGS:
            raise ValueError(f"unknown setting {name!r}; {advice(name, _SETTINGS)}")
        values = axes.setdefault(name, [])
        for word in listed.replace(",", " ").split():
            if name != "compute-type" and not (word.isdecimal() and int(word)):
                raise ValueError(f"{name} takes whole numbers from 1 up, not {word!r}")
            values.append(word if name == "compute-type" else int(word))
    return axes


def variations(baseline: Tuning, axes: Axes, cores: int) -> dict[str, Tuning]:
    """By label. `baseline` has every setting fitted, so that changing one moves no other."""
    found = {}
    for name, values in axes.items():
        for value in values or _usual_values(name, baseline.device or "cpu", cores):
            change: dict[str, Any] = {name.replace("-", "_"): value}
            if (tuning := replace(baseline, **change)) != baseline:
                found[f"{name} {value}"] = tuning
    return found


def _usual_values(name: str, device: str, cores: int) -> Sequence[int | str]:
    if name == "compute-type":
        return _COMPUTE_TYPES[device]
    return _BATCHES if name == "batch" else [2**power for power in range(max(2, cores).bit_length())]
