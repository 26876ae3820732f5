"""What the stand-ins for vLLM and TensorRT-LLM run on, inside Triton.

Real Whisper on CTranslate2 gives the tokens, so a wrong prefix gives wrong words. They come at the pace of
a continuous-batching engine, and a request goes on until it is aborted. Audio whose first sample is
exactly 0.25 fails its request, and 0.5 kills the engine.
"""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import ctranslate2
import numpy as np
from stand_in_mel import log_mel

from triton_models.shared.vocabulary import read_token_ids

_ENCODER_S = 0.07  # one window at a time, so that a backlog which nobody aborts holds up what comes after it
_STEP_S = 0.005

Path(__file__).read_text()  # torch reads files in the default encoding as it is imported: κ


@dataclass(frozen=True)
class Logprob:
    logprob: float


@dataclass(frozen=True)
class Decoded:
    token_ids: list  # with the end token, if it was reached
    rankings: list  # for each token, a dict of token ids to their Logprob
    finish_reason: str
    no_speech_prob: float = 0.0


class Core:
    def __init__(self, model):
        folder = Path(model)
        self.ids = read_token_ids(folder / "tokenizer.json")
        self.alive = True
        self._mel_bins = json.loads((folder / "preprocessor_config.json").read_bytes())["feature_size"]
        self._whisper = ctranslate2.models.Whisper(str(folder / "ct2"), compute_type="int8", intra_threads=2)
        self._encoder = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1)
        self._encoded, self._decoded = {}, {}

    def start(self, audio, prefix, settings, process):
        """`process(written, logits)` applies the logits processors."""
        samples, rate_hz = audio
        if rate_hz != 16_000 or not 0 < len(samples) <= 480_000 or len(prefix) + settings.max_tokens > 448:
            raise ValueError("the request does not fit Whisper")
        return asyncio.create_task(self._run(samples, tuple(prefix), settings, process))

    async def _run(self, samples, prefix, settings, process):
        self.alive &= bool(samples[0] != 0.5)
        if samples[0] == 0.25 or not self.alive:
            raise RuntimeError("CUDA error")
        async with self._encoder:
            pace = asyncio.sleep(_ENCODER_S)
            work = asyncio.get_running_loop().run_in_executor(
                self._thread, self._decode_once, samples, prefix, settings.temperature, process
            )
            whole, _ = await asyncio.gather(work, pace)
        count = min(len(whole.token_ids), settings.max_tokens)
        await asyncio.sleep(count * _STEP_S)
        reason = "length" if count < len(whole.token_ids) else "stop"
        return Decoded(whole.token_ids[:count], whole.rankings[:count], reason, whole.no_speech_prob)

    def _decode_once(self, samples, prefix, temperature, process):
        audio = samples.tobytes().rstrip(b"\0")
        if audio not in self._encoded:
            features = log_mel(samples, self._mel_bins)[np.newaxis]
            self._encoded[audio] = self._whisper.encode(ctranslate2.StorageView.from_array(features))
        opening = self._open(self._encoded[audio], process) if len(prefix) == 1 else {}
        prefix += tuple(opening)
        if (audio, prefix, temperature) not in self._decoded:
            self._decoded[audio, prefix, temperature] = self._decode(
                self._encoded[audio], prefix, temperature
            )
        text = self._decoded[audio, prefix, temperature]
        return replace(
            text, token_ids=[*opening, *text.token_ids], rankings=[*opening.values(), *text.rankings]
        )

    def _open(self, encoded, process):
        """Three tokens after <|startoftranscript|>, with their rankings. Left alone, each is the end."""
        chances = {self.ids[name]: chance for name, chance in self._whisper.detect_language(encoded)[0]}
        opening = {}
        for _ in range(3):
            logits = np.full(max(self.ids.values()) + 1502, -80.0)
            logits[list(chances)] = np.log(np.maximum(list(chances.values()), 1e-30))
            logits[self.ids["<|endoftext|>"]] = 1.0
            raw = logits.copy()
            process(list(opening), logits)
            opening[int(logits.argmax())] = {int(logits.argmax()): Logprob(float(raw[logits.argmax()]))}
        return opening

    def _decode(self, encoded, prefix, temperature):
        end, no_timestamps = self.ids["<|endoftext|>"], self.ids["<|notimestamps|>"]
        timed = prefix[-1] == no_timestamps + 1  # CTranslate2 writes the first timestamp itself
        (result,) = self._whisper.generate(
            encoded,
            [list(prefix[:-1] if timed else prefix)],
            beam_size=1,
            max_length=len(prefix) + 120,
            max_initial_timestamp_index=0,
            return_scores=True,
            return_no_speech_prob=True,
            **({"sampling_topk": 0, "sampling_temperature": temperature} if temperature else {}),
        )
        token_ids = [*result.sequences_ids[0][timed:], end]
        rankings = [{token_id: Logprob(result.scores[0])} for token_id in token_ids]
        return Decoded(token_ids, rankings, "stop", result.no_speech_prob)
