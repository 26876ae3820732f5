"""A Whisper model on a server that has the OpenAI Audio API: vLLM's own, or any other.

vLLM's `verbose_json` is the only format with times and the language, but it leaves out whatever follows
the last closed segment, and does not say when it was cut off. So from vLLM the words always come from a
stream, which also gives the token count and the finish reason, and the times from a second call.
"""

import hashlib
import io
import logging
import re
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
    EngineCounts,
    UnsuitableModelError,
    WindowQuery,
    WindowReply,
    may_translate,
)
from controller.backends.openai.channel import API_KEY_VARIABLE, KeyRefusedError, OpenAIChannel
from controller.backends.openai.replies import read_reply, retimed
from controller.backends.token_count import TokenCounter
from controller.core.request import Task
from controller.tls import Tls

log = logging.getLogger(__name__)

_ROUTES = {Task.TRANSCRIBE: "audio/transcriptions", Task.TRANSLATE: "audio/translations"}
_NOTHING = WindowReply("", 0)
# As in Whisper's reference, the text and the prompt each get half of the context. vLLM limits neither.
_VLLM_MAX_TOKENS = 224
_MAX_PROMPT_TOKENS = 219
_MAX_PROMPT_CHARACTERS = 2000
_TOKENS_TO_NAME_LANGUAGE = 2
_MAX_MODELS_SHOWN = 10
_FIRST_VLLM_WITH_PROMPTS = (0, 35)
# speaches lists its voices and its speech detector beside its recognisers, each with a `task`.
_SPEACHES_RECOGNISES, _SPEACHES_VAD = "automatic-speech-recognition", "silero_vad_v5"
_HUB_CACHE = re.compile(r"models--([^/]+)/snapshots/(\w+)$")


class OpenAIBackend:
    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        max_tokens: int | None = None,
        tls: Tls | None = None,
        ip: str | None = None,
        key_variable: str = API_KEY_VARIABLE,
    ) -> None:
        """With no `model`, `probe` picks the server's one Whisper model.

        With `ip`, the name in `url` is not looked up. Raises AddressError.
        """
        self._channel = OpenAIChannel(url, tls, ip, key_variable)
        self.address = self._channel.url
        self.model = model or ""
        self._wanted_model = model
        self._max_tokens = max_tokens
        self._counter = TokenCounter()
        self.capabilities = Capabilities()
        self._is_vllm = self._is_speaches = False
        self._offered: set[tuple[str, str]] = set()
        self._extra_requests = 0  # to vLLM's engine, beyond one for each window
        self._may_have_changed = True  # after any failure, another server may be at the same address

    async def probe(self) -> None:
        try:
            cards = await self._channel.models(may_be_deaf=not (self._is_vllm or self._may_have_changed))
            self._may_have_changed |= _offered(cards) != self._offered
            if self._may_have_changed:
                await self._inspect(cards)
            if self._is_vllm:
                await self._channel.check_engine()
        except KeyRefusedError as error:
            raise UnsuitableModelError(str(error)) from None
        except BackendOverloadedError:  # busy is not down, if the server is already known
            if self._may_have_changed:
                raise
        except BackendError as error:
            self._may_have_changed = True
            raise BackendUnavailableError(str(error)) from None

    async def transcribe(self, query: WindowQuery) -> WindowReply:
        able = self.capabilities
        # It may have been queued for another replica, and this one would answer with the wrong words.
        if (
            (query.prompt and not able.takes_prompt)
            or (query.task is Task.TRANSLATE and not able.translates)
            or (query.language and able.languages and query.language not in able.languages)
        ):
            raise BackendError("The backend's model cannot take this request's prompt, task or language.")
        try:
            return await (self._ask_vllm(query) if self._is_vllm else self._ask_other(query))
        except BackendUnavailableError as error:
            self._may_have_changed |= not isinstance(error, BackendOverloadedError)
            raise

    async def counts(self) -> EngineCounts:
        """A window is served once, though it may take two calls, and vLLM one more to detect its language."""
        found = await self._channel.request_counts() if self._is_vllm else EngineCounts()
        return found if found.served is None else replace(found, served=found.served - self._extra_requests)

    async def close(self) -> None:
        await self._channel.close()

    async def _ask_vllm(self, query: WindowQuery) -> WindowReply:
        """The calls go one after the other, as the window holds one slot."""
        cap = self.capabilities.max_tokens
        timed = _NOTHING
        if _needs_verbose(query):
            tokens = cap if query.want_segments or query.want_score else _TOKENS_TO_NAME_LANGUAGE
            timed = await self._ask_verbose(query, {"max_completion_tokens": str(tokens)})
            self._extra_requests += timed is not _NOTHING
        query = replace(query, language=query.language or timed.language)
        fields = {"stream": "true", "stream_include_usage": "true", "max_completion_tokens": str(cap)}
        reply = await self._ask(query, fields)
        segments = retimed(reply.text, timed.segments, query.audio_s) if query.want_segments else ()
        score = timed.avg_logprob if query.want_score else None  # it is of the other decoding
        return replace(reply, language=query.language, segments=segments, avg_logprob=score)

    async def _ask_other(self, query: WindowQuery) -> WindowReply:
        # By default speaches makes one segment of the whole window.
        extra = {"without_timestamps": "false"} if self._is_speaches and query.want_segments else {}
        reply = await self._ask_verbose(query, extra) if _needs_verbose(query) else _NOTHING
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
        body = await self._channel.post(_ROUTES[query.task], _wav(query), fields, query.trace_headers)
        self._extra_requests += "language" not in fields
        return read_reply(body, self._counter.count)

    def _prompt_for_vllm(self, prompt: str) -> str:
        """Its end, as far as that fits, and with nothing that vLLM would read as a special token."""
        text = prompt[-_MAX_PROMPT_CHARACTERS:].replace("<|", "< |")

        def fits(start: int) -> bool:
            return self._counter.count(text[start:]) <= _MAX_PROMPT_TOKENS

        return text if fits(0) else text[bisect_left(range(len(text)), True, key=fits) :]

    async def _inspect(self, cards: Sequence[Mapping[str, Any]]) -> None:
        """The backend changes only at the end, so that no window is sent to a model that is half known."""
        if not await self._channel.has_route(_ROUTES[Task.TRANSCRIBE]):
            raise UnsuitableModelError(
                f"The server at {self.address} does not transcribe. Found: {_listed(cards)}. "
                f"Needed: POST {self.address}/{_ROUTES[Task.TRANSCRIBE]}, with a Whisper model."
            )
        is_vllm = any(card.get("owned_by") == "vllm" for card in cards)
        recognisers = [card for card in cards if card.get("task") == _SPEACHES_RECOGNISES]
        is_speaches = bool(recognisers) or any(card["id"] == _SPEACHES_VAD for card in cards)
        usable = recognisers if is_speaches else cards
        model = self._wanted_model or _pick_model([it for it in usable if it["id"] == self.model] or usable)
        card = next((card for card in usable if card["id"] == model), None)
        if card is None and is_speaches:
            aliased = await self._channel.card(model)
            card = next((card for card in usable if card["id"] == aliased.get("id")), None)
        if card is None and (is_vllm or is_speaches):
            raise UnsuitableModelError(f"The server has no model named {model!r}. It has {_listed(usable)}.")
        # Other servers take names that they do not list, and one with a single model answers to any.
        weights, fingerprint = _weights(card or (cards[0] if len(cards) == 1 else {}))
        name = (weights or model).lower()
        await self._counter.prepare()
        self.capabilities = Capabilities(
            max_tokens=self._max_tokens or (_VLLM_MAX_TOKENS if is_vllm else Capabilities().max_tokens),
            languages=frozenset({"en"}) if name.endswith(".en") else None,
            translates=may_translate(name) and await self._channel.has_route(_ROUTES[Task.TRANSLATE]),
            detects_language=True,
            takes_prompt=not is_vllm or await self._vllm_takes_prompt(),
            takes_temperature=True,
            gives_segments=True,
            times_are_free=False,
            cancels=is_vllm,
            weights=weights if is_vllm or weights != model else "",
            fingerprint=fingerprint,
        )
        self.model, self._is_vllm, self._is_speaches = model, is_vllm, is_speaches
        self._offered, self._may_have_changed = _offered(cards), False

    async def _vllm_takes_prompt(self) -> bool:
        """Earlier ones open it with `<|prev|>`, which is no token of Whisper's, and garble the transcript."""
        version = await self._channel.version()
        release = re.match(r"(\d+)\.(\d+)", version)
        if release and (int(release[1]), int(release[2])) >= _FIRST_VLLM_WITH_PROMPTS:
            return True
        log.warning(
            "vLLM at %s is sent no prompts, which it garbles before 0.35. Its /version gives %s.",
            self.address,
            repr(version[:40]) if version else "no answer",
        )
        return False


def _pick_model(cards: Sequence[Mapping[str, Any]]) -> str:
    # vLLM lists one model once for each of its names.
    distinct = list({_source(card): card for card in reversed(cards)}.values())
    suitable = [card for card in distinct if "whisper" in card["id"].lower()] or distinct
    if len(suitable) != 1:
        raise UnsuitableModelError(f"The server lists {_listed(suitable)}. Name its Whisper with --model.")
    return str(suitable[0]["id"])


def _source(card: Mapping[str, Any]) -> str:
    """The Hugging Face name or the folder that the model was loaded from, or else its own name."""
    return str(card.get("root") or card.get("id", "")).rstrip("/")


def _offered(cards: Sequence[Mapping[str, Any]]) -> set[tuple[str, str]]:
    return {(card["id"], _source(card)) for card in cards}


def _weights(card: Mapping[str, Any]) -> tuple[str, str]:
    """Their name and fingerprint. Any client may ask for the name, so a folder's path stays out of it."""
    source = _source(card)
    if cached := _HUB_CACHE.search(source):
        return cached[1].replace("--", "/"), cached[2]
    if source.startswith(("/", ".")) or source.count("/") > 1:
        # The path is all that tells /legal/final from /medical/final.
        return source.rpartition("/")[2], hashlib.sha256(source.encode(errors="replace")).hexdigest()
    return source, ""


def _listed(cards: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join(sorted(card["id"] for card in cards)[:_MAX_MODELS_SHOWN]) or "no models"


def _needs_verbose(query: WindowQuery) -> bool:
    return query.want_segments or query.want_score or (query.language is None and query.want_language)


def _wav(query: WindowQuery) -> bytes:
    """16 bits, which every server reads."""
    content = io.BytesIO()
    with wave.open(content, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE_HZ, len(query.samples), "NONE", ""))
        writer.writeframes(np.clip(np.rint(query.samples * 32768), -32768, 32767).astype(np.int16).tobytes())
    return content.getvalue()
