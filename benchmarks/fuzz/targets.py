"""Fuzzes one parser under a cap on memory. It needs atheris: `pip install atheris`.

A target returns if its input was read, or refused with a reason. Anything else, a hang included, stops the
run and leaves the input in the current folder. Name that file with --replay to see the fault again.
"""

import argparse
import asyncio
import logging
import resource
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import NamedTuple

import atheris
import numpy as np

from controller.core.request import Request
from tests.support.intake import usage

with atheris.instrument_imports(include=["controller"], enable_loader_override=False):
    from controller.api.exchange import describe
    from controller.api.openai.upload import parse_form, read_upload
    from controller.audio.decode import DecodeOptions, Decoder
    from controller.audio.errors import BadAudioError
    from controller.audio.reader import DecodePools, WindowReader
    from controller.audio.recording import Recording
    from controller.audio.windows import CutRules
    from controller.core.request import Attributes
    from controller.policy import PolicyError, load_policy, ready_policies
    from controller.service.dispatcher import Dispatcher
    from controller.service.errors import InvalidRequestError
    from controller.service.intake import Intake, Lease
    from controller.service.live_policy import LivePolicy
    from controller.service.models import Models
    from controller.traces.format import HEADER
    from controller.traces.reading import read_arrivals, read_durations
from tests.support.fake_backend import FakeBackend
from tests.support.sounds import encode, tone, wav

MEMORY_BYTES = 2**30
HANG_S = 20
MAX_DURATION_S = 120

RUNNER = asyncio.Runner()
POOLS = DecodePools(threads=1)
POLICY = load_policy(None)
INTAKE = Intake(LivePolicy(POLICY), Models(POLICY, [Dispatcher(POLICY.settings(), [FakeBackend()])]))


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]
    max_bytes: int


async def read_windows(content: bytes) -> None:
    odd = len(content) % 2 == 1
    with suppress(BadAudioError):
        reader = WindowReader(
            Recording(content),
            POOLS,
            CutRules(),
            DecodeOptions(max_duration_s=MAX_DURATION_S, split_channels=odd, allow_damaged=odd),
        )
        try:
            while not reader.finished:
                assert all(np.isfinite(window.samples).all() for window in await reader.read())
        finally:
            reader.close()


def run_wav(content: bytes) -> None:
    """Only what our own parser takes. The rest is for `container`."""
    with suppress(BadAudioError):
        if not Decoder(Recording(content), DecodeOptions(max_duration_s=MAX_DURATION_S)).needs_ffmpeg:
            RUNNER.run(read_windows(content))


def wav_seeds() -> list[bytes]:
    files = [
        wav([tone(440, 0.01, rate_hz)] * channels, rate_hz, subtype, container)
        for rate_hz, channels in ((16_000, 1), (44_100, 2), (8_000, 6))
        for subtype in ("PCM_16", "PCM_32", "FLOAT")
        for container in ("WAV", "WAVEX")
    ]
    return [*files, files[0] * 2, files[0] + b"LIST\4\0\0\0INFO", files[0] + b"ID3\4" + bytes(2000)]


def run_container(content: bytes) -> None:
    """As the daemon reads it, and then in this process, where the fuzzer can see what it reaches."""
    RUNNER.run(read_windows(content))
    with suppress(BadAudioError):
        for _ in Decoder(Recording(content), DecodeOptions(max_duration_s=MAX_DURATION_S)).blocks():
            pass


def container_seeds() -> list[bytes]:
    sound = tone(440, 0.3, 48_000)
    kinds = (
        "mp3:libmp3lame adts:aac ipod:aac ipod:alac ismv:aac ogg:libopus ogg:flac webm:libopus flac:flac "
        "ac3:ac3 asf:mp2 flv:aac wv:wavpack tta:tta nut:mp2 wav:adpcm_ima_wav"
    )
    files = [encode(sound, *kind.split(":")) for kind in kinds.split()]
    files += [encode(sound, kind, "mp2", video=True) for kind in ("mp4", "matroska", "mpegts", "mpeg", "avi")]
    files += [
        wav(tone(440, 0.1), subtype="PCM_24", container=kind) for kind in ("WAV", "RF64", "AIFF", "CAF")
    ]
    return [*files, *(file * 2 for file in files), wav(np.zeros(40 * 8_000), 8_000, container="FLAC")]


async def read_form(content: bytes) -> None:
    """The first byte is the size of the body's chunks, and the first line ends its Content-Type."""
    parameters, _, body = content[1:].partition(b"\n")
    chunk_bytes = 1 + sum(content[:1]) ** 2
    chunks = (body[first : first + chunk_bytes] for first in range(0, len(body), chunk_bytes))

    async def readany() -> bytes:
        return next(chunks, b"")

    request = SimpleNamespace(
        headers={"Content-Type": "multipart/form-data;" + parameters.decode(errors="surrogateescape")},
        content_length=len(body),
        content=SimpleNamespace(readany=readany),
    )
    lease = Lease(INTAKE, Request(0.0, 0.0))
    try:
        with closing(Recording(space=lease)) as recording:
            fields = await read_upload(request, recording, lease, POLICY)
        parse_form(fields, Attributes(), CutRules()).options.prompt.encode()
    except InvalidRequestError as error:
        assert describe(error).response().status < 500
    assert not any(usage(INTAKE).values())


def form_seeds() -> list[bytes]:
    fields = (
        "model=whisper-1 language=pt_BR languages[]=de prompt=Zoë keywords[]=a,b temperature=0,2 stream=true "
        "response_format=verbose_json timestamp_granularities[]=word channels=split allow_damaged=true "
        'include[]=logprobs to_language=en chunking_strategy={"type":"server_vad","threshold":0.5} '
        "chunking_strategy[type]=server_vad stream_options[include_usage]=1"
    )
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    file = part.format('file"; filename="a.wav', "RIFF")
    return [
        f"\t boundary=b\n{part.format(*field.split('=')) * 2}{file}--b--".encode() for field in fields.split()
    ]


def from_file(name: str, *readers: Callable[[str], object]) -> Callable[[bytes], None]:
    folder = TemporaryDirectory(prefix="shortcue-fuzz-")

    def run(content: bytes) -> None:
        path = Path(folder.name, name)
        path.write_bytes(content)
        for read in readers:
            with suppress(PolicyError):
                read(str(path))

    return run


def policy_seeds() -> list[bytes]:
    keyed = b"version: 1\naccess:\n  tenants:\n    a: &a {keys: [0123456789abcdef], weight: 2}\n    b: *a\n"
    return [keyed, *(path.read_bytes() for path in ready_policies().values())]


def csv_seeds() -> list[bytes]:
    recorded = (
        "2026-03-02T09:00:00.000000Z,request,2.5,9,0.3,,2.5,1,0.01,completed,en,transcribe,a,command,1\n"
        "2026-03-02T09:00:00.100000Z,window,2.5,9,0.2,host:8001,,,,,,,,,1\n"
    )
    return [
        (HEADER + recorded).encode(),
        b"offset,duration,tenant,class\n0.5,1.2,a,command\n3,600,b,batch\n",
        b"timestamp;duration_ms;audio_duration_s\n2026-03-02 09:00:00;282;1,27\n",
        b'time\taudio\tlanguage\n02/Mar/2026:09:00:00 +0000\t"00:01:05"\tGerman\n',
        b"1.5\n2m\n",
    ]


TARGETS = {
    "wav": Target(run_wav, wav_seeds, 8_000),
    "form": Target(lambda content: RUNNER.run(read_form(content)), form_seeds, 80_000),
    "container": Target(run_container, container_seeds, 40_000),
    "policy": Target(from_file("policy.yaml", load_policy), policy_seeds, 8_000),
    "csv": Target(
        from_file("log.csv", lambda path: read_arrivals(Path(path)), lambda path: read_durations(Path(path))),
        csv_seeds,
        8_000,
    ),
}


class _Alarm(logging.Handler):
    """The daemon outlives a decoding process, and only logs that it died. Here that is a finding."""

    def emit(self, record: logging.LogRecord) -> None:
        raise AssertionError(record.getMessage())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--replay", type=Path)
    arguments = parser.parse_args()
    target = TARGETS[arguments.target]
    logging.getLogger("controller.audio").addHandler(_Alarm(logging.WARNING))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    if arguments.replay:
        target.run(arguments.replay.read_bytes())
        return
    with TemporaryDirectory(prefix="shortcue-fuzz-") as corpus:
        for number, seed in enumerate(target.seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        flags = {
            "max_total_time": arguments.seconds,
            "seed": arguments.seed,
            "max_len": target.max_bytes,
            "timeout": HANG_S,
            "rss_limit_mb": MEMORY_BYTES // 2**20,
            "print_final_stats": 1,
        }
        atheris.Setup(
            [sys.argv[0], corpus, *(f"-{name}={value}" for name, value in flags.items())], target.run
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
