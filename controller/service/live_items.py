"""A live session's committed utterances. They run at once, and their text is told in the order spoken."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from controller.audio.listener import Utterance
from controller.core.outcome import Outcome
from controller.service.entry import Entry
from controller.service.live_notes import Completed, Failed, Note, Text
from controller.service.options import Options
from controller.service.services import Services
from controller.service.stages import Stage
from controller.service.utterance import transcribe_utterance

# Whisper often mistakes the language of a few words, so less than this takes that of the speech before it.
_LEAST_DETECTED_AUDIO_S = 4.0


@dataclass(slots=True)
class _Item:
    entry: Entry
    audio_s: float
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

    def add(self, utterance: Utterance, options: Options, entry: Entry) -> None:
        if options.traits.language is None and utterance.audio_s < _LEAST_DETECTED_AUDIO_S:
            options = replace(options, traits=replace(options.traits, language=self._detected_language))
        item = _Item(entry, utterance.audio_s)
        self._items.append(item)
        self.waiting_audio_s += item.audio_s
        self.settled.clear()
        task = asyncio.create_task(self._transcribe(item, utterance, options))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel(self) -> None:
        """The client has gone."""
        for task in self._tasks:
            task.cancel()
        while self._items:
            self._services.ledger.record(self._items.popleft().entry)

    async def _transcribe(self, item: _Item, utterance: Utterance, options: Options) -> None:
        entry, texts = item.entry, []

        def on_text(text: str) -> None:
            texts.append(text)
            self._tell_in_turn(item, Text(entry.id, text))

        ending: Completed | Failed
        try:
            language = await transcribe_utterance(
                self._services.transcriber, utterance, options, entry, on_text
            )
        except Exception as error:
            ending = Failed(entry.id, error, entry)
        else:
            if options.traits.language is None and language and item.audio_s >= _LEAST_DETECTED_AUDIO_S:
                self._detected_language = language
            ending = Completed(entry.id, "".join(texts), item.audio_s, language)
        entry.stages.enter(Stage.SENDING)  # which includes the wait for earlier items
        self._tell_in_turn(item, ending)

    def _tell_in_turn(self, item: _Item, note: Text | Completed | Failed) -> None:
        item.untold.append(note)
        while self._items and (first := self._items[0]).untold:
            note = first.untold.pop(0)
            self._tell(note)
            if isinstance(note, Completed):
                first.entry.outcome = Outcome.COMPLETED
            if not isinstance(note, Text):
                self.waiting_audio_s -= self._items.popleft().audio_s
                self._services.ledger.record(first.entry)
        if not self._items:
            self.waiting_audio_s = 0.0  # without the sum's rounding
            self.settled.set()
