"""A recording's encoded bytes, in memory while they are few and then on disk, and their bounds."""

import asyncio
import errno
import os
import tempfile
import threading
from contextlib import suppress
from typing import BinaryIO, Self

IN_MEMORY_BYTES = 2 * 2**20  # holds 30 s of 16 kHz float WAV, and minutes of anything compressed


class Space:
    """The memory and disk that one recording may take.

    This one has no bounds. The daemon gives each upload one that has, and uses it only on its loop.
    """

    owner = ""  # recordings of one owner share their turns at the decode threads

    def keep(self, encoded_bytes: int) -> bool:
        """Whether that much of the file may be in memory, in place of what was."""
        return True

    def spool(self, encoded_bytes: int) -> None:
        """Raise if that much of the file may not be on disk."""

    def try_to_decode(self, decoded_bytes: int, *, long: bool) -> bool:
        """Take memory for decoding if there is some now, in place of what was taken."""
        return True

    async def wait_to_decode(self, decoded_bytes: int, audio_s: float, *, long: bool) -> None:
        """Return with that memory taken, or raise."""

    def stop_waiting(self, ending: Exception) -> None:
        """Make that wait raise `ending`, whether it has begun or not."""

    def decoded(self, decoded_bytes: int) -> None:
        """Say what a clip came to."""

    def drop_file(self) -> None:
        """Give back what the encoded file took."""

    def close(self) -> None:
        """Give all of it back."""


class SpoolError(Exception):
    """The server cannot keep an upload on disk. The message is safe to show to its sender."""

    def __init__(self, error: OSError, place: str) -> None:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            super().__init__("The server has no disk space left for this upload.")
        elif error.errno in (errno.EMFILE, errno.ENFILE):
            super().__init__("The server has too many files open to take this upload.")
        else:
            cause = os.strerror(error.errno or errno.EIO)
            super().__init__(f"The server cannot write this upload to its {place}: {cause}.")


class Recording:
    """Filled with `append` and `seal`, then read. Its own file has no name, and goes with the process."""

    def __init__(self, content: bytes = b"", space: Space | None = None) -> None:
        self.space = space or Space()
        self.size_bytes = len(content)
        self._memory = content
        self._unwritten: list[bytes] = []
        self._unwritten_bytes = 0
        self._file: BinaryIO | None = None
        self._place = "TMPDIR"

    @classmethod
    def in_file(cls, file: BinaryIO, space: Space, place: str) -> Self:
        """It takes over a file that is empty or whole. `place` says where that is, for errors."""
        recording = cls(space=space)
        recording.size_bytes, recording._file, recording._place = os.fstat(file.fileno()).st_size, file, place
        return recording

    @property
    def in_memory(self) -> bool:
        return self._file is None

    async def append(self, chunk: bytes) -> None:
        self.size_bytes += len(chunk)
        self._unwritten.append(chunk)
        self._unwritten_bytes += len(chunk)
        if self._unwritten_bytes > IN_MEMORY_BYTES or not self.space.keep(self._unwritten_bytes):
            await self._spool()

    async def seal(self) -> None:
        if self._file is None:
            self._memory, self._unwritten = b"".join(self._unwritten), []
        else:
            await self._spool()

    async def _spool(self) -> None:
        self.space.spool(self.size_bytes)
        chunks, self._unwritten, self._unwritten_bytes = self._unwritten, [], 0
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="shortcue-")  # noqa: SIM115
            await asyncio.to_thread(_write, self._file, chunks)
        except OSError as error:
            raise SpoolError(error, self._place) from None
        self.space.keep(0)

    def read_at(self, offset: int, size: int) -> bytes | memoryview:
        if self._file is None:
            return memoryview(self._memory)[offset : offset + size]
        self._file.seek(offset)
        return self._file.read(size)

    def fileno(self) -> int:
        assert self._file is not None
        return self._file.fileno()

    def drop_file(self) -> None:
        """For once it is decoded."""
        self._memory, self._unwritten = b"", []
        self.space.drop_file()
        if self._file is not None:
            file, self._file = self._file, None
            threading.Thread(target=_discard, args=[file]).start()  # freeing gigabytes would stall the loop

    def close(self) -> None:
        self.drop_file()
        self.space.close()


def _discard(file: BinaryIO) -> None:
    with suppress(OSError):  # on a full disk, closing fails to flush what nobody wants
        file.close()


def _write(file: BinaryIO, chunks: list[bytes]) -> None:
    file.writelines(chunks)
    file.flush()
