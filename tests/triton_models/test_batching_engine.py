import asyncio
import threading

import pytest

from tests.support.triton import silence
from triton_models.shared.engine import Capabilities, Transcript, Window
from triton_models.whisper_ct2.engine import BatchingEngine


class HeldRecogniser:
    """Records its batches by their windows' languages, and encodes nothing until it is released."""

    capabilities = Capabilities(weights="held", max_tokens=1, languages=None)

    def __init__(self):
        self.encoded, self.decoded = [], []
        self.busy, self.released = threading.Event(), threading.Event()

    def encode(self, windows):
        self.encoded.append([window.language for window in windows])
        self.busy.set()
        self.released.wait(30)

    def decode(self, windows, _):
        if windows[0].language == "fails":
            raise RuntimeError("out of memory")
        self.decoded += [window.language for window in windows]
        return [window.language for window in windows]


async def test_batches_are_oldest_first_and_skip_cancelled_and_survive_failed_work():
    recogniser = HeldRecogniser()
    engine = BatchingEngine(recogniser, instances=1, batch=2)

    def submit(name, prompt=""):
        return asyncio.create_task(engine.transcribe(Window(silence(0), 1, language=name, prompt=prompt)))

    running = submit("running")
    await asyncio.to_thread(recogniser.busy.wait, 30)
    waiting, a, fails, b, c = submit("waiting"), submit("a"), submit("fails", "x"), submit("b"), submit("c")
    await asyncio.sleep(0)
    running.cancel()
    waiting.cancel()
    assert engine.waiting_windows == 4
    recogniser.released.set()
    assert await asyncio.gather(a, b, c) == recogniser.decoded == ["a", "b", "c"]
    assert recogniser.encoded == [["running"], ["a", "b"], ["fails"], ["c"]]
    with pytest.raises(RuntimeError, match="out of memory"):
        await fails
    await engine.close()


async def test_a_doubted_short_pass_is_redone_in_full_ahead_of_what_waits():
    passes = []

    class Doubting(HeldRecogniser):
        def encode(self, windows):
            passes.extend((window.language, window.full_pass) for window in windows)

        def decode(self, windows, _):
            return [
                None if it.language == "doubted" and not it.full_pass else Transcript("", 0, "stop", "en")
                for it in windows
            ]

    engine = BatchingEngine(Doubting(), instances=1, batch=1)
    windows = [Window(silence(0), 1, language=name) for name in ("doubted", "next")]
    transcripts = await asyncio.gather(*map(engine.transcribe, windows))
    assert passes == [("doubted", False), ("doubted", True), ("next", False)]
    assert [each.encoder_pass for each in transcripts] == ["redone", "full"]
    await engine.close()
