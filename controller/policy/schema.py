"""The keys of a policy file. Their docstrings are the reference in docs/policy.md."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from controller.core.orders import OrderName
from controller.core.overflow import Overflow, chain
from controller.core.request import Task
from controller.core.settings import Goal, Settings, WhenFull
from controller.core.slo import Match, Objective
from controller.languages import LANGUAGES, parse_language
from controller.policy.access import AccessPolicy
from controller.policy.callbacks import callback_prefix
from controller.policy.model_names import fit_for_header, naming_mistakes, resolve
from controller.policy.problems import KeyPath, folded, nearest
from controller.policy.values import (
    Boolean,
    ByteSize,
    Count,
    Duration,
    Name,
    Number,
    Percentile,
    PositiveDuration,
    PositiveNumber,
    Section,
    Words,
    distinct_keys,
    distinct_names,
    format_duration,
    format_size,
    mistakes_at,
    one_of,
    parse_whole_number,
)

VERSION = 1

# In seconds. They also bound what a realtime client may set for its own session.
LEAD_RANGE = (0, 5)
HANGOVER_RANGE = (0, 10)
SEGMENT_RANGE = (2, 30)
MOST_DUE_S = 365 * 24 * 3600

_MIN_TRACE_BYTES = 16_000
_DEFAULT = Settings()


def _between(least_s: int, most_s: int) -> AfterValidator:
    def check(seconds: float) -> float:
        if not least_s <= seconds <= most_s:
            raise ValueError(f"must be from {least_s}s to {most_s}s")
        return seconds

    return AfterValidator(check)


def _folder(folder: str, if_unset: str) -> str:
    if not folder.strip() or not folder.isprintable():
        raise ValueError(f"{folder!r} is not a folder's name; leave this key out to {if_unset}")
    try:
        Path(folder.strip()).expanduser()
    except RuntimeError:
        raise ValueError(f"{folder!r} starts with an unknown home folder; write it in full") from None
    return folder.strip()


def _trace_folder(folder: str) -> str:
    return _folder(folder, "record nothing")


def _jobs_folder(folder: str) -> str:
    return _folder(folder, "use the default")


def _trace_size(size_bytes: int) -> int:
    if size_bytes < _MIN_TRACE_BYTES:
        raise ValueError(f"must be at least {format_size(_MIN_TRACE_BYTES)}, which holds about 100 requests")
    return size_bytes


def _known_version(version: int) -> int:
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
    if isinstance(value, str):
        if folded(value) == "auto":
            return "auto"
        if not value.strip()[:1].isdigit():
            guess = "; did you mean 'auto'?" if nearest(value, ["auto"]) else ""
            raise ValueError(f"{value!r} is neither 'auto' nor a number from 1 up{guess}")
        value = parse_whole_number(value)
    if not isinstance(value, int) or value < 1:
        raise ValueError("must be 'auto' or a number from 1 up")
    return value


def _some_orders(orders: tuple[OrderName, ...]) -> tuple[OrderName, ...]:
    if not orders:
        raise ValueError("is empty; name at least one order, or leave this key out to allow all")
    return tuple(dict.fromkeys(orders))


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):  # it may be the key itself, so it is not quoted
        raise ValueError("must be an environment variable's name in capitals, such as VENDOR_KEY")
    return name


_AS_LANGUAGE = WithJsonSchema({"title": "language", "type": "string"})
Language = Annotated[str, AfterValidator(_language), _AS_LANGUAGE]
Version = Annotated[Count, AfterValidator(_known_version), Field(examples=[VERSION])]
Order = Annotated[OrderName, one_of(OrderName)]
Skip = Literal["nothing", "silence", "non_speech"]
Mode = Literal["enforce", "observe"]


class MatchPolicy(Section):
    min_audio: Duration = 0.0
    """Audio at least this long."""
    max_audio: PositiveDuration | None = None
    """Audio at most this long."""
    request_class: Name | None = Field(None, alias="class")
    """Requests of this class."""
    tenant: Name | None = None
    """Requests of this tenant."""
    language: Language | None = None
    """Speech in this language, given or detected."""
    task: Annotated[Task, one_of(Task)] | None = None
    """Requests for this task."""
    model: Name | None = None
    """Requests for this model, even if they overflow."""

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
        audio_s = (self.min_audio, self.max_audio or math.inf)
        return Match(*audio_s, self.request_class, self.tenant, self.language, self.task, self.model)


class ObjectivePolicy(Section):
    name: Name = "objective-N"
    """For logs and metrics. N counts from 1."""
    match: MatchPolicy = MatchPolicy()
    """It covers requests that meet every key given."""
    percentile: Percentile = 95.0
    """The percentage that must meet the target."""
    within: PositiveDuration = Field(examples=["2s"])
    """The latency target. Required."""
    per_audio_second: Duration = 0.0
    """Added to `within` for each second of audio."""
    max_wait: PositiveDuration | None = None
    """In place of the policy's. At least `within`."""

    @field_validator("max_wait")
    @classmethod
    def _allows_the_target(cls, max_wait: float, info: ValidationInfo) -> float:
        if max_wait < (within := info.data.get("within", 0.0)):
            raise ValueError(f"is below within ({format_duration(within)}), so requests would expire on time")
        return max_wait

    def objective(self) -> Objective:
        match = self.match.match()
        return Objective(self.name, self.percentile, self.within, self.per_audio_second, match, self.max_wait)


class OverflowPolicy(Section):
    to: Name = Field(examples=["small"])
    """That model's name. Required."""
    match: MatchPolicy = MatchPolicy()
    """The requests that may move, with the keys of an SLO's `match`."""


class ModelPolicy(Section):
    name: Annotated[Name, AfterValidator(fit_for_header)] = Field(examples=["large"])
    """What clients send as `model`. Required."""
    triton: Words[Name] = ()
    """Its replicas, as for `--triton`."""
    openai: Words[Name] = ()
    """Or as for `--openai`."""
    key_variable: Annotated[str, AfterValidator(_variable)] | None = None
    """Holds their key, in place of `SHORTCUE_BACKEND_API_KEY`."""
    embedded: Name | None = None
    """Or weights for an embedded Triton."""
    model: Name | None = None
    """The server's name for it, as for `--model`."""
    max_tokens: Count | None = None
    """In place of `backend.max_tokens`."""
    aliases: Words[Name] = ()
    """Its other names."""
    overflow: OverflowPolicy | None = None
    """Where requests go that it cannot serve in time."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        given = [key for key in ("triton", "openai", "embedded") if getattr(self, key)]
        if not given:
            raise ValueError("needs one of triton, openai and embedded, as in 'triton: localhost:8001'")
        if len(given) > 1:
            raise ValueError(f"has {' and '.join(given)}; give one, as a model's replicas must be alike")
        if self.key_variable and not self.openai:
            raise mistakes_at({("key_variable",): "can be used only with openai"})
        if self.embedded and self.model:
            raise mistakes_at({("model",): "is a server's name for it, so it cannot be used with embedded"})
        return self

    @property
    def overflows_to(self) -> str | None:
        return self.overflow.to if self.overflow else None


class QueuePolicy(Section):
    max_requests: Count = _DEFAULT.max_requests
    """The most requests in each model's queue."""
    max_audio: PositiveDuration = _DEFAULT.max_audio_s
    """Their most audio together."""
    when_full: Annotated[WhenFull, one_of(WhenFull)] = _DEFAULT.when_full
    """`shed` drops a request not yet begun, of a lower class or else longer."""


class RetriesPolicy(Section):
    attempts: Count = _DEFAULT.attempts
    """The most tries for a window. 1 turns retries off."""
    budget: PositiveNumber = _DEFAULT.retry_budget
    """Retries that each successful window earns, beyond a reserve."""


class BackendPolicy(Section):
    max_tokens: Count | None = None
    """The token cap for one window. Unset: the model's own."""
    default_language: Annotated[str, AfterValidator(_language_or_auto), _AS_LANGUAGE] | None = None
    """For requests that name none. Unset: detected, if the model can."""
    timeout: PositiveDuration = _DEFAULT.window_timeout_s
    """A longer backend call is cancelled."""


class GatePolicy(Section):
    sensitivity: PositiveNumber = _DEFAULT.gate_sensitivity
    """Above 1, a change of load is seen sooner, with more false alarms; below 1, later."""


class ApiPolicy(Section):
    aliases: Words[Name] = ("whisper-1", "gpt-transcribe", "gpt-4o-transcribe", "gpt-4o-mini-transcribe")
    """Other names for the default model. `'*'` accepts any."""
    force_stream_usage: Boolean = False
    """End every stream with its token counts, unasked."""
    keep_alive: PositiveDuration = 15.0
    """A stream quiet for this long gets an empty delta, to keep proxies waiting."""
    upload_stall: PositiveDuration = 60.0
    """An upload quiet for this long gets a 408."""
    idle_timeout: PositiveDuration = 120.0
    """Closes a connection that neither sends a request nor reads its reply."""
    max_idle_connections: Count = 10_000
    """Past this many, the one idle longest is closed."""


class AudioPolicy(Section):
    max_upload: ByteSize = 4 * 2**30
    """A larger file gets a 413."""
    max_duration: PositiveDuration = 8 * 3600.0
    """A longer recording gets a 413."""
    window: Annotated[Duration, _between(2, 30)] = 30.0
    """The longest window, if the model's token cap allows."""
    skip: Annotated[Skip, one_of(get_args(Skip))] = "silence"
    """What is not sent to the backend. `non_speech` can lose faint words."""
    silence_dbfs: Number = Field(-85.0, le=0)
    """Sound below this level is silence."""
    speech_margin_db: PositiveNumber = 4.0
    """Sound this far above the background noise is speech."""
    lead: Annotated[Duration, _between(0, 5)] = 0.2
    """Audio kept between a skipped stretch and speech."""
    hangover: Annotated[Duration, _between(0, 5)] = 0.3
    """Likewise after speech."""
    max_pause: PositiveDuration = 3.0
    """In a long recording, a skippable stretch this long ends its window."""
    beams: Count = Field(5, le=16)
    """Beam width for recordings over 30s, where the backend has one. Clips use 1."""
    decode_threads: Count | None = None
    """For clips, and as many for long recordings. Unset: one a core."""


class GrpcPolicy(Section):
    allow_admin: Boolean = False
    """Pass on calls that list, load or unload models, or change Triton's settings."""
    allow_shared_memory: Boolean = False
    """Pass on calls and tensors that use shared memory."""
    complete_text: Boolean = True
    """Check and repair each row's text, like an upload's."""
    max_message: ByteSize = 256 * 2**20
    """A larger request gets `RESOURCE_EXHAUSTED`."""
    max_memory: ByteSize = 2 * 2**30
    """All open requests together. Past it, another is refused as by a full queue."""


class RealtimePolicy(Section):
    threshold: Number = Field(0.5, ge=0, le=1)
    """From 0 to 1: how far above the background speech must be."""
    lead: Annotated[Duration, _between(*LEAD_RANGE)] = 0.3
    """Audio kept before speech."""
    hangover: Annotated[Duration, _between(*HANGOVER_RANGE)] = 0.5
    """A pause this long ends an utterance."""
    max_segment: Annotated[Duration, _between(*SEGMENT_RANGE)] = 15.0
    """A longer utterance is cut where its second half is quietest."""
    context: Boolean = True
    """Prompt each utterance with the text before it, if the model can."""
    beams: Count = Field(5, le=16)
    """Beam width, where the backend has one."""
    max_connections: Count = 200
    """One more gets a 429."""
    max_buffered: Annotated[Duration, _between(SEGMENT_RANGE[1], 3600)] = 300.0
    """The most audio awaiting text on one connection."""
    max_speed: Number = Field(4.0, ge=1)
    """How many times real time a client may send at, after a burst of `max_buffered`."""
    idle_timeout: PositiveDuration = 120.0
    """Closes a connection that sends nothing and is owed no text."""


class TracePolicy(Section):
    folder: Annotated[str, AfterValidator(_trace_folder)] | None = None
    """For its files. Unset: nothing is recorded."""
    max_size: Annotated[ByteSize, AfterValidator(_trace_size)] = 256_000_000
    """Past this total, the oldest file is deleted. A request takes about 180 bytes."""


class UploadsPolicy(Section):
    max_open: Count = Field(4096, ge=2)
    """Uploads in progress. Another gets a 429."""
    min_rate: ByteSize = 2**10
    """An upload that falls `api.upload_stall` behind this much a second gets a 408."""
    max_memory: ByteSize = 256 * 2**20
    """Memory for files not yet decoded. Past it they go to disk."""
    max_spool: ByteSize = 16 * 2**30
    """Disk for files not yet decoded. Past it an upload gets a 429."""
    max_decoded: ByteSize = 2 * 2**30
    """Memory for decoded audio, half for clips and half for long recordings. Past it, decoding waits."""


class JobsPolicy(Section):
    folder: Annotated[str, AfterValidator(_jobs_folder)] | None = None
    """The store. Unset: `shortcue/jobs` under `XDG_STATE_HOME`."""
    default_due: Annotated[Duration, _between(0, MOST_DUE_S)] = 24 * 3600.0
    """For a job that gives no `due`."""
    keep: PositiveDuration = 7 * 24 * 3600.0
    """How long an ended job is kept."""
    max_jobs: Count = 1_000_000
    """The most jobs stored, ended or not."""
    max_size: ByteSize = 32 * 2**30
    """Disk for their audio and text."""
    callbacks: Words[Annotated[str, AfterValidator(callback_prefix)]] = ()
    """The prefixes allowed for `callback_url`."""


class Policy(Section):
    """What the operator asks of shortcue."""

    version: Version
    """The file format's version: 1. Required."""
    mode: Annotated[Mode, one_of(get_args(Mode))] = "enforce"
    """`observe` forwards everything at once, and reports what enforcing would do."""
    objectives: Annotated[tuple[ObjectivePolicy, ...], distinct_names("objective")] = ()
    """The latency SLOs. With none, the built-in ones apply."""
    models: tuple[ModelPolicy, ...] = ()
    """In place of `--triton`, `--openai` and `--model`. The first is the default."""
    order: Annotated[Literal["adaptive"] | OrderName, one_of(["adaptive", *OrderName])] = "adaptive"
    """The scheduling order. `adaptive` leaves it to the control loop."""
    candidates: Annotated[Words[Order], AfterValidator(_some_orders)] = _DEFAULT.candidates
    """The orders that `adaptive` may choose from."""
    goal: Annotated[Goal, one_of(Goal)] = _DEFAULT.goal
    """With `latency`, tight SLOs limit how full a replica may be; `throughput` lifts those limits."""
    in_flight: Annotated[Literal["auto"] | Count, BeforeValidator(_auto_or_count)] = "auto"
    """The concurrency limit: windows at once on each replica. `auto` learns it."""
    learning: Boolean = _DEFAULT.learning
    """`false` freezes κ, the latency models and the in-flight limits."""
    max_wait: PositiveDuration = _DEFAULT.max_wait_s
    """A window that waits this long, and past its SLOs, fails its request with a 503."""
    queue: QueuePolicy = QueuePolicy()
    """Admission control."""
    classes: Words[Name] = _DEFAULT.classes
    """Most important first, for shedding. Unlisted ones rank with `default`."""
    retries: RetriesPolicy = RetriesPolicy()
    """When a failed window is sent again."""
    backend: BackendPolicy = BackendPolicy()
    """What to assume of the model."""
    gate: GatePolicy = GatePolicy()
    """When `adaptive` reconsiders its choice."""
    starting_kappa: Annotated[dict[Language, PositiveNumber], distinct_keys(_language)] = Field({})
    """Each language's tokens per second of audio, until learned."""
    audio: AudioPolicy = AudioPolicy()
    """Recordings, and their cutting."""
    api: ApiPolicy = ApiPolicy()
    """The OpenAI-compatible HTTP API."""
    grpc: GrpcPolicy = GrpcPolicy()
    """Triton's APIs, which `--grpc-port` turns on."""
    realtime: RealtimePolicy = RealtimePolicy()
    """Live transcription through the Realtime API."""
    uploads: UploadsPolicy = UploadsPolicy()
    """Bounds on all uploads together."""
    jobs: JobsPolicy = JobsPolicy()
    """Stored recordings with a due time."""
    access: AccessPolicy = AccessPolicy()
    """Who may call, and as which tenant."""
    trace: TracePolicy = TracePolicy()
    """Records the traffic, for `shortcue plan`."""

    @model_validator(mode="after")
    def _models_agree(self) -> Self:
        if mistakes := naming_mistakes(self.models, self._model_references()):
            raise mistakes_at(mistakes)
        return self

    def _model_references(self) -> Iterator[tuple[KeyPath, str | None]]:
        for index, objective in enumerate(self.objectives):
            yield ("objectives", index, "match", "model"), objective.match.model
        for index, model in enumerate(self.models):
            if model.overflow:
                yield ("models", index, "overflow", "to"), model.overflow.to
                yield ("models", index, "overflow", "match", "model"), model.overflow.match.model

    def overflow_rules(self) -> dict[str, Overflow]:
        """By the model that they are of. Observe mode changes nothing for clients, and so has none."""
        models = self.models if self.mode == "enforce" else ()
        return {it.name: Overflow(it.overflow.to, it.overflow.match.match()) for it in models if it.overflow}

    def model_named(self, name: str | None) -> str | None:
        """The model that has this name or alias, or None. It is empty for the one that is not listed."""
        return resolve(name, self.models, self.api.aliases)

    def settings(self, model: str | None = None) -> Settings:
        """For one model's queue, it leaves out the objectives of requests that can never come there."""
        objectives = tuple(each.objective() for each in self.objectives) or _DEFAULT.objectives
        rules = self.overflow_rules()
        senders = [name for name in rules if model in list(chain(name, rules))]
        met_here = tuple(each for each in objectives if each.match.model in (None, model, *senders))
        return Settings(
            # The core needs at least one, and tells the built-in ones by identity.
            objectives=met_here if model and 0 < len(met_here) < len(objectives) else objectives,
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
            starting_kappa={(code, Task.TRANSCRIBE): kappa for code, kappa in self.starting_kappa.items()},
            tenant_weights=self.access.weights(),
        )
