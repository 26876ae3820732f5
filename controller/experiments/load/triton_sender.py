"""Direct: no daemon, so every window goes to Triton on arrival.

It uses the generated stub, since tritonclient's own client hangs at exit under gevent.
"""

import bisect
import json
import math
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import grpc
from gevent.pool import Group
from grpc.experimental.gevent import init_gevent
from tritonclient.grpc import service_pb2_grpc

from controller.backends.backend import WindowQuery
from controller.backends.triton_tensors import Layout
from controller.core.jobs import WINDOW_AUDIO_S
from controller.core.traits import Task
from controller.experiments.load.clips import Clips
from controller.experiments.load.schedule import Planned
from controller.experiments.load.sender import Reply
from controller.experiments.workload import ScenarioError

_QUEUE_FULL = "Exceeds maximum queue size"
_BYTES_A_SAMPLE = 4


class TritonSender:
    def __init__(self, address: str, clips: Clips, *, model: str, priority_bounds_s: Sequence[float]) -> None:
        """Audio up to the first bound gets priority 1, the highest; up to the second, 2; and so on."""
        probe = [sys.executable, "-m", "controller.experiments.load.triton_probe", address, model]
        found = json.loads(subprocess.check_output(probe))
        if "error" in found:
            raise ScenarioError(f"{address}: {found['error']}")
        self._layout, self._max_tokens = Layout(**found["layout"]), found["max_tokens"]
        self._clips = clips
        self._priority_bounds_s = priority_bounds_s
        init_gevent()  # or each call would block the whole process
        self._channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        grpc.channel_ready_future(self._channel)  # starts to connect

    def send(self, planned: Planned, reply: Reply) -> None:
        windows = reply.windows = math.ceil(planned.audio_s / WINDOW_AUDIO_S)
        calls = Group()
        try:
            for place in range(windows):
                calls.spawn(self._send_window, planned, place, windows, reply).join(timeout=0)
            calls.join(raise_error=True)
        finally:
            calls.kill()
        if not reply.error:
            reply.outcome, reply.status = "completed", "OK"

    def close(self) -> None:
        self._channel.close()

    def _send_window(self, planned: Planned, place: int, windows: int, reply: Reply) -> None:
        query = WindowQuery(self._clips.window(planned, place, windows), Task(planned.task), planned.language)
        request = self._layout.window_request(query, self._max_tokens)
        if self._priority_bounds_s:
            level = 1 + bisect.bisect_left(self._priority_bounds_s, planned.audio_s)
            request.parameters["priority"].int64_param = level
        reply.sent_bytes += _BYTES_A_SAMPLE * len(query.samples)
        status, error = self._infer(request)
        if error:
            reply.outcome = "refused" if _QUEUE_FULL in error else "failed"
            reply.status, reply.error = status, error
        elif place == 0:
            reply.first_text_at_s = time.monotonic()

    def _infer(self, request: Any) -> tuple[str, str]:
        """Return the status and the error, if there is one. An error inside a stream has no status."""
        decoupled = self._layout.decoupled
        call = (
            self._stub.ModelStreamInfer(iter([request]))
            if decoupled
            else self._stub.ModelInfer.future(request)
        )
        try:
            if decoupled:
                return "UNKNOWN", "".join(message.error_message for message in call)
            call.result()
        except grpc.RpcError as error:
            return error.code().name, error.details() or error.code().name
        finally:
            call.cancel()
        return "OK", ""
