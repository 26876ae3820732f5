"""The one pipeline of uploads, jobs, live utterances and gRPC rows: admit, read windows, check, and join."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from controller.audio.decode import DecodeOptions
from controller.audio.errors import AudioWarning, BadAudioError, DecoderUnavailableError
from controller.audio.reader import DecodePools, WindowReader
from controller.audio.recording import Recording
from controller.audio.samples import to_samples, to_seconds
from controller.audio.windows import CutRules, Skip, Window
from controller.backends.backend import Capabilities, WindowQuery, WindowReply
from controller.core.request import Attributes, Outcome, Task
from controller.policy.schema import AudioPolicy
from controller.service.checker import Sent, WindowChecker, untranscribed_warning
from controller.service.detection import detecting_among
from controller.service.dispatcher import Dispatcher, Handle
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.handle import MovedError
from controller.service.live_policy import LivePolicy
from controller.service.models import CanServe, Models
from controller.service.options import Options, can_stand_in, fit
from controller.service.plausibility import window_samples
from controller.service.quotas import Quotas
from controller.service.record import RequestRecord, Stage
from controller.service.segments import TimedSegment, separator_for, to_segments

# Windows sent and not yet handed on. This bounds a request's memory, however slowly its client reads.
_MAX_OPEN_WINDOWS = 32
_LEAST_REMAINDER_SAMPLES = to_samples(0.1)  # less, between two cuts, is a piece of the pause that both are in
# For a model that has never been up. Whichever stands in for it must then do all that is asked.
_UNKNOWN = Capabilities(detects_language=True, takes_prompt=True, takes_temperature=True, gives_words=True)


class Reader(Protocol):
    """Where the windows come from: a `WindowReader` for a file, or a `SampleReader` for audio in memory."""

    finished: bool
    waited_s: float
    worked_s: float

    @property
    def duration_s(self) -> float: ...

    @property
    def warnings(self) -> list[AudioWarning]: ...

    async def read(self, max_samples: int) -> list[Window]: ...


class Place(Protocol):
    """Where they go: a `RequestHandle`, or a protocol's wrapping of one."""

    @property
    def dispatcher(self) -> Dispatcher: ...

    def route(self) -> None: ...

    def submit(self, query: WindowQuery, *, again: bool = False) -> asyncio.Future[WindowReply]: ...

    async def room(self) -> None: ...

    def seek(self, position_s: float) -> None: ...

    def revise(self, *, audio_s: float | None = None, language: str | None = None) -> None: ...


@dataclass(frozen=True, slots=True)
class Passage:
    """What one window came to. It no longer holds the audio."""

    start: int  # samples from the start of the recording
    end: int
    channel: int | None
    segments: list[TimedSegment]
    tokens_by_language: dict[str, int]
    fixed_language: str | None  # of its channel, once it was checked
    untranscribed_s: list[tuple[float, float]]


class Checkpoint(NamedTuple):
    """Lets a recording go on where an earlier try stopped."""

    passages: Sequence[Passage]  # finished by then, in the order of their starts
    # Called as each window finishes, in any order, with the seconds of audio that were sent for it.
    save: Callable[[Passage, float], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Transcript:
    segments: list[TimedSegment]
    duration_s: float
    language: str | None
    warnings: Sequence[AudioWarning]


class Transcriber:
    def __init__(self, models: Models, pools: DecodePools, policy: LivePolicy, quotas: Quotas) -> None:
        self._models = models
        self._live = policy
        self._pools = pools
        self._quotas = quotas

    @property
    def policy(self) -> AudioPolicy:
        return self._live.current.audio

    @property
    def rules(self) -> CutRules:
        policy = self.policy
        return CutRules(
            Skip(policy.skip),
            policy.silence_dbfs,
            policy.speech_margin_db,
            policy.lead,
            policy.hangover,
            policy.max_pause,
        )

    @asynccontextmanager
    async def admit(
        self, recording: Recording, options: Options, rules: CutRules | None = None, *, record: RequestRecord
    ) -> AsyncIterator["Transcription"]:
        """Take over an uploaded file, and go on as `transcribe`."""
        try:
            options = self.fitted(options, record)
        except BaseException:
            recording.close()
            raise
        with closing(self.open(recording, options, rules or self.rules)) as reader:
            async with self.transcribe(
                reader, options, record, recording.space.stop_waiting
            ) as transcription:
                yield transcription

    def open(self, recording: Recording, options: Options, rules: CutRules) -> WindowReader:
        """Take over a file. Closing the reader closes it."""
        decoding = DecodeOptions(self.policy.max_duration, options.split_channels, options.allow_damaged)
        try:
            with _decoding_errors():
                return WindowReader(recording, self._pools, rules, decoding)
        except BaseException:
            recording.close()
            raise

    async def measure(self, recording: Recording, options: Options, rules: CutRules) -> float:
        """Take over a file, and return its length. It is read only as far as its first window."""
        with closing(self.open(recording, options, rules)) as reader, _decoding_errors():
            while not await reader.read() and not reader.finished:
                pass
            return reader.duration_s

    def fitted(self, options: Options, record: RequestRecord) -> Options:
        record.attributes = options.attributes  # for the log, if they are refused
        asked = self._models.named(options.attributes.model)
        record.model = asked.public_name
        if asked.fleet.capabilities is None and not any(it.ready for it in self._models.candidates(record)):
            raise asked.unready()
        options = fit(
            options, asked.fleet.capabilities or _UNKNOWN, self._live.current.backend.default_language
        )
        record.attributes = options.attributes
        return options

    @asynccontextmanager
    async def transcribe(
        self,
        reader: Reader,
        options: Options,
        record: RequestRecord,
        on_close: Callable[[RequestError], None] = lambda _: None,
    ) -> AsyncIterator["Transcription"]:
        """The request lasts as long as the block, and fails with RequestError.

        A drain does not refuse it: it is for the protocol to refuse audio that begins after one.
        """
        asked = self._models.named(options.attributes.model).fleet.capabilities or _UNKNOWN

        def can_serve(model: Dispatcher) -> bool:
            return (able := model.fleet.capabilities) is not None and can_stand_in(able, asked, options)

        async with self.queued(
            record, reader.duration_s, options.deadline_s, can_serve, during_drain=True
        ) as handle:
            handle.on_close = on_close
            transcription = Transcription(self, reader, handle, options, record)
            async with aclosing(transcription.passages):
                yield transcription

    @asynccontextmanager
    async def queued(
        self,
        record: RequestRecord,
        audio_s: float,
        deadline_s: float,
        can_serve: CanServe,
        *,
        during_drain: bool,
    ) -> AsyncIterator[Handle]:
        """A place in a queue, within the tenant's quotas."""
        record.audio_s, record.client_deadline_s = audio_s, deadline_s
        with self._quotas.metering(record):
            async with self._models.admit(record, can_serve, during_drain=during_drain) as handle:
                yield handle


def max_open_windows(dispatcher: Dispatcher) -> int:
    """Of one recording. More than keeps every replica busy would only hold memory, here and there."""
    parallel = dispatcher.capabilities.parallel_windows or _MAX_OPEN_WINDOWS
    return min(2 * parallel * len(dispatcher.fleet.endpoints) + 2, _MAX_OPEN_WINDOWS)


class Transcription:
    """One admitted request. `passages` yields its segments in the order of time, as they become final."""

    def __init__(
        self,
        transcriber: Transcriber,
        reader: Reader,
        handle: Place,
        options: Options,
        record: RequestRecord,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._handle = handle
        self.output_tokens = 0
        self.passages = self._in_order()
        self._checked_model = handle.dispatcher  # that the checkers were made for
        self._policy = transcriber.policy
        self._reader = reader
        self._options = options
        self._stages = record.stages
        self._checkers: dict[int | None, WindowChecker] = {}  # by channel
        self._tokens_by_language: Counter[str] = Counter()
        self._resumed = checkpoint.passages if checkpoint else ()
        self._save = checkpoint.save if checkpoint else None

    @property
    def duration_s(self) -> float:
        return self._reader.duration_s

    @property
    def warnings(self) -> list[AudioWarning]:
        """What the audio holds, or once held, that the transcript does not cover. Whole only at the end."""
        return self._reader.warnings + untranscribed_warning(self._checkers.values())

    @property
    def language(self) -> str | None:
        """That of most of the text. None if it was not given and there were no words to detect it from."""
        tokens = self._tokens_by_language
        return self._options.attributes.language or max(tokens, key=tokens.__getitem__, default=None)

    @property
    def fixed_language(self) -> str | None:
        """One that was given, or detected in enough speech to be kept for more audio."""
        return next(filter(None, (checker.language for checker in self._checkers.values())), None)

    async def transcript(self) -> Transcript:
        """The whole of it, in place of `passages`."""
        async with aclosing(self._passages()) as new:
            passages = [*self._resumed, *[passage async for passage in new]]
        passages.sort(key=lambda passage: (passage.start, passage.channel))
        segments = sorted((it for passage in passages for it in passage.segments), key=lambda it: it.start)
        return Transcript(segments, self.duration_s, self.language, self.warnings)

    async def _in_order(self) -> AsyncGenerator[list[TimedSegment], None]:
        """With split channels, a segment is held until no later window can start before it."""
        held: list[TimedSegment] = []
        async with aclosing(self._passages()) as passages:
            async for passage in passages:
                held = sorted(held + passage.segments, key=lambda segment: segment.start)
                until = passage.start if self._options.split_channels else math.inf
                ready = [segment for segment in held if segment.start <= until]
                del held[: len(ready)]
                if ready:
                    yield ready
        if held:
            yield held

    async def _passages(self) -> AsyncGenerator[Passage, None]:
        windows = await self._read()
        if self._reader.finished and len(windows) <= 1 and not self._resumed:  # a clip needs no tasks
            for window in windows:
                self._handle.route()
                heard = self._checker(window.channel).as_first_sent(window).closed_up()
                self._handle.seek(self.duration_s - to_seconds(len(heard)))  # the rest is skipped
                yield await self._passage(self._submit(window))
            return
        beams = self._options.beams if self._reader.finished else self._policy.beams
        self._options = replace(self._options, beams=beams, fixes_language=True)
        self._resume()
        sent: asyncio.Queue[asyncio.Task[Passage] | None] = asyncio.Queue()
        self._handle.route()
        room = asyncio.Semaphore(max_open_windows(self._handle.dispatcher))
        sender = asyncio.create_task(self._send_all(windows, sent, room))
        sender.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while task := await sent.get():
                yield await task
                room.release()
            await sender
        finally:
            _abandon(sender)
            while not sent.empty():
                _abandon(sent.get_nowait())

    def _resume(self) -> None:
        for passage in self._resumed:
            checker = self._checker(passage.channel)
            checker.language = checker.language or passage.fixed_language
            checker.untranscribed_s += passage.untranscribed_s
            self._tokens_by_language.update(passage.tokens_by_language)
        if self._resumed:
            self._handle.revise(language=self.language)

    async def _send_all(
        self,
        windows: list[Window],
        sent: asyncio.Queue[asyncio.Task[Passage] | None],
        room: asyncio.Semaphore,
    ) -> None:
        while windows or not self._reader.finished:
            await self._handle.room()
            if not windows:
                windows = await self._read()
                continue
            await room.acquire()
            window = windows.pop(0)
            self._handle.seek(to_seconds(window.start))
            submitted = self._submit(window)
            task = asyncio.create_task(self._saved_passage(submitted))
            sent.put_nowait(task)
            if submitted.query.language is None and await submitted.speech_onset() is not None:
                await asyncio.wait([task])  # it may decide the language of the rest

    async def _read(self) -> list[Window]:
        attributes, model = self._options.attributes, self._handle.dispatcher
        kappa = model.kappa(Attributes(attributes.task, attributes.language or self.fixed_language))
        fitting = window_samples(model.capabilities.max_tokens, kappa)
        believed_s = self._reader.duration_s
        with _decoding_errors(), self._stages.decoding(self._reader):
            windows = await self._reader.read(min(fitting, to_samples(self._policy.window)))
        if self._reader.duration_s != believed_s:
            self._handle.revise(audio_s=self._reader.duration_s)
        return [part for it in windows for part in _outside(self._resumed, it)] if self._resumed else windows

    def _checker(self, channel: int | None) -> WindowChecker:
        if (model := self._handle.dispatcher) is not self._checked_model:  # and so none has had a reply
            self._checked_model, self._checkers = model, {}
        if channel not in self._checkers:
            options, languages, submit = self._options, self._options.languages, self._handle.submit
            if options.context and model.capabilities.takes_prompt:
                options = replace(options, prompt=f"{options.prompt} {options.context}".strip())
            self._checkers[channel] = WindowChecker(
                detecting_among(languages, submit) if languages else submit,
                model,
                model.hidden_cap,
                options,
                speech_margin_db=self._policy.speech_margin_db,
            )
        return self._checkers[channel]

    def _submit(self, window: Window) -> Sent:
        self._stages.enter(Stage.PREPROCESSING)
        sent = self._checker(window.channel).submit(window)
        self._stages.enter(Stage.POSTPROCESSING)  # whatever the wait for its reply leaves over
        return sent

    async def _saved_passage(self, sent: Sent) -> Passage:
        passage = await self._passage(sent)
        if self._save:
            await self._save(passage, sent.query.audio_s)
        return passage

    async def _passage(self, sent: Sent) -> Passage:
        while await _has_moved(sent):
            await self._handle.room()
            sent = self._submit(sent.window)
        window, checker, known = sent.window, self._checkers[sent.window.channel], self.language
        segments, tokens = [], Counter[str]()
        for checked in await checker.check(sent):
            self.output_tokens += checked.reply.tokens
            if language := checked.query.language or checked.reply.language:
                tokens[language] += checked.reply.tokens
            segments += to_segments(
                checked,
                timed=self._options.is_timed or self._options.logprobs,  # which keeps the words
                separator=separator_for("en" if checked.query.task is Task.TRANSLATE else language),
                speech_margin_db=self._policy.speech_margin_db,
            )
        self._tokens_by_language.update(tokens)
        if self.language != known:
            self._handle.revise(language=self.language)
        lost_s = [it for it in checker.untranscribed_s if window.start <= to_samples(it[0]) < window.end]
        return Passage(window.start, window.end, window.channel, segments, tokens, checker.language, lost_s)


async def _has_moved(sent: Sent) -> bool:
    """Waits for the window's reply, or for its request to go to another model."""
    try:
        await sent.reply
    except MovedError:
        return True
    return False


def _outside(passages: Sequence[Passage], window: Window) -> list[Window]:
    """The window's parts that the passages do not cover. Cuts move when κ or the policy has changed."""
    parts, first = [], 0
    for passage in passages:
        if passage.channel == window.channel and passage.start < window.end and passage.end > window.start:
            parts.append(window.part(first, max(0, passage.start - window.start)))
            first = passage.end - window.start
    if not parts:
        return [window]
    return [part for part in (*parts, window.part(first)) if len(part.samples) >= _LEAST_REMAINDER_SAMPLES]


def _abandon(task: asyncio.Task[Any] | None) -> None:
    if task is not None and not task.cancel() and not task.cancelled():
        task.exception()  # the request has already ended for another reason


@contextmanager
def _decoding_errors() -> Iterator[None]:
    try:
        yield
    except BadAudioError as error:
        raise InvalidRequestError(str(error), param="file", code=error.code, status=error.status) from None
    except DecoderUnavailableError as error:
        raise RequestError(Outcome.UNAVAILABLE, str(error), retry_after_s=1.0) from None
