"""What more than one protocol says in the same words: a model, languages, a prompt, log-probabilities."""

from collections.abc import Iterable

from controller.languages import parse_language
from controller.service.errors import InvalidRequestError
from controller.service.record import RequestRecord
from controller.service.segments import TimedSegment
from controller.service.services import Services

_MAX_LANGUAGES = 8  # a window may be sent once in each


def choose_model(services: Services, name: str | None, record: RequestRecord) -> str:
    """Note in the record which model it asks for, and return that one's name in the policy."""
    chosen = services.models.choose(name, record.stages.started_s)
    record.ask_for(chosen.name, chosen.public_name)
    return chosen.name


def language_of(name: str | None, param: str) -> str | None:
    """Its code, or None to detect it."""
    try:
        return parse_language(name or "")
    except ValueError as error:
        raise InvalidRequestError(f"{param}: {error}.", param=param) from None


def languages_of(names: Iterable[str], param: str) -> tuple[str, ...]:
    """The codes of those that may be spoken. With none, or `auto` among them, any may."""
    codes = dict.fromkeys(language_of(name, param) for name in names)
    if len(codes) > _MAX_LANGUAGES:
        message = f"Name at most {_MAX_LANGUAGES} languages, or none to detect among all."
        raise InvalidRequestError(message, param=param, code="unsupported_value")
    return () if None in codes else tuple(filter(None, codes))


def languages_field(language: str | None) -> dict[str, object]:
    return {"languages": [{"code": language}] if language else []}


def logprobs_field(segments: Iterable[TimedSegment]) -> dict[str, object]:
    """Each entry is a word, with the sum over its tokens. There are none if the model gives none."""
    entries = [
        {"token": word.text, "bytes": list(word.text.encode(errors="replace")), "logprob": word.logprob}
        for segment in segments
        for word in segment.words
        if word.logprob is not None
    ]
    return {"logprobs": entries}


def prompt_with(keywords: Iterable[str], prompt: str) -> str:
    """Whisper has no list of keywords. Naming them in the prompt is the way to suggest their spelling."""
    return f"{', '.join(keywords)} {prompt}".strip()
