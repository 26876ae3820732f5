"""The requests of a live run, and their audio, made so that sending it costs next to nothing.

The requests are the simulator's own draw, with a codec for each. A WAV is a header and views of one loop of
speech. A compressed clip is encoded before the clock starts, and kept on disk for the next run.
"""

import hashlib
import io
import math
import random
import struct
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import av
import numpy as np
from pydantic import TypeAdapter, ValidationError

from controller.audio.samples import RATE_HZ, Samples, to_samples
from controller.capacity.scenario import Scenario, ScenarioError, draw_workload
from controller.folders import cache_folder
from controller.policy.values import Name
from controller.simulation.driver import Arrival

_FINE_UP_TO_S = 10.0
_FINE_STEP_S, _COARSE_STEP_S = 0.1, 0.5
_CACHE_VERSION = 1
_STRIDE_SAMPLES = 104_729  # a prime, so that clips start all over the loop
# The container, the encoder, and its options for the fastest effort. The bit rate sets the size.
_ENCODINGS: dict[str, tuple[str, str, dict[str, str]]] = {
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", {"b": "64k", "compression_level": "9"}),
    "opus": ("ogg", "libopus", {"b": "24k", "compression_level": "0"}),
}
CODECS = ("wav", *_ENCODINGS)
_NAME = TypeAdapter(Name)


class Planned(NamedTuple):
    number: int
    offset_s: float
    audio_s: float
    language: str
    task: str
    codec: str
    scored: bool
    tenant: str = "default"
    request_class: str = "default"
    allowed_s: float = 0.0  # by the loosest objective that covers it
    model: str = ""  # empty if the policy lists none


def draw_schedule(scenario: Scenario, seed: int, codecs: Sequence[str]) -> list[Planned]:
    """The codecs have a generator of their own, so a seed's arrivals are the same whatever they are."""
    rng = random.Random(f"codecs {seed}")
    workload, schedule = draw_workload(scenario, seed), []
    classes_by_tenant(workload.arrivals)  # so that a name which cannot be sent stops the run before it starts
    for number, (arrival, scored) in enumerate(zip(*workload, strict=True)):
        codec, given = rng.choice(codecs), arrival.attributes
        audio_s = arrival.audio_s if codec == "wav" else _on_grid(arrival.audio_s)
        covering = (each for each in scenario.settings.objectives if each.match.covers(given, audio_s))
        schedule.append(
            Planned(
                number=number,
                offset_s=arrival.at_s,
                audio_s=audio_s,
                language=given.language or "en",
                task=given.task.value,
                codec=codec,
                scored=scored,
                tenant=given.tenant,
                request_class=given.request_class,
                allowed_s=max((each.allowance_s(audio_s) for each in covering), default=0.0),
                model=given.model,
            )
        )
    return schedule


def classes_by_tenant(arrivals: Iterable[Arrival]) -> dict[str, list[str]]:
    """Raise ScenarioError for a name in a trace that neither a header nor a policy could hold."""
    found: dict[str, list[str]] = {}
    for names in sorted({(each.attributes.tenant, each.attributes.request_class) for each in arrivals}):
        try:
            tenant, request_class = map(_NAME.validate_python, names)
        except ValidationError as error:
            raise ScenarioError(
                f"{error.errors()[0]['input'][:40]!r} cannot be sent as a tenant or a class, which must be "
                "one short line of visible text. Name the right column with --columns."
            ) from None
        found.setdefault(tenant, []).append(request_class)
    return found


def _on_grid(audio_s: float) -> float:
    """Encoding is slow, so compressed clips come in few lengths.

    The middle of a step keeps the mean, and keeps a clip on its side of an objective's bound.
    """
    step_s = _FINE_STEP_S if audio_s <= _FINE_UP_TO_S else _COARSE_STEP_S
    return round((max(1, math.ceil(round(audio_s / step_s, 6))) - 0.5) * step_s, 3)


class Clips:
    def __init__(self, speech: Samples) -> None:
        self._speech = speech
        self._pcm = (np.clip(speech, -1, 1) * 32767).astype("<i2")
        digest = hashlib.sha256(self._pcm.data).hexdigest()[:16]
        self._folder = cache_folder() / "clips" / f"v{_CACHE_VERSION}-{digest}"
        self._compressed: dict[tuple[str, int], bytes] = {}

    def prepare(self, schedule: Iterable[Planned]) -> None:
        wanted = {(each.codec, to_samples(each.audio_s)) for each in schedule if each.codec != "wav"}
        for key in wanted - self._compressed.keys():
            self._compressed[key] = self._cached(*key)

    def file(self, planned: Planned) -> list[bytes | memoryview]:
        """The parts of the file, in order. It must have been prepared."""
        count = to_samples(planned.audio_s)
        if planned.codec != "wav":
            return [self._compressed[planned.codec, count]]
        spans = self._spans(planned.number * _STRIDE_SAMPLES, count)
        return [_wav_header(count), *(self._pcm[span].data.cast("B") for span in spans)]

    def window(self, planned: Planned, place: int, windows: int) -> Samples:
        """One of so many equal parts of the request's audio."""
        count = max(1, to_samples(planned.audio_s) // windows)
        spans = self._spans(planned.number * _STRIDE_SAMPLES + place * count, count)
        return np.concatenate([self._speech[span] for span in spans])

    def _spans(self, start: int, count: int) -> Iterator[slice]:
        start %= len(self._pcm)
        while count > 0:
            stop = min(len(self._pcm), start + count)
            yield slice(start, stop)
            start, count = 0, count - (stop - start)

    def _cached(self, codec: str, count: int) -> bytes:
        path = self._folder / f"{count}.{codec}"
        with suppress(OSError):
            return path.read_bytes()
        content = self._encode(codec, count)
        with suppress(OSError):  # without a cache, the next run only starts later
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished = path.with_name(uuid.uuid4().hex)  # other workers share the folder
            unfinished.write_bytes(content)
            unfinished.replace(path)
        return content

    def _encode(self, codec: str, count: int) -> bytes:
        container_format, encoder, options = _ENCODINGS[codec]
        file = io.BytesIO()
        with av.open(file, "w", format=container_format) as container:
            stream = container.add_stream(encoder, RATE_HZ, options, layout="mono")
            assert isinstance(stream, av.AudioStream)
            for span in self._spans(count * _STRIDE_SAMPLES, count):
                frame = av.AudioFrame.from_ndarray(self._pcm[None, span], format="s16", layout="mono")
                frame.sample_rate = RATE_HZ
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        return file.getvalue()


def _wav_header(count: int) -> bytes:
    layout = struct.pack("<IHHIIHH", 16, 1, 1, RATE_HZ, 2 * RATE_HZ, 2, 16)  # 16-bit PCM, mono
    size = 2 * count
    return b"RIFF%bWAVEfmt %bdata%b" % (struct.pack("<I", 36 + size), layout, struct.pack("<I", size))
