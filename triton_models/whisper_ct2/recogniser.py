"""Runs a batch of windows through CTranslate2's Whisper. Every call blocks, and is safe from any thread.

Decoding never uses timestamp tokens: they make the small models loop, and would change
the words with the response format. Times come from a pass that aligns the finished text.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from triton_models.shared.engine import (
    CONTEXT_TOKENS,
    MAX_TOKENS,
    SAMPLE_RATE_HZ,
    Capabilities,
    Span,
    Transcript,
    Window,
)
from triton_models.shared.pretrained import can_translate
from triton_models.shared.segments import group_into_segments
from triton_models.shared.short_windows import POSITIONS, is_doubted, live_positions
from triton_models.shared.vocabulary import Vocabulary
from triton_models.whisper_ct2.mel import HOP_SAMPLES, log_mel
from triton_models.whisper_ct2.short_encoder import ShortEncoder
from triton_models.whisper_ct2.words import score_words, time_words

_LEAST_ALIGNED_FRAMES = 20  # the aligner's median filter needs some width


class Recogniser:
    def __init__(
        self,
        folder: Path,
        *,
        weights: str,
        device: str,
        compute_type: str,
        instances: int,
        threads: int,
        short_encoder: Path | None = None,
    ) -> None:
        """Load a folder that `convert` wrote and, for short windows, one that `encoder_graph` wrote."""
        self._whisper = ctranslate2.models.Whisper(
            str(folder), device, compute_type=compute_type, inter_threads=instances, intra_threads=threads
        )
        multilingual = self._whisper.is_multilingual
        self._vocabulary = Vocabulary(folder / "tokenizer.json", multilingual=multilingual)
        source = json.loads((folder / "source_config.json").read_bytes())
        self._short_encoder = short_encoder and ShortEncoder(
            short_encoder,
            bins=self._whisper.n_mels,
            width=source["d_model"],
            threads=instances * threads,  # so a lone window has every core
        )
        self.capabilities = Capabilities(
            weights=weights,
            max_tokens=MAX_TOKENS,
            languages=self._vocabulary.languages,
            translates=can_translate(source),
            searches_beams=True,
            short_windows=short_encoder is not None,
            fingerprint=source["fingerprint"],
        )

    @property
    def runtime(self) -> str:
        """With the compute type in use, which for `auto` or `int8` depends on the device."""
        libraries = f"CTranslate2 {ctranslate2.__version__}"
        libraries += f" and {self._short_encoder.runtime}" if self._short_encoder else ""
        return f"{libraries}, {self._whisper.compute_type} on {self._whisper.device}"

    def warm_up(self) -> None:
        """Pay for lazy initialisation, and meet any missing library, before the first client does."""
        second = np.zeros(SAMPLE_RATE_HZ, dtype=np.float32)
        window = Window(second, max_tokens=2, want_words=True)
        self.decode(
            [replace(window, full_pass=True)], self.encode([window])
        )  # so that no doubt ends it early

    def encode(self, windows: Sequence[Window]) -> Any:
        """With short windows, even a full pass is ONNX Runtime's, which is the faster on a CPU."""
        if encoder := self._short_encoder:
            rows = [encoder.encode(it.samples, self._live_positions(it) or POSITIONS) for it in windows]
            return ctranslate2.StorageView.from_array(np.stack(rows))
        features = np.stack([log_mel(window.samples, self._whisper.n_mels) for window in windows])
        return self._whisper.encode(ctranslate2.StorageView.from_array(features))

    def decode(self, windows: Sequence[Window], encoded: Any) -> list[Transcript | None]:
        """None is a short pass in doubt. The windows must share prompt, temperature, beams and max_tokens."""
        languages, language_probs = zip(*self._languages(windows, encoded), strict=True)
        starts = [
            self._vocabulary.start_sequence(language, window.task)
            for window, language in zip(windows, languages, strict=True)
        ]
        results, cap = self._generate(windows[0], starts, encoded)
        transcripts: list[Transcript | None] = []
        texts: list[list[int]] = []
        for row, (window, result) in enumerate(zip(windows, results, strict=True)):
            tokens = len(result.sequences_ids[0])
            text = [i for i in result.sequences_ids[0] if i < self._vocabulary.end_of_text]
            transcript = Transcript(
                text=self._vocabulary.decode(text),
                tokens=tokens,
                finish="length" if tokens >= cap else "stop",
                language=languages[row],
                # The reference's mean counts the end token.
                avg_logprob=result.scores[0] * tokens / (tokens + 1),
                no_speech_prob=result.no_speech_prob,
                encoder_pass="short" if self._live_positions(window) else "full",
            )
            doubted = transcript.encoder_pass == "short" and is_doubted(
                window, transcript, language_probs[row]
            )
            transcripts.append(None if doubted else transcript)
            texts.append([] if doubted else text)
        timed = zip(windows, transcripts, self._words(windows, starts, texts, encoded), strict=True)
        return [transcript and _with_times(transcript, window, words) for window, transcript, words in timed]

    def _live_positions(self, window: Window) -> int | None:
        """None for the full pass."""
        return live_positions(len(window.samples)) if self._short_encoder and not window.full_pass else None

    def _languages(self, windows: Sequence[Window], encoded: Any) -> list[tuple[str, float]]:
        """Each with its probability. Detection reads the encoder's output, and costs no pass of its own."""
        if not self._whisper.is_multilingual or all(window.language for window in windows):
            return [(window.language or "en", 1.0) for window in windows]
        likeliest = (ranking[0] for ranking in self._whisper.detect_language(encoded))
        return [
            (window.language, 1.0) if window.language else (token.strip("<|>"), probability)
            for window, (token, probability) in zip(windows, likeliest, strict=True)
        ]

    def _generate(self, like: Window, starts: Sequence[list[int]], encoded: Any) -> tuple[list[Any], int]:
        """Return the results, and how many tokens each was allowed."""
        context = self._vocabulary.context(like.prompt)
        prompts = [[*context, *start, self._vocabulary.no_timestamps] for start in starts]
        # CTranslate2 emits at most min(max_length / 2, max_length - forced) tokens.
        forced = len(prompts[0]) - 1
        cap = min(like.max_tokens, CONTEXT_TOKENS - forced)
        sampling = {"sampling_topk": 0, "sampling_temperature": like.temperature} if like.temperature else {}
        results = self._whisper.generate(
            encoded,
            prompts,
            beam_size=like.beams,
            length_penalty=1,  # a score is then the mean log-probability; a sum would favour stopping early
            max_length=max(2 * cap, forced + cap),
            return_scores=True,
            return_no_speech_prob=True,
            **sampling,
        )
        return results, cap

    def _words(
        self, windows: Sequence[Window], starts: Sequence[list[int]], texts: Sequence[list[int]], encoded: Any
    ) -> list[tuple[Span, ...]]:
        timed = [row for row, w in enumerate(windows) if texts[row] and (w.want_words or w.want_segments)]
        frames = [max(len(window.samples) // HOP_SAMPLES, _LEAST_ALIGNED_FRAMES) for window in windows]
        words: list[tuple[Span, ...]] = [()] * len(windows)
        # One call takes the whole batch but only one start sequence.
        for start in {tuple(starts[row]) for row in timed}:
            rows = [row for row in timed if tuple(starts[row]) == start]
            padded = [text if row in rows else texts[rows[0]][:1] for row, text in enumerate(texts)]
            alignments = self._whisper.align(encoded, list(start), padded, frames)
            for row in rows:
                path = alignments[row].alignments
                spans = time_words(texts[row], path, windows[row].samples, self._vocabulary.decode)
                words[row] = score_words(spans, alignments[row].text_token_probs)
        return words


def _with_times(transcript: Transcript, window: Window, words: tuple[Span, ...]) -> Transcript:
    return replace(
        transcript,
        segments=group_into_segments(words) if window.want_segments else (),
        words=words if window.want_words else (),
    )
