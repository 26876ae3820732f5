"""Reads the policy and the certificates again when their files change. A bad one keeps the last good one."""

import asyncio
import logging
from pathlib import Path

from controller.policy import Policy, PolicyError, load_policy
from controller.policy.access import TenantPolicy
from controller.service.file_watch import FileWatch
from controller.service.live_policy import LivePolicy
from controller.tls import Tls, TlsError

log = logging.getLogger(__name__)

Keys = dict[bytes, TenantPolicy]


def watch_policy(live: LivePolicy, file: Path | None, keys: Keys) -> FileWatch:
    """`file` is None where the policy came from none that can be read twice. `keys` are those in force."""
    reloader = _PolicyReloader(live, file, keys)
    return FileWatch(reloader.paths, reloader.read)


def watch_certificates(tls: Tls) -> FileWatch:
    async def read(_asked: bool) -> None:
        try:
            if await asyncio.to_thread(tls.renew):
                log.info("new connections use the renewed %s", ", ".join(map(str, tls.files.paths())))
        except TlsError as error:
            log.error("the certificates stay as they were: %s", error)

    return FileWatch(tls.files.paths, read)


class _PolicyReloader:
    def __init__(self, live: LivePolicy, file: Path | None, keys: Keys) -> None:
        self._live = live
        self._file = file
        self._latest = live.current  # even if it was refused, as one of its key files may be yet to come
        self._keys = keys

    def paths(self) -> list[Path]:
        return [*filter(None, [self._file]), *self._latest.access.key_files()]

    async def read(self, asked: bool) -> None:
        name = str(self._file or "the policy")
        try:
            if self._file:  # by its whole path, or a missing mixed.yaml would become the ready policy
                self._latest = await asyncio.to_thread(load_policy, str(self._file.absolute()))
            keys = await asyncio.to_thread(self._latest.access.read_keys, name)
        except PolicyError as error:
            self._live.refuse(str(error))
            for line in str(error).splitlines():
                log.error("the policy stays as it was: %s", line)
            return
        if self._latest != self._live.current or keys != self._keys:
            self._apply(self._latest, name)
            self._keys = keys
        elif asked or self._live.trouble:
            self._live.trouble = None
            log.info(
                "read %s again: nothing has changed", name if self._file else "the keys (no --policy file)"
            )

    def _apply(self, policy: Policy, name: str) -> None:
        before = self._live.current
        self._live.replace(policy)
        changed = [key for key, value in policy if value != getattr(before, key)]
        log.info("reloaded %s; changed: %s", name, ", ".join(changed) or "API keys")
        if waiting := self._live.awaiting_restart:
            log.warning("these keys take effect only after a restart: %s", ", ".join(waiting))
        if before.access.needs_keys and not policy.access.needs_keys:
            log.warning("the policy no longer lists an API key, so every caller is let in")
