"""All that a benchmark has measured so far. Its JSON is these types, field for field."""

import json
from dataclasses import asdict, dataclass, field
from operator import methodcaller
from typing import Any, Self

from controller.bench.accuracy import Accuracy
from controller.bench.engine import Capacity, EngineFacts
from controller.bench.loads import Load, RateSearch
from controller.bench.machine import Machine
from controller.bench.record import Record
from controller.core.slo import Objective

VERSION = 1


@dataclass(frozen=True, slots=True)
class LoadFacts:
    name: str
    seed: int
    audio: str | None  # the name of the user's folder; None: the speech that ships with the package
    phases: list[dict[str, Any]]  # as in a scenario file
    objectives: list[Objective]  # every set-up is judged by these, whatever its own policy has
    besides: list[dict[str, Any]] = field(default_factory=list)  # as in a scenario file

    @classmethod
    def of(cls, load: Load) -> Self:
        scenario = load.read()
        as_written = methodcaller("model_dump", mode="json", by_alias=True, exclude_defaults=True)
        return cls(
            name=load.arrivals.name if load.arrivals and load.is_fitted else scenario.name,
            seed=load.seed,
            audio=load.audio.resolve().name if load.audio else None,
            phases=list(map(as_written, scenario.phases)),
            objectives=list(scenario.settings.objectives),
            besides=list(map(as_written, scenario.besides)),
        )


@dataclass(slots=True)
class EngineResults:
    """A benchmark has one engine, or in a sweep one for each tuning."""

    label: str
    facts: EngineFacts | None = None
    capacity: Capacity | None = None
    accuracy: Accuracy | None = None
    peak_memory_bytes: int | None = None
    gpu_source: str | None = None
    failure: str | None = None
    runs: list[Record] = field(default_factory=list)
    searches: list[RateSearch] = field(default_factory=list)
    # The engines of the policy's models after the first, which ran beside this one. They have no runs.
    other_models: list["EngineResults"] = field(default_factory=list)


@dataclass(slots=True)
class Results:
    started: str  # ISO 8601
    command: str
    machine: Machine
    load: LoadFacts | None = None
    engines: list[EngineResults] = field(default_factory=list)
    unfinished: str | None = "It was still running when this was written."  # why; None once it has finished

    @property
    def runs(self) -> list[Record]:
        return [run for engine in self.engines for run in engine.runs]

    @property
    def searches(self) -> list[RateSearch]:
        return [search for engine in self.engines for search in engine.searches if search.steps]

    def as_json(self) -> str:
        """JSON has neither NaN nor infinity, so both become null."""
        exact = json.dumps({"version": VERSION, **asdict(self)})
        plain = json.loads(
            exact, parse_float=lambda text: round(float(text), 6), parse_constant=lambda _: None
        )
        return json.dumps(plain, indent=1) + "\n"
