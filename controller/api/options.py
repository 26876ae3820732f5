"""What more than one protocol says in the same words: a model, languages, a prompt, log-probabilities."""

import re
from collections.abc import Iterable

from controller.languages import parse_language
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.segments import TimedSegment
from controller.service.services import Services

_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")
_MAX_LANGUAGES = 8  # a window may be sent once in each


def undated(model: str | None) -> str:
    """OpenAI names a model's snapshots by date, as in gpt-4o-mini-transcribe-2025-12-15."""
    return _DATE.sub("", model or "")


def model_names(services: Services) -> list[str]:
    dispatcher = services.dispatcher
    try:
        weights = dispatcher.capabilities.weights
    except RequestError:  # no backend has been up yet
        weights = ""
    names = dict.fromkeys([weights, dispatcher.model, *services.policy.current.api.aliases])
    return [name for name in names if name not in ("", "*")]


def check_model(services: Services, name: str | None) -> None:
    aliases = services.policy.current.api.aliases
    if name is None or name in aliases or undated(name) in aliases or "*" in aliases:
        return
    _ = services.dispatcher.capabilities  # until a backend has named its model, the answer is 503
    names = model_names(services)
    if name.casefold() not in map(str.casefold, names):
        raise InvalidRequestError(
            f"The model {name[:100]!r} is not served here. Use one of {', '.join(names)}, "
            "or have the operator add it to api.aliases.",
            param="model",
            code="model_not_found",
            status=404,
        )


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
