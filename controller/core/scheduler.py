"""The core's one entry point. The daemon and the simulator are both drivers of this class.

A driver puts a request to `admission`, offers its windows as they are decoded, sends whatever `dispatch`
returns, reports each window with `finish` or `fail`, and releases the request. After every change it acts
on admission's decisions, and calls `dispatch`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from controller.core.admission import Admission
from controller.core.cost.kappa import KappaKey, Kappas
from controller.core.cost.latency import ServiceRate
from controller.core.deadlines import Deadlines
from controller.core.fill import Bids, Fill, Prices, usual_concurrency
from controller.core.orders import OrderName
from controller.core.pool import Pool, Verdict
from controller.core.queue import Queue
from controller.core.replicas import Fault, Replica, ReplicaProfile, service_rate_of
from controller.core.request import Request, Window
from controller.core.settings import Settings

_MOST_SCANNED = 1000  # the newest waiting requests, so that no event takes long however long the queue
# Sizes are fixed when a request is queued. Past this change in κ, old and new ones no longer compare.
_RESIZE_AT_KAPPA_RATIO = 1.25
_WINDOWS_BETWEEN_ESTIMATES = 8  # on each replica. A burst changes service times well before the next fit.


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        profiles: Sequence[ReplicaProfile] = (ReplicaProfile(),),
        kappas: Mapping[KappaKey, float] | None = None,
        *,
        learns: bool = True,
    ) -> None:
        self.settings = settings
        self.replicas = [Replica(profile, settings, learns=learns) for profile in profiles]
        self.pool = Pool(self.replicas, settings)
        self.kappas = Kappas(settings.starting_kappa | dict(kappas or {}))
        self.deadlines = Deadlines(settings.objectives)
        self.queue = Queue(settings, self)
        self.admission = Admission(settings, self.queue, self.pool, self.kappas)
        self.demand = self.admission.demand
        self.fill = Fill.NORMAL
        self._prices = Prices(self.deadlines)
        self._learns = learns
        self._finished = 0
        self._tight_below_s = self.deadlines.tight_below_s  # by which the open requests were judged
        self._sized_with: dict[KappaKey, float] = {}
        self.update_service_rate()

    @property
    def order(self) -> OrderName:
        return self.queue.order

    @property
    def open_requests(self) -> int:
        return self.admission.occupancy.requests

    @property
    def service_rate(self) -> ServiceRate:
        return self.pool.service_rate

    @property
    def backlog_s(self) -> float:
        """How long the pool would need to serve all that waits."""
        return self.service_rate.cost_s(self.queue.windows, self.queue.tokens)

    def tight_load(self, now: float) -> float:
        return self.service_rate.cost_s(*self.deadlines.tight_demand(now))

    def offer(self, window: Window, now: float) -> None:
        request = window.request
        if request not in self.admission.occupancy:
            return
        if request.deadlines is None and not self.admission.judge_first(window, now):
            return
        if request.ready and not window.again:
            request.ready.append(window)
            return
        if request.ready:
            self.queue.lift(request)
        # Audio that is sent again holds up the text, so it goes ahead of all but earlier repeats.
        request.ready.insert(sum(earlier.again for earlier in request.ready), window)
        if window.again:
            request.dispatched_audio_s -= window.audio_s
        self._enqueue(request, now)

    def revise(self, request: Request, audio_s: float, language: str | None, now: float) -> None:
        """Correct a request's provisional length, or give the language that was detected."""
        if request in self.admission.occupancy:
            self.admission.occupancy.resize(request, audio_s)
        request.audio_s = audio_s
        request.attributes = replace(request.attributes, language=language)
        self.settings.set_waits(request)
        if request.ready:
            self.queue.lift(request)
        if request.deadlines is not None:
            self.kappas.size(request)
            self.deadlines.assign(request)
        if request.ready:
            self.queue.add(request, now)

    def dispatch(self, now: float) -> list[Window]:
        """Fill every free slot. Each window returned is in flight until `finish`."""
        windows = list(self.pool.start_resends(now)) if self.pool.waiting else []
        while self.queue.waiting_since_s and (free := self.pool.with_room(now)):
            placed = self.queue.pop(now, partial(self._place, free, now))
            if placed is None:
                break
            request, index = placed
            window = request.ready.popleft()
            window.tokens = self.kappas.tokens_of(window)
            self.pool.start(window, index, now)
            windows.append(window)
            request.dispatched_audio_s += window.audio_s
            if request.ready:
                self._enqueue(request, now)
        return windows

    def finish(
        self,
        window: Window,
        now: float,
        tokens: int | None,
        *,
        language: str | None = None,
        whole: bool = True,
    ) -> None:
        """Free a window's slot, once the engine has let go of it.

        `tokens` is None if it was cancelled or invalid, and then teaches nothing. Output that was not
        `whole`, because it hit the token cap, teaches the engine's speed but not κ.
        """
        replica = self.replicas[window.replica]
        self.pool.release(window, succeeded=tokens is not None)
        if replica.finish(window, tokens, now):
            replica.refit()
            self._follow_fill([replica], now)
        self._finished += 1
        if self._finished % (_WINDOWS_BETWEEN_ESTIMATES * len(self.replicas)) == 0:
            self._follow_fill(self.replicas, now)
        if self._learns and self.settings.learning and tokens is not None and whole and window.audio_s > 0:
            attributes = window.request.attributes
            language = attributes.language or language
            self.kappas.learn(language, attributes.task, window.audio_s, tokens)
            for key in {(language, attributes.task), (None, attributes.task)}:
                self._follow_kappa(key, now)

    def fail(self, window: Window, fault: Fault, now: float, *, repeatable: bool = True) -> Verdict:
        """Free the slot of a window that met a fault. Unless it is resent, the driver fails its request."""
        request = window.request
        in_time = now + self.service_rate.service_s(window.tokens) / 2 < request.client_deadline_s
        wanted = repeatable and in_time and request in self.admission.occupancy
        return self.pool.fail(window, fault, now, wanted=wanted)

    def switch(self, order: OrderName, now: float, fill: Fill = Fill.NORMAL) -> None:
        if order is not self.order:
            self.queue.reorder(order, now)
        self.fill = fill
        self._follow_fill(self.replicas, now)

    def reconfigure(self, settings: Settings, now: float) -> None:
        """Apply a new policy. Requests already here keep their places and their deadlines."""
        self.deadlines.reconfigure(settings.objectives)
        self.settings = self.pool.settings = settings
        for replica in self.replicas:
            replica.reconfigure(settings)
        self.queue.reconfigure(settings, now)
        self._follow_tightness(now)
        self.switch(self.order, now)
        self.admission.reconfigure(settings, now)

    def add_replica(self) -> Replica:
        """It starts down, with the profile of a sibling, which is the best guess for a stranger."""
        sibling = max(self.replicas, key=lambda replica: (replica.fitted, replica.up), default=None)
        replica = Replica(
            sibling.profile if sibling else ReplicaProfile(), self.settings, learns=self._learns
        )
        replica.up = False
        self.replicas.append(replica)
        return replica

    def update_service_rate(self) -> None:
        """Call when a replica has come, gone or been given a new profile."""
        self.pool.service_rate = service_rate_of(self.replicas, self.queue.foreground_requests)
        self.kappas.audio_share = fmean([each.model.audio_share for each in self.replicas if each.up] or [0])
        self.admission.follow_capacity()

    @property
    def _bids(self) -> Bids:
        return Bids(self.settings, self.order, self.fill)

    def _place(self, free: list[int], now: float, request: Request, is_rescue: bool) -> int | None:
        """The first of these replicas whose price the request bids."""
        bid = self._bids.most if is_rescue else self._bids.of(request, self, now)
        is_tight = request.is_tight
        for index in free:
            replica = self.replicas[index]
            if len(replica.running) >= replica.loose_limit and (
                not is_tight or all(window.request.is_tight for window in replica.running)
            ):
                continue
            is_free = bid == math.inf or (is_tight and replica.is_probed_past_knee)
            if is_free or self._prices.of_next(replica, now, is_tight=is_tight) <= bid:
                return index
        return None

    def _follow_fill(self, replicas: Sequence[Replica], now: float) -> None:
        bid, expected = self._bids.most, self.deadlines.expected(now)
        for replica in replicas:
            replica.usual_concurrency = (
                usual_concurrency(bid, replica, expected) if bid < math.inf else math.inf
            )
        self.update_service_rate()

    def _enqueue(self, request: Request, now: float) -> None:
        self.kappas.size(request)
        if request.deadlines is None:
            self.deadlines.assign(request)
            self._follow_tightness(now)
        self.queue.add(request, now)

    def _follow_tightness(self, now: float) -> None:
        if self._tight_below_s != self.deadlines.tight_below_s:
            self._tight_below_s = self.deadlines.tight_below_s
            for request in self.admission.occupancy:
                if self.deadlines.rejudge(request) and request.ready:
                    self.queue.lift(request)
                    self.queue.add(request, now)

    def _follow_kappa(self, key: KappaKey, now: float) -> None:
        kappa = self.kappas.charged(*key)
        ratio = kappa / self._sized_with.get(key, math.inf)
        if 1 / _RESIZE_AT_KAPPA_RATIO < ratio < _RESIZE_AT_KAPPA_RATIO:
            return
        self._sized_with[key] = kappa
        for request in self.queue.newest(_MOST_SCANNED):
            if (request.attributes.language, request.attributes.task) == key:
                self.queue.lift(request)
                self._enqueue(request, now)
