"""Traffic that was served: its requests, and the engine's time over each window. It holds no audio or text.

A week of it is millions of rows, so it is kept in numpy tables, whose columns are the records' fields.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from controller.core.outcome import Outcome
from controller.core.traits import Traits

Table = NDArray[np.void]


class RequestRecord(NamedTuple):
    """A number that is not known is NaN."""

    at_s: float  # when it arrived
    audio_s: float
    sent_audio_s: float  # in the windows that were answered; silence is not sent
    windows: float
    tokens: float
    prepare_s: float  # until its first window could be queued
    latency_s: float
    outcome: Outcome | None
    traits: Traits


class WindowRecord(NamedTuple):
    at_s: float  # when it was sent
    audio_s: float
    tokens: float
    latency_s: float  # its time in flight
    replica: str


class Traffic(NamedTuple):
    """Both tables are in order of time."""

    requests: Table
    windows: Table

    @classmethod
    def of(cls, requests: Iterable[RequestRecord], windows: Iterable[WindowRecord]) -> "Traffic":
        return cls(
            by_time(np.array(list(requests), dtype=REQUEST_COLUMNS)),
            by_time(np.array(list(windows), dtype=WINDOW_COLUMNS)),
        )

    @property
    def replicas(self) -> int:
        """How many served it at a time, as a rule. Replicas that came and went do not add up."""
        stretches = np.array_split(self.windows["replica"], max(1, len(self.windows) // _STRETCH_WINDOWS))
        return sorted(len(set(stretch)) for stretch in stretches)[len(stretches) // 2]


def by_time(table: Table) -> Table:
    return table[np.argsort(table["at_s"], kind="stable")]


def engine_load(requests: Table) -> Table:
    """Without those that never needed an engine: invalid ones, and recordings of silence."""
    silent = ended_as(requests, Outcome.COMPLETED) & (requests["windows"] == 0)
    return requests.compress(~(silent | ended_as(requests, Outcome.INVALID) | (requests["audio_s"] <= 0)))


def ended_as(requests: Table, outcome: Outcome | None) -> NDArray[np.bool_]:
    return np.array([each is outcome for each in requests["outcome"]], dtype=np.bool_)


def _columns(record: type) -> np.dtype[np.void]:
    return np.dtype(
        [(name, float if kind is float else object) for name, kind in record.__annotations__.items()]
    )


REQUEST_COLUMNS, WINDOW_COLUMNS = _columns(RequestRecord), _columns(WindowRecord)
_STRETCH_WINDOWS = 2000
