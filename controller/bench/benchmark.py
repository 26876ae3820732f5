"""For each engine: measure it alone, then send the load through each set-up, then search for its limit.

A sweep does so for tunings of the embedded Whisper that each differ from a baseline in one setting.
"""

import asyncio
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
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
from controller.capacity.scenario import ScenarioError, enforced_overflow, model_names
from controller.capacity.simulate import ADAPTIVE, DIRECT, NO_OVERFLOW
from controller.folders import shipped
from controller.policy import Policy
from controller.policy.problems import advice
from controller.policy.schema import VERSION

_ANY_CAPACITY_PER_S = 10.0
_FIRST_STEP_LOAD = 0.8  # of the engine's capacity
_LEAST_STEP_REQUESTS = 20
_SETTINGS = ("instances", "threads", "batch", "compute-type")
_BATCHES = (1, 2, 4, 8)
_COMPUTE_TYPES = {"cpu": ("int8", "float32"), "cuda": ("int8_float16", "float16")}

Axes = dict[str, list[int | str]]  # a sweep's values by setting; none means the usual ones
_Engines = Mapping[str, Engine]  # by model


class Benchmark:
    """Fills `results` and saves them as it goes, so that they are worth keeping wherever it stops."""

    def __init__(
        self,
        engines: Mapping[str, EngineChoice],  # by model, the default first
        load: Load,
        setups: Sequence[str],
        axes: Axes,
        search_step_s: float | None,  # None: no search for the highest rate
        page: Path,
    ) -> None:
        """Reads all that the user gave, and starts nothing. Raises CalibrationError for the audio."""
        load.fit(_ANY_CAPACITY_PER_S)
        classes_by_tenant(load.draw().arrivals)
        scenario = load.read().hosted({name: it.modelled for name, it in engines.items() if it.modelled}, {})
        if any(each.replicas > 1 or each.gpu for each in scenario.hostings.values()):
            raise ScenarioError("bench starts one engine for each model, so leave out `replicas` and `gpu`")
        self._setups = _setups_for(load, [ADAPTIVE] if axes and not setups else setups)
        self._speech = Speech([load.audio] if load.audio else sample_files())
        is_real = any(each.model or each.triton for each in engines.values())
        self._references = read_references(load.audio or shipped("samples")) if is_real else []
        if axes and not self._references:
            raise CalibrationError(
                "a sweep needs the recordings' texts for its word error rate: a manifest.csv with the "
                "columns file and text, or NAME.txt beside each recording"
            )
        self._engines, self._load, self._axes = engines, load, axes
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
        self._measure(self._engines, baseline)
        if self._axes and (facts := baseline.facts):
            ((model, choice),) = self._engines.items()  # a sweep is of one
            fitted = replace(
                Tuning(facts.device, facts.instances, facts.threads, facts.batch, facts.compute_type),
                short_windows=choice.tuning.short_windows,
            )
            cores = self.results.machine.usable_cores or 1
            for label, tuning in variations(fitted, self._axes, cores).items():
                variant = EngineResults(label)
                try:
                    self._measure({model: replace(choice, tuning=tuning)}, variant)
                except (BenchError, EmbeddedTritonError) as error:  # such as a compute type that it lacks
                    variant.failure = str(error)
                    self._measured(f"{label}: {error}")

    def _measure(self, choices: Mapping[str, EngineChoice], found: EngineResults) -> None:
        self.results.engines.append(found)
        found.other_models = [EngineResults(model) for model in list(choices)[1:]]
        by_model = dict(zip(choices, (found, *found.other_models), strict=True))
        with ExitStack() as stack:
            engines = {
                model: self._start(model, choices[model], its, stack) for model, its in by_model.items()
            }
            assert found.capacity
            requests_per_s = found.capacity.windows_per_s / self._load.windows_a_request()
            if self.results.load is None:
                self._load.fit(requests_per_s)
                self.results.load = LoadFacts.of(self._load)
            for setup in self._setups:
                record = self._send(self._load, setup, engines, self._label(found, setup), found.runs)
                self._measured(
                    f"{record.label}: P50 {record.latency_s.p50:.2f} s, P95 {record.latency_s.p95:.2f} s, "
                    f"{record.miss_rate:.1%} missed" + f", {record.overflowed:.1%} moved" * (len(engines) > 1)
                )
            for engine, its in zip(engines.values(), by_model.values(), strict=True):
                if self._references and its.capacity and not engine.facts.modelled:
                    self._score(engine, its, self._name(its, engine), its.capacity.in_flight)
                its.peak_memory_bytes = peak_memory_bytes(engine.pid) if engine.pid else None
            if self._search_step_s:
                for setup in self._setups:
                    found.searches.append(RateSearch(self._label(found, setup), self._search_step_s))
                    self._search(found.searches[-1], setup, engines, requests_per_s)

    def _start(self, model: str, choice: EngineChoice, found: EngineResults, stack: ExitStack) -> Engine:
        self._progress.begin("Starting the engine")
        engine = Engine(choice, self._load, stack, model)
        found.facts, found.gpu_source, name = engine.facts, engine.gpu_source, self._name(found, engine)
        self._progress.announce(f"{name}: measuring its capacity")
        found.capacity = engine.measure_capacity(self._speech, self._load.read().durations_s)
        self._measured(f"{name}: {found.capacity.windows_per_s:.3g} windows a second when full")
        return engine

    def _name(self, found: EngineResults, engine: Engine) -> str:
        return found.label if self._axes else engine.facts.name + " (modelled)" * engine.facts.modelled

    def _measured(self, finding: str) -> None:
        report.save(self.results, self._page)
        self._progress.say(finding)

    def _label(self, found: EngineResults, setup: Setup) -> str:
        if not self._axes:
            return setup.name
        return found.label if len(self._setups) == 1 else f"{found.label}, {setup.name}"

    def _send(self, load: Load, setup: Setup, engines: _Engines, label: str, records: list[Record]) -> Record:
        """A run that is cut short is added to `records` too, before its cause is raised."""
        requests, ended = len(load.draw().arrivals), 0

        def count(so_far: int) -> None:
            nonlocal ended
            ended = so_far

        self._progress.announce(f"{label}: sending {requests:,} requests", lambda: ended / requests)
        run = run_load(load, setup, engines, count)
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

    def _search(self, search: RateSearch, setup: Setup, engines: _Engines, capacity_per_s: float) -> None:
        while rate_per_s := search.next_rate(_FIRST_STEP_LOAD * capacity_per_s):
            span_s = max(search.step_s, _LEAST_STEP_REQUESTS / rate_per_s)
            with tempfile.TemporaryDirectory(prefix="shortcue-bench-") as folder:
                load = steady_load(self._load, rate_per_s, span_s, Path(folder))
                record = self._send(load, setup, engines, f"{search.label} at {rate_per_s:g} a second", [])
            step = step_of(rate_per_s, record)
            search.add(step)
            self._measured(f"{record.label}: {step.verdict}")


def _setups_for(load: Load, names: Sequence[str]) -> list[Setup]:
    """With no daemon, Locust reaches only the default model's engine."""
    policy = load.read().policy
    can_go_direct = {each.attributes.model for each in load.draw().arrivals} == {model_names(policy)[0]}
    rivals = [NO_OVERFLOW] if enforced_overflow(policy) else ["fcfs", "sjf"]
    setups = choose_setups(names or [*[DIRECT] * can_go_direct, *rivals, ADAPTIVE], policy)
    if not can_go_direct and any(setup.policy is None for setup in setups):
        raise ScenarioError("`direct` reaches only the first model, and this load asks for others")
    return setups


def step_of(rate_per_s: float, record: Record) -> Step:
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
