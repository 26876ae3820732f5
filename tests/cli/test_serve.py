"""The daemon as its users run it: a process, in front of real Triton."""

import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from controller.backends.embedded import embedded_timed
from controller.simulation.engines import SlotsModel
from tests.support.daemon_process import SAMPLE, daemon_process
from tests.support.triton import plain_words

SAID = plain_words("Hello, please turn on the lights in the kitchen and open the window.")


def shortcue(*arguments):
    command = [sys.executable, "-m", "controller", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def transcribe(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as client:
        return client.audio.transcriptions.create(model="whisper-1", file=SAMPLE).text


@pytest.mark.triton
def test_the_embedded_triton_transcribes_real_speech_and_dies_with_the_daemon():
    with daemon_process("--model", "openai/whisper-tiny") as daemon:
        assert plain_words(transcribe(daemon)) == SAID
        assert plain_words(shortcue("transcribe", SAMPLE, "--url", daemon.url).stdout) == SAID
        if curl := shutil.which("curl"):
            form = ["-F", f"file=@{SAMPLE}", "-F", "model=whisper-1"]
            reply = subprocess.check_output([curl, "-sS", *form, f"{daemon.url}/v1/audio/transcriptions"])
            assert plain_words(json.loads(reply)["text"]) == SAID
        assert "kitchen" not in daemon.log

        family = psutil.Process(daemon.process.pid).children(recursive=True)
        assert any("tritonserver" in each.name() for each in family)
        daemon.process.kill()
        _, alive = psutil.wait_procs(family, timeout=30)
        assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def timed():
    with embedded_timed(SlotsModel(slots=2, fixed_s=0.15, per_token_s=0.002)) as server:
        yield server


@pytest.mark.triton
def test_sigterm_finishes_the_queue_saves_what_was_learned_and_exits_0(timed, tmp_path):
    with (
        daemon_process(policy="in_flight: 1", triton=timed, state=tmp_path) as daemon,
        ThreadPoolExecutor(8) as pool,
    ):
        replies = [pool.submit(transcribe, daemon) for _ in range(8)]
        while daemon.status()["open_requests"] + sum(reply.done() for reply in replies) < 8:
            time.sleep(0.01)
        daemon.process.terminate()
        assert all(reply.result() for reply in replies)
        assert daemon.process.wait(30) == 0
    assert "en" in json.loads(next(tmp_path.rglob("*.json")).read_text())["kappa"]["transcribe"]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "cause"),
    [
        (["--policy", "mixd"], 2, "did you mean 'mixed'"),
        (["--triton", "nonsense"], 2, "HOST:PORT"),
        (["--port", "{taken}"], 1, "--port"),
    ],
)
def test_a_mistake_at_start_is_explained(arguments, exit_code, cause):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = shortcue("serve", *(each.format(taken=server.getsockname()[1]) for each in arguments))
    assert (result.returncode, "Traceback" in result.stderr) == (exit_code, False)
    assert cause in result.stderr
