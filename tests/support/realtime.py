"""The official SDK on /v1/realtime. Every event that comes is checked against the SDK's own types."""

import base64
import json
from contextlib import asynccontextmanager

import numpy as np
import pytest
from openai.types.realtime import RealtimeServerEvent
from openai.types.realtime.realtime_transcription_session_create_response import (
    RealtimeTranscriptionSessionCreateResponse,
)
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed

from controller.audio.samples import from_floats
from tests.support import sounds

RATE_HZ = 24_000
_EVENT = TypeAdapter(RealtimeServerEvent)


def words(count, first=0):
    return sounds.say(count, first, RATE_HZ)


def pause(seconds):
    return sounds.silence(seconds, RATE_HZ)


def pcm(*parts):
    return from_floats(np.concatenate(parts)).tobytes()


def phrases(count, words_each=3):
    """Each has a second of silence before it, and the last has one after it too."""
    spoken = (part for n in range(count) for part in (pause(1), words(words_each, words_each * n)))
    return pcm(*spoken, pause(1))


def validated(message):
    """No field may be missing, unknown or of another type."""
    event = json.loads(message)
    if session := event.get("session"):
        # The SDK types these events with the request's model, which lacks only the session's identity.
        shown = json.loads(json.dumps(session))
        (shown["audio"]["input"]["turn_detection"] or {}).pop("max_segment_ms", None)
        RealtimeTranscriptionSessionCreateResponse.model_validate(shown, strict=True, extra="forbid")
        del shown["id"], shown["object"]
        message = json.dumps(event | {"session": shown})
    _EVENT.validate_json(message, strict=True, extra="forbid")
    return event


def kind(event):
    return event["type"].rpartition(".")[2]


class Caller:
    def __init__(self, connection):
        self.sdk = connection
        self.events = []

    def seen(self, name):
        return [event for event in self.events if kind(event) == name]

    async def next(self):
        self.events.append(validated(await self.sdk.recv_bytes()))
        return self.events[-1]

    async def until(self, name, count=1):
        """Return all the events of that kind so far, once there are `count`."""
        while len(self.seen(name)) < count:
            await self.next()
        return self.seen(name)

    async def until_closed(self):
        """Return the close code, and the reason. An error comes last only if the client was at fault."""
        with pytest.raises(ConnectionClosed) as closed:
            while True:
                await self.next()
        told = self.events[-1]["error"]["code"] if kind(self.events[-1]) == "error" else None
        assert told == (closed.value.rcvd.reason if closed.value.rcvd.code == 1008 else None)
        return closed.value.rcvd.code, closed.value.rcvd.reason

    async def transcripts(self, count):
        return [event["transcript"] for event in await self.until("completed", count)]

    async def update(self, **audio_input):
        """Return the answer. It comes after those to everything sent before."""
        session = {"type": "transcription", "audio": {"input": audio_input}}
        await self.sdk.session.update(session=session, event_id="update")
        while kind(event := await self.next()) != "updated":
            if kind(event) == "error" and event["error"]["event_id"] == "update":
                break
        return event

    async def send(self, audio, chunk_bytes=24_000):
        for first in range(0, len(audio), chunk_bytes):
            chunk = base64.b64encode(audio[first : first + chunk_bytes]).decode()
            await self.sdk.input_audio_buffer.append(audio=chunk)

    async def commit(self):
        await self.sdk.input_audio_buffer.commit()


@asynccontextmanager
async def calling(sdk, **audio_input):
    async with sdk.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        caller = Caller(connection)
        assert kind(await caller.next()) == "created"
        if audio_input:
            assert kind(await caller.update(**audio_input)) == "updated", caller.events[-1]
        yield caller
