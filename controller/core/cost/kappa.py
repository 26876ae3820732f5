"""κ, the tokens that a second of audio becomes, learned for each language and task.

    κ = Σ wⁱ · tokensᵢ / Σ wⁱ · secondsᵢ        i windows ago

A ratio of sums, because cost adds up over audio and a short clip's own ratio is noisy. A window with
far more tokens than the recent median predicts is a decoding loop, and stays out of the sums. It
still counts toward the median, so a real rise is followed as soon as it is the majority.
"""

from collections import deque
from collections.abc import Mapping

from controller.core.request import Request, Task, Window

DEFAULT_KAPPA = 3.0  # read English: LibriSpeech has 2.96
_MIN_KAPPA = 0.05
_KEPT_PER_WINDOW = 0.975  # a half-life of 27 windows
_STARTING_WEIGHT_AUDIO_S = 5.0
_LOOP_RATIO = 2.5
_LOOP_SLACK_TOKENS = 4  # a one-second clip may fairly hold a whole phrase
_MEDIAN_OF = 9

KappaKey = tuple[str | None, Task]  # language None pools them all


class _Estimate:
    def __init__(self, kappa: float) -> None:
        self.kappa = kappa
        self._audio_s = _STARTING_WEIGHT_AUDIO_S
        self._ratios = deque([kappa], maxlen=_MEDIAN_OF)

    def learn(self, audio_s: float, tokens: int) -> None:
        median = sorted(self._ratios)[len(self._ratios) // 2]
        if tokens:  # or after a run of music or noise, all speech would look like a loop
            self._ratios.append(tokens / audio_s)
        if tokens <= _LOOP_RATIO * median * audio_s + _LOOP_SLACK_TOKENS:
            self._audio_s = self._audio_s * _KEPT_PER_WINDOW + audio_s
            self.kappa = max(_MIN_KAPPA, self.kappa + (tokens - self.kappa * audio_s) / self._audio_s)


class Kappas:
    def __init__(self, starting: Mapping[KappaKey, float]) -> None:
        pooled: dict[KappaKey, float] = {(None, task): DEFAULT_KAPPA for task in Task}
        self.audio_share = 0.0  # see latency.py
        self._estimates = {key: _Estimate(kappa) for key, kappa in {**pooled, **starting}.items()}

    def of(self, language: str | None, task: Task) -> float:
        """κ for a language, or the pooled κ while it is unknown or has not been heard."""
        return (self._estimates.get((language, task)) or self._estimates[None, task]).kappa

    def charged(self, language: str | None, task: Task) -> float:
        """κ, drawn toward the default as far as the engine's time follows the audio and not the words."""
        kappa = self.of(language, task)
        return kappa + self.audio_share * (DEFAULT_KAPPA - kappa)

    def tokens_of(self, window: Window) -> float:
        attributes = window.request.attributes
        return window.audio_s * self.charged(attributes.language, attributes.task)

    def size(self, request: Request) -> None:
        """Work out the tokens and the windows that a request has left."""
        request.size_at(self.charged(request.attributes.language, request.attributes.task))

    def learn(self, language: str | None, task: Task, audio_s: float, tokens: int) -> None:
        if language is not None:
            if (language, task) not in self._estimates:
                self._estimates[language, task] = _Estimate(self.of(None, task))
            self._estimates[language, task].learn(audio_s, tokens)
        self._estimates[None, task].learn(audio_s, tokens)

    def adopt(self, kappas: Mapping[KappaKey, float]) -> None:
        for key, kappa in kappas.items():
            self._estimates.setdefault(key, _Estimate(kappa)).kappa = max(_MIN_KAPPA, kappa)

    def values(self) -> dict[KappaKey, float]:
        return {key: estimate.kappa for key, estimate in self._estimates.items()}
