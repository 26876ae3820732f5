"""The policy in force, and the reloading of it and of the certificates. A bad file keeps the last good one.

Files are polled through symbolic links, so a write in place, an editor's rename, a ConfigMap's swap of a
folder's link and a network file system all look alike. Notifications would need a case for each.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from controller.policy import Policy, PolicyError
from controller.policy.access import Keys
from controller.policy.document import validated
from controller.policy.tree import Tree, read_tree
from controller.policy.truncation import Snapshot, TruncationGuard
from controller.tls import Tls, TlsError

log = logging.getLogger(__name__)

# Keys that are read only at the start. docs/deploying.md lists them.
NEEDS_RESTART = (
    "audio.decode_threads",
    "backend.max_tokens",
    "grpc.max_message",
    "jobs.folder",
    "starting_kappa",
)


POLL_S = 0.5

_Look = dict[Path, tuple[int, ...] | None]


class LivePolicy:
    """Read `current` at each use. Only what is built from the policy needs `on_change`."""

    def __init__(self, policy: Policy, keys: Keys | None = None) -> None:
        """Keys that are not given are read, which may raise PolicyError."""
        self.current = policy
        self.keys = policy.access.read_keys() if keys is None else keys
        self.reloads = 0
        self.failed_reloads = 0
        self.trouble: str | None = None  # why the file on disk is not the policy in force
        # It starts what a new policy needs, before that applies. It raises PolicyError.
        self.prepare: Callable[[Policy, str], Awaitable[None]] | None = None
        self._first = policy
        self._listeners: list[Callable[[Policy], None]] = []

    @property
    def awaiting_restart(self) -> list[str]:
        """The keys that have been changed to no effect yet."""
        return [key for key in NEEDS_RESTART if attrgetter(key)(self.current) != attrgetter(key)(self._first)]

    def on_change(self, listener: Callable[[Policy], None]) -> None:
        self._listeners.append(listener)

    def replace(self, policy: Policy, keys: Keys | None = None) -> None:
        self.keys = policy.access.read_keys() if keys is None else keys
        self.current, self.trouble = policy, None
        self.reloads += 1
        for listener in self._listeners:
            try:
                listener(policy)
            except Exception:  # the other parts must still follow
                log.exception("applying the policy went wrong")
                self.trouble = "Part of the policy could not be applied. The log has the cause."

    def refuse(self, trouble: str) -> None:
        self.trouble = trouble
        self.failed_reloads += 1


class FileWatch:
    def __init__(self, paths: Callable[[], Sequence[Path]], read: Callable[[bool], Awaitable[None]]) -> None:
        """`read` is told whether it was asked for. It also runs once at the start, unasked."""
        self._paths = paths
        self._read = read
        self._asked = asyncio.Event()
        self._seen: _Look | None = None
        self._taken: _Look | None = None

    def ask(self) -> None:
        """Read the files now, changed or not."""
        self._asked.set()

    async def watch(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._asked.wait()
            try:
                await self.poll()
            except Exception:  # if this loop ended, no later change would be seen
                log.exception("reading %s again went wrong", ", ".join(map(str, self._paths())))

    async def poll(self) -> None:
        """A change counts once two looks agree, so a file half written or briefly missing is left alone."""
        asked = self._asked.is_set()
        self._asked.clear()
        before, self._seen = self._seen, await asyncio.to_thread(_look, self._paths())
        if asked or before == self._seen != self._taken:
            self._taken = self._seen
            await self._read(asked)


def _look(paths: Sequence[Path]) -> _Look:
    look: _Look = dict.fromkeys(paths)
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            look[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return look


def watch_policy(live: LivePolicy, file: Path | None) -> FileWatch:
    """`file` is None where the policy came from none that can be read twice."""
    reloader = _PolicyReloader(live, file)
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
    def __init__(self, live: LivePolicy, file: Path | None) -> None:
        self._live = live
        self._file = file
        self._latest = live.current  # even if it was refused, as one of its key files may be yet to come
        self._guard = TruncationGuard(live.current, live.keys)
        with suppress(PolicyError):  # the first poll reports it
            if not self._differs(first := self._snapshot()):
                self._guard.start_from(first)

    def paths(self) -> list[Path]:
        return [*filter(None, [self._file]), *self._latest.access.key_files()]

    async def read(self, asked: bool) -> None:
        try:
            new = await asyncio.to_thread(self._snapshot)
            self._guard.check(new)
            if self._live.prepare and self._differs(new):
                await self._live.prepare(new.policy, new.tree.file)
            self._guard.start_from(new)
        except PolicyError as error:
            self._live.refuse(str(error))
            for line in str(error).splitlines():
                log.error("the policy stays as it was: %s", line)
            return
        if self._differs(new):
            self._apply(new)
        elif asked or self._live.trouble:
            self._live.trouble = None
            name = self._file or "the keys (no --policy file)"
            log.info("read %s again: nothing has changed", name)

    def _snapshot(self) -> Snapshot:
        tree = Tree("the policy")
        if self._file:
            tree = read_tree(self._file)
            self._latest = validated(tree, Policy)
        key_files: dict[Path, list[str]] = {}
        keys = self._latest.access.read_keys(tree.file, key_files)
        return Snapshot(self._latest, tree, keys, key_files)

    def _differs(self, new: Snapshot) -> bool:
        return (new.policy, new.keys) != (self._live.current, self._live.keys)

    def _apply(self, new: Snapshot) -> None:
        before = self._live.current
        self._live.replace(new.policy, new.keys)
        changed = [key for key, value in new.policy if value != getattr(before, key)]
        log.info("reloaded %s; changed: %s", new.tree.file, ", ".join(changed) or "API keys")
        if waiting := self._live.awaiting_restart:
            log.warning("these keys take effect only after a restart: %s", ", ".join(waiting))
