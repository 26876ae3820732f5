"""Reading replies, those recorded from the real vLLM among them, and moving times onto other words."""

from itertools import pairwise
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.backends.backend import (
    BackendError,
    BackendUnavailableError,
    InvalidWindowError,
    Segment,
    WindowQuery,
)
from controller.backends.openai.backend import OpenAIBackend
from controller.backends.openai.replies import read_reply, retimed
from tests.support.mock_vllm import MockVllm, event
from tests.support.sounds import silence

RECORDINGS = Path(__file__).parents[3] / "shared/data/vllm_replies"
recorded = pytest.mark.skipif(not RECORDINGS.is_dir(), reason="the recordings are not here")


def recording(name):
    head, _, body = (RECORDINGS / f"{name}.txt").read_text("utf-8").partition("\n\n")
    return int(head.split()[1]), body


def count_words(text):
    return len(text.split())


@recorded
@pytest.mark.parametrize("name", ["stream", "stream_usage", "text"])
def test_a_recorded_reply_gives_its_text_and_tokens(name):
    reply = read_reply(recording(name)[1], count_words)
    assert (reply.text, reply.tokens) == (" He hoped there would be stew for", 7)


@recorded
def test_recorded_times_fit_the_other_formats_words():
    plain, verbose = (read_reply(recording(name)[1], count_words) for name in ("json", "verbose"))
    assert (verbose.language, len(verbose.segments[0].token_ids)) == ("en", 38)
    assert plain.text != verbose.text
    assert retimed(plain.text, verbose.segments, 10.0) == (Segment(plain.text, 0.0, 10.0),)


@recorded
@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("badlang", InvalidWindowError, "Unsupported language: 'xx'"),
        ("badmodel", BackendUnavailableError, "`nope` does not exist"),
        ("file_bad.wav", BackendError, "corrupted audio"),
        ("too_big", BackendError, "Maximum file size"),
    ],
)
async def test_a_recorded_error_keeps_its_cause(name, kind, words):
    status, body = recording(name)
    async with MockVllm().running() as server:
        server.respond = lambda _: web.Response(status=status, text=body)
        backend = OpenAIBackend(server.url)
        await backend.probe()
        with pytest.raises(BackendError, match=words) as caught:
            await backend.transcribe(WindowQuery(silence(1), language="en"))
        await backend.close()
    assert type(caught.value) is kind


@pytest.mark.parametrize("last", [event(choices=[{"finish_reason": "stop"}]), "data: [DONE]\n\n"])
def test_a_stream_is_whole_with_a_finish_reason_or_its_closing_event(last):
    assert read_reply(event(choices=[{"delta": {"content": " Yes."}}]) + last, count_words).text == " Yes."


def test_a_line_separator_in_the_text_does_not_end_an_event():
    body = event(choices=[{"delta": {"content": "a\u2028b"}, "finish_reason": "stop"}])
    assert read_reply(body.replace("\n", "\r\n"), count_words).text == "a\u2028b"


@pytest.mark.parametrize(
    ("text", "others", "expected"),
    [
        (" One two. Three for five", [" one to,", " three four"], [" One two.", " Three for", " five"]),
        ("今天很好。我们走吧。", ["今天狠好", "我们走吧"], ["今天很好。", "我们走吧。"]),
        (" All of it", [], [" All of it"]),
        (" Yes.", [" Yes.", " Yes."], [" Yes."]),
    ],
)
def test_segments_are_cut_where_the_other_decoding_cuts(text, others, expected):
    timed = [Segment(other, index, index + 1) for index, other in enumerate(others)]
    assert [segment.text for segment in retimed(text, timed, 9.0)] == expected


phrases = st.lists(st.sampled_from([" a", " B,", " c", " -", "好", "。"]), max_size=8).map("".join)


@settings(derandomize=True, max_examples=200)
@given(phrases, st.lists(phrases, max_size=4))
def test_segments_always_join_to_the_text_and_run_forward(text, others):
    segments = retimed(text, [Segment(other, index, index + 1) for index, other in enumerate(others)], 4.0)
    assert "".join(segment.text for segment in segments) == text
    assert all(before.end_s <= after.start_s for before, after in pairwise(segments))


@pytest.mark.parametrize("owner", ["vllm", "another"])
async def test_a_score_is_fetched_only_if_it_is_wanted(owner):
    def respond(form):
        segments = [{"start": 0, "end": 1, "text": " Ja.", "avg_logprob": -0.25}]
        is_verbose = form.get("response_format") == "verbose_json"
        return web.json_response({"text": " Ja.", "segments": segments if is_verbose else []})

    async with MockVllm(cards=[{"id": "openai/whisper-tiny", "owned_by": owner}]).running() as server:
        backend = OpenAIBackend(server.url)
        await backend.probe()
        server.respond = respond
        queries = (WindowQuery(silence(1), language="de", want_score=wants) for wants in (False, True))
        assert [(await backend.transcribe(query)).avg_logprob for query in queries] == [None, -0.25]
        await backend.close()
