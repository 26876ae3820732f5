"""What a live session tells its door, in no protocol's words. An item is one utterance."""

from dataclasses import dataclass

from controller.service.accounts.entry import Entry


@dataclass(frozen=True, slots=True)
class SpeechStarted:
    item_id: str
    at_ms: int  # from the start of the stream


@dataclass(frozen=True, slots=True)
class SpeechStopped:
    item_id: str
    at_ms: int


@dataclass(frozen=True, slots=True)
class Committed:
    """From here on the item is owed exactly one of Completed and Failed."""

    item_id: str
    previous_item_id: str | None


@dataclass(frozen=True, slots=True)
class Text:
    item_id: str
    text: str


@dataclass(frozen=True, slots=True)
class Completed:
    item_id: str
    transcript: str  # its Texts, joined
    audio_s: float
    language: str | None


@dataclass(frozen=True, slots=True)
class Failed:
    item_id: str
    error: Exception
    entry: Entry  # for the door to fill in with what it told the client


Note = SpeechStarted | SpeechStopped | Committed | Text | Completed | Failed
