"""A policy in plain words, so that its author can see whether it says what they meant."""

import json
import math
from collections.abc import Iterable, Iterator

from controller.core.orders import OrderName
from controller.core.settings import Settings, WhenFull
from controller.core.slo import Match, Objective
from controller.languages import LANGUAGES
from controller.policy.access import DEFAULT_TENANT, AccessPolicy, Right, TenantPolicy
from controller.policy.problems import PolicyError, folded, nearest
from controller.policy.schema import ModelPolicy, Policy
from controller.policy.values import format_duration

_WHEN_FULL = {
    WhenFull.REJECT: "new ones are refused",
    WhenFull.WAIT: "new ones wait for room",
    WhenFull.SHED: "one is put out to make room",
}
_IN_WORDS = {
    "objectives",
    "order",
    "candidates",
    "goal",
    "in_flight",
    "max_wait",
    "queue",
    "access",
    "models",
}


def summarise(policy: Policy) -> list[str]:
    settings = policy.settings()
    order = settings.pinned_order or f"adaptive, among {', '.join(settings.candidates)}"
    in_flight = f"{settings.in_flight} for each replica" if settings.in_flight else "learned"
    return [
        "objectives:" if policy.objectives else "objectives (built in):",
        *(f"  {each.name}: {describe_objective(each)}" for each in settings.objectives),
        *(["models:"] if policy.models else []),
        *(f"  {_model(each)}" for each in policy.models),
        f"order: {order}",
        f"goal: {settings.goal}",
        f"in-flight limit: {in_flight}",
        f"queue: up to {settings.max_requests} requests, then {_WHEN_FULL[settings.when_full]}",
        f"longest wait for a window: {format_duration(settings.max_wait_s)}",
        *_access(policy.access),
        *_other_changes(policy),
        *(f"note: {note}" for note in _notes(policy, settings)),
    ]


def describe_objective(objective: Objective) -> str:
    allowance = format_duration(objective.within_s)
    if objective.per_audio_second_s:
        allowance += f" plus {format_duration(objective.per_audio_second_s)} for each second of audio"
    if objective.max_wait_s:
        allowance += f", with a longest wait of {format_duration(objective.max_wait_s)}"
    return f"{objective.percentile:g}% of {_requests(objective.match)} within {allowance}"


def _requests(match: Match) -> str:
    conditions = [
        match.min_audio_s > 0 and f"at least {format_duration(match.min_audio_s)} of audio",
        match.max_audio_s < math.inf and f"at most {format_duration(match.max_audio_s)} of audio",
        match.request_class and f"class {match.request_class}",
        match.tenant and f"tenant {match.tenant}",
        match.language and f"language {LANGUAGES[match.language].title()}",
        match.task and f"task {match.task}",
        match.model and f"model {match.model}",
    ]
    stated = [condition for condition in conditions if isinstance(condition, str)]
    return f"requests with {' and '.join(stated)}" if stated else "all requests"


def _model(model: ModelPolicy) -> str:
    facts = [
        model.triton and f"Triton at {', '.join(model.triton)}",
        model.openai and f"OpenAI-compatible at {', '.join(model.openai)}",
        model.key_variable and f"its key in {model.key_variable}",
        model.embedded and f"embedded {model.embedded}",
        model.model and f"known there as {model.model}",
        model.max_tokens and f"up to {model.max_tokens} tokens",
        model.aliases and f"also called {', '.join(model.aliases)}",
        model.overflow and f"{_requests(model.overflow.match.match())} may overflow to {model.overflow.to}",
    ]
    return f"{model.name}: {'; '.join(fact for fact in facts if isinstance(fact, str))}"


def _access(access: AccessPolicy) -> list[str]:
    if access == AccessPolicy():
        return []
    keys = "every caller needs a key" if access.needs_keys else "no key is needed"
    header = f"; {access.tenant_header} names the tenant" if access.tenant_header else ""
    pages = f"; pages of {', '.join(access.origins)} may call" if access.origins else ""
    names = f"; it may be called as {', '.join(access.hosts)}" if access.hosts else ""
    tenants = (f"  {_tenant(access, each)}" for each in access.tenants)
    return [f"access: {keys}{header}{pages}{names}", *tenants]


def _tenant(access: AccessPolicy, tenant: TenantPolicy) -> str:
    rights = ", ".join(right for right in Right if right in access.rights(tenant)) or "do nothing"
    facts = [
        tenant.keys and f"keys {', '.join(map(str, tenant.keys))}; may {rights}",
        f"weight {tenant.weight:g}",
        f"class {tenant.default_class}" + (f", or {', '.join(tenant.classes)}" if tenant.classes else ""),
        tenant.max_requests and f"up to {tenant.max_requests} open requests",
        tenant.audio_per_minute and f"{format_duration(tenant.audio_per_minute)} of audio a minute",
    ]
    return f"{tenant.name}: {'; '.join(fact for fact in facts if isinstance(fact, str))}"


def _other_changes(policy: Policy) -> Iterator[str]:
    """Every other key that differs from its default."""
    changed = policy.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=_IN_WORDS)
    del changed["version"]
    for key, value in changed.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}: {_shown(setting)}" for inner, setting in value.items())
        else:
            yield f"{key}: {_shown(value)}"


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def likely_slips(policy: Policy) -> Iterator[str]:
    """Names that are valid, and that nothing else in the policy answers to."""
    access, ranked = policy.access, tuple(policy.classes)
    tenants = {} if access.needs_keys else {DEFAULT_TENANT: TenantPolicy(name=DEFAULT_TENANT)}
    tenants |= {each.name: each for each in access.tenants}
    matches = {each.name: each.match for each in policy.settings().objectives if policy.objectives}
    for name, match in matches.items():
        if why := _why_unmatched(match, tenants, ranked):
            yield f"objective {name!r} can cover no request: {why}"
    for model in policy.models:
        if model.overflow and (why := _why_unmatched(model.overflow.match.match(), tenants, ranked)):
            yield f"no request can overflow from {model.name}: {why}"
    known = ["default", *ranked, *(each.request_class for each in matches.values() if each.request_class)]
    for tenant in access.tenants:
        for name in dict.fromkeys([tenant.default_class, *(tenant.classes or ())]):
            if name not in known:
                cause = f"{tenant.name}'s class {name!r} is not in classes, so it ranks as default"
                yield cause + _meant(name, known)


def _why_unmatched(match: Match, tenants: dict[str, TenantPolicy], ranked: tuple[str, ...]) -> str | None:
    if match.tenant and match.tenant not in tenants:
        return f"the tenant {match.tenant!r} is not in access.tenants{_meant(match.tenant, tenants)}"
    callers = [each for each in tenants.values() if match.tenant in (None, each.name)]
    allowed = {name for each in callers for name in each.allowed_classes(ranked)}
    if any(each.classes is None for each in callers):
        allowed.add("live")  # their realtime sessions have it without asking
    if (wanted := match.request_class) is None or wanted in allowed:
        return None
    who = f"{match.tenant} may not" if match.tenant else "no tenant may"
    twins = sorted(name for name in allowed if folded(name) == folded(wanted))
    fix = _meant(wanted, twins if wanted in ranked else [*ranked, *sorted(allowed)])
    return f"{who} use the class {wanted!r}{fix or '; give it to one as default_class, or in its classes'}"


def _meant(name: str, known: Iterable[str]) -> str:
    return f"; did you mean {meant!r}?" if (meant := nearest(name, known)) else ""


def _notes(policy: Policy, settings: Settings) -> Iterator[str]:
    if settings.pinned_order and "candidates" in policy.model_fields_set:
        yield "candidates has no effect while an order is pinned"
    if settings.pinned_order is OrderName.SJF:
        yield "under a pinned sjf, long audio can wait until max_wait while the engine is overloaded"
    yield from likely_slips(policy)
    yield from _access_notes(policy.access)


def _access_notes(access: AccessPolicy) -> Iterator[str]:
    try:
        access.read_keys()
    except PolicyError as error:
        yield from (f"serve would refuse this here: {each.key}: {each.cause}" for each in error.problems)
    delegated = not access.needs_keys or any(Right.DELEGATE in access.rights(each) for each in access.tenants)
    if access.tenant_header and not delegated:
        yield "access.tenant_header has no effect, since no tenant may `delegate`"
    if not (access.tenant_header and delegated):
        reachable = () if access.needs_keys else (DEFAULT_TENANT,)
        keyless = (each.name for each in access.tenants if not each.keys and each.name not in reachable)
        yield from (f"no request can be of the tenant {name}, which has no key" for name in keyless)
