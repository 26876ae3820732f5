"""Asks the bridge at a URI for a WAV file's text, in the events that Home Assistant sends."""

import asyncio
import sys
import wave

from wyoming.asr import Transcribe, Transcript
from wyoming.audio import wav_to_chunks
from wyoming.client import AsyncClient


async def main(uri, file):
    async with AsyncClient.from_uri(uri) as client:
        await client.write_event(Transcribe(language="en").event())
        with wave.open(file) as wav:
            for message in wav_to_chunks(wav, 1024, start_event=True, stop_event=True):
                await client.write_event(message.event())
        while not Transcript.is_type((event := await client.read_event()).type):
            pass
        print(Transcript.from_event(event).text)


asyncio.run(main(*sys.argv[1:]))
