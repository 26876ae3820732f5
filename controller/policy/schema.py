"""The keys of a policy file. The reference in docs/policy.md is generated from these models."""

import math
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
    field_validator,
)

from controller.core.objectives import Match, Objective
from controller.core.settings import Goal, OrderName, Settings, WhenFull
from controller.core.traits import Task
from controller.languages import LANGUAGES, parse_language
from controller.policy.access import AccessPolicy
from controller.policy.api import ApiPolicy
from controller.policy.audio import AudioPolicy
from controller.policy.grpc import GrpcPolicy
from controller.policy.notation import format_duration
from controller.policy.realtime import RealtimePolicy
from controller.policy.repeats import distinct_keys, distinct_names
from controller.policy.spelling import folded, nearest
from controller.policy.trace import TracePolicy
from controller.policy.uploads import UploadsPolicy
from controller.policy.values import (
    Boolean,
    Count,
    Duration,
    Name,
    Percentile,
    PositiveDuration,
    PositiveNumber,
    Section,
    Words,
    one_of,
    whole_number,
)

VERSION = 1
_DEFAULT = Settings()


def known_version(version: int) -> int:
    if version > VERSION:
        raise ValueError(f"{version} is newer than this shortcue reads ({VERSION}); upgrade shortcue")
    return version


def _language_or_auto(text: str) -> str | None:
    try:
        return parse_language(text)
    except ValueError:
        if meant := nearest(text, LANGUAGES.values()):
            raise ValueError(f"unknown language {text!r}; did you mean {meant.title()!r}?") from None
        raise ValueError(f"unknown language {text!r}; give a code or name, such as en or English") from None


def _language(text: str) -> str:
    if (code := _language_or_auto(text)) is None:
        raise ValueError(f"{text!r} is not a language; name one, or leave this key out")
    return code


def _auto_or_count(value: object) -> object:
    if isinstance(value, str) and folded(value) == "auto":
        return "auto"
    if isinstance(value, str) and not value.strip()[:1].isdigit():
        guess = "; did you mean 'auto'?" if nearest(value, ["auto"]) else ""
        raise ValueError(f"{value!r} is neither 'auto' nor a number from 1 up{guess}")
    count = whole_number(value)
    if not isinstance(count, int) or count < 1:
        raise ValueError("must be 'auto' or a number from 1 up")
    return count


def _some_orders(orders: tuple[OrderName, ...]) -> tuple[OrderName, ...]:
    if not orders:
        raise ValueError("is empty; name at least one order, or leave this key out to allow all")
    return tuple(dict.fromkeys(orders))


_AS_LANGUAGE = WithJsonSchema({"title": "language", "type": "string"})
Language = Annotated[str, AfterValidator(_language), _AS_LANGUAGE]


class MatchPolicy(Section):
    min_audio: Duration = Field(0.0, description="Audio at least this long.")
    max_audio: PositiveDuration | None = Field(None, description="Audio at most this long.")
    request_class: Name | None = Field(None, alias="class", description="Requests of this class.")
    tenant: Name | None = Field(None, description="Requests of this tenant.")
    language: Language | None = Field(None, description="Speech in this language, given or detected.")
    task: Annotated[Task, one_of(Task)] | None = Field(None, description="Requests for this task.")

    @field_validator("max_audio")
    @classmethod
    def _leaves_a_range(cls, max_audio: float | None, info: ValidationInfo) -> float | None:
        min_audio = info.data.get("min_audio", 0.0)
        if max_audio is not None and min_audio > max_audio:
            raise ValueError(
                f"min_audio ({format_duration(min_audio)}) is above max_audio "
                f"({format_duration(max_audio)}), so no request can match"
            )
        return max_audio

    def match(self) -> Match:
        return Match(
            min_audio_s=self.min_audio,
            max_audio_s=math.inf if self.max_audio is None else self.max_audio,
            request_class=self.request_class,
            tenant=self.tenant,
            language=self.language,
            task=self.task,
        )


class ObjectivePolicy(Section):
    name: Name = Field(
        "objective-N", description="Its name in logs and metrics. N is its place in the list, from 1."
    )
    match: MatchPolicy = Field(
        MatchPolicy(), description="The requests that it covers: those that meet every key given."
    )
    percentile: Percentile = Field(95.0, description="The share of them that must be on time, in per cent.")
    within: PositiveDuration = Field(description="The latency allowed. Required.", examples=["2s"])
    per_audio_second: Duration = Field(0.0, description="Added to `within` for each second of audio.")

    def objective(self) -> Objective:
        return Objective(self.name, self.percentile, self.within, self.per_audio_second, self.match.match())


class QueuePolicy(Section):
    max_requests: Count = Field(_DEFAULT.max_requests, description="The most requests that the queue holds.")
    max_audio: PositiveDuration = Field(
        _DEFAULT.max_audio_s, description="The most audio in those requests together."
    )
    when_full: Annotated[WhenFull, one_of(WhenFull)] = Field(
        _DEFAULT.when_full,
        description="What a full queue does with a new request: refuse it, make it wait for room, "
        "or put out one not yet begun that is of a less important class, or else longer.",
    )


class RetriesPolicy(Section):
    attempts: Count = Field(
        _DEFAULT.attempts, description="The most times that a window is sent. 1 turns retries off."
    )
    budget: PositiveNumber = Field(
        _DEFAULT.retry_budget, description="Retries that each successful window earns, beyond a reserve."
    )


class BackendPolicy(Section):
    max_tokens: Count | None = Field(
        None, description="The most tokens that the model can emit for one window. Unset: the model's own."
    )
    default_language: Annotated[str, AfterValidator(_language_or_auto), _AS_LANGUAGE] | None = Field(
        None, description="Used when a request names no language. Unset: the model detects it, if it can."
    )
    timeout: PositiveDuration = Field(
        _DEFAULT.window_timeout_s, description="A window with no answer after this long is taken back."
    )


class GatePolicy(Section):
    sensitivity: PositiveNumber = Field(
        _DEFAULT.gate_sensitivity,
        description="Above 1, a change of load is seen sooner, with more false alarms; below 1, later.",
    )


class Policy(Section):
    """What the operator asks of shortcue."""

    version: Annotated[Count, AfterValidator(known_version)] = Field(
        description=f"The version of this file format: {VERSION}. Required.", examples=[VERSION]
    )
    mode: Annotated[Literal["enforce", "observe"], one_of("enforce", "observe")] = Field(
        "enforce",
        description="`observe` forwards everything at once, and reports what the policy would have done.",
    )
    objectives: Annotated[tuple[ObjectivePolicy, ...], WrapValidator(distinct_names("objective"))] = Field(
        (), description="Latency objectives. With none, the built-in ones apply."
    )
    order: Annotated[Literal["adaptive"] | OrderName, one_of("adaptive", OrderName)] = Field(
        "adaptive", description="Pins the order of the queue, or lets the control loop choose it."
    )
    candidates: Annotated[Words[Annotated[OrderName, one_of(OrderName)]], AfterValidator(_some_orders)] = (
        Field(_DEFAULT.candidates, description="The orders that `adaptive` may choose from.")
    )
    goal: Annotated[Goal, one_of(Goal)] = Field(
        _DEFAULT.goal,
        description="With `latency`, objectives cap a learned in-flight limit; `throughput` lifts the cap.",
    )
    in_flight: Annotated[Literal["auto"] | Count, BeforeValidator(_auto_or_count)] = Field(
        "auto", description="The most windows that each replica is sent at once. `auto` learns it."
    )
    learning: Boolean = Field(
        _DEFAULT.learning, description="`false` freezes κ, the latency models and the in-flight limits."
    )
    max_wait: PositiveDuration = Field(
        _DEFAULT.max_wait_s, description="A request whose next window has waited this long ends with a 503."
    )
    queue: QueuePolicy = Field(QueuePolicy(), description="The bound on waiting requests.")
    classes: Words[Name] = Field(
        _DEFAULT.classes,
        description="Request classes, most important first. One that is not listed ranks with `default`.",
    )
    retries: RetriesPolicy = Field(RetriesPolicy(), description="When a failed window is sent again.")
    backend: BackendPolicy = Field(BackendPolicy(), description="What to assume of the model.")
    gate: GatePolicy = Field(GatePolicy(), description="When `adaptive` reconsiders its choice.")
    starting_kappa: Annotated[dict[Language, PositiveNumber], WrapValidator(distinct_keys(_language))] = (
        Field({}, description="Tokens per second of audio to assume for a language until it is learned.")
    )
    audio: AudioPolicy = Field(AudioPolicy(), description="Limits on recordings, and how they are cut.")
    api: ApiPolicy = Field(ApiPolicy(), description="How the OpenAI routes behave.")
    grpc: GrpcPolicy = Field(GrpcPolicy(), description="How the gRPC door behaves, if it is open.")
    realtime: RealtimePolicy = Field(RealtimePolicy(), description="Limits on live transcription.")
    uploads: UploadsPolicy = Field(UploadsPolicy(), description="Bounds on all uploads together.")
    access: AccessPolicy = Field(AccessPolicy(), description="Who may call, and as which tenant.")
    trace: TracePolicy = Field(TracePolicy(), description="Records the traffic, for `shortcue plan`.")

    def settings(self) -> Settings:
        return Settings(
            objectives=tuple(each.objective() for each in self.objectives) or _DEFAULT.objectives,
            pinned_order=None if self.order == "adaptive" else self.order,
            candidates=self.candidates,
            goal=self.goal,
            in_flight=None if self.in_flight == "auto" else self.in_flight,
            max_wait_s=self.max_wait,
            max_requests=self.queue.max_requests,
            max_audio_s=self.queue.max_audio,
            when_full=self.queue.when_full,
            classes=self.classes,
            window_timeout_s=self.backend.timeout,
            attempts=self.retries.attempts,
            retry_budget=self.retries.budget,
            observing=self.mode == "observe",
            learning=self.learning,
            gate_sensitivity=self.gate.sensitivity,
            starting_kappa=dict(self.starting_kappa),
            tenant_weights=self.access.weights(),
        )
