"""The audio that `shortcue transcribe --live` sends: a file or standard input, as 24 kHz PCM, on time."""

import asyncio
import os
import struct
import sys
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import soxr

from controller.audio.decode import Decoder
from controller.audio.errors import BadAudioError
from controller.audio.pcm import Encoding, from_floats
from controller.audio.recording import Recording
from controller.audio.samples import RATE_HZ, Samples

_WIRE_RATE_HZ = Encoding.PCM16.rate_hz
_CHUNK_SAMPLES = _WIRE_RATE_HZ // 10
_CHUNKS_AHEAD = 10
_PIPE_SPEED = 2.0  # lets a microphone catch up after a delay, and keeps a redirected file within `max_speed`
_ANY_DURATION_S = 1e9
_CONTAINERS = (b"OggS", b"fLaC", b"ID3", b"\x1a\x45\xdf\xa3")
_WAV_PCM_TAGS = (1, 0xFFFE)
_MAX_WAV_CHUNK_BYTES = 2**20


async def paced_chunks(file: str, rate_hz: int | None) -> AsyncGenerator[bytes, None]:
    """Raises OSError or BadAudioError. A file's chunk comes when a microphone would have delivered it."""
    is_pipe = file == "-"
    blocks = _from_pipe(sys.stdin.fileno(), rate_hz or _WIRE_RATE_HZ) if is_pipe else _from_file(Path(file))
    bytes_a_second = 2 * _WIRE_RATE_HZ * (_PIPE_SPEED if is_pipe else 1)
    chunks: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(_CHUNKS_AHEAD)
    # Not the loop's executor, which would keep the process alive while a silent pipe is being read.
    threading.Thread(target=_fill, args=(chunks, blocks, asyncio.get_running_loop()), daemon=True).start()
    due_s = None
    while chunk := await chunks.get():
        if isinstance(chunk, Exception):
            raise chunk
        due_s = (due_s or time.monotonic()) + len(chunk) / bytes_a_second
        await asyncio.sleep(due_s - time.monotonic())
        yield chunk


def _fill(
    chunks: asyncio.Queue[bytes | Exception | None],
    blocks: Iterator[Samples],
    loop: asyncio.AbstractEventLoop,
) -> None:
    def put(chunk: bytes | Exception | None) -> None:
        done = threading.Event()
        loop.call_soon_threadsafe(
            lambda: loop.create_task(chunks.put(chunk)).add_done_callback(lambda _: done.set())
        )
        done.wait()

    with suppress(RuntimeError):  # the loop has closed
        try:
            for block in blocks:
                for first in range(0, len(block), _CHUNK_SAMPLES):
                    put(from_floats(block[first : first + _CHUNK_SAMPLES]).tobytes())
        except Exception as error:
            put(error)
        put(None)


def _from_file(path: Path) -> Iterator[Samples]:
    with closing(Decoder(Recording(path.read_bytes()), max_duration_s=_ANY_DURATION_S).blocks()) as blocks:
        yield from _resampled((block[0] for block in blocks), RATE_HZ)


def _from_pipe(pipe: int, rate_hz: int) -> Iterator[Samples]:
    """Raw mono PCM, or a WAV stream, which is what `arecord` and `sox` write unless told otherwise."""
    head, channels = _read(pipe, 12), 1
    if not head:
        raise BadAudioError("There is no audio on standard input.")
    if head.startswith(_CONTAINERS) or head[4:8] == b"ftyp":
        raise BadAudioError("Standard input must be 16-bit PCM. Give this recording by its name.")
    if head.startswith(b"RIFF"):
        head, (rate_hz, channels) = b"", _read_wav_header(pipe)
    yield from _resampled(_mono_blocks(pipe, head, channels), rate_hz)


def _read_wav_header(pipe: int) -> tuple[int, int]:
    """Returns the rate and the channels. The length in a stream's header is a guess, so is ignored."""
    layout = None
    while len(header := _read(pipe, 8)) == 8:
        name, size = struct.unpack("<4sI", header)
        if name == b"data" and layout:
            return layout
        if size > _MAX_WAV_CHUNK_BYTES:
            break
        body = _read(pipe, size + size % 2)
        if name == b"fmt " and len(body) >= 16:
            tag, channels, rate_hz, bits = struct.unpack_from("<HHI6xH", body)
            layout = (
                (rate_hz, channels) if tag in _WAV_PCM_TAGS and bits == 16 and channels and rate_hz else None
            )
    raise BadAudioError("The WAV on standard input is not 16-bit PCM.")


def _mono_blocks(pipe: int, unused: bytes, channels: int) -> Iterator[Samples]:
    while more := os.read(pipe, 2 * _CHUNK_SAMPLES * channels):
        unused += more
        frames = len(unused) // (2 * channels)
        pcm = np.frombuffer(unused, "<i2", frames * channels).reshape(frames, channels)
        unused = unused[2 * channels * frames :]
        yield pcm.mean(axis=1, dtype=np.float32) * np.float32(2**-15)


def _read(pipe: int, size: int) -> bytes:
    content = b""
    while len(content) < size and (more := os.read(pipe, size - len(content))):
        content += more
    return content


def _resampled(blocks: Iterator[Samples], rate_hz: int) -> Iterator[Samples]:
    if rate_hz == _WIRE_RATE_HZ:
        yield from blocks
        return
    stream = soxr.ResampleStream(rate_hz, _WIRE_RATE_HZ, 1)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
