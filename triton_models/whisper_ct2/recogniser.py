"""Runs a batch of windows through CTranslate2's Whisper. Every call blocks, and is safe from any thread.

Decoding never uses timestamp tokens: they make the small models loop, and would change
the words with the response format. Times come from a pass that aligns the finished text.
"""

import json
from collections.abc import Sequence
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
from triton_models.shared.vocabulary import Vocabulary
from triton_models.whisper_ct2.mel import HOP_SAMPLES, log_mel
from triton_models.whisper_ct2.words import score_words, time_words

_LEAST_ALIGNED_FRAMES = 20  # the aligner's median filter needs some width


class Recogniser:
    def __init__(
        self, folder: Path, *, weights: str, device: str, compute_type: str, instances: int, threads: int
    ) -> None:
        """Load a folder that `convert` wrote."""
        self._whisper = ctranslate2.models.Whisper(
            str(folder), device, compute_type=compute_type, inter_threads=instances, intra_threads=threads
        )
        multilingual = self._whisper.is_multilingual
        self._vocabulary = Vocabulary(folder / "tokenizer.json", multilingual=multilingual)
        source = json.loads((folder / "source_config.json").read_bytes())
        self.capabilities = Capabilities(
            weights=weights,
            max_tokens=MAX_TOKENS,
            languages=self._vocabulary.languages,
            translates=can_translate(source),
            searches_beams=True,
            fingerprint=source["fingerprint"],
        )

    @property
    def runtime(self) -> str:
        """With the compute type in use, which for `auto` or `int8` depends on the device."""
        return (
            f"CTranslate2 {ctranslate2.__version__}, {self._whisper.compute_type} on {self._whisper.device}"
        )

    def warm_up(self) -> None:
        """Pay for lazy initialisation, and meet any missing library, before the first client does."""
        windows = [Window(np.zeros(SAMPLE_RATE_HZ, dtype=np.float32), max_tokens=2, want_words=True)]
        self.decode(windows, self.encode(windows))

    def encode(self, windows: Sequence[Window]) -> Any:
        features = np.stack([log_mel(window.samples, self._whisper.n_mels) for window in windows])
        return self._whisper.encode(ctranslate2.StorageView.from_array(features))

    def decode(self, windows: Sequence[Window], encoded: Any) -> list[Transcript]:
        """The windows must share their prompt, temperature, beams and max_tokens."""
        languages = self._languages(windows, encoded)
        starts = [
            self._vocabulary.start_sequence(language, window.task)
            for window, language in zip(windows, languages, strict=True)
        ]
        results, cap = self._generate(windows[0], starts, encoded)
        texts = [
            [i for i in result.sequences_ids[0] if i < self._vocabulary.end_of_text] for result in results
        ]
        words = self._words(windows, starts, texts, encoded)
        transcripts = []
        for row, (window, result) in enumerate(zip(windows, results, strict=True)):
            tokens = len(result.sequences_ids[0])
            transcripts.append(
                Transcript(
                    text=self._vocabulary.decode(texts[row]),
                    tokens=tokens,
                    finish="length" if tokens >= cap else "stop",
                    language=languages[row],
                    segments=group_into_segments(words[row]) if window.want_segments else (),
                    words=words[row] if window.want_words else (),
                    # The reference's mean counts the end token.
                    avg_logprob=result.scores[0] * tokens / (tokens + 1),
                    no_speech_prob=result.no_speech_prob,
                )
            )
        return transcripts

    def _languages(self, windows: Sequence[Window], encoded: Any) -> list[str]:
        if not self._whisper.is_multilingual or all(window.language for window in windows):
            return [window.language or "en" for window in windows]
        rankings = self._whisper.detect_language(encoded)
        return [
            w.language or ranking[0][0].strip("<|>") for w, ranking in zip(windows, rankings, strict=True)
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
