"""`shortcue qualify`, on models whose mistakes the test chooses."""

import json
import signal
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count, repeat
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from controller.backends.backend import EncoderPass, WindowReply, Word
from controller.backends.embedded.verdicts import own_verdicts, why_unqualified
from controller.bench import qualification
from controller.bench.comparison import Comparison, Heard, Trial
from controller.cli import app
from tests.support.fake_backend import FULL, FakeBackend
from tests.support.sounds import noise, wav

TEXT = """please book a quiet table for six people near the window on friday evening and ask whether
their kitchen can make something without nuts because my youngest nephew might join us after his train
arrives from york"""
SENTENCE = TEXT.split()


def reply(words=SENTENCE, language="en", late_s=0.0, encoder_pass=EncoderPass.SHORT):
    timed = tuple(Word(f" {word}", late_s + at, late_s + at + 1) for at, word in enumerate(words))
    return WindowReply(" ".join(words), len(words), language=language, words=timed, encoder_pass=encoder_pass)


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    """32 clips, once the long file has been cut."""
    folder = tmp_path_factory.mktemp("audio")
    for number in range(30):
        (folder / f"{number}.wav").write_bytes(wav(noise(7, -30, number)))
    (folder / "long.wav").write_bytes(wav(noise(14, -30)))
    (folder / "notes.txt").write_text("not audio")
    return folder


@pytest.fixture
def qualify(audio, tmp_path, monkeypatch):
    """Runs the command. `short` and `full` give the reply to each clip, by its number in their turn.

    Every pass hears the clip's number as one more word, unless all the clips say the `same`.
    """
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(short, full=lambda _: reply(), folder=audio, options=(), same=False, fingerprint="f00d"):
        @contextmanager
        def hosted(_, tuning):
            respond, numbers = {"on": short, "off": full}[tuning.short_windows], count()

            def answer(query):
                said = respond(number := next(numbers) % 32)
                text = said.text if same else f"{said.text} {number}"
                return replace(said, text=text, language=query.language or said.language)

            yield SimpleNamespace(address=answer, model="")

        can = replace(FULL, weights="mine", fingerprint=fingerprint)
        monkeypatch.setattr(qualification, "embedded_whisper", hosted)
        monkeypatch.setattr(qualification, "TritonBackend", lambda respond, _: FakeBackend(respond, can))
        return CliRunner().invoke(app, ["qualify", "my/model", "--audio", str(folder), *options])

    return run


def test_weights_that_only_waver_as_the_full_pass_does_pass(qualify):
    guesses = count()

    def wavering(_):
        return reply([*SENTENCE[:-1], f"word{next(guesses)}"])

    result = qualify(wavering, wavering)
    assert result.exit_code == 0, result.output
    assert "32 with short windows, 32 without" in result.output
    assert "Passed over" in result.output
    assert why_unqualified("f00d") is None
    assert json.loads((own_verdicts() / "f00d.json").read_bytes())["version"] == 1


@pytest.mark.parametrize(
    ("short", "finding"),
    [
        (lambda number: reply(SENTENCE[:-1] if number < 7 else SENTENCE), "Errors in 1216 words"),
        (lambda number: reply(language="de" if number < 1 else "en"), "Wrong languages"),
        (lambda number: reply(SENTENCE if number else ["again"] * 37), "New loops: 1"),
        (lambda number: reply(late_s=0.3 * (number < 2)), "Words that moved"),
        (lambda _: reply(encoder_pass=EncoderPass.REDONE), "Short passes redone"),
    ],
)
def test_weights_that_do_worse_in_any_way_fail(qualify, short, finding):
    result = qualify(short)
    assert (result.exit_code, f"FAIL {finding}" in result.output) == (1, True), result.output
    assert "did not pass" in why_unqualified("f00d")


def test_a_loop_of_the_full_pass_excuses_no_error_of_the_short(qualify):
    replies = chain([reply(["again"] * 200)], repeat(reply()))
    result = qualify(lambda _: reply(SENTENCE[:-2]), lambda _: next(replies))
    assert (result.exit_code, "FAIL Errors in" in result.output) == (1, True), result.output


def test_detection_is_tried_even_if_clients_name_the_language(qualify):
    result = qualify(lambda _: reply(language="de"), options=["--language", "en"])
    assert "FAIL Wrong languages in 32 sentences: 16 with" in result.output


@pytest.mark.parametrize(("words", "same"), [(SENTENCE, True), (["again"] * 200, False)])
def test_repeats_and_loops_are_no_evidence(qualify, words, same):
    result = qualify(lambda _: reply(words), lambda _: reply(words), same=same)
    assert (result.exit_code, "needs 1000 words" in result.output) == (2, True), result.output


def test_weights_without_a_fingerprint_get_no_verdict_that_others_would_share(qualify):
    assert qualify(lambda _: reply(), fingerprint="").exit_code == 2
    assert not list(own_verdicts().iterdir())


def test_too_little_speech_gives_no_verdict(qualify, tmp_path):
    for result in (qualify(lambda _: reply(SENTENCE[:5])), qualify(None, folder=tmp_path)):
        assert (result.exit_code, "needs 1000 words" in result.output) == (2, True)
    assert not list(own_verdicts().iterdir())


@pytest.mark.parametrize(("lost", "won", "holds"), [(4, 0, True), (5, 0, False), (9, 5, True), (0, 0, True)])
def test_single_words_may_be_worse_only_by_chance(lost, won, holds):
    right, wrong = Heard("Five.", "en"), Heard("", "en")
    trials = [Trial(right, right, wrong)] * lost + [Trial(right, wrong, right)] * won
    assert (
        all(finding.holds for finding in Comparison([*trials, Trial(wrong, wrong, wrong)]).findings())
        == holds
    )
