"""A Whisper model on a server that has the OpenAI Audio API: vLLM's own, or any other.

vLLM's `verbose_json` is the only format with times and the language, but it leaves out whatever follows
the last closed segment, and does not say when it was cut off. So from vLLM the words always come from a
stream, which also gives the token count and the finish reason, and the times from a second call.
"""

import io
import wave
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from controller.backends.backend import (
    SAMPLE_RATE_HZ,
    BackendError,
    BackendOverloadedError,
    BackendUnavailableError,
    Capabilities,
    UnsuitableModelError,
    WindowQuery,
    WindowReply,
)
from controller.backends.location import at_ip
from controller.backends.openai_channel import KeyRefusedError, OpenAIChannel, base_url
from controller.backends.openai_replies import read_reply, retimed
from controller.backends.token_count import TokenCounter
from controller.core.traits import Task
from controller.tls import Tls

_ROUTES = {Task.TRANSCRIBE: "audio/transcriptions", Task.TRANSLATE: "audio/translations"}
_NOTHING = WindowReply("", 0)
# As in Whisper's reference, the text and the prompt each get half of the context. vLLM limits neither.
_VLLM_MAX_TOKENS = 224
_MAX_PROMPT_TOKENS = 219
_MAX_PROMPT_CHARACTERS = 2000
_TOKENS_TO_NAME_LANGUAGE = 2
_MAX_MODELS_SHOWN = 10
# vLLM answers beside its engine, so silence means frozen. Simpler servers are deaf while they transcribe.
_PROBE_TIMEOUT_S = 4.0
_DEAF_PROBE_TIMEOUT_S = 30.0


class OpenAIBackend:
    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        max_tokens: int | None = None,
        api_key: str | None = None,
        tls: Tls | None = None,
        ip: str | None = None,
    ) -> None:
        """With no `model`, the first `probe` picks the server's one Whisper model.

        With `ip`, the name in `url` is not looked up.
        """
        self.address = at_ip(base_url(url), ip)
        self.model = model or ""
        self._max_tokens = max_tokens
        self._channel = OpenAIChannel(base_url(url), api_key, tls, ip)
        self._counter = TokenCounter()
        self._capabilities = Capabilities()
        self._is_vllm = False
        self._second_calls = 0
        self._may_have_changed = True  # after any failure, another server may be at the same address

    @property
    def capabilities(self) -> Capabilities:
        return self._capabilities

    async def probe(self) -> None:
        may_be_deaf = not (self._is_vllm or self._may_have_changed)
        try:
            cards = await self._channel.models(_DEAF_PROBE_TIMEOUT_S if may_be_deaf else _PROBE_TIMEOUT_S)
            if self._may_have_changed:
                await self._inspect(cards)
            if self._is_vllm:
                await self._channel.check_engine(_PROBE_TIMEOUT_S)
        except KeyRefusedError as error:
            raise UnsuitableModelError(str(error)) from None
        except BackendOverloadedError:  # busy is not down, if the server is already known
            if self._may_have_changed:
                raise
        except BackendError as error:
            self._may_have_changed = True
            raise BackendUnavailableError(str(error)) from None

    async def transcribe(self, query: WindowQuery) -> WindowReply:
        try:
            return await (self._ask_vllm(query) if self._is_vllm else self._ask_other(query))
        except BackendUnavailableError as error:
            self._may_have_changed |= not isinstance(error, BackendOverloadedError)
            raise

    async def served(self) -> int | None:
        """A window counts once, though ours may take two calls."""
        finished = await self._channel.finished_requests(_PROBE_TIMEOUT_S) if self._is_vllm else None
        return None if finished is None else finished - self._second_calls

    async def close(self) -> None:
        await self._channel.close()

    async def _ask_vllm(self, query: WindowQuery) -> WindowReply:
        """The calls go one after the other, as the window holds one slot."""
        cap = self._capabilities.max_tokens
        timed = _NOTHING
        if query.want_segments or (query.language is None and query.want_language):
            tokens = cap if query.want_segments else _TOKENS_TO_NAME_LANGUAGE
            timed = await self._ask_verbose(query, {"max_completion_tokens": str(tokens)})
            self._second_calls += timed is not _NOTHING
        query = replace(query, language=query.language or timed.language)
        fields = {"stream": "true", "stream_include_usage": "true", "max_completion_tokens": str(cap)}
        reply = await self._ask(query, fields)
        segments = retimed(reply.text, timed.segments, query.audio_s) if query.want_segments else ()
        return replace(reply, language=query.language, segments=segments)

    async def _ask_other(self, query: WindowQuery) -> WindowReply:
        wants_more = query.want_segments or (query.language is None and query.want_language)
        reply = await self._ask_verbose(query, {}) if wants_more else _NOTHING
        if not reply.text.strip():  # it may also be vLLM behind a proxy, with no closed segment
            reply = await self._ask(query, {"response_format": "json"})
        # Of a translation, some servers name the language of the text.
        detected = reply.language if query.task is Task.TRANSCRIBE else None
        return replace(reply, language=query.language or detected)

    async def _ask_verbose(self, query: WindowQuery, extra: Mapping[str, str]) -> WindowReply:
        """The words can do without it. Not every model has this format, and vLLM fails on no tokens."""
        try:
            return await self._ask(query, {"response_format": "verbose_json", **extra})
        except BackendUnavailableError:
            raise
        except BackendError:
            return _NOTHING

    async def _ask(self, query: WindowQuery, extra: Mapping[str, str]) -> WindowReply:
        fields = {"model": self.model, "temperature": str(query.temperature), **extra}
        if query.language and (self._is_vllm or query.task is Task.TRANSCRIBE):
            fields["language"] = query.language
        if query.prompt:
            fields["prompt"] = self._prompt_for_vllm(query.prompt) if self._is_vllm else query.prompt
        body = await self._channel.post(_ROUTES[query.task], _wav(query), fields)
        return read_reply(body, self._counter.count)

    def _prompt_for_vllm(self, prompt: str) -> str:
        """Its end, as far as that fits, and with nothing that vLLM would read as a special token."""
        text = prompt[-_MAX_PROMPT_CHARACTERS:].replace("<|", "< |")

        def fits(start: int) -> bool:
            return self._counter.count(text[start:]) <= _MAX_PROMPT_TOKENS

        return text if fits(0) else text[bisect_left(range(len(text)), True, key=fits) :]

    async def _inspect(self, cards: Sequence[Mapping[str, Any]]) -> None:
        if not await self._channel.has_route(_ROUTES[Task.TRANSCRIBE]):
            raise UnsuitableModelError(
                f"The server at {self.address} does not transcribe. Found: {_listed(cards)}. "
                f"Needed: POST {self.address}/{_ROUTES[Task.TRANSCRIBE]}, with a Whisper model."
            )
        self._is_vllm = any(card.get("owned_by") == "vllm" for card in cards)
        self.model = self.model or _pick_model(cards)
        card = next((card for card in cards if card["id"] == self.model), None)
        if card is None and self._is_vllm:  # other servers take names that they do not list
            raise UnsuitableModelError(f"vLLM has no model named {self.model!r}. It has {_listed(cards)}.")
        weights = _weights(card or {})
        name = (weights or self.model).lower()
        can_translate = not name.endswith(".en") and "turbo" not in name and "distil" not in name
        await self._counter.prepare()
        self._capabilities = Capabilities(
            max_tokens=self._max_tokens or (_VLLM_MAX_TOKENS if self._is_vllm else Capabilities().max_tokens),
            languages=frozenset({"en"}) if name.endswith(".en") else None,
            translates=can_translate and await self._channel.has_route(_ROUTES[Task.TRANSLATE]),
            detects_language=True,
            takes_prompt=True,
            takes_temperature=True,
            gives_segments=True,
            cancels=self._is_vllm,
            weights=weights,
        )
        self._may_have_changed = False


def _pick_model(cards: Sequence[Mapping[str, Any]]) -> str:
    # vLLM lists one model once for each of its names.
    distinct = list({card.get("root") or card["id"]: card for card in reversed(cards)}.values())
    suitable = [card for card in distinct if "whisper" in card["id"].lower()] or distinct
    if len(suitable) != 1:
        raise UnsuitableModelError(f"The server lists {_listed(suitable)}. Name its Whisper with --model.")
    return str(suitable[0]["id"])


def _weights(card: Mapping[str, Any]) -> str:
    """Any client may ask for this name, so a folder's path stays out of it."""
    root = str(card.get("root") or "").rstrip("/")
    return root.rpartition("/")[2] if root.startswith(("/", ".")) or root.count("/") > 1 else root


def _listed(cards: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join(sorted(card["id"] for card in cards)[:_MAX_MODELS_SHOWN]) or "no models"


def _wav(query: WindowQuery) -> bytes:
    """16 bits, which every server reads."""
    content = io.BytesIO()
    with wave.open(content, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE_HZ, len(query.samples), "NONE", ""))
        writer.writeframes(np.clip(np.rint(query.samples * 32768), -32768, 32767).astype(np.int16).tobytes())
    return content.getvalue()
