"""The official SDK streams long recordings to real Whisper: word errors beside an upload's, by hangover."""

import asyncio
import math
import sys
import time
from dataclasses import dataclass

import soxr

from benchmarks.speech_data import Clip, Counted, arguments, error_rate, long_english
from benchmarks.verdicts import Verdict, at_least, at_most, report
from controller.audio.pcm import from_floats
from controller.backends.embedded import embedded_whisper
from controller.backends.embedded.server import EmbeddedTriton
from controller.backends.triton import TritonBackend
from controller.experiments.tables import print_table
from tests.support.realtime import RATE_HZ, Caller, calling, kind
from tests.support.served import Served, served

HANGOVERS_MS = (200, 300, 500, 800, 1200)
CHUNK_BYTES = 4800  # 100 ms


@dataclass
class Heard:
    texts: list[str]
    early: int  # of the texts, those that came while audio was still being sent
    mean_audio_s: float


async def send(caller: Caller, audio: bytes, speed: float) -> None:
    began_s = time.monotonic()
    for first in range(0, len(audio), CHUNK_BYTES):
        await asyncio.sleep(began_s + (first + CHUNK_BYTES) / 2 / RATE_HZ / speed - time.monotonic())
        await caller.send(audio[first : first + CHUNK_BYTES])
    await caller.sdk.session.update(session={"type": "transcription"})  # its answer marks the end


async def stream(app: Served, clip: Clip, hangover_ms: int, speed: float) -> Heard:
    audio = from_floats(soxr.resample(clip.samples(), 16_000, RATE_HZ)).tobytes()
    turns = {"type": "server_vad", "silence_duration_ms": hangover_ms}
    async with calling(app.sdk, transcription={"language": "en"}, turn_detection=turns) as caller:
        await asyncio.gather(send(caller, audio, speed), caller.until("updated", 2))
        early, items = len(caller.seen("completed")), len(caller.seen("speech_started"))
        if items > len(caller.seen("committed")):
            await caller.commit()
        while len(caller.seen("completed")) < items:
            event = await caller.next()
            assert kind(event) not in ("failed", "error"), event
    done = caller.seen("completed")
    return Heard(
        [each["transcript"] for each in done], early, sum(e["usage"]["seconds"] for e in done) / items
    )


async def measure(triton: EmbeddedTriton, clips: list[Clip], hangovers_ms: list[int]) -> int:
    references, minutes = [clip.text for clip in clips], sum(clip.duration_s for clip in clips) / 60
    verdicts: list[Verdict] = []
    backend = Counted(TritonBackend(triton.address, triton.model), as_stock=False)
    # A whole recording is queued at once, which on a slow machine outlasts the usual `max_wait`.
    async with served(backend, settings={"in_flight": 2, "max_wait_s": 3600}) as app:
        uploads = [(await app.transcribe(clip.path.read_bytes(), language="en")).text for clip in clips]
        rows = [
            ("upload", "", f"{app.backend.calls / minutes:.1f}", f"{error_rate(references, uploads):.1%}")
        ]
        for clip, upload in zip(clips, uploads, strict=True):
            heard = await stream(app, clip, 500, speed=1)
            live, whole = (error_rate([clip.text], [text]) for text in (" ".join(heard.texts), upload))
            subject = f"{clip.path.name}: points between live, {live:.1%}, and upload, {whole:.1%}"
            verdicts.append(at_most(subject, 100 * (live - whole), 5, ".1f"))
            verdicts.append(
                at_least(f"texts, of {len(heard.texts)}, that came while sending", heard.early, 1, "d")
            )
        for hangover_ms in hangovers_ms:  # boundaries do not depend on the pace
            app.backend.calls = 0
            each = [await stream(app, clip, hangover_ms, speed=math.inf) for clip in clips]
            rate = error_rate(references, [" ".join(heard.texts) for heard in each])
            mean_s = sum(h.mean_audio_s * len(h.texts) for h in each) / sum(len(h.texts) for h in each)
            rows.append(
                (f"{hangover_ms} ms", f"{mean_s:.1f}", f"{app.backend.calls / minutes:.1f}", f"{rate:.1%}")
            )
    print_table("By hangover", ("", "mean utterance s", "calls a minute", "word errors"), rows)
    return report("In real time, with a hangover of 500 ms", verdicts)


def main() -> int:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--hangovers", type=int, nargs="*", default=list(HANGOVERS_MS), metavar="MS")
    options = parser.parse_args()
    with embedded_whisper(options.model) as triton:
        return asyncio.run(measure(triton, long_english(options.data), options.hangovers))


if __name__ == "__main__":
    sys.exit(main())
