"""A Whisper model on a Triton server: one of ours, or any that has the stock tensors."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from controller.backends.backend import (
    BackendError,
    BackendOverloadedError,
    BackendUnavailableError,
    Capabilities,
    EngineCounts,
    Finish,
    UnsuitableModelError,
    WindowQuery,
    WindowReply,
)
from controller.backends.token_count import TokenCounter
from controller.backends.triton import tensors
from controller.backends.triton.channel import RelayedQuery, TritonChannel
from controller.backends.triton.tensors import Layout, read_layout, read_reply, read_text, read_texts
from controller.tls import Tls

log = logging.getLogger(__name__)

# Counting a text gives only about the tokens that were emitted, so one this near the cap counts as cut off.
_CAP_SHARE_IF_COUNTED = 0.94
_CAP_SHARE_IF_ESTIMATED = 0.75
_DESCRIPTION_TIMEOUT_S, _COUNTS_TIMEOUT_S = 10.0, 3.0


class TritonBackend:
    def __init__(
        self,
        address: str,
        model: str | None = None,
        *,
        max_tokens: int | None = None,
        tls: Tls | None = None,
        ip: str | None = None,
    ) -> None:
        """With no `model`, the first `probe` picks the server's one Whisper model.

        `max_tokens` states a stock model's cap, or lowers the cap of one of ours. With `ip`, the name in
        `address` is not looked up. Raises AddressError.
        """
        self.channel = TritonChannel(address, tls, ip)
        self.address = self.channel.address
        self.model = model or ""
        self._max_tokens = max_tokens
        self._counter = TokenCounter()
        self.capabilities = Capabilities()
        self.layout: Layout | None = None  # known once `probe` has succeeded
        self._model_counts = False  # its description has the counts of the whole engine
        self._may_have_changed = True  # after any failure, another model may be behind the same name

    async def probe(self) -> None:
        """While all is well, this is one small call."""
        try:
            self.model = self.model or await self._pick_model()
            if not await self.channel.model_ready(self.model):
                raise await self._why_not_ready()
            if self._may_have_changed:
                await self._inspect()
        except BackendOverloadedError:  # busy is not down, if the model is already known
            if self.layout is None:
                raise
        except BackendUnavailableError:
            self._may_have_changed = True
            await self.channel.take_up_renewed_certificates()
            raise

    async def transcribe(self, query: WindowQuery) -> WindowReply:
        expected = self.capabilities.fingerprint
        reply = await self._transcribe(query)
        if reply.fingerprint not in ("", expected):  # Triton can swap a model with no call failing
            self._may_have_changed = True
            raise BackendUnavailableError("The model has been loaded again, with other weights.")
        return reply

    async def _transcribe(self, query: WindowQuery) -> WindowReply:
        layout = self.layout
        if layout is None:
            raise BackendUnavailableError("Triton has not been reached yet.")
        if isinstance(query, RelayedQuery):
            return await self._relay(query, layout)
        if query.language is None and not self.capabilities.detects_language:
            raise BackendError("This model cannot detect the language, and none was given.")
        if query.full_pass and not self.capabilities.short_windows:  # it may not know the option
            query = replace(query, full_pass=False)
        request = layout.window_request(query, self.capabilities.max_tokens)
        try:
            responses = await self.channel.infer(request, layout, headers=query.trace_headers)
        except BackendError as error:
            self._may_have_changed |= not isinstance(error, BackendOverloadedError)
            raise
        return self._reply(responses, layout, query.language)

    async def counts(self) -> EngineCounts:
        """Triton counts a description as an inference, so its statistics are not mixed with one."""
        if not (self.layout and self._model_counts):
            return EngineCounts(await self.channel.answered_calls(self.model))
        try:
            found = tensors.read_counts(await self._description(self.layout, _COUNTS_TIMEOUT_S))
        except (BackendError, KeyError, TypeError, ValueError):
            return EngineCounts()
        self._may_have_changed |= found is None
        return found or EngineCounts()

    async def close(self) -> None:
        await self.channel.close()

    def _reply(self, responses: Sequence[Any], layout: Layout, language: str | None) -> WindowReply:
        # A model that streams its words has none to send for a window without any.
        if not responses and (layout.extended or not layout.decoupled):
            raise BackendError("The model's reply has no TRANSCRIPTS.")
        text = _whole_text(responses)
        if not layout.extended:
            return self._stock_reply(text, language)
        try:
            return read_reply(text, read_text(responses[-1], "DETAILS"))
        except (KeyError, TypeError, ValueError):
            raise BackendError("The model's DETAILS do not follow the tensor contract.") from None

    async def _relay(self, query: RelayedQuery, layout: Layout) -> WindowReply:
        """The responses go to the client by way of `relay`. An unchecked reply only teaches the scheduler."""
        relay = query.relay
        if ours := dict(query.trace_headers):  # in place of the client's, whose span is this one's ancestor
            relay.headers = (*(it for it in relay.headers if it[0] not in ours), *query.trace_headers)
        try:
            await self.channel.relay(relay, layout)
        except BackendUnavailableError as error:
            self._may_have_changed |= not isinstance(error, BackendOverloadedError)
            raise
        if relay.predicted_tokens is None:
            return self._reply(relay.with_outputs(), layout, query.language)
        rows = []
        if layout.extended:
            with suppress(KeyError, TypeError, ValueError):
                rows = [read_reply("", details) for details in read_texts(relay.answer, "DETAILS")]
        else:
            rows = [self._stock_reply(text, None) for text in read_texts(relay.answer, "TRANSCRIPTS")]
        if not rows:
            return WindowReply("", relay.predicted_tokens)
        whole = all(reply.finish is Finish.STOP for reply in rows)
        tokens = sum(reply.tokens for reply in rows)
        finish = Finish.STOP if whole else Finish.LENGTH
        first = rows[0]
        return WindowReply(
            "", tokens, finish, first.language, encoder_pass=first.encoder_pass, fingerprint=first.fingerprint
        )

    def _stock_reply(self, text: str, language: str | None) -> WindowReply:
        tokens = self._counter.count(text)
        share = _CAP_SHARE_IF_COUNTED if self._counter.exact else _CAP_SHARE_IF_ESTIMATED
        capped = tokens >= share * self.capabilities.max_tokens
        return WindowReply(text, tokens, Finish.LENGTH if capped else Finish.STOP, language)

    async def _inspect(self) -> None:
        metadata, config = await self.channel.metadata_and_config(self.model)
        layout = read_layout(metadata, config)
        counts = None
        if layout.extended:
            published, counts = await self._describe(layout)
            max_tokens = min(published.max_tokens, self._max_tokens or published.max_tokens)
            self.capabilities = replace(published, max_tokens=max_tokens)
        else:
            await self._counter.prepare()
            layout, known_cap = await self._recognise(layout, config)
            self.capabilities = Capabilities(
                max_tokens=self._max_tokens or known_cap,
                translates=tensors.translates(config),
                parallel_windows=layout.parallel_windows,
                fingerprint=tensors.fingerprint(config),
            )
        # Each instance is a process, which knows only its own windows.
        self._model_counts = counts is not None and tensors.instances(config) == 1
        self.layout, self._may_have_changed = layout, False

    async def _recognise(self, layout: Layout, config: Any) -> tuple[Layout, int]:
        """How to feed a model that has only the stock tensors, and its token cap."""
        stock = tensors.recognise(config)
        if stock is None:
            if self._max_tokens is None and self.layout is None:
                log.warning(
                    "The model %s does not tell its token cap, so each window that may have met one is sent "
                    "again in parts. Set backend.max_tokens in the policy to spare those calls.",
                    self.model,
                )
            return layout, Capabilities().max_tokens
        features_config = config
        if stock.features_from and await self.channel.model_ready(stock.features_from):
            _, features_config = await self.channel.metadata_and_config(stock.features_from)
        return stock.fitted(layout, config, features_config), stock.max_tokens

    async def _description(self, layout: Layout, timeout_s: float) -> str:
        *_, response = await self.channel.infer(layout.description_request(), layout, timeout_s)
        return read_text(response, "DETAILS")

    async def _describe(self, layout: Layout) -> tuple[Capabilities, EngineCounts | None]:
        try:
            details = await self._description(layout, _DESCRIPTION_TIMEOUT_S)
            return tensors.read_capabilities(details), tensors.read_counts(details)
        except BackendUnavailableError:
            raise
        except (BackendError, KeyError, TypeError, ValueError) as error:
            raise UnsuitableModelError(
                f"The Triton model {self.model!r} has OPTIONS and DETAILS, but it did not answer "
                f'{{"describe": true}} with its capabilities, as the tensor contract needs: {error}'
            ) from None

    async def _pick_model(self) -> str:
        models = await self.channel.models()
        if models is None:
            raise UnsuitableModelError("Triton will not list its models. Name one with --model.")
        suitable, objections = [], []
        for name in sorted(name for name, ready in models.items() if ready):
            try:
                suitable.append(read_layout(*await self.channel.metadata_and_config(name)).model)
            except UnsuitableModelError as objection:
                objections.append(str(objection))
        if len(suitable) == 1:
            return suitable[0]
        if suitable:
            raise UnsuitableModelError(
                f"Triton has several Whisper models: {', '.join(suitable)}. Choose one with --model."
            )
        if not models or not all(models.values()):
            raise BackendUnavailableError(
                f"No Whisper model is ready on Triton, which has {_listed(models)}."
            )
        raise UnsuitableModelError("\n".join(["Triton has no Whisper model.", *objections]))

    async def _why_not_ready(self) -> Exception:
        """A name that the server has never had is a mistake; anything else may pass."""
        models = await self.channel.models() if self.layout is None else None
        if models and self.model not in models:
            return UnsuitableModelError(
                f"Triton has no model named {self.model!r}. It has {_listed(models)}."
            )
        return BackendUnavailableError(f"The Triton model {self.model!r} is not ready.")


def _only_text(response: Any) -> str:
    """Several could be alternatives or parts, and a guess would repeat words or lose them."""
    texts = [text for text in read_texts(response, "TRANSCRIPTS") if text]
    if len(texts) > 1:
        raise BackendError(
            f"The model's TRANSCRIPTS has {len(texts)} texts for one window; it must have one."
        )
    return "".join(texts)


def _whole_text(responses: Sequence[Any]) -> str:
    """A decoupled model's text is cumulative, but it may close with an empty one.

    Texts that do not grow could be pieces or revisions, and a guess would lose words or repeat them.
    """
    texts = [text for response in responses if (text := _only_text(response)).strip()]
    # A response may end inside a character, and spaces may be tidied as the text grows.
    bare = ["".join(text.replace("\N{REPLACEMENT CHARACTER}", "").split()) for text in texts]
    if not all(later.startswith(earlier) for earlier, later in pairwise(bare)):
        raise BackendError("The model sends its text in pieces. Each response must hold all the text so far.")
    return texts[-1] if texts else ""


def _listed(models: dict[str, bool]) -> str:
    names = [name if models[name] else f"{name} (not ready)" for name in sorted(models)]
    return ", ".join(names) or "no models"
