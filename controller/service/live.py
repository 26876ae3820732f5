"""One live stream: its audio is listened to as it comes, and each utterance becomes a request.

Listening never waits for transcription. Boundaries are told at once, whatever the backend is doing, in notes
that use no protocol's words. An item is one utterance. Items run at once, and their text is told in order.

An utterance is short, and Whisper does better when it is prompted with the text before. That text is worth
waiting for only while the client is ahead of real time, so a live speaker is never held up for it.
"""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from controller.audio import silero, speech
from controller.audio.reader import SampleReader
from controller.audio.samples import Encoding, Pcm, PcmDecoder, Samples, for_whisper
from controller.audio.turns import Listener, Onset, TurnRules, Utterance
from controller.core.request import Outcome
from controller.service.checker import LEAST_DETECTED_AUDIO_S
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.options import Options
from controller.service.plausibility import loops
from controller.service.record import Frontend, RequestRecord, Stage, StageClock
from controller.service.segments import TimedSegment, separator_for
from controller.service.services import Services

ROUTE = "GET /v1/realtime"
_LEAST_COMMIT_MS = 100  # as at OpenAI
_SILENCE_BLOCK_S, _SILENCE_MARGIN_S = 10, 1
_STEP_SAMPLES = 48_000  # a few milliseconds of listening, after which other connections get their turn
_CONTEXT_CHARACTERS = 200


class SpeechStarted(NamedTuple):
    item_id: str
    at_ms: int  # from the start of the stream


class SpeechStopped(NamedTuple):
    item_id: str
    at_ms: int


class Committed(NamedTuple):
    """From here on the item is owed exactly one of Completed and Failed."""

    item_id: str
    previous_item_id: str | None


class Text(NamedTuple):
    item_id: str
    text: str


class Completed(NamedTuple):
    item_id: str
    transcript: str  # its Texts, joined
    audio_s: float
    language: str | None
    scored: list[TimedSegment] | None  # its segments, if their log-probabilities were asked for
    model: str | None  # that served it, if the policy lists models


class Failed(NamedTuple):
    item_id: str
    error: Exception
    record: RequestRecord  # for the API to fill in with what it told the client


Note = SpeechStarted | SpeechStopped | Committed | Text | Completed | Failed


@dataclass(slots=True)
class _Item:
    record: RequestRecord
    audio_s: float
    heard_audio_s: float  # how far the stream had come when it was committed
    due_s: float  # when that would have been, had the stream come in real time since the item before
    next_may_go: asyncio.Event = field(default_factory=asyncio.Event)
    untold: list[Text | Completed | Failed] = field(default_factory=list)


class LiveItems:
    def __init__(self, services: Services, tell: Callable[[Note], None]) -> None:
        self.settled = asyncio.Event()  # set while no text is owed
        self.settled.set()
        self.waiting_audio_s = 0.0
        self._services = services
        self._tell = tell
        self._items: deque[_Item] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._detected_language: str | None = None
        self._context = ""
        self._context_language: str | None = None

    def add(self, utterance: Utterance, options: Options, record: RequestRecord) -> None:
        before = self._items[-1] if self._items else None
        heard_audio_s = max(utterance.end, utterance.last_speech) / utterance.rate_hz
        due_s = before.due_s + heard_audio_s - before.heard_audio_s if before else 0.0
        item = _Item(record, utterance.audio_s, heard_audio_s, max(due_s, time.monotonic()))
        self._items.append(item)
        self.waiting_audio_s += item.audio_s
        self.settled.clear()
        task = asyncio.create_task(self._transcribe(item, before, utterance, options))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def queue_all(self) -> None:
        """Queue all that wait for their context, since one after another they could outlast a drain."""
        for item in self._items:
            item.next_may_go.set()

    def cancel(self) -> None:
        """The client has gone."""
        for task in self._tasks:
            task.cancel()
        while self._items:
            self._services.models.end(self._items.popleft().record)

    async def _transcribe(
        self, item: _Item, before: _Item | None, utterance: Utterance, options: Options
    ) -> None:
        record, transcriber, transcript = item.record, self._services.transcriber, ""
        ending: Completed | Failed
        heard: list[TimedSegment] = []
        try:
            options = transcriber.fitted(await self._informed(options, item, before), record)
            reader = SampleReader(utterance.samples, utterance.audio_s, transcriber.rules)
            async with transcriber.transcribe(reader, options, record) as transcription:
                async for segments in transcription.passages:
                    text = "".join(segment.text for segment in segments)
                    text = text if transcript else text.lstrip()
                    transcript += text
                    heard += segments
                    self._tell_in_turn(item, Text(record.id, text))
        except Exception as error:
            ending = Failed(record.id, error, record)
        else:
            if options.fixes_language:
                self._detected_language = transcription.fixed_language or self._detected_language
            scored = heard if options.logprobs else None
            model = record.model if record.attributes.model else None
            ending = Completed(record.id, transcript, item.audio_s, transcription.language, scored, model)
        record.stages.enter(Stage.SENDING)  # which includes the wait for earlier items
        self._tell_in_turn(item, ending)

    async def _informed(self, options: Options, item: _Item, before: _Item | None) -> Options:
        """`options`, with what the speech so far has shown."""
        services = self._services
        able = services.models.named(options.attributes.model).fleet.capabilities
        if services.policy.current.realtime.context and (able is None or able.takes_prompt):
            if before:
                item.record.stages.enter(Stage.QUEUEING)
                with suppress(TimeoutError):  # Python 3.11's `wait_for` can swallow a cancellation
                    async with asyncio.timeout(item.due_s - time.monotonic()):
                        await before.next_may_go.wait()
            if options.attributes.language in (None, self._context_language):
                options = replace(options, context=self._context)
        options = replace(options, beams=services.policy.current.realtime.beams)
        if options.attributes.language is not None:
            return options
        if item.audio_s >= LEAST_DETECTED_AUDIO_S:
            return replace(options, fixes_language=True)
        if options.languages and self._detected_language not in options.languages:  # the list has changed
            return options
        return replace(options, attributes=replace(options.attributes, language=self._detected_language))

    def _remember(self, done: Completed) -> None:
        if not done.transcript:
            return
        earlier = self._context if done.language == self._context_language else ""
        separator = separator_for(done.language)
        text = f"{earlier}{separator}{done.transcript}".strip()
        if len(text) > _CONTEXT_CHARACTERS:  # drop the part of a word that the cut leaves
            text = text[-_CONTEXT_CHARACTERS:]
            text = text.partition(separator)[2] if separator else text
        # A prompt that repeats itself makes the model go on repeating.
        self._context, self._context_language = "" if loops(text) else text, done.language

    def _tell_in_turn(self, item: _Item, note: Text | Completed | Failed) -> None:
        item.untold.append(note)
        while self._items and (first := self._items[0]).untold:
            note = first.untold.pop(0)
            self._tell(note)
            if isinstance(note, Completed):
                first.record.outcome = Outcome.COMPLETED
                self._remember(note)
            if not isinstance(note, Text):
                self.waiting_audio_s -= self._items.popleft().audio_s
                self._services.models.end(first.record)
                first.next_may_go.set()
        if not self._items:
            self.waiting_audio_s = 0.0  # without the sum's rounding
            self.settled.set()


class LiveSession:
    """Call one method at a time. Each raises RequestError for what it refuses, and the session lives on."""

    def __init__(
        self,
        services: Services,
        encoding: Encoding,
        options: Options,
        rules: TurnRules | None,
        tell: Callable[[Note], None],
    ) -> None:
        self.options = options  # for the utterances still to be committed
        self.items = LiveItems(services, tell)
        self.trace_headers: tuple[tuple[str, str], ...] = ()  # for their records
        self.may_overflow = True
        self._policy = services.policy
        self._tell = tell
        self._encoding = encoding
        self._decoder = PcmDecoder(self._encoding)
        self._listener = Listener(self._encoding.rate_hz, rules)
        self._item_id: str | None = None  # from the start of its speech until it is committed
        self._previous_item_id: str | None = None
        self._speech_began_s: float | None = None  # these three are on the monotonic clock
        self._speech_heard_s = self._appended_s = time.monotonic()
        self._kept_samples = 0  # at the start of the uncommitted audio, found to be worth keeping
        self._ahead_s = 0.0  # audio sent beyond what `max_speed` allows

    @property
    def position_ms(self) -> int:
        return self._to_ms(self._listener.position)

    async def configure(self, encoding: Encoding, rules: TurnRules | None, options: Options) -> None:
        if encoding is not self._encoding:
            if self._listener.unclaimed_samples:
                message = "The format cannot change inside an utterance. Commit or clear the buffer first."
                raise InvalidRequestError(message, param="session.audio.input.format")
            position = self._listener.position * encoding.rate_hz // self._encoding.rate_hz
            self._listener = Listener(encoding.rate_hz, rules, position=position)
            self._encoding, self._decoder = encoding, PcmDecoder(encoding)
        self.options = options
        await self._listen(self._listener.follow(rules), time.monotonic())

    async def append(self, chunk: bytes) -> None:
        now = time.monotonic()
        pcm = self._decoder.decode(chunk)  # even if it is refused, so that later samples stay aligned
        self._make_room(len(pcm) / self._encoding.rate_hz, now)
        await self._listen(pcm, now)
        if self._speech_began_s is None and self._listener.unclaimed_samples:
            self._speech_began_s = now
        await self._drop_old_silence()

    def commit(self) -> None:
        held_ms = self._to_ms(self._listener.held_samples)
        if held_ms < _LEAST_COMMIT_MS and not self._listener.in_turn:
            raise InvalidRequestError(
                f"The buffer holds {held_ms} ms of audio, and a commit needs {_LEAST_COMMIT_MS} ms.",
                code="input_audio_buffer_commit_empty",
            )
        self._commit(self._listener.take(), time.monotonic())

    def clear(self) -> None:
        self._listener.take()
        self._decoder = PcmDecoder(self._encoding)
        self._item_id = self._speech_began_s = None
        self._kept_samples = 0

    def flush(self) -> None:
        """No more audio will be heard, so commit whatever may be speech."""
        self.items.queue_all()
        if self._listener.in_turn:
            self._stop(self._listener.take(), time.monotonic())
        elif self._listener.unclaimed_samples and not self._holds_a_quiet_room():
            self._commit(self._listener.take(), time.monotonic())

    def _holds_a_quiet_room(self) -> bool:
        """Or every idle session would cost a drain a window."""
        count, rate_hz = self._listener.unclaimed_samples, self._encoding.rate_hz
        if self._kept_samples or count < _SILENCE_BLOCK_S * rate_hz:
            return False
        samples = for_whisper(self._listener.held(0, count), rate_hz)
        return not speech.speaking(samples, self._policy.current.audio.speech_margin_db).any()

    async def _drop_old_silence(self) -> None:
        """A client that commits for itself may stream a quiet room for hours before it does."""
        listener, rate_hz = self._listener, self._encoding.rate_hz
        block, margin = _SILENCE_BLOCK_S * rate_hz, _SILENCE_MARGIN_S * rate_hz
        while not listener.in_turn and listener.unclaimed_samples >= self._kept_samples + 2 * block:
            # The margins are judged but kept, so no word is clipped and a pause remains.
            heard = listener.held(self._kept_samples, margin + block + margin)
            if await self._may_be_speech(for_whisper(heard, rate_hz)):
                self._kept_samples += block
            else:
                listener.excise(self._kept_samples + margin, block)

    async def _may_be_speech(self, samples: Samples) -> bool:
        """Steady noise never is. Silero can miss speech under music, so it is asked only if room is short."""
        policy = self._policy.current
        if not speech.speaking(samples, policy.audio.speech_margin_db).any():
            return False
        has_room = self._kept_samples / self._encoding.rate_hz < policy.realtime.max_buffered / 4
        return has_room or await silero.has_speech(samples)

    def _make_room(self, audio_s: float, now: float) -> None:
        policy = self._policy.current.realtime
        self._ahead_s = max(0.0, self._ahead_s - policy.max_speed * (now - self._appended_s))
        self._appended_s = now
        uncommitted_s = self._listener.unclaimed_samples / self._encoding.rate_hz
        if uncommitted_s + self.items.waiting_audio_s + audio_s > policy.max_buffered:
            cause = (
                f"{uncommitted_s:.1f} s are not committed and {self.items.waiting_audio_s:.1f} s await their "
                f"text, of at most {policy.max_buffered:g} s (realtime.max_buffered). Commit, or slow down."
            )
            raise self._refusal(audio_s, cause, "input_audio_buffer_full")
        if self._ahead_s + audio_s > policy.max_buffered:
            cause = (
                f"audio comes too fast, at over {policy.max_speed:g} times real time (realtime.max_speed)."
            )
            raise self._refusal(audio_s, cause, "input_audio_too_fast")
        self._ahead_s += audio_s

    def _refusal(self, audio_s: float, cause: str, code: str) -> RequestError:
        message = f"{audio_s:.3f} s of audio at {self.position_ms} ms were refused: {cause}"
        return RequestError(Outcome.REJECTED, message, code=code)

    async def _listen(self, pcm: Pcm, now: float) -> None:
        for first in range(0, len(pcm), _STEP_SAMPLES):
            if first:
                await asyncio.sleep(0)
            heard = self._listener.position
            self._follow(self._listener.feed(pcm[first : first + _STEP_SAMPLES]), heard, now)

    def _follow(self, boundaries: list[Onset | Utterance], heard: int, now: float) -> None:
        """What lies past the position `heard` arrived `now`. The rest arrived earlier."""
        for boundary in boundaries:
            if isinstance(boundary, Utterance):
                is_fresh = boundary.last_speech > heard or self._speech_began_s == now
                self._stop(boundary, now if is_fresh else self._speech_heard_s)
            elif self._item_id is None:  # else its start was told before detection was turned off and on
                self._item_id, self._speech_began_s = _new_item_id(), now
                self._tell(SpeechStarted(self._item_id, self._to_ms(boundary.start)))
        if self._listener.last_speech > heard or boundaries:
            self._speech_heard_s = now

    def _stop(self, utterance: Utterance, speech_ended_s: float) -> None:
        assert self._item_id is not None
        self._tell(SpeechStopped(self._item_id, self._to_ms(utterance.end)))
        self._commit(utterance, speech_ended_s)

    def _commit(self, utterance: Utterance, speech_ended_s: float) -> None:
        item_id = self._item_id or _new_item_id()
        stages = StageClock(self._speech_began_s or speech_ended_s)
        stages.enter(Stage.ENDPOINTING, speech_ended_s)
        stages.enter(Stage.PREPROCESSING)
        self._tell(Committed(item_id, self._previous_item_id))
        record = RequestRecord(
            audio_s=utterance.audio_s,
            attributes=self.options.attributes,
            frontend=Frontend.WEBSOCKET,
            route=ROUTE,
            id=item_id,
            stages=stages,
            trace_headers=self.trace_headers,
            may_overflow=self.may_overflow,
        )
        self.items.add(utterance, self.options, record)
        self._previous_item_id, self._item_id, self._speech_began_s = item_id, None, None
        self._kept_samples = 0

    def _to_ms(self, samples: int) -> int:
        return 1000 * samples // self._encoding.rate_hz


def _new_item_id() -> str:
    return f"item_{secrets.token_hex(10)}"
