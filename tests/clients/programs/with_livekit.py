import asyncio

from livekit import rtc
from livekit.agents import Agent, AgentSession, utils
from livekit.agents.voice.io import AudioInput
from microphone import RATE_HZ, documented_stt, frames, heard


class Microphone(AudioInput):
    def __init__(self):
        super().__init__(label="stdin")
        self._frames = frames()

    async def __anext__(self):
        pcm = await anext(self._frames)
        return rtc.AudioFrame(pcm, RATE_HZ, 1, len(pcm) // 2)


async def main(stt):
    async with utils.http_context.open():
        session = AgentSession(stt=stt)
        session.input.audio = Microphone()
        session.on("user_input_transcribed", lambda event: event.is_final and heard(event.transcript))
        await session.start(Agent(instructions=""))
        await asyncio.Future()


asyncio.run(main(documented_stt()))
