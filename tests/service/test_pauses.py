"""A backend with short windows is not sent long pauses, and its times are put back around them."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from tests.service.test_lost_words import stopping_before
from tests.support.fake_backend import FULL, FakeBackend
from tests.support.frontend import collect_ended
from tests.support.jobs import job_daemon
from tests.support.served import served
from tests.support.sounds import listen, noise, say, script, silence, spelling, wav
from tests.support.tone_model import tone_model

SHORT = replace(FULL, short_windows=True)
TIMED = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}


def turns(count, pause):
    """Of six words, or 3 s, each."""
    return np.concatenate([part for turn in range(count) for part in (say(6, 6 * turn), pause)][:-1])


def sent_s(backend):
    return sum(query.audio_s for query in backend.queries)


@pytest.mark.parametrize(("count", "pause_s", "most_s"), [(3, 8, 10), (12, 2.5, 40)], ids=["clip", "long"])
async def test_words_and_segments_keep_their_times(count, pause_s, most_s):
    samples = np.concatenate([silence(1), turns(count, silence(pause_s))])
    async with served(backend := FakeBackend(tone_model(), SHORT)) as app:
        reply = await app.transcribe(wav(samples), **TIMED)
    assert (reply.text, sent_s(backend) < most_s) == (script(6 * count), True)
    times_s = np.array([(word.start, word.end) for word in reply.words])
    assert times_s == pytest.approx(np.array([times for _, *times in listen(samples)]), abs=0.03)
    starts_s = [1 + turn * (3 + pause_s) for turn in range(count)]
    assert [segment.start for segment in reply.segments] == pytest.approx(starts_s, abs=0.03)


@pytest.mark.parametrize(
    ("capabilities", "pause_s", "background_dbfs", "skip", "is_closed"),
    [
        (SHORT, 5, -50, "non_speech", True),
        (SHORT, 5, -75, "silence", False),  # a distant speaker is no louder
        (SHORT, 5, -120, "nothing", False),
        (SHORT, 1, -120, "silence", False),
        (FULL, 5, -120, "silence", False),  # its encoder would gain nothing
    ],
)
async def test_only_what_the_policy_would_skip_is_closed_up(
    capabilities, pause_s, background_dbfs, skip, is_closed
):
    samples = turns(2, silence(pause_s))
    samples += noise(len(samples) / 16_000, background_dbfs)
    async with served(backend := FakeBackend(tone_model(), capabilities), audio={"skip": skip}) as app:
        assert (await app.transcribe(wav(samples))).text == script(12)
    assert len(samples) / 16_000 - sent_s(backend) == pytest.approx(4.5 * is_closed, abs=0.35)


@pytest.mark.parametrize(("response_format", "length_s"), [("json", 6.3), ("srt", 11)])
async def test_subtitles_keep_their_pauses_where_a_backend_has_no_times_for_words(response_format, length_s):
    async with served(backend := FakeBackend(tone_model(), replace(SHORT, gives_words=False))) as app:
        collect_ended(app.dispatcher, ended := [])
        await app.transcribe(wav(turns(2, silence(5))), response_format=response_format)
    assert backend.queries[0].audio_s == pytest.approx(length_s, abs=0.05)
    assert ended[0].audio_s - ended[0].skipped_audio_s == pytest.approx(length_s, abs=0.05)


async def test_a_job_counts_each_pause_once(tmp_path):
    async def respond(query):
        reply = tone_model()(query)
        return await asyncio.Future() if reply.text.endswith(spelling(143)) else reply

    async with job_daemon(tmp_path, FakeBackend(respond, SHORT), audio={"window": "30s"}) as client:
        job_id = await client.submit(wav(turns(24, silence(2))), language="en")
        job = await client.until(job_id, lambda job: job["progress"] > 0.75)
    assert job["progress"] == pytest.approx(18 * 5 / 118, abs=0.01)  # the last window has six turns


async def test_speech_that_is_lost_after_a_pause_is_found_and_gets_a_full_pass():
    async with served(backend := FakeBackend(stopping_before(6), SHORT)) as app:
        assert (await app.transcribe(wav(turns(3, silence(6))))).text == script(18)
    first, *repairs = backend.queries
    assert (first.full_pass, first.audio_s < 10) == (False, True)
    assert {query.full_pass for query in repairs} == {True}
