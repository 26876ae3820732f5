"""Turns a multipart/form-data upload (RFC 7578) into a recording and what is asked for it.

It is read as it arrives, within bounds. The fields, in any order, are OpenAI's, vLLM's and our own.

The parts are split here because no library is both as fast and as lenient. aiohttp's reader took two fifths
of a request's CPU time. python-multipart takes half as long again as this one for a clip. multipart is a
little faster, but takes the part after an empty field, as Werkzeug writes one, for that field's value.
"""

import json
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError
from multidict import MultiDict

from controller.api.body import receiving
from controller.api.openai import ResponseFormat
from controller.api.options import language_of, languages_of, prompt_with
from controller.audio.recording import IN_MEMORY_BYTES, Recording, SpoolError
from controller.audio.windows import CutRules, Skip
from controller.core.request import Attributes, Outcome, Task
from controller.policy import Policy
from controller.policy.model_names import undated
from controller.policy.values import format_size
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.intake import Lease
from controller.service.options import Options, Timing

_MAX_FIELDS = 256
_MAX_FIELD_BYTES = 2**16
_MAX_ALL_FIELDS_BYTES = 2**18  # they are parsed on the event loop
_FREE_FIELDS_BYTES = 2**13  # more than this counts toward uploads.max_memory
_MAX_FORM_BYTES = 2**20  # all that may surround the file
MAX_HEAD_BYTES = 2**14  # of a part's headers, and of what stands before the first part
_LEAST_CHUNK_BYTES = 2**10  # a drip of single bytes, kept one by one, would take 40 times its size

_BOUNDARY = re.compile(r';\s*boundary\s*=\s*"?([^";]{0,69}[^";\s])"?\s*(?:;|$)', re.IGNORECASE)
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_DISPOSITION = re.compile(r"^content-disposition:(.*)", re.IGNORECASE | re.MULTILINE)
_NESTED = re.compile(r"^content-type:[ \t]*multipart/", re.IGNORECASE | re.MULTILINE)
_NAME = re.compile(r""";\s*name\s*=\s*["']?([^"';]*)""", re.IGNORECASE)
_FILE_NAME = re.compile(r";\s*filename[*=\s]", re.IGNORECASE)

_MALFORMED = "The multipart body is malformed or cut short; check the boundary in Content-Type."
_UNSET = ("", "null", "none", "undefined")  # what clients send for a value that they were not given
_UNSUPPORTED = {
    "known_speaker_names": "Whisper cannot tell speakers apart; see channels=split.",
    "known_speaker_references": "Whisper cannot tell speakers apart; see channels=split.",
}

Fields = MultiDict[str]


@dataclass(frozen=True, slots=True)
class AudioForm:
    model: str | None
    options: Options
    rules: CutRules
    response_format: ResponseFormat
    stream: bool
    include_usage: bool
    continuous_usage: bool


class MalformedError(InvalidRequestError):
    def __init__(self, message: str = _MALFORMED) -> None:
        super().__init__(message, code="invalid_form")


class Part(NamedTuple):
    name: str
    has_file_name: bool
    is_multipart: bool


class FormReader:
    """Call `next_part`, and then take all of `content`, by turns. `read` gives b"" at the end of the body."""

    def __init__(self, content_type: str, read: Callable[[], Awaitable[bytes]]) -> None:
        if not (boundary := _BOUNDARY.search(content_type)):
            raise MalformedError
        self._marker = b"--" + boundary[1].encode(errors="surrogateescape")
        self._read = read
        self._unread = bytearray(b"\n")  # so that a marker on the first line follows a line's end too

    async def next_part(self) -> Part | None:
        start = b"\n" + self._marker
        while (found := self._unread.find(start, 0, MAX_HEAD_BYTES)) < 0:
            await self._read_more_head()
        del self._unread[: found + len(start)]
        while not self._unread.startswith(b"--"):  # which marks the last
            if end := _END_OF_HEAD.search(self._unread, 0, MAX_HEAD_BYTES):
                return _parse_part(self._take(end.end()).decode(errors="replace"))
            await self._read_more_head()
        # What follows the last marker means nothing, but the request is not whole until it has come.
        while len(self._unread) < MAX_HEAD_BYTES and (chunk := await self._read()):
            self._unread += chunk
        return None

    async def content(self) -> AsyncIterator[bytes]:
        end = b"\r\n" + self._marker
        while len(self._unread) < len(end):
            await self._read_more()
        if self._unread.startswith((self._marker + b"\r\n", self._marker + b"--")):
            self._unread[:0] = b"\r\n"  # RFC 2046 lets an empty part go without a line
        while (found := self._unread.find(end)) < 0:
            if len(self._unread) > _LEAST_CHUNK_BYTES:  # its last bytes may be the start of the marker
                yield self._take(len(self._unread) - len(end))
            await self._read_more()
        yield self._take(found)

    def _take(self, size_bytes: int) -> bytes:
        taken = bytes(memoryview(self._unread)[:size_bytes])
        del self._unread[:size_bytes]  # which moves nothing
        return taken

    async def _read_more_head(self) -> None:
        if len(self._unread) >= MAX_HEAD_BYTES:
            raise MalformedError
        await self._read_more()

    async def _read_more(self) -> None:
        if not (chunk := await self._read()):
            raise MalformedError
        self._unread += chunk


def _parse_part(head: str) -> Part:
    after_marker, _, headers = head.partition("\n")
    if after_marker.strip():
        raise MalformedError
    disposition = found[1] if (found := _DISPOSITION.search(headers)) else ""
    name = found[1].strip().removesuffix("[]") if (found := _NAME.search(disposition)) else ""
    return Part(name, bool(_FILE_NAME.search(disposition)), bool(_NESTED.search(headers)))


async def read_upload(
    request: web.Request,
    recording: Recording,
    lease: Lease,
    policy: Policy,
    before_file: Callable[[Fields], None] = lambda _: None,
) -> Fields:
    """Fill the recording with the file, and return the other fields, named without any `[]`.

    `before_file` is given the fields that come ahead of the file, and may refuse it.
    """
    _check_head(request, policy.audio.max_upload, lease)
    try:
        async with receiving(request, policy) as receive:
            form = FormReader(request.headers["Content-Type"], receive)
            return await _read_parts(form, recording, lease, policy.audio.max_upload, before_file)
    except SpoolError as error:
        raise RequestError(Outcome.UNAVAILABLE, str(error)) from None
    except (HttpProcessingError, web.RequestPayloadError):
        raise MalformedError from None


def _check_head(request: web.Request, max_bytes: int, lease: Lease) -> None:
    # Not `request.content_type`, which runs the e-mail parser for each new boundary.
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "multipart/form-data":
        raise MalformedError("Send the audio as multipart/form-data, in a field named `file`.")
    if request.headers.get("Content-Encoding", "").strip().lower() not in ("", "identity"):
        message = "Send the form without Content-Encoding. To save bytes, send FLAC or Opus."
        raise InvalidRequestError(message, code="unsupported_encoding", status=415)
    least_file_bytes = (request.content_length or 0) - _MAX_FORM_BYTES
    if least_file_bytes > max_bytes:
        raise _too_large(max_bytes)
    if least_file_bytes > IN_MEMORY_BYTES:
        lease.expect(least_file_bytes)


async def _read_parts(
    form: FormReader,
    recording: Recording,
    lease: Lease,
    max_bytes: int,
    before_file: Callable[[Fields], None],
) -> Fields:
    fields: list[tuple[str, bytes]] = []
    fields_bytes, has_file = 0, False
    while part := await form.next_part():
        if part.is_multipart:
            raise MalformedError("The form has another multipart body inside it.")
        if part.name == "file":
            if has_file:
                raise InvalidRequestError("Send one file in each request.", param="file")
            has_file = True
            before_file(_decoded(fields))
            await _read_file(form, part, recording, max_bytes)
            continue
        if len(fields) == _MAX_FIELDS:
            raise MalformedError(f"The form has more than {_MAX_FIELDS} fields.")
        content = await _read_field(form, part)
        fields.append((part.name, content))
        fields_bytes += len(part.name) + len(content)
        if fields_bytes > _MAX_ALL_FIELDS_BYTES:
            raise MalformedError(f"The form's fields together are over {format_size(_MAX_ALL_FIELDS_BYTES)}.")
        lease.keep_fields(max(0, fields_bytes - _FREE_FIELDS_BYTES))
    if not has_file:
        raise InvalidRequestError("The form has no field named `file`.", param="file", code="missing_file")
    return _decoded(fields)


def _decoded(fields: list[tuple[str, bytes]]) -> Fields:
    return MultiDict((name, _as_text(name, content)) for name, content in fields)


async def _read_file(form: FormReader, part: Part, recording: Recording, max_bytes: int) -> None:
    async for chunk in form.content():
        if recording.size_bytes + len(chunk) > max_bytes:
            raise _too_large(max_bytes)
        await recording.append(chunk)
    await recording.seal()
    if recording.size_bytes < 1024 and not part.has_file_name:
        content = bytes(recording.read_at(0, 1024))
        if content and content.isascii() and content.decode().isprintable():
            message = "`file` holds text, not audio. With curl, put @ before the path: -F file=@clip.wav"
            raise InvalidRequestError(message, param="file")


async def _read_field(form: FormReader, part: Part) -> bytes:
    content = b""
    async for chunk in form.content():
        content += chunk
        if len(content) > _MAX_FIELD_BYTES:
            message = f"The field {part.name[:40]!r} is over {format_size(_MAX_FIELD_BYTES)}."
            hint = " The audio's field must be named `file`." if part.has_file_name else ""
            raise MalformedError(message + hint)
    return content


def _as_text(name: str, content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequestError(f"The field {name[:40]!r} is not UTF-8 text.", param=name[:40]) from None


def _too_large(max_bytes: int) -> InvalidRequestError:
    message = f"The file is larger than this server's limit of {format_size(max_bytes)} (audio.max_upload)."
    return InvalidRequestError(message, param="file", code="file_too_large", status=413)


def parse_form(fields: Fields, attributes: Attributes, rules: CutRules) -> AudioForm:
    for name, reason in _UNSUPPORTED.items():
        if _items(fields, name):
            raise InvalidRequestError(reason, param=name, code="unsupported_value")
    response_format = ResponseFormat(choice_of(fields, "response_format", *ResponseFormat))
    model, languages = text_of(fields, "model"), _languages(fields, attributes.task)
    keywords = _items(fields, "keywords") + _items(fields, "hotwords")
    options = Options(
        replace(attributes, language=languages[0] if len(languages) == 1 else None),
        prompt=prompt_with(keywords, text_of(fields, "prompt") or ""),
        temperature=_number(fields, "temperature", highest=2) or 0.0,
        timing=_timing(fields, response_format),
        split_channels=choice_of(fields, "channels", "mix", "split") == "split",
        allow_damaged=_flag(fields, "allow_damaged"),
        languages=languages,
        names_language=len(languages) > 1 or undated(model) == "gpt-transcribe",  # as at OpenAI
        logprobs=_wants_logprobs(fields),
    )
    continuous = _flag(fields, "stream_continuous_usage_stats")
    usage = _flag(fields, "stream_include_usage") or _flag(fields, "stream_options[include_usage]")
    stream = _streams(fields, model, response_format)
    return AudioForm(model, options, _rules(fields, rules), response_format, stream, usage, continuous)


def _streams(fields: Fields, model: str | None, response_format: ResponseFormat) -> bool:
    stream = _flag(fields, "stream")
    if not stream or response_format in (ResponseFormat.JSON, ResponseFormat.TEXT):
        return stream
    if model == "whisper-1":  # OpenAI ignores `stream` for it, and LiteLLM counts on that
        return False
    message = f"{response_format} cannot be streamed; use json or text, or leave out stream."
    raise InvalidRequestError(message, param="stream", code="unsupported_value")


def _wants_logprobs(fields: Fields) -> bool:
    included = {item.lower() for item in _items(fields, "include")}
    if unknown := included - {"logprobs"}:
        raise _bad_value("include", min(unknown), "logprobs")
    return bool(included)


def _languages(fields: Fields, task: Task) -> tuple[str, ...]:
    chosen = language_of(text_of(fields, "language"), "language")
    spoken = (chosen,) if chosen else languages_of(_items(fields, "languages"), "languages")
    written = language_of(text_of(fields, "to_language"), "to_language")
    if written and (written,) != (("en",) if task is Task.TRANSLATE else spoken):
        message = "Whisper translates only into English, on /v1/audio/translations."
        raise InvalidRequestError(message, param="to_language", code="unsupported_value")
    return spoken


def _timing(fields: Fields, response_format: ResponseFormat) -> Timing:
    name = "timestamp_granularities"
    asked = {item.lower() for item in _items(fields, name)}
    if unknown := asked - {"word", "segment"}:
        raise _bad_value(name, min(unknown), "word or segment")
    if "word" in asked:
        if response_format is not ResponseFormat.VERBOSE_JSON:
            raise InvalidRequestError("Word timestamps need response_format=verbose_json.", param=name)
        return Timing.WORDS
    return Timing.NONE if response_format in (ResponseFormat.JSON, ResponseFormat.TEXT) else Timing.SEGMENTS


def _rules(fields: Fields, rules: CutRules) -> CutRules:
    """`chunking_strategy=server_vad` lets one request skip non-speech, with its own settings."""
    name = "chunking_strategy"
    if (text := text_of(fields, name)) and text.startswith("{"):
        try:
            fields = MultiDict({f"{name}[{key}]": str(value) for key, value in json.loads(text).items()})
        except (ValueError, RecursionError):
            raise _bad_value(name, text, "auto, server_vad or a JSON object") from None
    key = f"{name}[type]" if f"{name}[type]" in fields else name
    if choice_of(fields, key, "auto", "server_vad") == "auto":
        return rules
    threshold = _number(fields, f"{name}[threshold]", highest=1)
    lead_ms = _number(fields, f"{name}[prefix_padding_ms]", highest=5000)
    hangover_ms = _number(fields, f"{name}[silence_duration_ms]", highest=5000)
    return replace(
        rules,
        skip=Skip.NON_SPEECH,
        speech_margin_db=rules.speech_margin_db * (1 if threshold is None else 2 * threshold),
        lead_s=rules.lead_s if lead_ms is None else lead_ms / 1000,
        hangover_s=rules.hangover_s if hangover_ms is None else hangover_ms / 1000,
    )


def text_of(fields: Fields, name: str) -> str | None:
    values = {value.strip() for value in fields.getall(name, ()) if value.strip().lower() not in _UNSET}
    if len(values) > 1:
        raise InvalidRequestError(f"{name} was sent more than once, with different values.", param=name)
    return next(iter(values), None)


def _items(fields: Fields, name: str) -> list[str]:
    """A list may come as a repeated field, as `name[0]`, as `a,b` or as `["a", "b"]`."""
    values = [value for key, value in fields.items() if key.partition("[")[0] == name]
    items = (item.strip("[]\"' \t\r\n") for value in values for item in value.split(","))
    return [item for item in items if item.lower() not in _UNSET]


def choice_of(fields: Fields, name: str, default: str, *others: str) -> str:
    text = text_of(fields, name) or default
    if text.lower() not in (default, *others):
        raise _bad_value(name, text, f"one of {', '.join((default, *others))}")
    return text.lower()


def _flag(fields: Fields, name: str) -> bool:
    text = text_of(fields, name) or "false"
    if text.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise _bad_value(name, text, "true or false")
    return text.lower() in ("true", "1", "yes", "on")


def _number(fields: Fields, name: str, *, highest: float) -> float | None:
    if (text := text_of(fields, name)) is None:
        return None
    try:
        number = float(text.replace(",", "."))  # some clients format numbers by their locale
    except ValueError:
        number = math.nan
    if not 0 <= number <= highest:
        raise _bad_value(name, text, f"a number from 0 to {highest:g}")
    return number


def _bad_value(name: str, text: str, expected: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {text[:40]!r}.", param=name)
