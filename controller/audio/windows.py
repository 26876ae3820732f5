"""Cuts a stream of samples into windows, in its pauses. It does no I/O, so any source can feed it."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from controller.audio import speech
from controller.audio.samples import RATE_HZ, Samples, to_samples, to_seconds
from controller.audio.speech import FRAME, Mask

MAX_WINDOW = 30 * RATE_HZ
_LEAST_TAIL_FRAMES = 150  # Whisper invents text for a last window that holds only a breath
_WORTH_TRIMMING_FRAMES = 25
_WORTH_CLOSING_FRAMES = 50
# Each window costs an encoder pass, so a late pause beats a deeper one. At twice this, cuts touch words.
_EARLY_CUT_DB_PER_FRAME = 0.04


class Skip(StrEnum):
    NOTHING = "nothing"
    SILENCE = "silence"
    NON_SPEECH = "non_speech"


@dataclass(frozen=True, slots=True)
class CutRules:
    """See the policy's `audio:` section."""

    skip: Skip = Skip.SILENCE
    silence_dbfs: float = -85.0
    speech_margin_db: float = 4.0
    lead_s: float = 0.2
    hangover_s: float = 0.3
    max_pause_s: float = 3.0


@dataclass(frozen=True, slots=True)
class Window:
    start: int  # samples from the start of the recording
    samples: Samples
    channel: int | None = None  # None: the channels are mixed
    # Long stretches inside it that the rules would skip, in samples from its start. A `part` has none.
    pauses: tuple[tuple[int, int], ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    def part(self, first: int, last: int | None = None) -> "Window":
        return Window(self.start + first, self.samples[first:last], self.channel)

    def closed_up(self) -> Samples:
        """Without its pauses."""
        edges = [edge for pause in self.pauses for edge in pause]
        return np.concatenate(np.split(self.samples, edges)[::2]) if edges else self.samples

    def reopened_s(self, closed_s: float, *, is_end: bool) -> float:
        """Where a time in `closed_up` is in the window. At a join, an end stays before the pause."""
        time_s = closed_s
        for first, last in self.pauses:
            if to_samples(time_s) >= first + is_end:
                time_s += to_seconds(last - first)
        return time_s

    def halves(self) -> tuple["Window", "Window"]:
        """Split at the best pause in the middle half."""
        prominence = speech.prominence_db(self.samples)
        frames = len(prominence)
        cut = FRAME * speech.best_pause(prominence, frames // 4, frames * 3 // 4, ideal=frames // 2)
        return self.part(0, cut), self.part(cut)


class WindowCutter:
    """Windows come out in order, never overlap, and cover all that the rules do not skip.

    `max_samples` may be changed between calls. `flush` ends a recording or a speaker's turn; feeding can
    go on after it, and positions keep counting.
    """

    def __init__(
        self, rules: CutRules, max_samples: int = MAX_WINDOW, *, channel: int | None = None, position: int = 0
    ) -> None:
        self.max_samples = max_samples
        self.position = position  # no later window starts before this
        self._rules = rules
        self._lead, self._hangover = _to_frames(rules.lead_s), _to_frames(rules.hangover_s)
        self._channel = channel
        self._pieces: list[Samples] = []
        self._held = 0
        self._is_whole = True  # nothing has been cut off since the last flush

    @property
    def _max_frames(self) -> int:
        return min(self.max_samples, MAX_WINDOW) // FRAME

    @property
    def _horizon(self) -> int:
        """The samples that a cut looks at: the longest window, and enough to see what follows it."""
        return (self._max_frames + _LEAST_TAIL_FRAMES + self._lead) * FRAME

    def feed(self, samples: Samples) -> list[Window]:
        self._pieces.append(samples)
        self._held += len(samples)
        return self._cut_while_holding(self._horizon)

    def flush(self) -> list[Window]:
        is_clip = self._is_whole and 0 < self._held <= self._max_frames * FRAME
        windows = self._clip() if is_clip else self._cut_while_holding(1)
        self._is_whole = True
        return windows

    def _clip(self) -> list[Window]:
        """What fits one window is never cut. It loses long silence at its ends."""
        samples = self._join()
        active = np.flatnonzero(is_active := self._active(samples))
        windows = []
        if len(active):
            first, last = int(active[0]) - self._lead, int(active[-1]) + 1 + self._hangover
            first = first * FRAME if first >= _WORTH_TRIMMING_FRAMES else 0
            last = last * FRAME if len(samples) // FRAME - last >= _WORTH_TRIMMING_FRAMES else len(samples)
            pauses = _pauses(self._kept(is_active)[first // FRAME : last // FRAME])
            windows.append(Window(self.position + first, samples[first:last], self._channel, pauses))
        self._advance(len(samples))
        return windows

    def _cut_while_holding(self, least: int) -> list[Window]:
        windows = []
        while self._held >= least:
            self._is_whole = False
            view = self._join()[: self._horizon]
            kept = self._kept(self._active(view))
            keep, frames = self._next_stretch(view, kept)
            if keep:  # a copy, so that a waiting window does not pin the whole buffer
                samples = view[: frames * FRAME].copy()
                windows.append(Window(self.position, samples, self._channel, _pauses(kept[:frames])))
            self._advance(min(frames * FRAME, len(view)))
        return windows

    def _next_stretch(self, view: Samples, kept: Mask) -> tuple[bool, int]:
        """Whether the front of `view` is a window or is skipped, and how many frames it is long."""
        gaps = speech.runs(~kept)
        if gaps and gaps[0][0] == 0:
            return False, min(gaps[0][1], self._max_frames)
        max_pause = _to_frames(self._rules.max_pause_s) - self._lead - self._hangover
        at_end = len(view) < self._horizon
        for start, end in gaps:
            if start <= self._max_frames and (end - start >= max_pause or (at_end and end == len(kept))):
                return True, start
        if len(kept) <= self._max_frames:
            return True, len(kept)
        latest = min(self._max_frames, len(kept) - min(_LEAST_TAIL_FRAMES, self._max_frames // 5))
        cut = speech.best_pause(
            speech.prominence_db(view),
            latest // 2,
            latest,
            ideal=latest,
            db_per_frame=_EARLY_CUT_DB_PER_FRAME,
        )
        return True, next((start for start, end in gaps if start < cut <= end), cut)

    def _kept(self, active: Mask) -> Mask:
        return speech.widen(active, before=self._lead, after=self._hangover)

    def _active(self, samples: Samples) -> Mask:
        if self._rules.skip is Skip.NOTHING:
            return np.ones(-(-len(samples) // FRAME), dtype=np.bool_)
        active = speech.sounding(samples, self._rules.silence_dbfs)
        if self._rules.skip is Skip.NON_SPEECH and active.any():
            active &= speech.speaking(samples, self._rules.speech_margin_db)
        return active

    def _join(self) -> Samples:
        if len(self._pieces) > 1:
            self._pieces = [np.concatenate(self._pieces)]
        return self._pieces[0]

    def _advance(self, samples: int) -> None:
        self.position += samples
        self._held -= samples
        self._pieces = [self._pieces[0][samples:]] if self._held else []


def _pauses(kept: Mask) -> tuple[tuple[int, int], ...]:
    gaps = speech.runs(~kept)
    return tuple((FRAME * start, FRAME * end) for start, end in gaps if end - start >= _WORTH_CLOSING_FRAMES)


def _to_frames(seconds: float) -> int:
    return round(to_samples(seconds) / FRAME)
