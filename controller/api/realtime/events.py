"""The protocol's events in both directions, and the session's settings that they carry.

Every mistake of the client's is an InvalidRequestError that names its field.
"""

import base64
import json
import secrets
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from controller.api.exchange import Problem, fail
from controller.api.options import (
    languages_field,
    languages_of,
    logprobs_field,
    prompt_with,
)
from controller.audio.samples import Encoding
from controller.audio.turns import TurnRules
from controller.core.request import Attributes
from controller.policy import Policy
from controller.policy.model_names import undated
from controller.policy.schema import HANGOVER_RANGE, LEAD_RANGE, SEGMENT_RANGE
from controller.service.errors import InvalidRequestError
from controller.service.live import Committed, Completed, Failed, Note, SpeechStarted, SpeechStopped, Text
from controller.service.options import Options, fit
from controller.service.services import Services

_INPUT = "session.audio.input"
_MODELS_WITHOUT_TURNS = ("gpt-live-transcribe", "gpt-realtime-whisper")  # their clients expect to commit
_ENCODINGS = {"audio/pcm": Encoding.PCM16, "audio/pcmu": Encoding.MU_LAW, "audio/pcma": Encoding.A_LAW}
_THRESHOLD_SPAN = 5  # 0 and 1 give a margin this many times below and above that of 0.5
# Times the policy's hangover. OpenAI's longest waits are also each twice the next.
_EAGERNESS = {"low": 2.0, "medium": 1.0, "auto": 1.0, "high": 0.5}
_LOGPROBS = "item.input_audio_transcription.logprobs"
_TURN_SETTINGS = ("threshold", "prefix_padding_ms", "silence_duration_ms", "max_segment_ms")
_AUDIO_ITEM = {"status": "completed", "content": [{"type": "input_audio", "transcript": None}]}
_MAX_EVENT_ID_CHARACTERS = 512
_MAX_SHOWN_CHARACTERS = 100
_MAX_PROMPT_CHARACTERS = 8192
# Parsing holds up every other connection, and audio is the only long thing in an event.
_MAX_VALUES = 10_000

Event = dict[str, object]
_Word = Annotated[str, Field(max_length=200)]


class _Fields(BaseModel):
    """A field that is left out keeps its value. `model_fields_set` tells that from null."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Format(_Fields):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None


class Transcription(_Fields):
    model: _Word | None = None
    language: _Word | None = None
    languages: list[_Word] | None = None
    prompt: str | None = Field(None, max_length=_MAX_PROMPT_CHARACTERS)
    keywords: list[_Word] | None = Field(None, max_length=100)
    delay: object = None  # ignored, like the other fields of no set type


class TurnDetection(_Fields):
    """Whisper cannot judge whether a thought is complete, so `semantic_vad` too goes by pauses."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    threshold: float | None = Field(None, ge=0, le=1)
    prefix_padding_ms: int | None = Field(None, ge=1000 * LEAD_RANGE[0], le=1000 * LEAD_RANGE[1])
    silence_duration_ms: int | None = Field(None, ge=1000 * HANGOVER_RANGE[0], le=1000 * HANGOVER_RANGE[1])
    max_segment_ms: int | None = Field(None, ge=1000 * SEGMENT_RANGE[0], le=1000 * SEGMENT_RANGE[1])  # ours
    create_response: object = None
    interrupt_response: object = None
    idle_timeout_ms: object = None


class AudioInput(_Fields):
    format: Format | None = None
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = None
    noise_reduction: object = None


class _Audio(_Fields):
    input: AudioInput | None = None


class Session(_Fields):
    type: Literal["transcription"] = "transcription"
    audio: _Audio | None = None
    include: list[_Word] | None = None
    id: object = None  # these two let a client send back the session that it was given
    kind: object = Field(None, alias="object")

    @property
    def input(self) -> AudioInput:
        return (self.audio and self.audio.input) or AudioInput()


def new_session_id() -> str:
    return f"sess_{secrets.token_hex(10)}"


def parse_event(message: object) -> Event:
    if not isinstance(message, str):
        advice = "Send events as JSON text, with audio as base64 in input_audio_buffer.append."
        raise InvalidRequestError(f"A binary message is not an event. {advice}", code="invalid_event")
    if len(message) > _MAX_VALUES and message.count(",") > _MAX_VALUES:
        raise InvalidRequestError(f"An event may hold at most {_MAX_VALUES} values.", code="invalid_event")
    try:
        event = json.loads(message)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The event is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(event, dict):
        raise InvalidRequestError("An event must be a JSON object.", code="invalid_event")
    return event


def audio_of(event: Event) -> bytes:
    audio = event.get("audio")
    if not isinstance(audio, str):
        message = "audio is required, as a base64 string."
        raise InvalidRequestError(message, param="audio", code="missing_required_parameter")
    try:  # some encoders wrap their lines
        return base64.b64decode(audio.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError as error:
        raise InvalidRequestError(f"audio is not valid base64: {error}.", param="audio") from None


def update_of(event: Event) -> Session:
    if not isinstance(event.get("session"), dict):
        message = "session is required, as an object."
        raise InvalidRequestError(message, param="session", code="missing_required_parameter")
    try:
        return Session.model_validate(event["session"])
    except ValidationError as errors:
        error = errors.errors()[0]
        param = ".".join(["session", *map(str, error["loc"])])[:_MAX_SHOWN_CHARACTERS]
        if error["type"] == "extra_forbidden":
            message = f"{param} is not a field of a transcription session."
            raise InvalidRequestError(message, param=param, code="unknown_parameter") from None
        cause = "Input should be an object" if error["type"] == "model_type" else error["msg"]
        raise InvalidRequestError(f"{param}: {cause}.", param=param) from None


def unknown_type(kind: object) -> InvalidRequestError:
    shown = repr(kind[:_MAX_SHOWN_CHARACTERS]) if isinstance(kind, str) else "An event with no type"
    return InvalidRequestError(
        f"{shown} is not an event of a transcription session. It takes session.update and "
        "input_audio_buffer.append, .commit and .clear.",
        param="type",
    )


@dataclass(frozen=True, slots=True)
class SessionConfig:
    """The policy's at first, and then as the client updates it."""

    model: str  # as the client named it
    served_by: str  # that model's name in the policy
    threshold: float
    prefix_padding_ms: int
    silence_duration_ms: int
    max_segment_ms: int | None = None  # not in the protocol, so shown only to a client that sets it
    detects_turns: bool = True
    format: str = "audio/pcm"
    languages: tuple[str, ...] = ()
    prompt: str = ""
    keywords: tuple[str, ...] = ()
    logprobs: bool = False

    @classmethod
    def usual(cls, services: Services, model: str | None = None) -> "SessionConfig":
        """A `model` that is not served is ignored, since clients put any of OpenAI's in the URL."""
        chosen, usual = (
            services.models.find(model) or services.models.default,
            services.policy.current.realtime,
        )
        return cls(
            chosen.name or chosen.model,
            chosen.name,
            usual.threshold,
            round(1000 * usual.lead),
            round(1000 * usual.hangover),
        )

    @property
    def language(self) -> str | None:
        return self.languages[0] if len(self.languages) == 1 else None

    @property
    def encoding(self) -> Encoding:
        return _ENCODINGS[self.format]

    def rules(self, policy: Policy) -> TurnRules | None:
        if not self.detects_turns:
            return None
        return TurnRules(
            policy.audio.speech_margin_db * _THRESHOLD_SPAN ** (2 * self.threshold - 1),
            self.prefix_padding_ms / 1000,
            self.silence_duration_ms / 1000,
            self.max_segment_ms / 1000 if self.max_segment_ms else policy.realtime.max_segment,
        )

    def options(self, attributes: Attributes) -> Options:
        return Options(
            replace(attributes, language=self.language, model=self.served_by),
            prompt_with(self.keywords, self.prompt),
            languages=self.languages,
            logprobs=self.logprobs,
        )

    def updated(self, session: Session, services: Services) -> "SessionConfig":
        """Raises RequestError for what the backend cannot do."""
        policy = services.policy.current
        config = replace(self, **self._changes(session, policy))
        if transcription := session.input.transcription:
            try:
                if name := transcription.model:
                    is_optional = undated(name) in _MODELS_WITHOUT_TURNS
                    if chosen := services.models.find(name) if is_optional else services.models.choose(name):
                        config = replace(config, served_by=chosen.name)
                # With a model that has never been up, each utterance is checked instead.
                if able := services.models.named(config.served_by).fleet.capabilities:
                    fit(config.options(Attributes()), able, policy.backend.default_language)
            except InvalidRequestError as error:
                error.param = f"{_INPUT}.transcription.{error.param}"
                raise
        return config

    @staticmethod
    def _changes(session: Session, policy: Policy) -> dict[str, Any]:
        update = session.input
        changes = _transcription_changes(update.transcription) if update.transcription else {}
        if update.format:
            kind, rate_hz = update.format.type, _ENCODINGS[update.format.type].rate_hz
            if update.format.rate not in (None, rate_hz):
                raise InvalidRequestError(f"{kind} must be at {rate_hz} Hz.", param=f"{_INPUT}.format.rate")
            changes["format"] = kind
        if "turn_detection" in update.model_fields_set:
            changes["detects_turns"] = update.turn_detection is not None
        if turns := update.turn_detection:
            if turns.type == "semantic_vad":
                hangover_s = _EAGERNESS[turns.eagerness or "auto"] * policy.realtime.hangover
                changes["silence_duration_ms"] = round(1000 * min(hangover_s, HANGOVER_RANGE[1]))
            changes |= turns.model_dump(include=set(_TURN_SETTINGS), exclude_none=True)
        if "include" in session.model_fields_set:
            changes["logprobs"] = _LOGPROBS in (session.include or ())
        return changes

    def as_json(self, session_id: str) -> dict[str, object]:
        turns = {name: value for name in _TURN_SETTINGS if (value := getattr(self, name)) is not None}
        rate = {"rate": self.encoding.rate_hz} if self.encoding is Encoding.PCM16 else {}
        audio_input = {
            "format": {"type": self.format, **rate},
            "transcription": {
                "model": self.model,
                "language": self.language,
                **({"languages": self.languages} if len(self.languages) > 1 else {}),
                "prompt": self.prompt,
                "keywords": self.keywords,
            },
            "noise_reduction": None,
            "turn_detection": {"type": "server_vad", **turns} if self.detects_turns else None,
        }
        return {
            "id": session_id,
            "object": "realtime.transcription_session",
            "type": "transcription",
            "audio": {"input": audio_input},
            "include": [_LOGPROBS] if self.logprobs else None,
        }


def _transcription_changes(update: Transcription) -> dict[str, Any]:
    changes: dict[str, Any] = {"model": update.model} if update.model else {}
    if undated(update.model) in _MODELS_WITHOUT_TURNS:
        changes["detects_turns"] = False
    if update.language:
        changes["languages"] = languages_of([update.language], f"{_INPUT}.transcription.language")
    elif update.model_fields_set & {"language", "languages"}:
        changes["languages"] = languages_of(update.languages or (), f"{_INPUT}.transcription.languages")
    if "prompt" in update.model_fields_set:
        changes["prompt"] = update.prompt or ""
    if "keywords" in update.model_fields_set:
        changes["keywords"] = tuple(update.keywords or ())
    return changes


def error_event(problem: Problem, client_event_id: object = None) -> Event:
    shown_id = client_event_id[:_MAX_EVENT_ID_CHARACTERS] if isinstance(client_event_id, str) else None
    return {"type": "error", "error": problem.details() | {"event_id": shown_id}}


def events_for(note: Note) -> list[Event]:
    match note:
        case SpeechStarted(item_id, at_ms):
            return [_buffer_event("speech_started", item_id, audio_start_ms=at_ms)]
        case SpeechStopped(item_id, at_ms):
            return [_buffer_event("speech_stopped", item_id, audio_end_ms=at_ms)]
        case Committed(item_id, previous):
            item = {
                "id": item_id,
                "object": "realtime.item",
                "type": "message",
                "role": "user",
                **_AUDIO_ITEM,
            }
            return [
                _buffer_event("committed", item_id, previous_item_id=previous),
                {"type": "conversation.item.added", "item": item, "previous_item_id": previous},
                {"type": "conversation.item.done", "item": item, "previous_item_id": previous},
            ]
        case Text(item_id, text):
            return [_text_event("delta", item_id, delta=text)]
        case Completed(item_id, transcript, audio_s, language, scored, model):
            usage = {"type": "duration", "seconds": round(audio_s, 3)}
            fields = languages_field(language) | ({} if scored is None else logprobs_field(scored))
            fields |= {"model": model} if model else {}
            return [_text_event("completed", item_id, transcript=transcript, usage=usage, **fields)]
        case Failed(item_id, error, record):
            return [_text_event("failed", item_id, error=fail(record, error).details())]


def _buffer_event(name: str, item_id: str, **fields: object) -> Event:
    return {"type": f"input_audio_buffer.{name}", "item_id": item_id, **fields}


def _text_event(name: str, item_id: str, **fields: object) -> Event:
    kind = f"conversation.item.input_audio_transcription.{name}"
    return {"type": kind, "item_id": item_id, "content_index": 0, **fields}
