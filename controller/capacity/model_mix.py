"""A plan for each of a policy's models, and the counts that would do if requests overflowed between them.

That answers whether a small model is cheaper than another replica of a large one. The price of each is the
operator's to put in, and so is the worth of the requests that moved.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from controller.capacity.engine_fit import LEAST_WINDOWS
from controller.capacity.plan import (
    RESULTS_VERSION,
    CapacityPlan,
    fewest,
    fitted_engine,
    make_plan,
    missed_objectives,
    plannable,
    summary_json,
)
from controller.capacity.replay import Replay, engine_seeds, play
from controller.capacity.scenario import (
    MOST_REPLICAS,
    check_listed,
    enforced_overflow,
    load_engine,
    model_names,
    without_overflow,
)
from controller.capacity.summary import Result
from controller.core.overflow import Overflow
from controller.policy import Policy
from controller.policy.problems import unusable
from controller.simulation.engines import EngineModel
from controller.traces import reshaping
from controller.traces.format import Table, Traffic
from controller.traces.reading import Columns, read_traffic

_LONGEST_NAME = 60


@dataclass(frozen=True, slots=True)
class Mix:
    """One count for each model that overflow touches."""

    source: str
    target: str
    growth: float
    overflows: bool  # False: what each needs by itself, to compare with
    replicas: dict[str, int]
    overflowed: float  # of the source's requests
    results: dict[str, Result]  # by the model that was asked for
    holds: bool

    def as_json(self) -> dict[str, object]:
        return {
            "from": self.source,
            "to": self.target,
            **{key: getattr(self, key) for key in ("growth", "overflows", "replicas", "overflowed", "holds")},
            "models": {name: summary_json(self.replicas[name], it) for name, it in self.results.items()},
        }


@dataclass(frozen=True, slots=True)
class ModelsPlan:
    has_several: bool
    plans: dict[str, CapacityPlan]  # of the models that any request asks for
    mixes: list[Mix]
    cautions: list[str]

    def as_json(self) -> dict[str, object]:
        if not self.has_several:
            return next(iter(self.plans.values())).as_json()
        return {
            "version": RESULTS_VERSION,
            "models": {name: plan.as_json() for name, plan in self.plans.items()},
            "mixes": [mix.as_json() for mix in self.mixes],
            "cautions": self.cautions,
        }


def plan_models(
    path: Path,
    policy: Policy,
    engine_names: Mapping[str, str],  # by model; under "" is one for the rest
    growth: float,
    most_windows: int,
    progress: Callable[[str], None],
    columns: Columns,
) -> ModelsPlan:
    """Raise PolicyError or ScenarioError if the trace or an engine cannot be used."""
    models, rules = model_names(policy), enforced_overflow(policy)
    for model in filter(None, engine_names):
        check_listed(model, policy)
    for name in engine_names.values():
        load_engine(name)  # before a long trace is read
    traffic = read_traffic(path, progress, columns)
    cautions = list(_about_unlisted(traffic.requests, policy))
    requests, own = _by_model(traffic, policy)
    rules = {source: rule for source, rule in rules.items() if len(own[source].requests)}
    targets = [rule.to for rule in rules.values()]
    named = {it: engine_names.get(it) or engine_names.get("") for it in models}
    for model in (it for it in models if len(own[it].requests) or it in targets):
        if len(models) > 1 and not named[model] and len(own[model].windows) < LEAST_WINDOWS:
            fix = f"give --engine {model}=FILE, from `shortcue calibrate`, or the name of a ready one"
            raise unusable(path, f"has too few windows of {model!r} to fit its engine; {fix}")

    plans = {}
    for model, its in own.items():
        if len(its.requests):
            plan = make_plan(
                path,
                its,
                without_overflow(policy).settings(model),
                named[model],
                growth,
                most_windows,
                progress,
                columns,
            )
            plans[model] = replace(plan, name=f"{plan.name}, {model}") if model else plan

    def engine_of(model: str) -> EngineModel:
        if model in plans:
            return plans[model].engine
        return load_engine(name) if (name := named[model]) else fitted_engine(path, own[model]).model

    mixes: list[Mix] = []
    for source, rule in rules.items():
        engines = {model: engine_of(model) for model in (source, rule.to)}
        pair = _Pair(source, rule, policy, engines, plans, _asking_for(requests, *engines))
        sample, _ = plannable(path, pair.requests, most_windows)
        for need in plans[source].needs:
            if (needed := need.with_shortcue.needed) == 1:
                cautions.append(
                    f"At {need.growth:g} times the traffic, overflow saves no replica of {source}."
                )
            elif needed:
                mixes += pair.mixes(sample, need.growth, progress)
    if len({*rules, *targets}) < 2 * len(rules):
        cautions.append(
            "Each overflow was planned as if it were the only one, so their savings do not add up."
        )
    return ModelsPlan(len(models) > 1, plans, mixes, cautions)


@dataclass(frozen=True, slots=True)
class _Pair:
    """A model, and the one to which it overflows."""

    source: str
    rule: Overflow
    policy: Policy
    engines: dict[str, EngineModel]
    plans: dict[str, CapacityPlan]
    requests: Table  # all that ask for either

    def mixes(self, sample: Table, growth: float, progress: Callable[[str], None]) -> Iterator[Mix]:
        """With no overflow; then with one replica fewer, and with half, beside the fewest others that do."""
        source, target = self.source, self.rule.to
        yield (without := self._without(growth))
        needed, least = without.replicas[source], max(1, without.replicas[target])
        grown = reshaping.grown(sample, growth) if growth > 1 else sample
        replays = {
            name: Replay.of(grown, self.policy.settings(name), it) for name, it in self.engines.items()
        }
        on_source, on_target = (replays[name].busy_s() for name in (source, target))
        worth = on_target / on_source  # a replica of the source, in those of the target
        loads = {name: growth * self._sustained_load(name, sample) for name in replays}

        @cache
        def mix(fewer: int, others: int) -> Mix:
            progress(f"Simulating overflow: traffic x {growth:g}, {source} {fewer}, {target} {others}")
            return self._play(replays, {source: fewer, target: others}, growth)

        def best(fewer: int, least: int) -> Mix:
            least = max(least, math.ceil(loads[target] + worth * max(0.0, loads[source] - fewer)))
            # With twice what it takes away, what still misses is what may not move.
            most = min(least + math.ceil(2 * worth * (needed - fewer)), MOST_REPLICAS)
            least = min(least, most)
            return mix(fewer, fewest(lambda others: mix(fewer, others).holds, least, least, most) or most)

        for fewer in dict.fromkeys([needed - 1, needed // 2]):
            yield (found := best(fewer, least))
            if not found.holds:
                return
            least = found.replicas[target]

    def _without(self, growth: float) -> Mix:
        counts, results = dict.fromkeys(self.engines, 0), {}
        for name in filter(self.plans.__contains__, self.engines):
            for search in (it.with_shortcue for it in self.plans[name].needs if it.growth == growth):
                counts[name] = search.needed or max(search.tried)
                results[name] = search.tried[counts[name]]
        return Mix(self.source, self.rule.to, growth, False, counts, 0.0, results, self._hold(results))

    def _play(self, replays: Mapping[str, Replay], replicas: dict[str, int], growth: float) -> Mix:
        rules, arrivals = {self.source: self.rule}, replays[self.source].arrivals
        runs = [play(replays, replicas, rules, arrivals, rng) for rng in engine_seeds(arrivals)]
        asked = {
            name: [[each for each in run.requests if each.attributes.model == name] for run in runs]
            for name in replays
        }
        results = {name: replays[name].judged(its) for name, its in asked.items()}
        overflowed = sum(len(run.overflowed) for run in runs) / max(1, sum(map(len, asked[self.source])))
        return Mix(
            self.source, self.rule.to, growth, True, replicas, overflowed, results, self._hold(results)
        )

    def _hold(self, results: Mapping[str, Result]) -> bool:
        """Each model's requests are judged by themselves, so that many cannot hide the misses of a few."""
        planned = (name for name in results if name in self.plans)
        return not any(missed_objectives(results[name], self.plans[name].hopeless) for name in planned)

    def _sustained_load(self, model: str, sample: Table) -> float:
        """The replicas that its own requests keep busy in spells too long for the sample to show."""
        settings, its = self.policy.settings(model), _asking_for(sample, model)
        if not len(its):
            return 0.0
        rate = reshaping.sustained_rate(_asking_for(self.requests, model), its, settings.objectives)
        return rate and rate * Replay.of(its, settings, self.engines[model]).busy_s()


def _by_model(traffic: Traffic, policy: Policy) -> tuple[Table, dict[str, Traffic]]:
    """All the requests, under the policy's names for their models, and each model's part of the traffic."""
    models = model_names(policy)
    listed = cache(lambda name: policy.model_named(name) or models[0])
    renamed = cache(lambda attributes: replace(attributes, model=listed(attributes.model)))
    requests, windows = traffic.requests.copy(), traffic.windows
    requests["attributes"] = list(map(renamed, requests["attributes"]))
    served_by = np.array(list(map(listed, windows["model"])), dtype=object)
    return requests, {it: Traffic(_asking_for(requests, it), windows[served_by == it]) for it in models}


def _asking_for(requests: Table, *models: str) -> Table:
    return requests.compress([each.model in models for each in requests["attributes"]])


def _about_unlisted(requests: Table, policy: Policy) -> Iterator[str]:
    if len(policy.models) < 2:
        return
    asked = Counter(each.model for each in requests["attributes"])
    if unlisted := [name for name, _ in asked.most_common() if policy.model_named(name) is None]:
        yield (
            f"{sum(asked[name] for name in unlisted):,} requests ask for models that the policy does not "
            f"list, such as {unlisted[0][:_LONGEST_NAME]!r}. They were given to {policy.models[0].name}."
        )
