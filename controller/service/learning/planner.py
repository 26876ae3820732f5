"""The process in which plans are computed, so that they never hold up the event loop."""

import asyncio
import logging
import os
import pickle
import struct
import sys
from contextlib import suppress

from controller.control.brief import Brief, Plan

log = logging.getLogger(__name__)

LENGTH = struct.Struct("<I")  # before each pickle, in both directions
_TIMEOUT_S = 30.0


class Planner:
    """Computes one plan at a time. A process that dies or hangs costs one plan, and is replaced."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self) -> asyncio.subprocess.Process:
        if self._process is None or self._process.returncode is not None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "controller.service.learning.planner_process"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the daemon; this one ends when its input does
            )
        return self._process

    async def plan(self, brief: Brief) -> Plan | None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                process = await self.start()
                assert process.stdin and process.stdout
                question = pickle.dumps(brief)
                process.stdin.write(LENGTH.pack(len(question)) + question)
                await process.stdin.drain()
                (length,) = LENGTH.unpack(await process.stdout.readexactly(LENGTH.size))
                plan: Plan = pickle.loads(await process.stdout.readexactly(length))
                return plan
        # uvloop reports a write to a closed pipe as RuntimeError.
        except (OSError, EOFError, RuntimeError) as error:
            log.warning("the planner gave no answer (%s); starting another", type(error).__name__)
            await self.close()
            with suppress(OSError):
                await self.start()
            return None

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
