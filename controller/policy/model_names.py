"""The names of a policy's models: which one a client means, and whether the policy's own uses agree."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from controller.core.overflow import Overflow, chain
from controller.policy.access import ANY
from controller.policy.problems import KeyPath, advice

_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")

_References = Iterable[tuple[KeyPath, str | None]]  # the keys that can name a model, with their values
_Mistakes = Iterator[tuple[KeyPath, str]]


class Listed(Protocol):
    """An entry of `models`."""

    @property
    def name(self) -> str: ...

    @property
    def aliases(self) -> Sequence[str]: ...

    @property
    def overflows_to(self) -> str | None: ...


def fit_for_header(name: str) -> str:
    if not re.fullmatch(r"\w[\w.:/+@-]*", name, re.ASCII):
        raise ValueError(f"{name!r} goes into a header, so write it in ASCII with no spaces, as in large-v3")
    return name


def undated(model: str | None) -> str:
    """OpenAI names a model's snapshots by date, as in gpt-4o-mini-transcribe-2025-12-15."""
    return _DATE.sub("", model or "")


def resolve(name: str | None, models: Sequence[Listed], default_aliases: Sequence[str]) -> str | None:
    """The closest spelling wins, and then a model's own names over `default_aliases`."""
    default = models[0].name if models else ""
    if not name:
        return default
    owners = [(each, model.name) for model in models for each in (model.name, *model.aliases)]
    owners += [(alias, default) for alias in default_aliases]
    for spelling, form in ((name, str), (undated(name), str), (name.casefold(), str.casefold), (ANY, str)):
        for known, owner in owners:
            if form(known) == spelling:
                return owner
    return None


def naming_mistakes(models: Sequence[Listed], references: _References) -> dict[KeyPath, str]:
    """Cycles are looked for only once each name means one model."""
    return dict([*_repeated(models), *_unknown(models, references)]) or dict(_cycles(models))


def _repeated(models: Sequence[Listed]) -> _Mistakes:
    owners: dict[str, Listed] = {}
    for index, model in enumerate(models):
        for key, name in [("name", model.name), *(("aliases", alias) for alias in model.aliases)]:
            if owners.setdefault(name, model) is not model:
                yield ("models", index, key), f"duplicate name; an earlier model is also called {name!r}"


def _unknown(models: Sequence[Listed], references: _References) -> _Mistakes:
    names = [model.name for model in models]
    for path, name in references:
        if name and name not in names:
            yield path, f"unknown model {name!r}; {advice(name, names) if names else 'list it in models'}"


def _cycles(models: Sequence[Listed]) -> _Mistakes:
    """Each is reported at the last of its models."""
    rules: dict[str, Overflow] = {}
    for index, model in enumerate(models):
        if model.overflows_to and model.name in (way := list(chain(model.overflows_to, rules))):
            cycle = " -> ".join([model.name, *way])
            yield ("models", index, "overflow", "to"), f"overflow goes round in a cycle: {cycle}"
        elif model.overflows_to:
            rules[model.name] = Overflow(model.overflows_to)
