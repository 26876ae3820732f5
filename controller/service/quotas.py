"""Holds each tenant to its quotas, whichever API its requests use.

Audio is metered by a bucket that holds one minute's allowance and may be overdrawn. A request is let in
while anything is left, so a recording longer than the allowance is served, and paid for by waiting after.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from controller.core.request import Outcome, Request
from controller.policy.access import AccessPolicy
from controller.policy.values import format_duration
from controller.service.errors import QUOTA_EXCEEDED, RequestError

_MINUTE_S = 60.0


class Quotas:
    def __init__(
        self,
        access: AccessPolicy,
        backlog_s: Callable[[], float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._backlog_s = backlog_s
        self._clock = clock
        self._open: Counter[str] = Counter()
        self._charged_audio_s: dict[Request, float] = {}
        self._spent: dict[str, tuple[float, float]] = {}  # audio seconds, and when that was so
        self.reconfigure(access)

    def reconfigure(self, access: AccessPolicy) -> None:
        """What is open or spent stays so: a reload gives no tenant a fresh allowance."""
        self._max_open = {each.name: each.max_requests for each in access.tenants if each.max_requests}
        self._allowance_s = {
            each.name: each.audio_per_minute for each in access.tenants if each.audio_per_minute
        }
        self._spent = {name: spent for name, spent in self._spent.items() if name in self._allowance_s}

    def check(self, tenant: str) -> None:
        """Raise RequestError if one more request would be over a quota."""
        allowance_s = self._allowance_s.get(tenant)
        if allowance_s and (overdrawn_s := self._spend(tenant, 0.0) - allowance_s) >= 0:
            quota = f"{format_duration(allowance_s)} of audio a minute (audio_per_minute)"
            raise _over(tenant, quota, _MINUTE_S * overdrawn_s / allowance_s)
        if (most := self._max_open.get(tenant)) and self._open[tenant] >= most:
            # At worst its requests are spread through the whole backlog, and the first ends this soon.
            wait_s = min(self._backlog_s() / most, _MINUTE_S)
            raise _over(tenant, f"{most} open requests (max_requests)", wait_s)

    @contextmanager
    def metering(self, request: Request) -> Iterator[None]:
        """Raise RequestError, or count the request while it is in the queue. Its reply may go much later."""
        self.check(request.attributes.tenant)
        self._open[request.attributes.tenant] += 1
        self._charged_audio_s[request] = 0.0
        self._charge(request, request.audio_s)
        try:
            yield
            self._charge(request, request.audio_s)
        except BaseException:  # it pays only for what the engine was given
            self._charge(request, request.dispatched_audio_s)
            raise
        finally:
            del self._charged_audio_s[request]
            self._open[request.attributes.tenant] -= 1

    def charge(self, tenant: str, audio_s: float) -> None:
        """A stored job pays as it is sent, and is never an open request."""
        if tenant in self._allowance_s:
            self._spend(tenant, audio_s)

    def arrived(self, request: Request) -> None:
        """A compressed file's length was a guess until now."""
        if request in self._charged_audio_s:
            self._charge(request, request.audio_s)

    def _charge(self, request: Request, audio_s: float) -> None:
        if request.attributes.tenant in self._allowance_s:
            self._spend(request.attributes.tenant, audio_s - self._charged_audio_s[request])
            self._charged_audio_s[request] = audio_s

    def _spend(self, tenant: str, audio_s: float) -> float:
        now = self._clock()
        spent_s, since_s = self._spent.get(tenant, (0.0, now))
        refilled_s = self._allowance_s[tenant] * (now - since_s) / _MINUTE_S
        spent_s = max(0.0, max(0.0, spent_s - refilled_s) + audio_s)
        self._spent[tenant] = (spent_s, now)
        return spent_s


def _over(tenant: str, quota: str, wait_s: float) -> RequestError:
    message = f"The tenant {tenant!r} is at its quota of {quota}."
    return RequestError(Outcome.REJECTED, message, retry_after_s=max(wait_s, 1.0), code=QUOTA_EXCEEDED)
