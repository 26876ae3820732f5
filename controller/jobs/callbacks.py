"""Tells a client that its job has ended, as Standard Webhooks 1.0 describes (standardwebhooks.com).

What is owed is in the store, so it is delivered at least once, across restarts. Each tenant has its own
secret and its own few calls at a time, so one whose receiver hangs delays no other.
"""

import asyncio
import base64
import hmac
import json
import logging
import random
import time
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

import aiohttp

from controller.client import why
from controller.jobs.job import CallbackStatus, Job
from controller.jobs.store import Store, StoreError
from controller.policy.callbacks import may_call
from controller.service.live_policy import LivePolicy

log = logging.getLogger(__name__)

# Between attempts, about three days in all. It is the specification's, with one more early retry.
RETRY_DELAYS_S = (5, 30, 300, 1800, *(3600 * hours for hours in (2, 5, 10, 14, 20, 24)))
_JITTER = 0.1
_TIMEOUT_S = 15.0
_STORE_REST_S = 60.0
_AT_ONCE = 8  # for each tenant


class _Failure(NamedTuple):
    cause: str
    is_final: bool = False
    retry_after_s: float = 0.0


def signed_headers(secret: str, message_id: str, body: bytes) -> dict[str, str]:
    timestamp, key = str(int(time.time())), base64.b64decode(secret.removeprefix("whsec_"))
    signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


class Callbacks:
    def __init__(self, store: Store, policy: LivePolicy) -> None:
        self.attempts = Counter[CallbackStatus]()  # by how each left its callback
        self._store = store
        self._policy = policy
        self._senders: dict[str, asyncio.Task[None]] = {}

    def send_owed(self, tenants: Iterable[str]) -> None:
        for tenant in tenants:
            if tenant not in self._senders or self._senders[tenant].done():
                self._senders[tenant] = asyncio.create_task(self._send_all(tenant))

    async def close(self) -> None:
        for sender in self._senders.values():
            sender.cancel()
        await asyncio.gather(*self._senders.values(), return_exceptions=True)

    async def _send_all(self, tenant: str) -> None:
        try:
            while jobs := await self._store.owed_callbacks(tenant, time.time(), _AT_ONCE):
                secret = await self._store.secret(tenant)
                failures = await asyncio.gather(*(self._post(job, secret) for job in jobs))
                for job, failure in zip(jobs, failures, strict=True):
                    await self._note(job, failure)
        except StoreError:  # they stay owed, so without a rest their receivers would be flooded
            await asyncio.sleep(_STORE_REST_S)

    async def _post(self, job: Job, secret: str) -> _Failure | None:
        assert job.callback_url and job.ended_at
        if not may_call(job.callback_url, self._policy.current.jobs.callbacks):
            return _Failure("jobs.callbacks no longer lists its URL")
        event = {
            "type": f"audio.job.{job.status}",
            "timestamp": datetime.fromtimestamp(job.ended_at, UTC).isoformat(timespec="milliseconds"),
            "data": {key: value for key, value in job.as_json().items() if key != "callback"},
        }
        body = json.dumps(event, separators=(",", ":")).encode()
        try:
            async with aiohttp.request(
                "POST",
                job.callback_url,
                data=body,
                headers=signed_headers(secret, job.id.replace("job_", "msg_"), body),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(_TIMEOUT_S),
            ) as reply:
                status, wait = reply.status, reply.headers.get("Retry-After", "")
        except aiohttp.ClientConnectorError as error:
            return _Failure(why(error))
        except (aiohttp.ClientError, OSError, ValueError) as error:  # their text can quote a token in the URL
            return _Failure(type(error).__name__)
        if HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            return None
        wait_s = min(float(wait), RETRY_DELAYS_S[-1]) if wait.isdecimal() else 0.0
        return _Failure(f"HTTP {status}", status == HTTPStatus.GONE, wait_s)

    async def _note(self, job: Job, failure: _Failure | None) -> None:
        status, again_at = CallbackStatus.DELIVERED, None
        if failure and (failure.is_final or job.callback_attempts >= len(RETRY_DELAYS_S)):
            status = CallbackStatus.FAILED
            log.warning("the callback of %s failed (%s), and is given up", job.id, failure.cause)
        elif failure:
            delay_s = RETRY_DELAYS_S[job.callback_attempts] * random.uniform(1, 1 + _JITTER)
            status, again_at = CallbackStatus.PENDING, time.time() + max(delay_s, failure.retry_after_s)
            log.warning("the callback of %s failed (%s), and will be tried again", job.id, failure.cause)
        await self._store.note_callback(job.id, status, again_at)
        self.attempts[status] += 1
