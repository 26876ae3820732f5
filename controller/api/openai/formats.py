"""Writes a finished transcript in each of OpenAI's response formats."""

import html
import json
import math
import zlib
from collections.abc import Sequence
from itertools import groupby

from controller.api.openai import ResponseFormat
from controller.api.openai.upload import AudioForm
from controller.api.options import languages_field, logprobs_field
from controller.audio.errors import AudioWarning
from controller.audio.samples import RATE_HZ
from controller.core.request import Task
from controller.languages import LANGUAGES
from controller.service.options import Options, Timing
from controller.service.segments import Span, TimedSegment
from controller.service.transcription import Transcript

_MEL_HOP = 160  # samples; `seek` counts in these


def render(transcript: Transcript, form: AudioForm) -> tuple[str, bytes]:
    """Return the content type and the body."""
    match form.response_format:
        case ResponseFormat.JSON | ResponseFormat.VERBOSE_JSON:
            return "application/json", encode_json(_json(transcript, form))
        case ResponseFormat.TEXT:
            return "text/plain", _encode(_text(transcript.segments))
        case ResponseFormat.SRT:
            return "text/plain", _encode(_srt(transcript.segments))
        case ResponseFormat.VTT:
            return "text/vtt", _encode(_vtt(transcript))


def optional_fields(transcript: Transcript, options: Options) -> dict[str, object]:
    """Those that JSON and a stream's last event share."""
    languages = languages_field(transcript.language) if options.names_language else {}
    logprobs = logprobs_field(transcript.segments) if options.logprobs else {}
    return languages | logprobs | _warnings_field(transcript.warnings)


def _warnings_field(warnings: Sequence[AudioWarning]) -> dict[str, object]:
    """Nothing if there are none, so that an ordinary reply has only OpenAI's keys."""
    listed = [
        {
            "code": each.code,
            "message": each.message,
            "stretches": [
                {"start": round(start, 3), "end": round(end, 3)} for start, end in each.stretches_s
            ],
        }
        for each in warnings
    ]
    return {"warnings": listed} if listed else {}


def encode_json(body: object) -> bytes:
    return _encode(json.dumps(body, ensure_ascii=False, separators=(",", ":")))


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def _json(transcript: Transcript, form: AudioForm) -> dict[str, object]:
    segments = transcript.segments
    body: dict[str, object] = {
        "text": "".join(segment.text for segment in segments).strip(),
        "usage": {"type": "duration", "seconds": math.ceil(transcript.duration_s)},
    }
    if form.response_format is ResponseFormat.VERBOSE_JSON:
        task = form.options.attributes.task
        language = "en" if task is Task.TRANSLATE else transcript.language  # that of the text, as at OpenAI
        body["task"] = task
        body["language"] = LANGUAGES.get(language, language) if language else "unknown"
        body["duration"] = round(transcript.duration_s, 3)
        body["segments"] = [_segment(index, segment) for index, segment in enumerate(segments)]
    elif form.options.split_channels:
        body["segments"] = [{**_place(each, each.channel), "text": each.text} for each in segments]
    if form.options.timing is Timing.WORDS:
        body["words"] = [
            {"word": word.text.strip(), **_place(word, segment.channel)}
            for segment in segments
            for word in segment.words
        ]
    return body | optional_fields(transcript, form.options)


def _segment(index: int, segment: TimedSegment) -> dict[str, object]:
    content = _encode(segment.text)
    return {
        "id": index,
        "seek": segment.window_start // _MEL_HOP,
        **_place(segment, segment.channel),
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": _finite(segment.avg_logprob),
        "compression_ratio": round(len(content) / len(zlib.compress(content)), 4),
        "no_speech_prob": _finite(segment.no_speech_prob),
    }


def _finite(score: float | None) -> float:
    """OpenAI's types allow no null here."""
    return round(score, 4) if score is not None and math.isfinite(score) else 0.0


def _place(span: Span | TimedSegment, channel: int | None) -> dict[str, object]:
    place: dict[str, object] = {"start": _to_ms(span.start) / 1000, "end": _to_ms(span.end) / 1000}
    return place if channel is None else {**place, "channel": channel}


def _to_ms(position: int) -> int:
    return position * 1000 // RATE_HZ


def _label(channel: int | None) -> str:
    return "" if channel is None else f"[Channel {channel}] "


def _text(segments: list[TimedSegment]) -> str:
    turns = groupby(segments, key=lambda segment: segment.channel)
    return "".join(
        _label(channel) + "".join(segment.text for segment in turn).strip() + "\n" for channel, turn in turns
    )


def _srt(segments: list[TimedSegment]) -> str:
    cues = []
    for number, segment in enumerate(segments, 1):
        # SubRip has no escapes. The text is one line, so only an arrow could be taken for structure.
        text = segment.text.strip().replace("-->", "→")
        cues.append(f"{number}\n{_times(segment, ',')}\n{_label(segment.channel)}{text}\n\n")
    return "".join(cues)


def _vtt(transcript: Transcript) -> str:
    cues = ["WEBVTT\n\n", *(f"NOTE {each.message}\n\n" for each in transcript.warnings)]
    for segment in transcript.segments:
        voice = "" if segment.channel is None else f"<v Channel {segment.channel}>"
        cues.append(f"{_times(segment, '.')}\n{voice}{html.escape(segment.text.strip(), quote=False)}\n\n")
    return "".join(cues)


def _times(segment: TimedSegment, decimal_mark: str) -> str:
    def clock(ms: int) -> str:
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{decimal_mark}{ms % 1000:03}"

    start_ms = _to_ms(segment.start)
    return f"{clock(start_ms)} --> {clock(max(_to_ms(segment.end), start_ms + 1))}"  # a cue must last
