"""Bounds what requests hold before their windows reach the queue: connections, memory, disk and decoding."""

import asyncio
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import count
from typing import NamedTuple

from controller.audio.recording import Space
from controller.core.request import Attributes, Outcome, Request
from controller.core.scheduler import Scheduler
from controller.policy import Policy
from controller.policy.values import format_duration, format_size
from controller.service.errors import MOST_RETRY_AFTER_S, InvalidRequestError, RequestError, retry_after_s
from controller.service.events import Arrived
from controller.service.live_policy import LivePolicy
from controller.service.models import Models
from controller.service.quotas import Quotas
from controller.service.record import RequestRecord


class _Waiter(NamedTuple):
    amount: int
    rank: float
    serial: int
    claim: "Claim"
    turn: asyncio.Future[None]


class FairSemaphore:
    """A bounded resource that tenants share, and that cannot be taken back once it is in use.

    Half of it is set aside, by weight, and each tenant's part is kept free for it. The other half goes to
    whoever comes first. So a flood can take most of it, but never what another tenant needs to be served.
    """

    def __init__(self) -> None:
        self.total = 0
        self.used = 0
        self._used_by: Counter[str] = Counter()
        self._set_aside: dict[str, int] = {}
        self._waiters: dict[str, list[_Waiter]] = {}  # each tenant's, smallest first
        self._serials = count()

    def reconfigure(self, total: int, weights: Mapping[str, float]) -> None:
        self.total = total
        # Rounded down: a fraction of a place is no use to its tenant, and would keep another out.
        shares = 2 * sum(weights.values())
        self._set_aside = {tenant: int(total * weight / shares) for tenant, weight in weights.items()}
        self._wake()

    def reach(self, tenant: str) -> int:
        """The most that it could ever hold."""
        return self.total - sum(part for other, part in self._set_aside.items() if other != tenant)

    def fits(self, tenant: str, amount: int) -> bool:
        if amount <= 0 or self.used + amount <= self.total / 2:
            return True
        kept_free = sum(
            max(0, part - self._used_by[other]) for other, part in self._set_aside.items() if other != tenant
        )
        return self.used + amount + kept_free <= self.total

    def add(self, tenant: str, amount: int) -> None:
        self.used += amount
        self._used_by[tenant] += amount
        if amount < 0 and self._waiters:
            self._wake()

    def wait(self, claim: "Claim", amount: int, rank: float) -> asyncio.Future[None]:
        """Done once the claim, which was empty, holds `amount`. Ended any other way, it is given nothing."""
        waiter = _Waiter(amount, rank, next(self._serials), claim, asyncio.get_running_loop().create_future())
        insort(self._waiters.setdefault(claim.tenant, []), waiter)
        waiter.turn.add_done_callback(lambda _: self._forget(waiter))
        self._wake()
        return waiter.turn

    def _forget(self, waiter: _Waiter) -> None:
        line = self._waiters.get(waiter.claim.tenant, [])
        place = bisect_left(line, waiter)
        if line[place : place + 1] == [waiter]:
            del line[place]
            self._wake()

    def _wake(self) -> None:
        for tenant in sorted(self._waiters, key=self._fullness):
            line = self._waiters[tenant]
            while line and (line[0].turn.done() or line[0].claim.try_to_hold(line[0].amount)):
                if not (turn := line.pop(0).turn).done():
                    turn.set_result(None)
            if not line:
                del self._waiters[tenant]

    def _fullness(self, tenant: str) -> float:
        return self._used_by[tenant] / (self._set_aside.get(tenant) or 1)


class Claim(AbstractContextManager["Claim"]):
    """What one request holds of a semaphore."""

    def __init__(self, semaphore: FairSemaphore, tenant: str) -> None:
        self.tenant = tenant
        self.amount = 0
        self._semaphore = semaphore

    def __exit__(self, *_: object) -> None:
        self.hold(0)

    def try_to_hold(self, amount: int) -> bool:
        """`amount` is in place of what it holds."""
        fits = self._semaphore.fits(self.tenant, amount - self.amount)
        if fits:
            self.hold(amount)
        return fits

    def hold(self, amount: int) -> None:
        """For what is already in use, whether it fits or not."""
        change, self.amount = amount - self.amount, amount
        self._semaphore.add(self.tenant, change)


class Intake:
    def __init__(self, policy: LivePolicy, models: Models) -> None:
        self.uploads = FairSemaphore()  # in progress; the others count bytes
        self.memory = FairSemaphore()
        self.spool = FairSemaphore()
        self.clips = FairSemaphore()  # decoded; apart from long recordings, so as never to wait behind them
        self.long_recordings = FairSemaphore()
        self.messages = FairSemaphore()  # gRPC requests, which are held whole
        self.live_connections = FairSemaphore()
        self.jobs = FairSemaphore()  # stored, ended or not
        self.job_bytes = FairSemaphore()
        self._models = models
        self.quotas = Quotas(policy.current.access, lambda: self._busiest.backlog_s)
        models.events.subscribe(Arrived, lambda event: self.quotas.arrived(event.record))
        self._reconfigure(policy.current)
        policy.on_change(self._reconfigure)

    @property
    def _busiest(self) -> Scheduler:
        return max((each.scheduler for each in self._models.dispatchers), key=lambda each: each.backlog_s)

    def check_room(self, record: RequestRecord) -> None:
        """Raise RequestError for a request that would be refused once it was read."""
        self.quotas.check(record.attributes.tenant)
        self._models.check_room(record)

    def uploading(self, tenant: str) -> Claim:
        claim = Claim(self.uploads, tenant)
        if not claim.try_to_hold(1):
            message = f"Too many uploads are in progress (uploads.max_open is {self.uploads.total})."
            raise RequestError(Outcome.REJECTED, message, retry_after_s=1.0, code="too_many_uploads")
        return claim

    def holding_message(self, tenant: str, size_bytes: int) -> Claim:
        claim = Claim(self.messages, tenant)
        if not claim.try_to_hold(size_bytes):
            raise self.full(self.messages, "grpc.max_memory", "memory_full")
        return claim

    def full(self, semaphore: FairSemaphore, key: str, code: str) -> RequestError:
        wait_s = retry_after_s(self._busiest)
        message = f"The server has no room for more audio ({key} is {format_size(semaphore.total)})."
        return RequestError(Outcome.REJECTED, message, retry_after_s=wait_s, code=code)

    def _reconfigure(self, policy: Policy) -> None:
        self.quotas.reconfigure(policy.access)
        bounds, weights = policy.uploads, policy.access.weights()
        if not policy.access.needs_keys:
            weights = {Attributes().tenant: 1.0} | weights
        self.uploads.reconfigure(bounds.max_open, weights)
        self.memory.reconfigure(bounds.max_memory, weights)
        self.spool.reconfigure(bounds.max_spool, weights)
        self.clips.reconfigure(bounds.max_decoded // 2, weights)
        self.long_recordings.reconfigure(bounds.max_decoded // 2, weights)
        self.messages.reconfigure(policy.grpc.max_memory, weights)
        self.live_connections.reconfigure(policy.realtime.max_connections, weights)
        self.jobs.reconfigure(policy.jobs.max_jobs, weights)
        self.job_bytes.reconfigure(policy.jobs.max_size, weights)


class Lease(Space):
    """One upload's part of the intake."""

    def __init__(self, intake: Intake, request: Request) -> None:
        self.owner = tenant = request.attributes.tenant
        self._request = request
        self._intake = intake
        self._fields = Claim(intake.memory, tenant)
        self._memory = Claim(intake.memory, tenant)
        self._spool = Claim(intake.spool, tenant)
        self._clip = Claim(intake.clips, tenant)
        self._long = Claim(intake.long_recordings, tenant)
        self._turn: asyncio.Future[None] | None = None
        self._ending: Exception | None = None

    def expect(self, encoded_bytes: int) -> None:
        """Refuse a file by its stated size. Nothing is taken for it, since it may never come."""
        spool = self._intake.spool
        if encoded_bytes > (reach := spool.reach(self.owner)):
            message = f"The file is larger than the {reach / 2**20:,.0f} MiB it may use of uploads.max_spool."
            raise InvalidRequestError(message, param="file", code="file_too_large", status=413)
        if not spool.fits(self.owner, encoded_bytes - self._spool.amount):
            raise self._intake.full(spool, "uploads.max_spool", "spool_full")

    def keep_fields(self, size_bytes: int) -> None:
        if not self._fields.try_to_hold(size_bytes):
            raise self._intake.full(self._intake.memory, "uploads.max_memory", "memory_full")

    def keep(self, encoded_bytes: int) -> bool:
        return self._memory.try_to_hold(encoded_bytes)

    def spool(self, encoded_bytes: int) -> None:
        if not self._spool.try_to_hold(encoded_bytes):
            self.expect(encoded_bytes)

    def try_to_decode(self, decoded_bytes: int, *, long: bool) -> bool:
        semaphore, claim = self._decoding(long)
        if long:
            self._clip.hold(0)
        return claim.try_to_hold(min(decoded_bytes, semaphore.total // 2))  # half is within anyone's reach

    async def wait_to_decode(self, decoded_bytes: int, audio_s: float, *, long: bool) -> None:
        semaphore, claim = self._decoding(long)
        max_wait_s = self._request.max_wait_s
        if self._ending:
            raise self._ending
        self._turn = semaphore.wait(claim, min(decoded_bytes, semaphore.total // 2), audio_s)
        try:
            async with asyncio.timeout(max_wait_s):
                await self._turn
        except TimeoutError:
            message = f"The request waited {format_duration(max_wait_s)} to be decoded (uploads.max_decoded)."
            raise RequestError(Outcome.EXPIRED, message, retry_after_s=MOST_RETRY_AFTER_S) from None

    def stop_waiting(self, ending: Exception) -> None:
        self._ending = ending
        if self._turn and not self._turn.done():
            self._turn.set_exception(ending)
            self._turn.exception()  # its task may have been cancelled, and asyncio would log it

    def decoded(self, decoded_bytes: int) -> None:
        self._clip.hold(decoded_bytes)

    def drop_file(self) -> None:
        self._memory.hold(0)
        self._spool.hold(0)

    def close(self) -> None:
        for claim in (self._fields, self._memory, self._spool, self._clip, self._long):
            claim.hold(0)

    def _decoding(self, long: bool) -> tuple[FairSemaphore, Claim]:
        return (self._intake.long_recordings, self._long) if long else (self._intake.clips, self._clip)
