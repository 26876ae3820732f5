"""The rules that every engine's short windows share."""

import json

import numpy as np
import pytest

from controller.backends.embedded import verdicts
from triton_models.shared import short_windows
from triton_models.shared.engine import MAX_TOKENS, Transcript, Window
from triton_models.shared.short_windows import is_doubted, is_on, live_positions, reference_sound

WINDOW = Window(np.zeros(0, dtype=np.float32), MAX_TOKENS)


def heard(text=" Open the door.", finish="stop", avg_logprob=-0.3):
    return Transcript(text, 4, finish, "en", avg_logprob=avg_logprob)


@pytest.mark.parametrize(
    ("samples", "positions"), [(0, 50), (1, 51), (32_000, 150), (463_680, 1499), (463_681, None)]
)
def test_the_audio_and_one_second_more_are_live(samples, positions):
    assert live_positions(samples) == positions


def test_no_kept_position_holds_the_reference_sound():
    assert len(reference_sound()) + 1000 < live_positions(0) * short_windows.POSITION_SAMPLES


@pytest.mark.parametrize(
    ("transcript", "language_prob", "doubted"),
    [
        (heard(), 0.95, False),
        (heard(" यह एक साधारण वाक्य है, और इसमें कुछ भी दोहराया नहीं गया है। " + "कल मौसम अच्छा रहेगा।"), 1, False),
        (heard(), 0.6, True),
        (heard(" you", avg_logprob=-0.9), 1, True),
        (heard(""), 1, True),
        (heard(finish="length"), 1, True),
        (heard(" the door" * 12), 1, True),
    ],
)
def test_what_is_doubted(transcript, language_prob, doubted):
    assert is_doubted(WINDOW, transcript, language_prob) == doubted


def test_meeting_a_cap_that_the_client_lowered_is_no_cause_for_doubt():
    assert not is_doubted(Window(WINDOW.samples, max_tokens=4), heard(finish="length"))


def test_the_models_and_the_daemon_read_the_shipped_verdicts_alike():
    files = list(verdicts.shipped_verdicts().iterdir())
    assert files
    for file in files:
        verdict = json.loads(file.read_bytes())
        assert (verdict["fingerprint"], verdict["version"]) == (file.stem, short_windows.VERDICT_VERSION)
        assert is_on("auto", file.stem) == (verdicts.why_unqualified(file.stem) is None) == verdict["passed"]
        assert not is_on("off", file.stem)
    assert (is_on("auto", "unknown"), is_on("on", "unknown")) == (False, True)
    with pytest.raises(ValueError, match="auto, on or off, not 'yes'"):
        is_on("yes", "unknown")
