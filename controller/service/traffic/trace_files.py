"""A trace's folder: files that are appended to, begun anew when full, and deleted when old. It blocks."""

import os
import secrets
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from controller.simulation.trace_format import FILE_PATTERN, HEADER

_LEAST_FILES = 8  # so that deleting the oldest loses little
_MOST_FILE_BYTES = 8_000_000  # about 100,000 rows, which any spreadsheet opens


class TraceFiles:
    """It never adds to a file from an earlier run, whose last line may have been cut short."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._file_bytes = min(max_bytes // _LEAST_FILES, _MOST_FILE_BYTES)
        self._path: Path | None = None
        self._size_bytes = 0

    def append(self, lines: deque[bytes]) -> None:
        """Write them all, or raise OSError and leave in `lines` those that were not written."""
        while lines:
            if self._path is None or not self._takes(self._path, lines[0]):
                self._path, self._size_bytes = self._next_path(), 0
            chunk = [] if self._size_bytes else [HEADER.encode()]
            size_bytes, taken = self._size_bytes + sum(map(len, chunk)), 0
            for line in lines:
                if taken and size_bytes + len(line) > self._file_bytes:
                    break
                chunk.append(line)
                size_bytes, taken = size_bytes + len(line), taken + 1
            self._write(self._path, b"".join(chunk))
            self._size_bytes = size_bytes
            for _ in range(taken):
                lines.popleft()

    def _takes(self, path: Path, line: bytes) -> bool:
        """Not if it is full, nor if someone has moved, deleted or changed it."""
        try:
            return path.stat().st_size == self._size_bytes <= self._file_bytes - len(line)
        except FileNotFoundError:
            return False

    def _write(self, path: Path, content: bytes) -> None:
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            with suppress(OSError):  # a full disk takes a part of it
                if self._size_bytes:
                    os.truncate(path, self._size_bytes)
                else:
                    path.unlink()
            raise

    def _next_path(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        room_bytes = self._max_bytes - self._file_bytes
        for path in sorted(self._folder.glob(FILE_PATTERN), reverse=True):
            with suppress(FileNotFoundError):  # another daemon may share the folder
                if (room_bytes := room_bytes - path.stat().st_size) < 0:
                    path.unlink()
        return self._folder / f"trace-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(2)}.csv"
