import asyncio

import numpy as np
from microphone import RATE_HZ, documented_stt, frames, heard
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import InputAudioRawFrame, TranscriptionFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.workers.runner import WorkerRunner
from soxr import ResampleStream

PIPELINE_RATE_HZ = 16_000


class Printer(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, TranscriptionFrame):
            heard(frame.text)
        await self.push_frame(frame, direction)


async def main():
    pipeline = Pipeline([VADProcessor(vad_analyzer=SileroVADAnalyzer()), documented_stt(), Printer()])
    # Whatever its services, Pipecat would hang up by itself after five minutes in which nobody speaks.
    worker, runner = PipelineWorker(pipeline, idle_timeout_secs=None), WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    resampler = ResampleStream(RATE_HZ, PIPELINE_RATE_HZ, 1, "int16")
    async for pcm in frames():
        if audio := resampler.resample_chunk(np.frombuffer(pcm, np.int16)).tobytes():
            await worker.queue_frame(InputAudioRawFrame(audio, PIPELINE_RATE_HZ, 1))
    await running


asyncio.run(main())
