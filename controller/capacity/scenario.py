"""Scenarios and engine models as YAML files, and the requests that a seed draws from a scenario.

A scenario is a policy, a load, and an engine for each of the policy's models.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from controller.core.cost.kappa import DEFAULT_KAPPA
from controller.core.overflow import Overflow
from controller.core.request import Attributes
from controller.core.settings import Settings
from controller.policy import Policy, load_policy
from controller.policy.document import find_file, read_document, ready_files
from controller.policy.problems import advice
from controller.policy.schema import VERSION, Language, Version
from controller.policy.values import (
    Boolean,
    Count,
    Duration,
    Name,
    Number,
    PositiveDuration,
    PositiveNumber,
    Section,
    one_of,
)
from controller.simulation.deployment import Hosting
from controller.simulation.driver import Arrival
from controller.simulation.engines import BatchingModel, EngineModel, SlotsModel
from controller.traces.format import RequestRow
from controller.traces.reading import Columns, read_arrivals, read_durations

MOST_REQUESTS = 2_000_000
MOST_REPLICAS = 512

# Clip lengths of LibriSpeech test-clean's 2,611 utterances of up to 30 s: Panayotov, Chen, Povey and
# Khudanpur, ICASSP 2015 (openslr.org/12, CC BY 4.0).
# fmt: off
_PERCENTILES_S = (
    1.28, 1.96, 2.09, 2.15, 2.22, 2.31, 2.39, 2.48, 2.56, 2.64, 2.69, 2.74, 2.79, 2.88, 2.94, 3.0, 3.06,
    3.11, 3.19, 3.26, 3.3, 3.38, 3.45, 3.52, 3.58, 3.67, 3.75, 3.83, 3.9, 3.97, 4.03, 4.12, 4.21, 4.3,
    4.39, 4.49, 4.57, 4.65, 4.73, 4.78, 4.86, 4.93, 5.02, 5.09, 5.18, 5.26, 5.36, 5.46, 5.54, 5.63, 5.78,
    5.88, 6.0, 6.12, 6.22, 6.34, 6.45, 6.56, 6.7, 6.82, 6.99, 7.13, 7.28, 7.41, 7.54, 7.7, 7.82, 7.93,
    8.09, 8.27, 8.5, 8.7, 8.87, 9.04, 9.23, 9.53, 9.78, 10.02, 10.25, 10.56, 10.82, 11.09, 11.4, 11.67,
    12.02, 12.44, 12.74, 13.12, 13.62, 14.02, 14.45, 14.83, 15.28, 16.08, 16.69, 17.58, 18.75, 20.05,
    21.24, 23.85, 29.6,
)
# fmt: on
DURATIONS_S: tuple[float, ...] = tuple(
    np.interp(np.linspace(0.025, 99.975, 2000), range(101), _PERCENTILES_S).round(3).tolist()
)
_WEIGHT_EXPONENTS = {"plain": 0, "long": 2, "short": -2}  # a clip is drawn with weight duration ** this
_Clips = Literal["plain", "long", "short", "trace"]
_UNNAMED = "default"  # as a tenant or a class


class BatchingKeys(Section):
    step_s: PositiveDuration = Field(alias="step")  # the time that every step takes
    step_per_window_s: Duration = Field(alias="step_per_window")
    start_s: Duration = Field(alias="start")
    per_audio_second_s: Duration = Field(0.0, alias="per_audio_second")
    max_batch: Count = 256
    max_starts: Count = 1


class SlotsKeys(Section):
    slots: Count = Field(alias="count")
    fixed_s: PositiveDuration = Field(alias="fixed")  # the time that every window takes
    per_audio_second_s: Duration = Field(0.0, alias="per_audio_second")
    per_token_s: Duration = Field(alias="per_token")


class _EngineFile(Section):
    version: Version
    batching: BatchingKeys | None = None
    slots: SlotsKeys | None = None
    noise: Annotated[Number, Field(ge=0, le=0.5)] = 0.1
    network: Duration = 0.002

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.batching is None) == (self.slots is None):
            raise ValueError("an engine has either a `batching` section or a `slots` section")
        return self


def load_engine(file_or_name: str) -> EngineModel:
    """Raise PolicyError, or return the model in a file or the ready one of that name."""
    file = read_document(find_file(file_or_name, ready_files("scenarios/engines"), "engine"), _EngineFile)
    model = BatchingModel if file.batching else SlotsModel
    return model(**vars(file.batching or file.slots), noise=file.noise, network_s=file.network)


class _Sender(Section):
    tenant: Name = _UNNAMED
    request_class: Name = Field(_UNNAMED, alias="class")


class Phase(_Sender):
    """Poisson arrivals `for` a time or for so many `requests`; or a `trace`; or a `load` to `repeat`."""

    duration_s: PositiveDuration | None = Field(None, alias="for")
    requests: Count | None = None
    trace: Boolean = False
    load: tuple[Phase, ...] = ()
    repeat: Count = 1
    rate: Annotated[Number, Field(ge=0)] | None = None
    clips: Annotated[_Clips, one_of(get_args(_Clips))] = "plain"
    durations: tuple[PositiveDuration, ...] = ()  # in place of the scenario's
    languages: dict[Language, PositiveNumber] = Field({"en": 1.0}, min_length=1)
    models: dict[Name, PositiveNumber] = Field({})  # the shares that ask for each; none: the default model
    scored: Boolean = True

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(map(bool, (self.duration_s, self.requests, self.trace, self.load))) != 1:
            raise ValueError("a phase has exactly one of `for`, `requests`, `trace` and `load`")
        if self.load and self.model_fields_set - {"load", "repeat"}:
            raise ValueError("only `repeat` goes with `load`; put the other keys on its phases")
        if self.duration_s and self.rate is None:
            raise ValueError("`for` needs a `rate`, in requests a second")
        if (self.requests and not self.rate) or (self.trace and self.rate == 0):
            raise ValueError("this phase needs a `rate` above 0, in requests a second")
        return self

    @property
    def size(self) -> float:
        """About how many requests it makes, and at least 1 for each phase."""
        own = self.requests or (self.duration_s or 0) * (self.rate or 0)
        return self.repeat * max(1, own + sum(phase.size for phase in self.load))


class Extra(_Sender):
    """Recordings of one length beside the load: a `count` of them, or one `every` so often."""

    audio: PositiveDuration
    count: Count | None = None
    at_s: Duration | None = Field(None, alias="at")  # when the whole `count` comes; None: each at random
    every: PositiveDuration | None = None
    model: Name = ""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.count is None) == (self.every is None):
            raise ValueError("give either `count` or `every`")
        if self.every and self.at_s is not None:
            raise ValueError("`at` goes with `count`, not with `every`")
        return self


def _inline_or_named(policy: object) -> object:
    if isinstance(policy, str):
        return load_policy(policy)
    if not isinstance(policy, dict):
        return policy
    if isinstance(models := policy.get("models"), list):
        policy = policy | {"models": list(map(_with_any_source, models))}
    return {"version": VERSION} | policy


def _with_any_source(model: object) -> object:
    """A scenario's models are modelled, so they need no address."""
    if isinstance(model, dict) and not model.keys() & {"triton", "openai", "embedded"}:
        return {**model, "triton": "modelled:0"}
    return model


def _bounded(load: tuple[Phase, ...]) -> tuple[Phase, ...]:
    if not load:
        raise ValueError("is empty; give at least one phase, such as {for: 60s, rate: 10}")
    if sum(phase.size for phase in load) > MOST_REQUESTS:
        raise ValueError(f"makes more than {MOST_REQUESTS:,} requests")
    return load


_Replicas = Annotated[Count, Field(le=MOST_REPLICAS)]


class _ModelKeys(Section):
    engine: str | None = None  # None: the scenario's
    replicas: _Replicas | None = None
    gpu: Name | None = None


class _ScenarioFile(Section):
    version: Version
    engine: str = "a100"
    replicas: _Replicas = 1
    models: dict[Name, _ModelKeys] = Field({})
    policy: Annotated[Policy, BeforeValidator(_inline_or_named)] = Policy(version=VERSION)
    durations: tuple[PositiveDuration, ...] = ()
    kappa: dict[Language, PositiveNumber] = Field({})
    load: Annotated[tuple[Phase, ...], AfterValidator(_bounded)] = Field(description="The phases, in order.")
    besides: tuple[Extra, ...] = ()


@dataclass(frozen=True, slots=True)
class Scenario:
    name: str
    engine_name: str
    engine: EngineModel
    policy: Policy
    settings: Settings  # the policy's, unless the scenario was stretched
    phases: tuple[Phase, ...]  # with repeats written out
    besides: tuple[Extra, ...]
    durations_s: Sequence[float]  # what clips are drawn from
    kappa: dict[str, float]  # the truth, which the daemon is not told
    trace: Sequence[RequestRow] = ()
    time_scale: float = 1.0  # stretches the load's times
    replicas: int = 1
    own_hostings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # `Hosting` fields, by model

    @property
    def hostings(self) -> dict[str, Hosting]:
        """By model, the default first. The one model of a policy that lists none has no name."""
        usual = Hosting(self.engine_name, self.engine, self.replicas)
        return {name: usual._replace(**self.own_hostings.get(name, {})) for name in model_names(self.policy)}

    @property
    def title(self) -> str:
        engines = [
            f"{it.replicas} x " * (it.replicas > 1) + it.engine_name + f" for {name}" * bool(name)
            for name, it in self.hostings.items()
        ]
        return f"{self.name} on the modelled engine{'s' * (len(engines) > 1)} {' and '.join(engines)}"

    def settings_of(self, model: str) -> Settings:
        names = {each.name for each in self.policy.settings(model).objectives}
        if len(names) == len(self.policy.settings().objectives):
            return self.settings
        return replace(
            self.settings, objectives=tuple(o for o in self.settings.objectives if o.name in names)
        )

    def on(self, engine: str) -> Scenario:
        return self.hosted({"": engine}, {})

    def hosted(self, engines: Mapping[str, str], replicas: Mapping[str, int]) -> Scenario:
        """The same, with these engines and counts by model. Under "" is one for the models that have none."""
        changed = {model: dict(own) for model, own in self.own_hostings.items()}
        for model, name in engines.items():
            changed.setdefault(model, {}).update(engine_name=Path(name).stem, engine=load_engine(name))
        for model, count in replicas.items():
            changed.setdefault(model, {}).update(replicas=count)
        usual = changed.pop("", {})
        return replace(self, own_hostings=changed, **usual)

    def replaying(self, trace: Sequence[RequestRow]) -> Scenario:
        """The same, with this trace in the phases that ask for one, or else in place of its whole load."""
        if any(phase.trace or phase.clips == "trace" for phase in self.phases):
            return replace(self, trace=trace)
        return replace(self, trace=trace, phases=(Phase.model_validate({"trace": True}),), besides=())

    def at_rate(self, rate: float) -> Scenario:
        """The same, with every phase that has arrivals at this rate."""
        phases = (p if p.rate == 0 else p.model_copy(update={"rate": rate}) for p in self.phases)
        return replace(self, phases=tuple(phases))

    def stretched(self, factor: float) -> Scenario:
        """The same requests and objectives, on a clock that runs `factor` times slower."""
        objectives = tuple(
            replace(o, within_s=o.within_s * factor, per_audio_second_s=o.per_audio_second_s * factor)
            for o in self.settings.objectives
        )
        settings = replace(self.settings, objectives=objectives, max_wait_s=self.settings.max_wait_s * factor)
        return replace(self, settings=settings, time_scale=self.time_scale * factor)


def load_scenario(file_or_name: str) -> Scenario:
    """Raise PolicyError, or return the scenario in a file or the ready one of that name."""
    path = find_file(file_or_name, ready_files("scenarios"), "scenario")
    file = read_document(path, _ScenarioFile)

    def engine_named(name: str) -> EngineModel:
        return load_engine(str(path.parent / name) if (path.parent / name).is_file() else name)

    def hosting(keys: _ModelKeys) -> dict[str, Any]:
        own = keys.model_dump(exclude_none=True)
        if keys.engine is not None:
            own.update(engine_name=Path(keys.engine).stem, engine=engine_named(keys.engine))
        return own

    return Scenario(
        name=path.stem,
        engine_name=Path(file.engine).stem,
        engine=engine_named(file.engine),
        policy=file.policy,
        settings=file.policy.settings(),
        phases=tuple(_written_out(file.load)),
        besides=file.besides,
        durations_s=file.durations or DURATIONS_S,
        kappa=dict(file.kappa),
        replicas=file.replicas,
        own_hostings={name: hosting(keys) for name, keys in file.models.items()},
    )


def changed_scenario(
    name: str,
    policy: str | None,
    rate: float | None,
    durations: Path | None,
    arrivals: Path | None,
    columns: Columns,
) -> Scenario:
    """A scenario with the changes that a command line can ask for."""
    scenario = load_scenario(name)
    if policy:
        other = load_policy(policy)
        scenario = replace(scenario, policy=other, settings=other.settings())
    if durations:
        phases = tuple(phase.model_copy(update={"durations": ()}) for phase in scenario.phases)
        scenario = replace(scenario, phases=phases, durations_s=read_durations(durations, columns))
        columns = columns.without("audio")  # that title was this file's
    if arrivals:
        scenario = scenario.replaying(read_arrivals(arrivals, columns))
    return scenario.at_rate(rate) if rate else scenario


def _written_out(load: Sequence[Phase]) -> Iterator[Phase]:
    for phase in load:
        for _ in range(phase.repeat):
            yield from _written_out(phase.load) if phase.load else (phase,)


class ScenarioError(ValueError):
    """The scenario cannot be run as it was given."""


def model_names(policy: Policy) -> list[str]:
    return [each.name for each in policy.models] or [""]


def check_listed(model: str, policy: Policy) -> None:
    if model not in (names := model_names(policy)):
        fix = advice(model, names) if policy.models else "list it under `models` in the policy"
        raise ScenarioError(f"unknown model {model!r}; {fix}")


def enforced_overflow(policy: Policy) -> dict[str, Overflow]:
    """Simulations show what a policy would do, even one that only observes."""
    return policy.model_copy(update={"mode": "enforce"}).overflow_rules()


def without_overflow(policy: Policy) -> Policy:
    models = tuple(each.model_copy(update={"overflow": None}) for each in policy.models)
    return policy.model_copy(update={"models": models})


class Workload(NamedTuple):
    arrivals: list[Arrival]
    scored: list[bool]  # for each arrival


def draw_workload(scenario: Scenario, seed: int) -> Workload:
    if sum(phase.size / phase.repeat for phase in scenario.phases) > MOST_REQUESTS:
        raise ScenarioError(f"scenario {scenario.name!r} makes over {MOST_REQUESTS:,} requests at this rate")
    shares = (name for phase in scenario.phases for name in phase.models)
    for name in filter(None, (*scenario.own_hostings, *shares, *(each.model for each in scenario.besides))):
        check_listed(name, scenario.policy)
    default_model, listed = model_names(scenario.policy)[0], cache(scenario.policy.model_named)
    rng, shared_attributes = random.Random(f"workload {seed}"), cache(Attributes)

    @cache
    def lengths(own_s: tuple[float, ...], clips: _Clips) -> tuple[Sequence[float], list[float]]:
        """With their cumulative weights."""
        durations_s, exponent = own_s or scenario.durations_s, _WEIGHT_EXPONENTS.get(clips, 0)
        return durations_s, list(itertools.accumulate(audio_s**exponent for audio_s in durations_s))

    def arrival(start_s: float, phase: Phase, sender: _Sender, request: RequestRow) -> Arrival:
        """What the request leaves open is drawn."""
        audio_s, given, language = request.audio_s, request.attributes, request.attributes.language
        if math.isnan(audio_s):
            durations_s, weights = lengths(phase.durations, phase.clips)
            (audio_s,) = rng.choices(durations_s, cum_weights=weights)
        if language is None:
            (language,) = rng.choices(list(phase.languages), list(phase.languages.values()))
        tenant = sender.tenant if given.tenant == _UNNAMED else given.tenant
        request_class = sender.request_class if given.request_class == _UNNAMED else given.request_class
        model = listed(given.model) if given.model else None
        if model is None and phase.models and sender is phase:
            (model,) = rng.choices(list(phase.models), list(phase.models.values()))
        attributes = shared_attributes(given.task, language, tenant, request_class, model or default_model)
        # In LibriSpeech, a clip's multilingual tokens a second deviate by 30% at 2.5 s, and 14% at 16 s.
        speaking_rate = max(0.2, rng.gauss(1.0, 0.42 * max(1.0, audio_s) ** -0.4))
        tokens_per_s = scenario.kappa.get(language, DEFAULT_KAPPA) * speaking_rate
        if request.served_whole:
            tokens_per_s = request.tokens / audio_s
        return Arrival((start_s + request.at_s) * scenario.time_scale, audio_s, attributes, tokens_per_s)

    drawn: list[tuple[Arrival, bool]] = []
    start_s = 0.0
    for phase in scenario.phases:
        requests, span_s = _traced(phase, scenario) if phase.trace else _poisson(phase, rng)
        if phase.clips == "trace" and not phase.trace:
            requests = [rng.choice(_trace_of(scenario))._replace(at_s=each.at_s) for each in requests]
        drawn += [(arrival(start_s, phase, phase, request), phase.scored) for request in requests]
        start_s += span_s
    for extra in scenario.besides:
        for at_s in _moments(extra, start_s, rng):
            row = RequestRow(at_s, extra.audio, attributes=Attributes(model=extra.model))
            drawn.append((arrival(0.0, scenario.phases[0], extra, row), True))
    if not any(scored for _, scored in drawn):
        raise ScenarioError(f"scenario {scenario.name!r} makes no scored request with seed {seed}")
    drawn.sort(key=lambda pair: pair[0].at_s)
    return Workload([arrival for arrival, _ in drawn], [scored for _, scored in drawn])


def _poisson(phase: Phase, rng: random.Random) -> tuple[Sequence[RequestRow], float]:
    rate, span_s = phase.rate, phase.duration_s
    if not rate:
        return [], span_s or 0.0
    times_s = itertools.accumulate(rng.expovariate(rate) for _ in range(phase.requests or MOST_REQUESTS))
    requests = list(map(RequestRow, itertools.takewhile(lambda at_s: at_s < (span_s or math.inf), times_s)))
    return requests, span_s or requests[-1].at_s


def _trace_of(scenario: Scenario) -> Sequence[RequestRow]:
    if not scenario.trace:
        raise ScenarioError(f"scenario {scenario.name!r} replays a trace; give one with --arrivals FILE.csv")
    return scenario.trace


def _traced(phase: Phase, scenario: Scenario) -> tuple[Sequence[RequestRow], float]:
    trace = _trace_of(scenario)
    span_s = trace[-1].at_s
    stretch = len(trace) / phase.rate / span_s if phase.rate and span_s else 1.0
    return [each._replace(at_s=each.at_s * stretch) for each in trace], span_s * stretch


def _moments(extra: Extra, span_s: float, rng: random.Random) -> Iterator[float]:
    if not extra.every:
        count = min(extra.count or 0, MOST_REQUESTS)
        return (rng.uniform(0, span_s) if extra.at_s is None else extra.at_s for _ in range(count))
    times_s = itertools.islice(itertools.count(extra.every / 2, extra.every), MOST_REQUESTS)
    return itertools.takewhile(lambda at_s: at_s < span_s, times_s)
