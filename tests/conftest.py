"""Real Triton servers, each started once for the whole test session."""

import logging
import signal

import pytest

from tests.support.tone_model import tone_probabilities

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    group = parser.getgroup("tests/contract")
    group.addoption("--triton", metavar="HOST:PORT", help="test the model on this server's gRPC address")
    group.addoption("--model", metavar="NAME", help="which of its models (default: its only Whisper)")


@pytest.fixture(autouse=True, scope="session")
def _state_of_their_own(tmp_path_factory):
    """A daemon that a test starts must not open the developer's job store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A command that is run in this process sets up logging, toward a stream that ends with its test."""
    yield
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.startswith("controller") and isinstance(logger, logging.Logger):
            logger.setLevel(logging.NOTSET)
            logger.handlers.clear()
            logger.propagate = True


@pytest.fixture(autouse=True)
def _tones_are_speech(request, monkeypatch):
    """Most tests speak the toy language of `sounds.say`, so their detector must take it for speech."""
    if not request.node.get_closest_marker("silero"):
        monkeypatch.setattr("controller.audio.silero._probabilities", tone_probabilities)


@pytest.fixture(scope="session")
def tiny_triton():
    """whisper-tiny with short windows, and its `address` and `model`. Mark its users `triton`."""
    from controller.backends.embedded import Tuning, embedded_whisper

    with embedded_whisper("openai/whisper-tiny", tuning=Tuning("cpu", short_windows="on")) as server:
        yield server
