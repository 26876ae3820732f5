import asyncio
from contextlib import suppress

import numpy as np
from agents.voice import StreamedAudioInput, VoicePipeline, VoiceWorkflowBase
from microphone import documented_stt, frames, heard
from websockets import InvalidStatus


class Printer(VoiceWorkflowBase):
    async def run(self, transcription):
        heard(transcription)
        return
        yield


async def converse(audio):
    """The SDK never reconnects. Only a refused handshake is passed over, so any error event is fatal."""
    pipeline = VoicePipeline(workflow=Printer(), stt_model=documented_stt())
    while True:
        with suppress(OSError, InvalidStatus):
            async for _ in (await pipeline.run(audio)).stream():
                pass
        await asyncio.sleep(1)


async def main():
    audio = StreamedAudioInput()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(converse(audio))
        async for pcm in frames():
            await audio.add_audio(np.frombuffer(pcm, np.int16))


asyncio.run(main())
