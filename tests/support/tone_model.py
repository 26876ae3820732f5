"""A stand-in for Whisper that transcribes the tones of `sounds.say`, for a FakeBackend to reply with."""

import numpy as np

from controller.backends.backend import Finish, Segment, WindowReply, Word
from tests.support.sounds import listen

LOGPROB = -0.25  # of each word


def tone_model(*, language="en", tokens_a_word=1, cap=448, admits_cap=True):
    """At `cap` it stops, as a real model does. A stock model does not admit to that."""

    def respond(query):
        heard = listen(query.samples)
        words = [
            Word(f" {text}", start_s, end_s, (7,) * tokens_a_word, LOGPROB) for text, start_s, end_s in heard
        ]
        kept = words[: cap // tokens_a_word]
        return WindowReply(
            "".join(word.text for word in kept),
            tokens=len(kept) * tokens_a_word,
            finish=Finish.LENGTH if admits_cap and len(kept) < len(words) else Finish.STOP,
            language=query.language or language,
            segments=_segments(kept) if query.want_segments else (),
            words=tuple(kept) if query.want_words else (),
        )

    return respond


def tone_probabilities(samples):
    """In place of Silero's: a step is speech if its sound lies in few frequencies, unlike noise."""
    steps = np.pad(samples, (0, -len(samples) % 512)).reshape(-1, 512)
    power = np.sort(np.abs(np.fft.rfft(steps)) ** 2)
    return (power[:, -16:].sum(axis=1) > 0.6 * power.sum(axis=1)).astype(float)


def _segments(words):
    groups = (words[first : first + 8] for first in range(0, len(words), 8))
    return tuple(
        Segment("".join(word.text for word in each), each[0].start_s, each[-1].end_s) for each in groups
    )
