"""A call to the Whisper model: it waits in the daemon's queue, and is then sent on as the client wrote it."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from controller.api.kserve import tensors
from controller.api.kserve.status import ended_by
from controller.audio.samples import RATE_HZ, Samples
from controller.audio.windows import MAX_WINDOW, Window
from controller.backends.spacing import is_unspaced
from controller.backends.triton_relay import Headers, Relay, RelayedQuery
from controller.backends.triton_tensors import Layout, read_texts
from controller.service.accounts.entry import Entry
from controller.service.accounts.stages import Stage
from controller.service.dispatch.ticket import Ticket
from controller.service.failure import RequestError
from controller.service.services import Services

_NO_SAMPLES = np.zeros(0, np.float32)
_LEAST_SPLIT_SAMPLES = 2 * RATE_HZ  # no speech this short fills a cap: the model is looping


class WhisperCall:
    """Once `run` returns, `answer` has the outputs and `marker` is the empty response after it, if any."""

    def __init__(
        self, services: Services, layout: Layout, request: Any, headers: Headers, entry: Entry
    ) -> None:
        self.answer: Any = None
        self.marker: Any = None
        self.answer_was_streamed = False
        self.decoupled = layout.decoupled
        self._dispatcher = services.dispatcher
        self._entry = entry
        self._layout = layout
        self._request = request
        self._headers = headers
        completes_text = services.policy.current.grpc.complete_text
        self._completes_text = completes_text and not tensors.uses_shared_memory(request)
        spoken = tensors.traits_of(request)
        entry.traits = replace(entry.traits, task=spoken.task, language=spoken.language)
        self._relays: list[Relay] = []
        # DETAILS has the token count to learn from, so it is fetched for a client that does not want it.
        wanted = [output.name for output in request.outputs]
        self._hides_details = layout.extended and bool(wanted) and "DETAILS" not in wanted
        if self._hides_details:
            request.outputs.add(name="DETAILS")

    async def run(self, timeout_s: float | None, on_partial: Callable[[Any], None] | None = None) -> None:
        """Raises CallError. gRPC cancels the task when the client cancels or its deadline passes."""
        # Our models run each row as a window of its own. A stock model gives a whole request one instance.
        rows = tensors.split_rows(self._request, self._layout.max_rows if self._layout.extended else 0)
        entry = self._entry
        entry.audio_s = tensors.audio_s_of(self._request)
        entry.stages.enter(Stage.QUEUEING)
        try:
            async with self._dispatcher.admit(
                entry.traits,
                entry.audio_s,
                deadline_s=math.inf if timeout_s is None else time.monotonic() + timeout_s,
            ) as ticket:
                entry.follow(ticket)
                entry.stages.enter(Stage.POSTPROCESSING)
                relays = await self._send(ticket, rows, on_partial if len(rows) == 1 else None)
                self._gather(relays, streamed=on_partial is not None and len(rows) == 1)
                if self._completes_text and relays[0].cut_off_rows:
                    await self._complete(ticket, relays[0].cut_off_rows)
        except RequestError as error:
            failures = (relay.failure for relay in self._relays if relay.failure and relay.final is None)
            raise ended_by(error, failures) from None
        finally:
            entry.calls = len(self._relays)

    async def _send(
        self,
        ticket: Ticket,
        requests: list[Any],
        on_partial: Callable[[Any], None] | None = None,
        *,
        again: bool = False,
    ) -> list[Relay]:
        relays, replies = [], []
        for request in requests:
            audio_s, traits = tensors.audio_s_of(request), tensors.traits_of(request)
            relay = Relay(request, audio_s, round(audio_s * self._dispatcher.kappa(traits)), self._headers)
            if on_partial is not None:
                relay.on_partial = lambda response: on_partial(self._as_asked(response))
            query = RelayedQuery(_NO_SAMPLES, traits.task, traits.language, relay=relay)
            relays.append(relay)
            replies.append(ticket.submit(query, again=again))
        self._relays += relays
        for reply in replies:
            await reply
        return relays

    def _gather(self, relays: list[Relay], *, streamed: bool) -> None:
        first = relays[0]
        self.marker = None if first.final.outputs or not self.decoupled else first.final
        self.answer_was_streamed = streamed and self.marker is not None
        self.answer = self._as_asked(tensors.join_rows([relay.answer for relay in relays]))

    def _as_asked(self, response: Any) -> Any:
        """A copy, without what the client did not ask for."""
        copy = type(response)()
        copy.CopyFrom(response)
        if self._hides_details:
            tensors.drop_output(copy, "DETAILS")
        return copy

    async def _complete(self, ticket: Ticket, cut_off_rows: list[int]) -> None:
        """Where no whole text can be had, the client keeps the model's own, as it would without the door."""
        if len(read_texts(self.answer, "TRANSCRIPTS")) != tensors.count_rows(self._request):
            return
        for row in cut_off_rows:
            text = await self._whole_text(ticket, row, tensors.samples_of(self._request, row))
            if text is not None:
                tensors.replace_text(self.answer, row, text)
                self.answer_was_streamed = False

    async def _whole_text(self, ticket: Ticket, row: int, samples: Samples) -> str | None:
        # A model that takes more than a window cuts it by itself, so its cap is not that of a whole row.
        if not _LEAST_SPLIT_SAMPLES <= len(samples) <= MAX_WINDOW or not np.isfinite(samples).all():
            return None
        halves = [half.samples for half in await asyncio.to_thread(Window(0, samples).halves)]
        requests = [tensors.with_samples(self._request, row, half) for half in halves]
        whole = ""
        for half, relay in zip(halves, await self._send(ticket, requests, again=True), strict=True):
            text: str | None = "".join(read_texts(relay.answer, "TRANSCRIPTS"))
            if relay.cut_off_rows:
                text = await self._whole_text(ticket, row, half)
            if text is None:
                return None
            # A model may strip the space that Whisper puts first.
            spaced = whole and text[:1].strip() and not is_unspaced(text[0])
            whole += f" {text}" if spaced else text
        return whole
