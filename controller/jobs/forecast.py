"""When each open job will end, if the present load goes on.

    work    = the scheduler's predicted engine time, for a job and those of its tenant that are due earlier
    ahead   = Σ over tenants of min(all of its work, work · its weight / this tenant's weight)
    ends in = ahead / share + the time that one window is in flight

The second line is weighted fair queueing: until the job ends, each other tenant is served in proportion, or
runs out. `share` is the part of the pool that jobs get. It starts as what the other load leaves, and then
follows what they did get while they had enough to fill it, which also covers fill, silence and repairs.

Far down the queue, jobs are summed in longer and longer stretches, and each takes the end of its stretch. So
memory grows with the logarithm of the queue, and no wait is overstated by more than about 3%.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from controller.capacity.needed import CATCH_UP_S
from controller.core.request import WINDOW_AUDIO_S, Task
from controller.core.scheduler import Scheduler
from controller.jobs.job import Job
from controller.jobs.store import Line, Store, Stretch

_STRETCHES_OF_A_SIZE = 64
_MEMORY_S = 120.0
_PRIOR_S = 2.0  # of measurement, that the first guess counts for
_LEAST_SHARE = 0.02
_CAUTION = 1.25  # jobs press before they are predicted to be late, since the load may rise


class Share:
    """The part of the pool that jobs get, as a ratio of decayed sums.

    What was served is costed only when it is asked for, so that a refit moves it as much as what waits. Time
    is counted for each replica, so that one more or fewer shows in the forecast at once.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._is_measuring = False
        self._windows = self._audio_s = self._replica_s = 0.0
        self._at_s = -math.inf

    def cost_s(self, windows: float, audio_s: float) -> float:
        scheduler = self._scheduler
        return scheduler.service_rate.cost_s(windows, audio_s * scheduler.kappas.of(None, Task.TRANSCRIBE))

    def advanced(self, left_before_s: float, left_s: float) -> None:
        """A job has less audio left."""
        if self._is_measuring:
            self._windows += windows_in(left_before_s) - windows_in(left_s)
            self._audio_s += left_before_s - left_s

    def work_s(self, left_audio_s: float) -> float:
        return self.cost_s(windows_in(left_audio_s), left_audio_s)

    def follow(self, now: float, *, has_backlog: bool) -> None:
        """Call it often. Until a replica is fitted, the engine is still being filled, and tells nothing."""
        passed_s, self._at_s = now - self._at_s, now
        kept = math.exp(-passed_s / _MEMORY_S)
        self._windows, self._audio_s = kept * self._windows, kept * self._audio_s
        self._replica_s = kept * (
            self._replica_s + (passed_s * self._replicas if self._is_measuring else 0.0)
        )
        self._is_measuring = has_backlog and any(it.up and it.fitted for it in self._scheduler.replicas)

    def value(self, now: float) -> float:
        spare = max(0.0, 1 - self._scheduler.demand.load(now))
        served_s, elapsed_s = self.cost_s(self._windows, self._audio_s), self._replica_s / self._replicas
        return max(_LEAST_SHARE, (served_s + spare * _PRIOR_S) / (elapsed_s + _PRIOR_S))

    @property
    def _replicas(self) -> int:
        return sum(replica.up for replica in self._scheduler.replicas) or 1


def windows_in(audio_s: float) -> float:
    """As `Store.stretches` counts them."""
    return max(1.0, audio_s / WINDOW_AUDIO_S + 0.5) if audio_s > 0 else 0.0


async def survey(store: Store, lines: Iterable[Line]) -> dict[str, list[Stretch]]:
    """One model's open jobs, in order, for each tenant that has any."""
    queues: dict[str, list[Stretch]] = {}
    for line in lines:
        queue = more = await store.stretches(line, "", 1, _STRETCHES_OF_A_SIZE)
        while len(more) == _STRETCHES_OF_A_SIZE:
            more = await store.stretches(line, more[-1].last_rank, 2 * more[0].jobs, _STRETCHES_OF_A_SIZE)
            queue = queue + more
        if queue:
            queues[line.tenant] = queue
    return queues


@dataclass(frozen=True, slots=True)
class _Line:
    """One tenant's open jobs."""

    last_ranks: list[str]
    waits_s: NDArray[np.float64]  # until each stretch has been served
    slack_s: float  # how long all of them could be put off, with none at risk


@dataclass(slots=True)
class Forecast:
    made_at: float = 0.0
    late_jobs: int = 0
    audio_s: float = 0.0
    wait_s: float = 0.0  # until the last job ends
    lateness_s: float = 0.0  # of the latest job, counted from now if it is already overdue
    busy_replicas: float = 0.0  # that would end every job with none at risk
    _share: float = 1.0
    _in_flight_s: float = 0.0
    _lines: dict[str, _Line] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        queues: Mapping[str, list[Stretch]],
        scheduler: Scheduler,
        share: Share,
        now: float,
        made_at: float,
    ) -> "Forecast":
        """`now` is on the scheduler's clock, and `made_at` is a Unix time from before the survey."""
        window_tokens = WINDOW_AUDIO_S * scheduler.kappas.of(None, Task.TRANSCRIBE)
        in_flight_s = scheduler.service_rate.service_s(window_tokens)
        forecast = cls(made_at, _share=share.value(now), _in_flight_s=in_flight_s)
        weights = {tenant: scheduler.settings.tenant_weights.get(tenant, 1.0) for tenant in queues}
        work_s = {
            tenant: np.cumsum([share.cost_s(it.windows, it.audio_s) for it in queue])
            for tenant, queue in queues.items()
        }
        for tenant, queue in queues.items():
            own_s = work_s[tenant] / weights[tenant]
            ahead_s = np.sum([np.minimum(work_s[it][-1], own_s * weights[it]) for it in queues], axis=0)
            waits_s = ahead_s / forecast._share + in_flight_s
            left_s = np.array([Job.due_at_of(it.last_rank) for it in queue]) - made_at
            slack_s = float(np.min(left_s - _CAUTION * waits_s))
            forecast._lines[tenant] = _Line([it.last_rank for it in queue], waits_s, slack_s)
            pool_share = _CAUTION * float(np.max(ahead_s / np.maximum(left_s, CATCH_UP_S)))
            forecast.busy_replicas = max(forecast.busy_replicas, pool_share * scheduler.pool.serving)
            forecast.late_jobs += int(np.dot([it.jobs for it in queue], waits_s > left_s))
            forecast.audio_s += sum(it.audio_s for it in queue)
            forecast.wait_s = max(forecast.wait_s, float(waits_s[-1]))
            forecast.lateness_s = max(forecast.lateness_s, float(np.max(waits_s - np.maximum(left_s, 0))))
        return forecast

    @classmethod
    def together(cls, models: Sequence["Forecast"]) -> "Forecast":
        """Of several models, each with its own replicas."""
        last = max(models, key=lambda each: each.made_at + each.wait_s if each.wait_s else 0.0, default=cls())
        return cls(
            last.made_at, sum(it.late_jobs for it in models), sum(it.audio_s for it in models), last.wait_s
        )

    def expected_at(self, job: Job, share: Share) -> float:
        line = self._lines.get(job.tenant)
        place = bisect_left(line.last_ranks, job.rank) if line else 0
        if line and job.created_at < self.made_at and place < len(line.last_ranks):
            return self.made_at + float(line.waits_s[place])
        # It came after the survey.
        before_s = float(line.waits_s[place - 1]) if line and place else self._in_flight_s
        own_s = share.work_s(job.audio_s - job.done_audio_s) / self._share
        return max(self.made_at + before_s, job.created_at + self._in_flight_s) + own_s

    def press_at(self, tenant: str, rank: str) -> float:
        """The time by which a job must end, if none of its tenant's is to be at risk."""
        due_at = Job.due_at_of(rank)
        if (line := self._lines.get(tenant)) is None:
            return due_at
        place = min(bisect_left(line.last_ranks, rank), len(line.last_ranks) - 1)
        # One that came after the survey goes between its neighbours, as does one inside a stretch.
        first = place if rank >= line.last_ranks[place] else max(0, place - 1)
        return min(due_at, self.made_at + line.slack_s + float(line.waits_s[first : place + 1].mean()))
