"""One client's ModelStreamInfer call. Its Whisper requests are queued one by one, and so may overtake."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from controller.api.kserve.calls import ERRORS_AS_STATUS, STREAM_INFER, Call, CallError, ended_by
from controller.api.kserve.passthrough import Upstream
from controller.api.kserve.tensors import parse_request, wants_marker
from controller.api.kserve.whisper import WhisperCall, whisper_call
from controller.backends.triton.channel import IS_FINAL
from controller.service.errors import RequestError
from controller.service.models import MODEL_HEADER

# Past this many requests unanswered, or replies unread, the stream is not read until there are fewer.
_MAX_OPEN = 1024

_Reply = list[bytes] | CallError  # a request's last responses, or what ends the whole stream


class Stream:
    def __init__(self, opening: Call) -> None:
        self._services = opening.services
        self._context = opening.context
        self._errors_close = opening.headers.get(ERRORS_AS_STATUS) == "true"
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._room = asyncio.Semaphore(_MAX_OPEN)
        self._tasks = asyncio.TaskGroup()
        self._answering: set[asyncio.Task[Any]] = set()
        self._last_in_order: asyncio.Task[None] | None = None
        self._upstream: Upstream | None = None

    async def serve(self) -> None:
        """Return when the client has stopped sending and has every response. Raises RequestError."""
        try:
            async with self._tasks:
                writer = self._tasks.create_task(self._write())
                while (content := await self._context.read()) is not grpc.aio.EOF:
                    await self._take(content)
                if self._upstream is not None:
                    await self._upstream.stream.done_writing()
                if self._answering:
                    await asyncio.wait(self._answering)
                await self._outbox.join()
                writer.cancel()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            if self._upstream is not None:
                self._upstream.close()

    async def _take(self, content: bytes) -> None:
        if self._outbox.qsize() > _MAX_OPEN:
            await self._outbox.join()
        call = Call(self._services, self._context, STREAM_INFER)
        with call.ending_on_failure():
            call.identify()  # for each request, so that a key that is withdrawn ends the stream
            call.record.uploaded()
            request = parse_request(content)
        try:
            with call.ending_on_failure():
                if (whisper := whisper_call(call, request)) is None:
                    await self._pass_on(call, request, content)
                    return
                await self._room.acquire()
        except RequestError as error:
            await self._reply(self._failure(call, request.id, request.model_name, error))
            return
        # Triton answers a model that is not decoupled in the order of its requests, and clients count on it.
        after = None if whisper.layout.decoupled else self._last_in_order
        answering = self._start(self._answer(call, whisper, len(content)))
        task = self._start(self._reply_in_turn(answering, after))
        task.add_done_callback(lambda _: self._room.release())
        self._last_in_order = task

    async def _answer(self, call: Call, whisper: WhisperCall, size_bytes: int) -> _Reply:
        """The reply may wait long for its turn, outside grpc.max_memory, so it keeps none of the audio."""
        sends_marker = wants_marker(whisper.request)  # read now, since the backend always asks for one
        holding = self._services.intake.holding_message(call.record.attributes.tenant, size_bytes)
        try:
            with call.ending_on_failure(), holding:
                await whisper.run(lambda partial: self._outbox.put_nowait(_encode(partial)))
        except RequestError as error:
            return self._failure(call, whisper.request.id, whisper.model_name, error)
        call.end()
        responses = []
        if not whisper.answer_was_streamed:
            whisper.answer.parameters[IS_FINAL].bool_param = whisper.marker is None
            responses.append(_encode(whisper.answer))
        if whisper.marker is not None and sends_marker:
            responses.append(_encode(whisper.marker))
        return responses

    def _failure(self, call: Call, request_id: str, model_name: str, error: RequestError) -> _Reply:
        failure = ended_by(error)  # a new one, without the traceback, which holds the audio
        if self._errors_close:
            return failure
        response = service_pb2.ModelInferResponse(id=request_id, model_name=model_name)
        response.parameters[IS_FINAL].bool_param = True
        if call.record.attributes.model:
            response.parameters[MODEL_HEADER].string_param = call.record.model
        return [_encode(response, failure.status.details)]

    async def _reply_in_turn(self, answering: asyncio.Task[_Reply], after: asyncio.Task[None] | None) -> None:
        reply = await answering
        if after is not None:
            await asyncio.wait([after])
        await self._reply(reply)

    async def _reply(self, reply: _Reply) -> None:
        if isinstance(reply, CallError):
            await self._outbox.join()
            raise reply
        for response in reply:
            self._outbox.put_nowait(response)

    async def _write(self) -> None:
        while True:
            await self._context.write(await self._outbox.get())
            self._outbox.task_done()

    async def _pass_on(self, call: Call, request: Any, content: bytes) -> None:
        if self._upstream is None:
            self._upstream = Upstream(call, _MAX_OPEN)
            self._start(self._pass_back(self._upstream))
        await self._upstream.send(call, request, content)

    async def _pass_back(self, upstream: Upstream) -> None:
        async for content in upstream.responses():
            self._outbox.put_nowait(content)
            await self._outbox.join()

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._tasks.create_task(work)
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)
        return task


def _encode(response: Any, error_message: str = "") -> bytes:
    message = service_pb2.ModelStreamInferResponse(infer_response=response, error_message=error_message)
    return bytes(message.SerializeToString())
