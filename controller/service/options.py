"""What a client asks for beside the audio, and whether the backend can honour it."""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum

from controller.backends.backend import Capabilities
from controller.core.request import Attributes, Task
from controller.languages import LANGUAGES
from controller.service.errors import InvalidRequestError


class Timing(IntEnum):
    NONE = 0
    SEGMENTS = 1  # as fine as the backend allows; at worst, each window's own times
    WORDS = 2


@dataclass(frozen=True, slots=True)
class Options:
    attributes: Attributes = field(default_factory=Attributes)
    prompt: str = ""
    temperature: float = 0.0
    timing: Timing = Timing.NONE
    split_channels: bool = False
    allow_damaged: bool = False  # take the rest, if audio is lost or the model has no words for some speech
    beams: int = 1  # where the backend has them; a long recording gets `audio.beams`
    fixes_language: bool = False  # the language that is detected will be kept for more audio
    deadline_s: float = math.inf  # on the monotonic clock; past it the client no longer wants the answer
    languages: tuple[str, ...] = ()  # with no language given, it is one of these; empty for any
    names_language: bool = False  # the reply will say which was detected
    logprobs: bool = False  # the reply will have those of the words
    context: str = ""  # the text before, which follows the prompt where the model takes one

    @property
    def is_timed(self) -> bool:
        """Split channels are merged by time, whatever the response format."""
        return self.timing is not Timing.NONE or self.split_channels


def fit(options: Options, capabilities: Capabilities, default_language: str | None) -> Options:
    """Settle the language where it needs no detection, and refuse what the backend cannot do."""
    if options.attributes.task is Task.TRANSLATE and not capabilities.translates:
        raise _unsupported("model", "This server's model cannot translate; it can only transcribe.")
    if options.prompt and not capabilities.takes_prompt:
        raise _unsupported("prompt", "This server's model takes no prompt; leave it out.")
    if options.temperature and not capabilities.takes_temperature:
        raise _unsupported("temperature", "This server's model takes no temperature; send 0 or leave it out.")
    if options.timing is Timing.WORDS and not capabilities.gives_words:
        raise _unsupported("timestamp_granularities", "This server's model gives no word timestamps.")
    if options.attributes.language is None and options.languages:
        language = _language_among(options.languages, capabilities, default_language)
    else:
        language = _language(options.attributes.language or default_language, capabilities)
    if language == options.attributes.language:
        return options
    return replace(options, attributes=replace(options.attributes, language=language))


def can_stand_in(other: Capabilities, asked: Capabilities, options: Options) -> bool:
    """Whether another model can do all that the one asked for would, given options that were fitted to that.

    A model of one language would take any speech for it, and so cannot stand in where that is to be detected.
    """
    try:
        keeps_language = fit(options, other, None) is options
    except InvalidRequestError:
        return False
    loses_words = asked.gives_words and not other.gives_words
    loses_times = (asked.gives_words or asked.gives_segments) and not (
        other.gives_words or other.gives_segments
    )
    return (
        keeps_language and not (options.logprobs and loses_words) and not (options.is_timed and loses_times)
    )


def _language_among(languages: tuple[str, ...], can: Capabilities, default: str | None) -> str | None:
    for language in languages:
        _language(language, can)
    if len(languages) == 1:
        return languages[0]
    if not can.detects_language and default not in languages:
        raise _unsupported("languages", "This server's model cannot detect the language. Name only one.")
    return None if can.detects_language else default


def _language(language: str | None, capabilities: Capabilities) -> str | None:
    known = capabilities.languages
    if language is None and known is not None and len(known) == 1:
        return next(iter(known))
    if language is None and not capabilities.detects_language:
        raise _unsupported(
            "language",
            "This server's model cannot detect the language. Send `language`, "
            "or have the operator set backend.default_language.",
        )
    if language is not None and known is not None and language not in known:
        raise _unsupported("language", f"This server's model does not know {LANGUAGES[language].title()}.")
    return language


def _unsupported(param: str, message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param=param, code="unsupported_value")
