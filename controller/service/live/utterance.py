"""One live utterance's way through the queue: the same windows and checks as an upload's."""

import asyncio
from collections.abc import AsyncIterator, Callable

from controller.audio.listener import Utterance
from controller.audio.pcm import for_whisper
from controller.audio.samples import to_samples, to_seconds
from controller.audio.windows import CutRules, Window, WindowCutter
from controller.backends.backend import WindowReply
from controller.service.accounts.entry import Entry
from controller.service.accounts.stages import Stage
from controller.service.checker import Checked, WindowChecker, window_samples
from controller.service.dispatch.ticket import Ticket
from controller.service.options import Options, fit
from controller.service.segments import separator_for, to_segments
from controller.service.transcription import Transcriber

_MAX_AUDIO_ON_LOOP_S = 30.0  # a longer one is resampled and cut in a thread
# Text is dropped only past both. Whisper also doubts real speech, but seldom in both ways.
_NOISE_NO_SPEECH_PROB, _NOISE_LOGPROB = 0.8, -0.6


async def transcribe_utterance(
    transcriber: Transcriber,
    utterance: Utterance,
    options: Options,
    entry: Entry,
    on_text: Callable[[str], None],
    *,
    beams: int,
) -> str | None:
    """Hand on its text, a window at a time, and return its language. Fails with RequestError.

    Its latency counts from the end of `entry`'s capture. A drain lets it in: its speech has been heard.
    """
    dispatcher, policy, stages = transcriber.dispatcher, transcriber.policy, entry.stages
    capabilities = dispatcher.capabilities
    options = fit(options, capabilities, transcriber.default_language)
    entry.traits = options.traits
    stages.enter(Stage.PREPROCESSING)
    fitting = window_samples(capabilities.max_tokens, dispatcher.kappa(options.traits))
    cutting = (utterance, transcriber.rules, min(fitting, to_samples(policy.window)))
    is_short = utterance.audio_s <= _MAX_AUDIO_ON_LOOP_S
    windows = _cut(*cutting) if is_short else await asyncio.to_thread(_cut, *cutting)

    stages.enter(Stage.QUEUEING)
    async with dispatcher.admit(
        options.traits, utterance.audio_s, arrived_s=stages.captured_s, during_drain=True
    ) as ticket:
        entry.follow(ticket)
        stages.enter(Stage.POSTPROCESSING)  # whatever the waits for replies leave over
        checker = WindowChecker(ticket, capabilities, options, speech_margin_db=policy.speech_margin_db)
        checker.want_language = True
        checker.use_beams(beams)
        separator = ""
        try:
            async for checked in _check_all(windows, checker, ticket):
                for segment in to_segments(
                    checked, timed=False, separator=separator, speech_margin_db=policy.speech_margin_db
                ):
                    on_text(segment.text)
                    separator = separator_for(checker.language)
        finally:
            entry.calls = checker.calls
    return checker.language


def _cut(utterance: Utterance, rules: CutRules, max_samples: int) -> list[Window]:
    cutter = WindowCutter(rules, max_samples)
    return cutter.feed(for_whisper(utterance.pcm, utterance.rate_hz)) + cutter.flush()


async def _check_all(windows: list[Window], checker: WindowChecker, ticket: Ticket) -> AsyncIterator[Checked]:
    """They go one at a time until the language is known, and then all at once: they are already in memory."""
    while windows:
        together = 1 if checker.language is None else len(windows)
        sent = []
        for window in windows[:together]:
            ticket.seek(to_seconds(window.start))
            sent.append((window, checker.submit(window)))
        windows = windows[together:]
        for window, reply in sent:
            for checked in await checker.check(window, reply):
                if not _is_invented(checked.reply):
                    yield checked


def _is_invented(reply: WindowReply) -> bool:
    """The checker would ask the detector too, but a knock is an utterance only because it fooled that."""
    return (reply.no_speech_prob or 0) > _NOISE_NO_SPEECH_PROB and (reply.avg_logprob or 0) < _NOISE_LOGPROB
