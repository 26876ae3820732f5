"""A session's settings: the policy's at first, and then as the client updates them."""

from dataclasses import dataclass, replace

from controller.api.realtime.client_events import AudioInput, Format, Transcription, TurnDetection
from controller.audio.listener import TurnRules
from controller.audio.pcm import Encoding
from controller.core.traits import Traits
from controller.languages import parse_language
from controller.policy import Policy
from controller.service.invalid import InvalidRequestError
from controller.service.options import Options

INPUT = "session.audio.input"
MODELS_WITHOUT_TURNS = ("gpt-live-transcribe", "gpt-realtime-whisper")  # their clients expect to commit

_ENCODINGS = {"audio/pcm": Encoding.PCM16, "audio/pcmu": Encoding.MU_LAW, "audio/pcma": Encoding.A_LAW}
_THRESHOLD_SPAN = 5  # 0 and 1 give a margin this many times below and above that of 0.5


@dataclass(frozen=True, slots=True)
class SessionConfig:
    model: str
    threshold: float
    prefix_padding_ms: int
    silence_duration_ms: int
    max_segment_ms: int | None = None  # not in the protocol, so shown only to a client that sets it
    detects_turns: bool = True
    format: str = "audio/pcm"
    language: str | None = None
    prompt: str = ""
    keywords: tuple[str, ...] = ()

    @classmethod
    def default(cls, policy: Policy, model: str) -> "SessionConfig":
        realtime = policy.realtime
        return cls(model, realtime.threshold, round(1000 * realtime.lead), round(1000 * realtime.hangover))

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

    def options(self, traits: Traits) -> Options:
        prompt = f"{', '.join(self.keywords)} {self.prompt}".strip()
        return Options(replace(traits, language=self.language), prompt)

    def updated(self, update: AudioInput) -> "SessionConfig":
        config = self
        if update.format:
            config = config._with_format(update.format)
        if update.transcription:
            config = config._with_transcription(update.transcription)
        if "turn_detection" in update.model_fields_set:
            config = config._with_turns(update.turn_detection)
        return config

    def as_json(self, session_id: str) -> dict[str, object]:
        turns = {
            "type": "server_vad",
            "threshold": self.threshold,
            "prefix_padding_ms": self.prefix_padding_ms,
            "silence_duration_ms": self.silence_duration_ms,
        } | ({"max_segment_ms": self.max_segment_ms} if self.max_segment_ms else {})
        rate = {"rate": self.encoding.rate_hz} if self.encoding is Encoding.PCM16 else {}
        audio_input = {
            "format": {"type": self.format, **rate},
            "transcription": {
                "model": self.model,
                "language": self.language,
                "prompt": self.prompt,
                "keywords": self.keywords,
            },
            "noise_reduction": None,
            "turn_detection": turns if self.detects_turns else None,
        }
        return {
            "id": session_id,
            "object": "realtime.transcription_session",
            "type": "transcription",
            "audio": {"input": audio_input},
            "include": None,
        }

    def _with_format(self, update: Format) -> "SessionConfig":
        rate_hz = _ENCODINGS[update.type].rate_hz
        if update.rate not in (None, rate_hz):
            raise InvalidRequestError(f"{update.type} must be at {rate_hz} Hz.", param=f"{INPUT}.format.rate")
        return replace(self, format=update.type)

    def _with_transcription(self, update: Transcription) -> "SessionConfig":
        given = update.model_fields_set
        return replace(
            self,
            model=update.model or self.model,
            detects_turns=self.detects_turns and update.model not in MODELS_WITHOUT_TURNS,
            language=_language(update) if given & {"language", "languages"} else self.language,
            prompt=(update.prompt or "") if "prompt" in given else self.prompt,
            keywords=tuple(update.keywords or ()) if "keywords" in given else self.keywords,
        )

    def _with_turns(self, update: TurnDetection | None) -> "SessionConfig":
        if update is None:
            return replace(self, detects_turns=False)
        tuned = {"threshold", "prefix_padding_ms", "silence_duration_ms", "max_segment_ms"}
        return replace(self, detects_turns=True, **update.model_dump(include=tuned, exclude_none=True))


def _language(update: Transcription) -> str | None:
    param = f"{INPUT}.transcription.{'language' if update.language else 'languages'}"
    try:
        codes = set(map(parse_language, [update.language] if update.language else update.languages or []))
    except ValueError as error:
        raise InvalidRequestError(f"{param}: {error}.", param=param) from None
    if len(codes) > 1:
        message = "Detection cannot be limited to several languages; give one, or none."
        raise InvalidRequestError(message, param=param, code="unsupported_value")
    return next(iter(codes), None)
