"""Decodes any container that FFmpeg knows, recognised by its bytes alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import av
import numpy as np

from controller.audio.errors import BadAudioError
from controller.audio.recording import Recording
from controller.audio.samples import Samples
from controller.audio.wav import to_float

# Left out are the formats that point at other files or at URLs, such as playlists.
_FORMATS = (
    "aac,ac3,aiff,amr,amrnb,amrwb,ape,asf,au,avi,caf,dss,dts,eac3,flac,flv,ircam,loas,matroska,mov,mp3,mpc,"
    "mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,qcp,rm,sox,tak,truehd,tta,voc,w64,wav,wv"
)
_BLOCK_VALUES = 2**19
_MAX_FAILED_READS = 100  # in a row
_MAX_DAMAGED_SHARE = 0.25
# A jump in timestamps within these bounds is lost or muted audio, and silence keeps what follows in its
# place. A smaller one is jitter; a larger one is a new clock, as where two streams were joined.
_GAP_S = (0.25, 30.0)

_Block = tuple[int, Samples]


class Container:
    """A recording's main audio track."""

    def __init__(self, recording: Recording, *, ignore_wav_length: bool = False) -> None:
        self._recording = recording
        self._options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        if ignore_wav_length:
            self._options["ignore_length"] = "1"

    def stated_s(self) -> float:
        """The length in the header, which may be wrong. 0 if there is none."""
        with self._track() as track:
            assert isinstance(track.container, av.container.InputContainer)
            return (track.container.duration or 0) / av.time_base

    def lengths_s(self) -> Iterator[float]:
        """Yield the length of each packet without decoding it. Unlike a header, their sum can be trusted."""
        with self._track() as track:
            for gap_s, length_s, _ in _packets(track):
                yield gap_s + length_s

    def blocks(self) -> Iterator[_Block]:
        """Yield the rate and the samples of each block, shaped (channels, length)."""
        with self._track() as track:
            blocker = _Blocker()
            packets = damaged = 0
            for gap_s, length_s, packet in _packets(track):
                packets += 1
                if gap_s:
                    yield from blocker.silence(gap_s)
                try:
                    frames = track.decode(packet)
                except av.FFmpegError:
                    damaged += 1
                    yield from blocker.silence(min(length_s, _GAP_S[1]))
                    continue
                for frame in frames:
                    yield from blocker.add(frame)
            # A cut-off last packet and a tag count as two, which must not condemn a short clip.
            if damaged > max(2, packets * _MAX_DAMAGED_SHARE):
                raise BadAudioError(
                    f"The audio is damaged: {damaged} of {packets} packets cannot be decoded."
                )
            yield from blocker.flush()

    @contextmanager
    def _track(self) -> Iterator[av.AudioStream]:
        try:
            container = av.open(
                self._recording.cursor(), "r", container_options=self._options, metadata_errors="ignore"
            )
        except (av.FFmpegError, ValueError):
            raise BadAudioError(
                "The file is not audio in a known format, or its header is damaged. Formats such as "
                "flac, m4a, mp3, mp4, ogg, wav and webm are recognised by their content."
            ) from None
        with container:
            if not container.streams.audio:
                raise BadAudioError("The file has no audio track.")
            track = container.streams.best("audio") or container.streams.audio[0]
            if not isinstance(track, av.AudioStream) or track.codec_context is None:
                raise BadAudioError("The file's audio is in a codec that cannot be decoded.")
            track.codec_context.thread_count = 1
            yield track


def _packets(track: av.AudioStream) -> Iterator[tuple[float, float, "av.Packet[av.AudioStream]"]]:
    """Yield each packet after the gap before it and its own length, in seconds. Reads on past damage."""
    tick_s = float(track.time_base or 0)
    container = track.container
    assert isinstance(container, av.container.InputContainer)
    expected: int | None = None
    failed_reads = 0
    while failed_reads < _MAX_FAILED_READS:
        try:
            for packet in container.demux(track):
                failed_reads = 0
                pts, ticks = packet.pts, packet.duration or 0
                jump_s = 0.0 if pts is None or expected is None else (pts - expected) * tick_s
                expected = pts + ticks if pts is not None and ticks else None
                yield (jump_s if _GAP_S[0] < jump_s < _GAP_S[1] else 0.0), ticks * tick_s, packet
            return
        except (av.FFmpegError, IndexError):  # IndexError: a track that appears in mid-file
            failed_reads += 1
    raise BadAudioError("The file is damaged: it cannot be read to its end.")


class _Blocker:
    """Gathers frames of some 20 ms into blocks, which are cheaper to convert and resample."""

    def __init__(self) -> None:
        self._fifo = av.AudioFifo()
        self._shape: tuple[int, int, str, str] | None = None  # rate, channels, layout, sample format

    def add(self, frame: av.AudioFrame) -> list[_Block]:
        shape = (frame.sample_rate, frame.layout.nb_channels, frame.layout.name, frame.format.name)
        blocks = []
        if shape != self._shape:
            blocks = self.flush()
            self._fifo, self._shape = av.AudioFifo(), shape
        frame.pts = None
        self._fifo.write(frame)
        if self._fifo.samples >= min(10 * shape[0], _BLOCK_VALUES // shape[1]):
            blocks += self.flush()
        return blocks

    def silence(self, length_s: float) -> Iterator[_Block]:
        if self._shape is None:
            return
        yield from self.flush()
        rate_hz, channels, *_ = self._shape
        for left in range(round(length_s * rate_hz), 0, -rate_hz):
            yield rate_hz, np.zeros((channels, min(left, rate_hz)), np.float32)

    def flush(self) -> list[_Block]:
        frame = self._fifo.read() if self._shape and self._fifo.samples else None
        if frame is None:
            return []
        if frame.format.packed.name == "s64":  # the one format that PyAV cannot give as an array
            [frame] = av.AudioResampler("flt").resample(frame)
        values = to_float(frame.to_ndarray())
        planes = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
        return [(frame.sample_rate, planes)]
