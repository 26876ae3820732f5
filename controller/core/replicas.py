"""One backend as the core sees it: what it is running, how fast it is, and how much more it may take."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from controller.core.cost.fit import MIN_SAMPLES, RecentSamples, fit_latency
from controller.core.cost.latency import LatencyModel, LatencySample, Meter, ServiceRate
from controller.core.limit.external_load import ExternalLoad
from controller.core.limit.learned import MAX_LIMIT, STARTING_LIMIT, Ceiling, LatencyCap, LearnedLimit
from controller.core.request import Window
from controller.core.settings import Settings

_SAMPLES_KEPT = 150
_SAMPLES_KEPT_PER_SLOT = 8
_SIZE_MEMORY_WINDOWS = 50
_FIRST_WINDOWS = 2
_SHARE_OF_TIMEOUT = 0.05  # an answer that took this much of it earns one more slot
_LOADED_SHARE = 0.5  # of its slots
_LEAST_SHARE = 0.5  # of a learned limit that is ours however much others send, so that they cannot starve us
_STALL_LATENCIES, _LEAST_STALL_S = 10.0, 5.0


class Fault(StrEnum):
    OVERLOADED = "overloaded"  # the replica's own queue was full
    LOST = "lost"  # the connection or the model's process went, with the window aboard
    HUNG = "hung"  # no answer came in time
    FAILED = "failed"  # the model answered with an error


_FAILURE_MEMORY_WINDOWS = 10
_FAILING_SHARE, _RECOVERED_SHARE = 0.4, 0.05
_FIRST_EJECTION_S, _LONGEST_EJECTION_S = 1.0, 30.0
_PAUSE_S = 0.25
_ROUNDS_FOR_A_SLOT = 4  # successes that raise the cap by one, in caps


class Breaker:
    """How far a replica is trusted after its faults, whatever its learned limit says.

    overloaded   It is capped at what it still holds, and the cap creeps up again with its successes.
                 So a refused window returns only into a slot that the replica has just freed.
    lost         It gets one window at a time until one succeeds.
    failing      Past 40% of its recent windows, or with one hung, it is ejected for 1 s, then 2 s, and
                 so on up to 30 s, and comes back on trial. The last replica up is only slowed down:
                 a client's bad audio must not be able to turn the whole service off.
    """

    def __init__(self) -> None:
        self.cap = math.inf
        self.on_trial = False
        self.paused_until_s = -math.inf
        self._trial: Window | None = None
        self._failing_share = 0.0
        self._last_failed_serial = 0
        self._ejection_s = _FIRST_EJECTION_S

    def started(self, window: Window) -> None:
        if self.on_trial:
            self._trial = window

    def succeeded(self, window: Window) -> None:
        if window is self._trial:
            self.on_trial, self._trial = False, None
        self.cap += 1 / (_ROUNDS_FOR_A_SLOT * self.cap)
        self._failing_share -= self._failing_share / _FAILURE_MEMORY_WINDOWS
        if self._failing_share < _RECOVERED_SHARE:
            self._ejection_s = _FIRST_EJECTION_S

    def refused(self, still_running: int, now: float) -> None:
        self.cap = max(1, still_running)
        if not still_running:  # other senders have filled it, and no reply of ours will say when to try
            self.paused_until_s = now + _PAUSE_S

    def failed(self, window: Window, fault: Fault, now: float, *, is_last_up: bool) -> float:
        """Returns the seconds for which to eject the replica, or 0."""
        if self.on_trial and window is not self._trial:
            return 0.0  # it went down with the window that began the trial
        if window.request.serial != self._last_failed_serial:  # one bad file is not a bad replica
            self._failing_share += (1 - self._failing_share) / _FAILURE_MEMORY_WINDOWS
        self._last_failed_serial, self._trial = window.request.serial, None
        failing = fault is Fault.HUNG or self._failing_share > _FAILING_SHARE
        self.on_trial |= failing or fault is Fault.LOST
        if not failing:
            return 0.0
        if is_last_up:
            self.paused_until_s = now + _PAUSE_S
            return 0.0
        ejection_s, self._ejection_s = self._ejection_s, min(2 * self._ejection_s, _LONGEST_EJECTION_S)
        return ejection_s


@dataclass(frozen=True, slots=True)
class ReplicaProfile:
    """What has been learned about a replica. The defaults know nothing."""

    model: LatencyModel = field(default_factory=LatencyModel)
    limit: float = STARTING_LIMIT
    ceiling: float | None = None
    mean_tokens: float = 20.0
    seen_full: bool = False  # the model was fitted under load, and so knows the capacity


class Replica:
    """Its model and learned limit describe the whole engine, other senders' windows included."""

    def __init__(self, profile: ReplicaProfile, settings: Settings, *, learns: bool = True) -> None:
        self.up = True
        self.running: dict[Window, float] = {}  # with the time of each dispatch, oldest first
        self.recent = RecentSamples()
        self.breaker = Breaker()
        self.fitted = False  # its model comes from its own windows, in this run
        self.last_dispatch = 0
        self._settings = settings
        self._meter = Meter() if learns else None
        self._external = ExternalLoad()
        self._counts: deque[tuple[int, int, int]] = deque(maxlen=5)
        self._others = 0.0  # windows that other senders have in flight
        self._dispatched = self._since_fit = 0
        self._stated_knee = math.inf
        self._runs_more_than_stated = False
        self._silent_since_s = 0.0
        self._silent_before_idle_s = 0.0  # or clients that give up early would hide a stall for ever
        self.assume(profile)

    def assume(self, profile: ReplicaProfile) -> None:
        self.model = profile.model
        self.mean_tokens = profile.mean_tokens
        self._seen_full = profile.seen_full
        # Slots are earned by answering, as in TCP's slow start, which also shows the fit some lone windows.
        self._slow_start = _FIRST_WINDOWS if self._meter and self.model.knee == math.inf else math.inf
        self._learned = LearnedLimit(profile.limit, Ceiling(profile.ceiling))
        self._update()

    def state_knee(self, windows: int | None) -> None:
        """Take the backend's word for how many windows it runs at once, until a fit shows more."""
        knee = windows or math.inf
        if knee != self._stated_knee:
            self._stated_knee, self._runs_more_than_stated = knee, False
        if windows and self.profile == ReplicaProfile():
            self.assume(ReplicaProfile(LatencyModel(knee=windows), min(windows, MAX_LIMIT)))

    def reconfigure(self, settings: Settings) -> None:
        self._settings = settings
        self._update()

    @property
    def settled_limit(self) -> float:
        """The limit without its dither, and without what others use of it."""
        return min(self._settings.in_flight or self._learned.centre, self.breaker.cap)

    @property
    def our_share(self) -> float:
        """Of the engine, when we fill our limit."""
        return self.limit / (self.limit + self._others)

    @property
    def profile(self) -> ReplicaProfile:
        limit, ceiling = self._learned.centre, self._learned.ceiling.measured
        return ReplicaProfile(self.model, limit, ceiling, self.mean_tokens, self._seen_full)

    def has_room(self, now: float) -> bool:
        return self.up and len(self.running) + 1 <= self._most_running and now >= self.breaker.paused_until_s

    def is_stalled(self, now: float) -> bool:
        """It has answered nothing for far longer than its shortest window should take."""
        if not self.running or not self.fitted or now - self._silent_since_s < _LEAST_STALL_S:
            return False
        tokens = min(window.tokens for window in self.running)
        expected_s = self.model.latency_s(tokens, len(self.running) + self._others, self.mean_tokens)
        return now - self._silent_since_s > _STALL_LATENCIES * expected_s

    def start(self, window: Window, now: float) -> None:
        if not self.running:
            self._silent_since_s = now - self._silent_before_idle_s
        self.running[window] = now
        self.breaker.started(window)
        self._dispatched += 1
        memory = min(self._dispatched + 1, _SIZE_MEMORY_WINDOWS)
        self.mean_tokens += (window.tokens - self.mean_tokens) / memory
        if self._meter:
            self._meter.start(window, now)

    def finish(self, window: Window, tokens: int | None, now: float, *, backlog: bool) -> bool:
        """Free the window's slot, and learn from it unless `tokens` is None. True if a refit is due."""
        backlog |= self._settings.observing and len(self.running) > self.limit  # the queue is in the engine
        del self.running[window]
        if self._meter is None:
            return False
        sample = self._meter.stop(window, tokens or 0, now)
        if tokens is None:
            self._silent_before_idle_s = now - self._silent_since_s
            return False
        self._silent_since_s, self._silent_before_idle_s = now, 0.0
        self.breaker.succeeded(window)
        self._slow_start += _SHARE_OF_TIMEOUT * self._settings.window_timeout_s / sample.latency_s
        refit_due = self._settings.learning and self._learn(sample, backlog=backlog)
        self._update()
        return refit_due

    def fail(self, window: Window, fault: Fault, now: float, *, is_last_up: bool) -> float:
        """Free the window's slot. Returns the seconds for which to eject this replica, or 0."""
        self.finish(window, None, now, backlog=False)
        eject_s = self._silent_before_idle_s = 0.0
        if fault is Fault.OVERLOADED:
            self.breaker.refused(len(self.running), now)
        else:
            eject_s = self.breaker.failed(window, fault, now, is_last_up=is_last_up)
        self._update()
        return eject_s

    def count_served(self, served: int, now: float) -> None:
        """Take the server's own running total of answers, to see whether others use it too."""
        record = self._external.count(served, self._dispatched - len(self.running), len(self.running), now)
        if record and self._external.heavy and self._settings.learning:
            self._learned.widen()
        if self._external.crowding == 1:
            self._others = 0.0
        self._update()

    def count_windows(self, running: int, waiting: int) -> None:
        """Take the engine's own count of the windows that it runs, and of those that wait inside it."""
        self._counts.append((running, waiting, len(self.running)))

    def refit(self, latency_cap: LatencyCap | None) -> None:
        self._since_fit, self.fitted = 0, True
        stated = math.inf if self._runs_more_than_stated else self._stated_knee
        fit = fit_latency(self.recent.samples, self.mean_tokens, stated)
        # Windows that ran nearly alone say little of capacity, and must not undo what a full engine showed.
        is_loaded = fit.mean_concurrency >= _LOADED_SHARE * min(self.settled_limit, self.model.knee)
        if is_loaded or not self._seen_full:
            self.model, self._seen_full = fit.model, is_loaded
        # It stays doubted: believing too low a count again would cost throughput until the next proof.
        self._runs_more_than_stated |= fit.model.knee > self._stated_knee
        if self._settings.in_flight is None and not self._external.heavy:
            self._learned.retune(fit, latency_cap)
        self._update()

    def _learn(self, sample: LatencySample, *, backlog: bool) -> bool:
        if (crowding := self._external.crowding) > 1:
            self._others += (sample.mean_concurrency * (crowding - 1) - self._others) / (self.limit + 1)
            sample = sample.among(self._others, crowding)
        slots = min(self.settled_limit, sample.mean_concurrency)
        self.recent.add(sample, self.model, keep=max(_SAMPLES_KEPT, int(_SAMPLES_KEPT_PER_SLOT * slots)))
        if self._settings.in_flight is None:
            self._learned.count(backlog=backlog, alone=sample.mean_concurrency - self._others < 1.01)
        if stretch := self.recent.follow_speed(self.model):
            self.model = self.model.stretched(stretch)
            return True
        self._since_fit += 1
        samples = len(self.recent.samples)
        # With nothing waiting the limit is not in use, and the fit can be lazier.
        return samples >= MIN_SAMPLES and self._since_fit >= samples / (8 if backlog else 3)

    def _update(self) -> None:
        settings, breaker = self._settings, self.breaker
        whole = (
            min(self._learned.value, self._slow_start) if settings.learning else round(self._learned.centre)
        )
        limit = settings.in_flight or max(math.ceil(_LEAST_SHARE * whole), round(whole - self._others))
        if not settings.observing and breaker.cap > 2 * limit:
            breaker.cap = math.inf
        trusted = 1 if breaker.on_trial else breaker.cap
        self.limit = int(min(limit, trusted))
        self._most_running = trusted if settings.observing else self.limit
        self.window_cost_s = self.model.cost_s(self.mean_tokens, self.settled_limit) / self.our_share


def service_rate_of(replicas: Sequence[Replica]) -> ServiceRate:
    """Each replica counts by its share of the throughput."""
    serving = [replica for replica in replicas if replica.up] or replicas
    serving = serving or [Replica(ReplicaProfile(), Settings())]  # a name may not have resolved yet
    rates = [1 / replica.window_cost_s for replica in serving]
    total_rate = sum(rates)
    window_cost_s = token_cost_s = window_service_s = token_service_s = 0.0
    for replica, rate in zip(serving, rates, strict=True):
        model, limit, share = replica.model, replica.settled_limit, rate / total_rate
        cost_s = [model.cost_s(tokens, limit) / replica.our_share for tokens in (0, 1)]
        service_s = [model.latency_s(tokens, limit, replica.mean_tokens) for tokens in (0, 1)]
        # Twice the share: a replica gets that share of the windows, and is that share of the pool.
        window_cost_s += share * share * cost_s[0]
        token_cost_s += share * share * (cost_s[1] - cost_s[0])
        window_service_s += share * service_s[0]
        token_service_s += share * (service_s[1] - service_s[0])
    return ServiceRate(window_cost_s, token_cost_s, window_service_s, token_service_s)
