"""Child processes that decode clips, so that decoding can use more than one core.

PyAV lets go of the GIL and takes it back six times for each packet of some 20 ms, so threads that decode
at once mostly wait for each other. One thread at a time therefore decodes in the daemon, and the others
hand their clips to children. A child is started only once one has been missed, and no clip waits for that.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from controller.audio.decode import Decoder
from controller.audio.samples import Samples

log = logging.getLogger(__name__)

MAX_PROCESSES = 7  # with more, the event loop is the limit
_TIMEOUT_S = 30.0
_FAILURES = (OSError, EOFError, pickle.UnpicklingError)


class DecodeProcesses:
    """Shared by the decode threads. A child that dies or hangs costs only time: its thread does the work."""

    def __init__(self, most: int) -> None:
        self.idle: deque[_Child] = deque()
        self._children: set[_Child] = set()
        self._room = threading.Semaphore(0 if sys.platform == "win32" else min(most, MAX_PROCESSES))
        self._decoding_here = threading.Lock()
        self._closed = False

    @contextmanager
    def sharing(self, decoder: Decoder) -> Iterator[None]:
        """Decode within the block. If another thread is at it, a child may have done the work by then."""
        if self._decoding_here.acquire(blocking=False):
            try:
                yield
            finally:
                self._decoding_here.release()
        else:
            decoder.decoded_elsewhere = self._ask_a_child(decoder)
            yield

    def close(self) -> None:
        self._closed = True
        for child in self._children.copy():
            child.stop()

    def _ask_a_child(self, decoder: Decoder) -> list[Samples] | None:
        try:
            child = self.idle.pop()
        except IndexError:
            if self._room.acquire(blocking=False):
                threading.Thread(target=self._start_a_child, name="decode-start", daemon=True).start()
            return None
        try:
            blocks = child.ask(decoder)
        except _FAILURES as error:
            self._give_up(child, error)
            self._room.release()
            return None
        self.idle.append(child)
        return blocks

    def _start_a_child(self) -> None:
        """One that cannot start keeps its room, so that it is not tried again for every clip."""
        try:
            child = _Child()
        except OSError as error:
            log.warning("a decoding process could not be started (%s)", error.strerror)
            return
        self._children.add(child)
        if self._closed:
            child.stop()
        try:
            child.answer()  # its first says that it is ready
        except _FAILURES as error:
            self._give_up(child, error)
        else:
            self.idle.append(child)

    def _give_up(self, child: "_Child", error: Exception) -> None:
        if not self._closed:
            log.warning("a decoding process gave no answer (%s)", type(error).__name__)
        self._children.discard(child)
        child.stop()


class _Child:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_TIMEOUT_S)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "controller.audio.process_main"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the daemon; this one ends when its input does
            )

    def ask(self, decoder: Decoder) -> list[Samples] | None:
        self._socket.sendall(pickle.dumps(decoder.job()))
        return self.answer()

    def answer(self) -> list[Samples] | None:
        with self._socket.makefile("rb") as answers:
            blocks: list[Samples] | None = pickle.load(answers)
        return blocks

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()
