"""Real Triton servers, each started once for the whole test session."""

import signal

import pytest

# A shell starts background jobs with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    group = parser.getgroup("tests/contract")
    group.addoption("--triton", metavar="HOST:PORT", help="test the model on this server's gRPC address")
    group.addoption("--model", metavar="NAME", help="which of its models (default: its only Whisper)")


@pytest.fixture(scope="session")
def tiny_triton():
    """whisper-tiny on the embedded Triton, with its `address` and `model`. Mark its users `triton`."""
    from controller.backends.embedded import embedded_whisper

    with embedded_whisper("openai/whisper-tiny") as server:
        yield server
