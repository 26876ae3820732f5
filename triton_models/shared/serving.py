"""The request loop: Triton's Python-backend interface on one side, an async engine on the other.

`execute` hands each request to an event loop on a thread of its own and returns at once, so the
engine sees all windows together and can batch them. Each request gets exactly one response, which
is why the same code serves a model that is decoupled and one that is not.
"""

import asyncio
import contextlib
import json
import locale
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import triton_python_backend_utils as triton

from triton_models.shared import contract
from triton_models.shared.engine import Engine, EngineStoppedError, Transcript, Window

# Triton has no callback for cancellation, and each question is a round trip to the server's process.
_CANCELLATION_POLL_S = 0.025
_MAX_QUESTIONS_PER_POLL = 16

_T = TypeVar("_T")

# Triton's Python may read text as ASCII whatever the environment says, and torch then fails to import.
# So model.py imports this module before any engine library.
with contextlib.suppress(locale.Error):
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")


class WhisperModel(ABC):
    """A model's `TritonPythonModel` derives from this and supplies `open_engine`."""

    @abstractmethod
    async def open_engine(self, parameters: Mapping[str, str]) -> Engine:
        """Load the engine, given the `parameters` of config.pbtxt. Runs on the engine's event loop."""

    def initialize(self, args: Mapping[str, str]) -> None:
        _check_tensors_survive()
        declared = json.loads(args["model_config"]).get("parameters", {})
        parameters = {key: value["string_value"] for key, value in declared.items()}
        self._senders: dict[asyncio.Task[Any], Any] = {}  # open requests, least recently polled first
        self._counts = contract.WindowCounts()
        self._answered = 0
        self._stopped: EngineStoppedError | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()
        self._engine = self._wait_for(self.open_engine(parameters))
        self._watcher = asyncio.run_coroutine_threadsafe(self._watch_cancellations(), self._loop)

    def is_ready(self) -> bool:
        """Older Tritons never ask. There the daemon finds out by asking for the description."""
        return self._stopped is None

    def execute(self, requests: Sequence[Any]) -> None:
        capabilities = self._engine.capabilities
        for request in requests:
            sender = request.get_response_sender()
            tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            try:
                if self._stopped is not None:
                    _send(sender, _failure(self._stopped))
                elif contract.asks_for_description(tensors):
                    _send(sender, _success([""], [self._description()]))
                else:
                    windows = contract.read_windows(tensors, capabilities)
                    self._loop.call_soon_threadsafe(self._start, windows, sender)
            except contract.ContractError as error:
                _send(sender, _failure(error))

    def finalize(self) -> None:
        self._watcher.cancel()
        self._wait_for(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _description(self) -> str:
        try:
            waiting = getattr(self._engine, "waiting_windows", None)
        except Exception as error:  # the daemon can do without the count, but not without the description
            triton.Logger.log_verbose(f"The engine does not tell how many windows wait: {error!r}")
            waiting = None
        return contract.write_description(self._engine.capabilities, self._counts, self._answered, waiting)

    def _wait_for(self, work: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _start(self, windows: Sequence[Window], sender: Any) -> None:
        task = self._loop.create_task(self._transcribe(windows))
        self._senders[task] = sender
        task.add_done_callback(self._finish)

    async def _transcribe(self, windows: Sequence[Window]) -> Any:
        rows = [asyncio.ensure_future(self._transcribe_row(window)) for window in windows]
        try:
            transcripts = await asyncio.gather(*rows)
        finally:
            for row in rows:
                row.cancel()
        details = [contract.write_details(each, self._engine.capabilities) for each in transcripts]
        return _success([each.text for each in transcripts], details)

    async def _transcribe_row(self, window: Window) -> Transcript:
        self._counts.open += 1
        try:
            transcript = await self._engine.transcribe(window)
        except asyncio.CancelledError:
            self._counts.cancelled += 1
            raise
        except Exception as error:
            self._counts.failed += 1
            if isinstance(error, EngineStoppedError) and self._stopped is None:
                triton.Logger.log_error("".join(traceback.format_exception(error)))
                self._stopped = error
            raise
        else:
            self._counts.finished += 1
            return transcript
        finally:
            self._counts.open -= 1

    def _finish(self, task: asyncio.Task[Any]) -> None:
        try:
            response = task.result()
            self._answered += 1
        except (Exception, asyncio.CancelledError) as error:
            response = _failure(error)
        _send(self._senders.pop(task), response)

    async def _watch_cancellations(self) -> None:
        while True:
            await asyncio.sleep(_CANCELLATION_POLL_S)
            for task in list(self._senders)[:_MAX_QUESTIONS_PER_POLL]:
                self._senders[task] = self._senders.pop(task)
                if self._senders[task].is_cancelled() and not task.cancelling():
                    task.cancel()

    async def _close(self) -> None:
        for task in self._senders:
            task.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)
        await self._engine.close()


def _check_tensors_survive() -> None:
    """Python backends that were built for numpy 1 corrupt tensors under numpy 2, without any error."""
    sent = np.array([3, 4], dtype=np.int32)
    if triton.Tensor("CHECK", sent).as_numpy().tolist() != sent.tolist():
        raise RuntimeError(f"this Triton corrupts tensors with numpy {np.__version__}; install numpy<2")


def _success(texts: Sequence[str], details: Sequence[str]) -> Any:
    # Flat rather than [B, 1], as the stock models build theirs.
    return triton.InferenceResponse(
        output_tensors=[
            triton.Tensor(name, np.array([value.encode() for value in values], dtype=object))
            for name, values in (("TRANSCRIPTS", texts), ("DETAILS", details))
        ]
    )


def _failure(error: BaseException) -> Any:
    if isinstance(error, asyncio.CancelledError):
        reason = triton.TritonError("the request was cancelled", triton.TritonError.CANCELLED)
    elif isinstance(error, contract.ContractError):
        reason = triton.TritonError(str(error), triton.TritonError.INVALID_ARG)
    elif isinstance(error, EngineStoppedError):
        reason = triton.TritonError(f"the engine has stopped: {error}", triton.TritonError.UNAVAILABLE)
    else:
        triton.Logger.log_error("".join(traceback.format_exception(error)))
        reason = triton.TritonError(f"{type(error).__name__}: {error}", triton.TritonError.INTERNAL)
    return triton.InferenceResponse(error=reason)


def _send(sender: Any, response: Any) -> None:
    sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
