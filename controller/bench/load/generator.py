"""The process that sends one Locust worker's share of a schedule, open loop.

Each request leaves when it is due, whatever has come back, and its latency counts from that moment. So a
slow server cannot slow the load down and hide its own queue, and a slow generator shows in `lag_s`.

It runs on asyncio, outside Locust. Under gevent, gRPC polls from a thread for each open call, and Locust's
HTTP clients copy each body and cap their connections, so a backlog would slow the generator down.

Each line in or out is one JSON value. In come the target and its key, then the master's messages; out go
the worker's. When the input ends, the requests that are still open get their rows, and the process ends.
"""

import asyncio
import gc
import json
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from controller.bench.load.options import Target
from controller.bench.load.rows import Row
from controller.bench.load.schedule import Clips, Planned
from controller.bench.load.senders import Send, http_sender, triton_sender
from controller.capacity.calibration_sweep import CalibrationError, Speech, sample_files
from controller.capacity.scenario import ScenarioError

_MOST_ERROR_CHARACTERS = 200


async def _main() -> None:
    try:
        settings, api_key = await _next_message()
        await _follow_master(Target(**settings), api_key)
    except CalibrationError as error:
        _tell("error", f"--audio: {error}")
    except ScenarioError as error:
        _tell("error", str(error))
    except Exception:
        _tell("error", traceback.format_exc())


async def _follow_master(target: Target, api_key: str) -> None:
    clips = Clips(Speech([Path(target.audio)] if target.audio else sample_files()).loop)
    sender = triton_sender(target, clips) if target.is_triton else http_sender(target, clips, api_key)
    async with sender as send, asyncio.TaskGroup() as rounds:
        _tell("joined")
        share = await _next_message()
        while share:
            schedule = [Planned(*each) for each in share["schedule"]]
            clips.prepare(schedule)
            gc.freeze()  # a full collection in mid-run would be lag
            _tell("ready")
            if not await _next_message():
                return
            sending = rounds.create_task(_run_round(send, schedule, share["rate"], target))
            share = await _next_message()
            sending.cancel()  # it is done already, unless the input has ended


async def _run_round(send: Send, schedule: list[Planned], rate: float | None, target: Target) -> None:
    async def request(planned: Planned, due_s: float) -> None:
        lag_s, known = time.monotonic() - due_s, planned._asdict()
        timeout_s = target.timeout_for(planned)
        del known["allowed_s"]
        row = Row(index=known.pop("number"), rate=rate, unix_s=time.time() - lag_s, lag_s=lag_s, **known)
        try:
            async with asyncio.timeout(timeout_s):
                await send(planned, row, due_s)
        except TimeoutError:
            row.outcome, row.error = "failed", f"no answer in {timeout_s:g} s"
        finally:
            row.latency_s, row.error = time.monotonic() - due_s, row.error[:_MOST_ERROR_CHARACTERS]
            _tell("row", asdict(row))

    started_s = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        for planned in schedule:
            due_s = started_s + planned.offset_s
            await asyncio.sleep(due_s - time.monotonic())
            requests.create_task(request(planned, due_s))
    _tell("done")


async def _next_message() -> Any:
    return json.loads(await asyncio.to_thread(sys.stdin.readline) or "null")


def _tell(kind: str, content: object = None) -> None:
    print(json.dumps([kind, content]), flush=True)


if __name__ == "__main__":
    asyncio.run(_main())
