import numpy as np
import pytest

from controller.audio.decode import Decoder, Job
from controller.audio.errors import BadAudioError, TooLongError
from controller.audio.process_main import decode_clip
from controller.audio.reader import DecodePools, WindowReader
from controller.audio.recording import Recording
from controller.audio.windows import CutRules
from tests.support.fake_backend import until
from tests.support.sounds import encode, say, wav

STEREO = [say(24, rate_hz=48_000), say(24, first=7, rate_hz=48_000)]
MP3 = encode(STEREO, "mp3", "libmp3lame")


class Watched(Recording):
    """Knows whether FFmpeg read it in this process."""

    decoded_here = False

    def cursor(self):
        self.decoded_here = True
        return super().cursor()


async def read(recording, pools, max_duration_s=3600, **options):
    reader, windows = WindowReader(recording, pools, CutRules(), max_duration_s=max_duration_s, **options), []
    while not reader.finished:
        windows += await reader.read()
    return reader.duration_s, [(each.start, each.channel, each.samples.tobytes()) for each in windows]


@pytest.fixture
def pools():
    pools = DecodePools(threads=2)
    yield pools
    pools.close()


def another_thread_decodes(pools):
    return pools.processes.sharing(Decoder(Recording(MP3), max_duration_s=3600))


async def started_child(pools):
    await read(Recording(MP3), pools)
    await until(lambda: pools.processes.idle, timeout_s=60)
    return pools.processes.idle[0].process


async def test_a_child_gives_the_very_same_windows_and_refusals(pools):
    long = encode(np.tile(STEREO[0], 3), "webm", "libopus", piped=True)
    cases = [(MP3, False, False), (MP3, True, False), (MP3[:-5000], False, False), (long, False, True)]
    alone = [await read(Recording(content), pools, split_channels=split) for content, split, _ in cases]
    with another_thread_decodes(pools):
        child = await started_child(pools)
        for (content, split, here), expected in zip(cases, alone, strict=True):
            recording = Watched(content)
            assert await read(recording, pools, split_channels=split) == expected
            assert recording.decoded_here == here
        with pytest.raises(BadAudioError, match="not audio"):
            await read(Recording(b"%PDF-1.7" * 100), pools)
        with pytest.raises(TooLongError, match="5"):
            await read(Recording(MP3), pools, max_duration_s=5)
    assert child.poll() is None
    pools.close()
    assert child.poll() is not None


async def test_a_dead_child_loses_no_clip_and_is_replaced(pools, caplog):
    expected = await read(Recording(MP3), pools)
    with another_thread_decodes(pools):
        child = await started_child(pools)
        child.kill()
        child.wait()
        assert await read(Recording(MP3), pools) == expected
        assert "a decoding process gave no answer" in caplog.text
        assert (await started_child(pools)).poll() is None


def test_a_recording_that_says_it_is_long_is_not_decoded_twice(monkeypatch):
    monkeypatch.delattr(Decoder, "blocks")
    assert decode_clip(Job(wav(say(70), container="FLAC"), 3600, False)) is None
