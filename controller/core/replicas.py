"""One backend as the core sees it: what it is running, how fast it is, and how much more it may take."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from controller.core.cost.fit import MIN_SAMPLES, Fit, Samples, fit_latency
from controller.core.cost.latency import LatencyModel, LatencySample, Meter, ServiceRate
from controller.core.external_load import ExternalLoad
from controller.core.limit import (
    KNEE_MARGIN,
    MAX_LIMIT,
    PROBE_WINDOWS,
    STARTING_LIMIT,
    is_batch_gain_in_doubt,
    is_probe,
    limit_for,
    reach,
)
from controller.core.request import Window
from controller.core.settings import Settings

_FITS_PER_TURNOVER = 4  # of the recent samples
_SIZE_MEMORY_WINDOWS, _CONCURRENCY_MEMORY_WINDOWS = 100, 20
_LOADED_SHARE = 0.85  # of its capacity
_BACKLOG_THROUGHPUT = 0.97  # under a backlog, service is predicted for a batch that gives at least this
_FIRST_WINDOWS = 2
_SLOTS_PER_SPARE_LATENCY = 0.05  # so an answer in about a twentieth of the timeout earns one more
_READINGS_FOR_A_KNEE = 3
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
    mean_tokens: float = 20.0
    fitted_up_to: float = 1.0  # the highest concurrency that the model rests on


class Replica:
    """Its model and learned limit describe the whole engine, other senders' windows included."""

    def __init__(self, profile: ReplicaProfile, settings: Settings, *, learns: bool = True) -> None:
        self.up = True
        self.running: dict[Window, float] = {}  # with the time of each dispatch, oldest first
        self.breaker = Breaker()
        self.usual_concurrency = math.inf  # under a backlog, where the objectives lower it; see fill.py
        self.mean_concurrency = 1.0  # that its recent windows met
        self.last_dispatch = 0
        self._settings = settings
        self._meter = Meter() if learns else None
        self._external = ExternalLoad()
        self._running_while_full: deque[int] = deque(maxlen=_READINGS_FOR_A_KNEE)
        self.others = 0.0  # windows that other senders have in flight
        self._dispatched = self._answered = self._since_fit = 0
        self._stated_knee = self._counted_knee = math.inf
        self._most_counted = 0
        self._runs_more_than_stated = self._speed_changed = False
        self._silent_since_s = 0.0
        self._silent_before_idle_s = 0.0  # or clients that give up early would hide a stall for ever
        self.assume(profile)

    def assume(self, profile: ReplicaProfile) -> None:
        self.model = self._full_model = profile.model  # the second is the last that was fitted under load
        self.mean_tokens, self._sized = (
            profile.mean_tokens,
            1 if profile.fitted_up_to == 1 else _SIZE_MEMORY_WINDOWS,
        )
        self.samples = Samples()
        self._fit: Fit | None = None
        self._busiest = profile.fitted_up_to  # the highest mean concurrency at a fit
        self._learned_limit, self._fitted_up_to = profile.limit, profile.fitted_up_to
        if self._meter:
            self.samples.recall(profile.model, profile.mean_tokens, profile.fitted_up_to)
        # Slots are earned by answering, as in TCP's slow start, which also shows the fit some lone windows.
        self._slow_start = _FIRST_WINDOWS if self._meter and self.model.knee == math.inf else math.inf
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
    def fitted(self) -> bool:
        """Whether its model has met its own windows in this run, or did earlier and has been frozen."""
        return self._fit is not None or (self._fitted_up_to > 1 and not self._settings.learning)

    @property
    def settled_limit(self) -> float:
        """The limit once slow start is over, with what others use of it."""
        return min(self._settings.in_flight or self._learned_limit, self.breaker.cap)

    @property
    def our_share(self) -> float:
        """Of the engine, when we fill our limit."""
        return self.limit / (self.limit + self.others)

    @property
    def capacity_range_per_s(self) -> tuple[float, float]:
        """Two standard errors each way. The lower end also counts on no concurrency that was never seen."""
        if self._fit is None:
            return 0.0, math.inf
        model, tokens = self._full_model, self.mean_tokens
        seen, full = (
            model.running(min(self.settled_limit, most), tokens) for most in (self._fitted_up_to, math.inf)
        )
        dearest_s = model.cost_s(tokens, seen) + 2 * self._fit.cost_error_s(tokens, seen)
        cheapest_s = model.cost_s(tokens, full) - 2 * self._fit.cost_error_s(tokens, full)
        return self.our_share / dearest_s, self.our_share / cheapest_s if cheapest_s > 0 else math.inf

    @property
    def profile(self) -> ReplicaProfile:
        return ReplicaProfile(self._full_model, self._learned_limit, self.mean_tokens, self._fitted_up_to)

    def unstarted(self, now: float) -> float:
        return self._meter.unstarted(now) if self._meter else 0.0

    @property
    def is_probed_past_knee(self) -> bool:
        return self._is_probed and len(self.running) >= self.model.knee

    def has_room(self, now: float) -> bool:
        return self.up and len(self.running) + 1 <= self._most_running and now >= self.breaker.paused_until_s

    def is_stalled(self, now: float) -> bool:
        """It has answered nothing for far longer than its shortest window should take."""
        if not self.running or not self.fitted or now - self._silent_since_s < _LEAST_STALL_S:
            return False
        tokens = min(window.tokens for window in self.running)
        expected_s = self.model.latency_s(tokens, len(self.running) + self.others, self.mean_tokens)
        return now - self._silent_since_s > _STALL_LATENCIES * expected_s

    def start(self, window: Window, now: float) -> None:
        if not self.running:
            self._silent_since_s = now - self._silent_before_idle_s
        self.running[window] = now
        self.breaker.started(window)
        self._dispatched += 1
        self._sized = min(self._sized + 1, _SIZE_MEMORY_WINDOWS)
        self.mean_tokens += (window.tokens - self.mean_tokens) / self._sized
        memory = min(self._dispatched, _CONCURRENCY_MEMORY_WINDOWS)
        self.mean_concurrency += (len(self.running) + self.others - self.mean_concurrency) / memory
        if self._meter:
            self._meter.start_interval_s = self.model.start_interval_s
            self._meter.start(window, now)

    def finish(self, window: Window, tokens: int | None, now: float) -> bool:
        """Free the window's slot, and learn from it unless `tokens` is None. True if a refit is due."""
        del self.running[window]
        if self._meter is None:
            return False
        sample = self._meter.stop(window, tokens or 0, now)
        if tokens is None:
            self._silent_before_idle_s = now - self._silent_since_s
            return False
        self._silent_since_s, self._silent_before_idle_s = now, 0.0
        self.breaker.succeeded(window)
        spare = self._settings.window_timeout_s / sample.latency_s - 2  # past half the timeout it earns none
        self._slow_start += _SLOTS_PER_SPARE_LATENCY * max(0.0, spare)
        refit_due = self._settings.learning and self._learn(sample)
        self._update()
        return refit_due

    def fail(self, window: Window, fault: Fault, now: float, *, is_last_up: bool) -> float:
        """Free the window's slot. Returns the seconds for which to eject this replica, or 0."""
        self.finish(window, None, now)
        eject_s = self._silent_before_idle_s = 0.0
        if fault is Fault.OVERLOADED:
            self.breaker.refused(len(self.running), now)
        else:
            eject_s = self.breaker.failed(window, fault, now, is_last_up=is_last_up)
        self._update()
        return eject_s

    def count_served(self, served: int, now: float) -> None:
        """Take the server's own running total of answers, to see whether others use it too."""
        self._external.count_served(served, self._dispatched - len(self.running), len(self.running), now)
        self._update()

    def count_windows(self, running: int, waiting: int, now: float) -> None:
        """Take the engine's own count of the windows that it runs, and of those that wait inside it."""
        self._external.count_in_flight(running + waiting, len(self.running), now)
        self._runs_more_than_stated |= running > self._stated_knee
        if running > self._most_counted:
            self._most_counted, self._counted_knee = running, math.inf
        # A few wait for the next step in any batch. At a hard knee, the number that run stays at its peak,
        # or lower if the engine has been made smaller.
        if waiting:
            self._running_while_full.append(running)
            is_full = running == self._most_counted or running + waiting > KNEE_MARGIN * running + 1
            if running and is_full and self._running_while_full.count(running) == _READINGS_FOR_A_KNEE:
                self._counted_knee = self._most_counted = running
        self._update()

    def refit(self) -> None:
        self._since_fit = 0
        stated = math.inf if self._runs_more_than_stated else self._stated_knee
        # Windows that run nearly alone say little of capacity, and must not undo what a full engine showed.
        present = min(self.mean_concurrency, len(self.running) + 1 + self.others)  # the mean lags
        lately, most = (
            self._full_model.windows_per_s(min(concurrency, self._learned_limit), self.mean_tokens)
            for concurrency in (present, self._busiest)
        )
        self._busiest = max(self._busiest, self.mean_concurrency)
        is_calm = lately < _LOADED_SHARE * most and present <= self.model.knee
        knee = stated if self._counted_knee == math.inf else self._counted_knee
        fit = fit_latency(
            self.samples.all,
            knee,
            self.model,
            keeps_shape=is_calm,
            least_knee=self._most_counted,
            knee_is_certain=self._counted_knee < math.inf,
        )
        if fit is None:
            return
        self._fit, self.model = fit, fit.model
        self._fitted_up_to = max(self._fitted_up_to, fit.proven_concurrency)
        if not is_calm or self._speed_changed:
            self._full_model = fit.model
        # It stays doubted: believing too low a count again would cost throughput until the next proof.
        self._runs_more_than_stated |= fit.model.knee > self._stated_knee
        self._learned_limit = limit_for(self._full_model, self.mean_tokens, self._fitted_up_to)
        self._update()

    def _learn(self, sample: LatencySample) -> bool:
        if (crowding := self._external.crowding) > 1:
            self.others += (sample.mean_concurrency * (crowding - 1) - self.others) / (self.limit + 1)
            sample = sample.among(self.others, crowding)
        self.samples.add(sample, self.model)
        self._since_fit += 1
        self._answered += 1
        recent = len(self.samples.recent)
        is_due = recent >= MIN_SAMPLES and self._since_fit >= recent / _FITS_PER_TURNOVER
        self._speed_changed = crowding == 1 and self.samples.follow_speed(self.model)
        return self._speed_changed or is_due

    @property
    def _is_probed_below(self) -> bool:
        """It makes requests late, and is needless if fill sets the concurrency or windows have run alone."""
        return (
            self._fit is not None
            and is_probe(self._answered, self.mean_concurrency)
            and self.usual_concurrency >= self._learned_limit
            and sum(each.mean_concurrency <= _FIRST_WINDOWS for each in self.samples.all) < PROBE_WINDOWS
            and is_batch_gain_in_doubt(self._fit, self.mean_tokens)
        )

    def _update(self) -> None:
        settings, breaker = self._settings, self.breaker
        if self._external.crowding == 1:
            self.others = 0.0
        whole = min(self._learned_limit, self._slow_start if settings.learning else math.inf)
        is_cautious = whole >= min(self._slow_start, reach(self._fitted_up_to))
        self._is_probed = settings.learning and self._fit is not None and is_probe(self._answered)
        if settings.learning and self._is_probed_below:
            whole = min(whole, _FIRST_WINDOWS)
        # Half is ours however much others send, so that they cannot starve us.
        limit = settings.in_flight or max(math.ceil(whole / 2), round(whole - self.others))
        if not settings.observing and breaker.cap > 2 * limit:
            breaker.cap = math.inf
        trusted = 1 if breaker.on_trial else breaker.cap
        self.limit = int(min(limit, trusted))
        self.loose_limit = math.inf  # for work without the tightest deadline
        if is_cautious and settings.learning and not settings.in_flight and not settings.observing:
            # Caution about the unknown is no reason to keep tight work behind looser.
            self.loose_limit, self.limit = limit, int(min(KNEE_MARGIN * limit + 1, trusted))
        self._most_running = trusted if settings.observing else self.limit
        self.window_cost_s = (
            1 / self._full_model.windows_per_s(self.settled_limit, self.mean_tokens) / self.our_share
        )


def service_rate_of(replicas: Sequence[Replica], waiting_requests: int = 0) -> ServiceRate:
    """Each replica counts by its share of the throughput."""
    serving = [replica for replica in replicas if replica.up] or replicas
    serving = serving or [Replica(ReplicaProfile(), Settings())]  # a name may not have resolved yet
    rates = [1 / replica.window_cost_s for replica in serving]
    total_rate = sum(rates)
    window_cost_s = token_cost_s = window_service_s = token_service_s = 0.0
    for replica, rate in zip(serving, rates, strict=True):
        model, share = replica.model, rate / total_rate
        full = min(replica.settled_limit, replica.usual_concurrency)
        running = model.running(full, replica.mean_tokens)
        lately = min(full, max(replica.mean_concurrency, len(replica.running)))
        if (wanted := len(replica.running) + share * waiting_requests) > lately:
            # Windows sent as late as a small batch allows would keep it small, for fill spares them.
            efficient = model.least_concurrency(_BACKLOG_THROUGHPUT, int(full), replica.mean_tokens)
            lately = max(lately, min(efficient, wanted))
        cost_s = [model.cost_s(tokens, running) / replica.our_share for tokens in (0, 1)]
        service_s = [model.latency_s(tokens, lately, replica.mean_tokens) for tokens in (0, 1)]
        # Twice the share: a replica gets that share of the windows, and is that share of the pool.
        window_cost_s += share * share * cost_s[0]
        token_cost_s += share * share * (cost_s[1] - cost_s[0])
        window_service_s += share * service_s[0]
        token_service_s += share * (service_s[1] - service_s[0])
    return ServiceRate(window_cost_s, token_cost_s, window_service_s, token_service_s)
