"""Notices that files have changed, however they were replaced.

It polls through symbolic links, so a write in place, an editor's rename, a ConfigMap's swap of a folder's
link and a network file system all look alike. Notifications would need a case for each.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

POLL_S = 0.5

_Look = dict[Path, tuple[int, ...] | None]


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
                await asyncio.wait_for(self._asked.wait(), POLL_S)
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
