"""`shortcue transcribe --live`: streams audio to /v1/realtime, and prints each utterance as it is ready."""

import asyncio
import base64
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import soxr
import typer

from controller.audio.decode import DecodeOptions, Decoder
from controller.audio.errors import BadAudioError
from controller.audio.parts import Part
from controller.audio.recording import Recording
from controller.audio.samples import RATE_HZ, Encoding, Samples, from_floats
from controller.audio.wav import parse_wav, to_float
from controller.cli.client import KEY_VARIABLE, Request, unreachable
from controller.cli.exits import ExitCode
from controller.client import CONNECT_TIMEOUT_S, why

_HEARTBEAT_S = 30.0
_REFUSALS = {
    401: (ExitCode.FAILED, f"the daemon needs a valid key in {KEY_VARIABLE}"),
    403: (ExitCode.FAILED, "this key may not transcribe"),
    429: (ExitCode.BUSY, "all of the daemon's live connections are in use"),
    503: (ExitCode.BUSY, "the daemon has no backend up, or is stopping"),
}
_CLOSED = (aiohttp.WSMsgType.CLOSE, aiohttp.WSMsgType.CLOSING, aiohttp.WSMsgType.CLOSED)
_NOT_SHORTCUE = (ExitCode.FAILED, "no live stream here; is --url right?")

_WIRE_RATE_HZ = Encoding.PCM16.rate_hz
_CHUNK_SAMPLES = _WIRE_RATE_HZ // 10
_PIPE_SPEED = 2.0  # lets a microphone catch up after a delay, and keeps a redirected file within `max_speed`
_ANY_DURATION_S = 1e9
_CONTAINERS = (b"OggS", b"fLaC", b"ID3", b"\x1a\x45\xdf\xa3")
_SIGNATURE_BYTES = 12
_MAX_WAV_HEADER_BYTES = 2**20
_READ_BYTES = 2**16


async def transcribe_live(request: Request, file: str, rate_hz: int | None) -> ExitCode:
    timeout = aiohttp.ClientTimeout(total=CONNECT_TIMEOUT_S)  # of the handshake alone
    url = f"{request.base_url}/v1/realtime?intent=transcription"
    async with aiohttp.ClientSession(
        timeout=timeout, headers=request.headers, middlewares=[_refuse_redirects]
    ) as session:
        try:
            socket = await session.ws_connect(url, heartbeat=_HEARTBEAT_S)
        except aiohttp.WSServerHandshakeError as error:
            code, cause = _REFUSALS.get(error.status, _NOT_SHORTCUE)
            typer.echo(f"{cause} (HTTP {error.status})", err=True)
            return code
        except (aiohttp.ClientError, TimeoutError) as error:
            typer.echo(unreachable(request.base_url, error), err=True)
            return ExitCode.UNREACHABLE
        async with socket, aclosing(_real_time_chunks(file, rate_hz)) as chunks:
            return await _Stream(socket, request, typer.format_filename(file)).run(chunks)


async def _refuse_redirects(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """`ws_connect` has no `allow_redirects`, and would stream the audio to wherever it was pointed."""
    reply = await send(request)
    if 300 <= reply.status < 400:
        reply.close()
        raise aiohttp.WSServerHandshakeError(reply.request_info, (), status=reply.status)
    return reply


class _Stream:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, request: Request, name: str) -> None:
        self._socket = socket
        self._request = request
        self._name = name
        self._code = ExitCode.OK
        self._spans_s: dict[str, list[float]] = {}  # the start and end of each utterance that awaits its text
        self._speaking: str | None = None
        self._sent_s = 0.0
        self._updates = 0
        self._close_reason: str | None = None
        self._changed = asyncio.Event()

    async def run(self, chunks: AsyncGenerator[bytes, None]) -> ExitCode:
        receiving = asyncio.create_task(self._receive())
        sending = asyncio.create_task(self._send_all(chunks))
        try:
            try:
                await asyncio.wait([receiving, sending], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                # The first Ctrl-C ends the audio, and the second the wait for text.
                sending.cancel()
                await asyncio.wait([sending])
                sending = asyncio.create_task(self._finish())
                await asyncio.wait([receiving, sending], return_when=asyncio.FIRST_COMPLETED)
            if not sending.done() or isinstance(sending.exception(), ConnectionError):
                await receiving
                self._fail(f"the connection closed early ({self._why_closed()})")
            else:
                sending.result()
        finally:
            for task in (receiving, sending):
                task.cancel()
            await asyncio.gather(receiving, sending, return_exceptions=True)
        return self._code

    async def _send_all(self, chunks: AsyncGenerator[bytes, None]) -> None:
        await self._update({"audio": {"input": {"transcription": self._request.fields}}})
        if self._code is not ExitCode.OK:
            return
        try:
            async for chunk in chunks:
                audio = base64.b64encode(chunk).decode()
                await self._socket.send_json({"type": "input_audio_buffer.append", "audio": audio})
                self._sent_s += len(chunk) / 2 / _WIRE_RATE_HZ
        except ConnectionError:
            raise
        except (OSError, BadAudioError) as error:
            self._fail(f"cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error))
        await self._finish()

    async def _finish(self) -> None:
        await self._update({})  # its answer comes after every boundary in the audio that was sent
        if self._speaking:
            self._spans_s[self._speaking][1], self._speaking = self._sent_s, None
            await self._socket.send_json({"type": "input_audio_buffer.commit"})
        while self._spans_s:
            await self._next_event()

    async def _update(self, session: Mapping[str, object]) -> None:
        """Returns once it has been answered."""
        answered = self._updates + 1
        session = {"type": "transcription", **session}
        await self._socket.send_json({"type": "session.update", "event_id": "update", "session": session})
        while self._updates < answered:
            await self._next_event()

    async def _next_event(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _receive(self) -> None:
        while (message := await self._socket.receive()).type not in _CLOSED:
            with suppress(ValueError, TypeError):  # not an event
                self._handle(message.json())
            self._changed.set()
        self._close_reason = message.extra

    def _handle(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "session.updated"}:
                self._updates += 1
            case {"type": "error", "error": {"message": message} as error}:
                self._updates += error.get("event_id") == "update"
                self._fail(message)
            case {"type": "input_audio_buffer.speech_started", "item_id": item, "audio_start_ms": at_ms}:
                self._spans_s[item], self._speaking = [at_ms / 1000, at_ms / 1000], item
            case {"type": "input_audio_buffer.speech_stopped", "item_id": item, "audio_end_ms": at_ms}:
                self._spans_s[item][1], self._speaking = at_ms / 1000, None
            case {"item_id": item, "transcript": transcript}:
                self._print(transcript, *self._spans_s.pop(item))
            case {"item_id": item, "error": {"message": message}}:
                start_s, end_s = self._spans_s.pop(item)
                self._fail(f"no text for {start_s:.1f} to {end_s:.1f} s: {message}")

    def _print(self, text: str, start_s: float, end_s: float) -> None:
        if text:
            timed = json.dumps({"start": start_s, "end": round(end_s, 3), "text": text}, ensure_ascii=False)
            typer.echo((timed if self._request.wants_json else text).encode(errors="replace"))

    def _fail(self, message: str) -> None:
        self._code = ExitCode.FAILED
        typer.echo(f"{self._name}: {message}", err=True)

    def _why_closed(self) -> str:
        error = self._socket.exception()
        if isinstance(error, Exception):
            return why(error)
        return self._close_reason or f"code {self._socket.close_code}"


async def _real_time_chunks(file: str, rate_hz: int | None) -> AsyncGenerator[bytes, None]:
    """Raises OSError or BadAudioError. A file's chunk comes when a microphone would have delivered it."""
    is_pipe = file == "-"
    blocks = _from_pipe(sys.stdin.fileno(), rate_hz or _WIRE_RATE_HZ) if is_pipe else _from_file(Path(file))
    bytes_a_second = 2 * _WIRE_RATE_HZ * (_PIPE_SPEED if is_pipe else 1)
    due_s = None
    while (block := await _next_block(blocks)) is not None:
        for first in range(0, len(block), _CHUNK_SAMPLES):
            chunk = from_floats(block[first : first + _CHUNK_SAMPLES]).tobytes()
            due_s = (due_s or time.monotonic()) + len(chunk) / bytes_a_second
            await asyncio.sleep(due_s - time.monotonic())
            yield chunk


async def _next_block(blocks: Iterator[Samples]) -> Samples | None:
    """Not in the loop's executor, which would keep the process alive while a silent pipe is being read."""
    block: Future[Samples | None] = Future()
    block.set_running_or_notify_cancel()

    def read() -> None:
        try:
            block.set_result(next(blocks, None))
        except Exception as error:
            block.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(block)


def _from_file(path: Path) -> Iterator[Samples]:
    decoder = Decoder(Recording(path.read_bytes()), DecodeOptions(max_duration_s=_ANY_DURATION_S))
    yield from _resampled((block[0] for block in decoder.blocks()), RATE_HZ)


def _from_pipe(pipe: int, rate_hz: int) -> Iterator[Samples]:
    """Raw mono PCM, or a WAV stream, which is what `arecord` and `sox` write unless told otherwise."""
    pieces = iter(lambda: os.read(pipe, _READ_BYTES), b"")
    head, wav, channels = b"", None, 1
    for head in itertools.accumulate(pieces):
        wav = parse_wav(Part(Recording(head), 0, len(head)))
        if wav or len(head) >= (_MAX_WAV_HEADER_BYTES if head.startswith(b"RIFF") else _SIGNATURE_BYTES):
            break
    if not head:
        raise BadAudioError("There is no audio on standard input.")
    if head.startswith(_CONTAINERS) or head[4:8] == b"ftyp":
        raise BadAudioError("Standard input must be 16-bit PCM. Give this recording by its name.")
    if wav and wav.dtype == "<i2":  # the length in a stream's header is a guess, so is ignored
        head, rate_hz, channels = head[wav.data.start :], wav.rate_hz, wav.channels
    elif head.startswith(b"RIFF"):
        raise BadAudioError("The WAV on standard input is not 16-bit PCM.")
    yield from _resampled(_mono_blocks(itertools.chain([head], pieces), channels), rate_hz)


def _mono_blocks(pieces: Iterator[bytes], channels: int) -> Iterator[Samples]:
    unused = b""
    for piece in pieces:
        unused += piece
        frames = len(unused) // (2 * channels)
        yield to_float(np.frombuffer(unused, "<i2", frames * channels)).reshape(frames, channels).mean(axis=1)
        unused = unused[2 * channels * frames :]


def _resampled(blocks: Iterator[Samples], rate_hz: int) -> Iterator[Samples]:
    if rate_hz == _WIRE_RATE_HZ:
        yield from blocks
        return
    stream = soxr.ResampleStream(rate_hz, _WIRE_RATE_HZ, 1)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
