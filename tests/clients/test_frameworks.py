"""The examples of docs/clients.md, with the newest release of each package, on real speech and real Whisper.

It installs those packages and takes a quarter of an hour, so it runs only when named:

    scripts/test tests/clients

QUIET_S shortens the quiet spell. The Wyoming bridge needs a Python of 3.12 or later on the PATH.
"""

import os
import re
import shlex
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import jiwer
import numpy as np
import pytest
import soxr
from uv import find_uv_bin

from tests.support.realtime import RATE_HZ, pcm
from tests.support.triton import HELLO_WORDS, plain_words, read_speech

pytestmark = [pytest.mark.triton, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).with_name("programs")
QUIET_S = float(os.environ.get("QUIET_S", 600))
PACKAGES = {
    "livekit": "livekit-agents[openai]",
    "pipecat": "pipecat-ai[openai,silero]",
    "agents": "openai-agents[voice]",
    "litellm": "litellm",
    "wyoming": "wyoming-openai",
}
# Or they would call their makers.
OFFLINE = os.environ | {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
OFFLINE["OPENAI_API_KEY"] = "unused"  # for the Agents SDK's voice, which is given nothing to say
# The speech starts after this pause. LiveKit replaces its socket at the first transcript past ten minutes,
# and drops whatever it has sent of the next utterance.
HELLO_SAMPLES = 13_000
PIPECAT_UPLOADS = (("OpenAIRealtimeSTT", "OpenAISTT"), ("ws:", "http:"), ("/realtime", ""))


class Case(NamedTuple):
    framework: str
    changes: tuple[tuple[str, str], ...] = ()  # to its example
    needs_open_port: bool = False


CASES = {
    "livekit-uploads": Case("livekit"),
    "livekit-streams": Case("livekit", (("STT(", "STT(use_realtime=True, "),), needs_open_port=True),
    "livekit-commits": Case(
        "livekit", (("STT(", "STT(model='gpt-live-transcribe', "),), needs_open_port=True
    ),
    "pipecat-streams": Case("pipecat", needs_open_port=True),  # unless the machine restarts within 8 s
    "pipecat-uploads": Case("pipecat", PIPECAT_UPLOADS),
    "agents-streams": Case("agents"),
}


def python_with(name, version=">=3.11"):
    folder, uv = ROOT / ".venv/clients" / name, find_uv_bin()
    options = ["--quiet", "--no-python-downloads", "--python"]
    subprocess.run([uv, "venv", "--allow-existing", "--no-project", *options, version, folder], check=True)
    subprocess.run([uv, "pip", "install", "--upgrade", *options, folder, PACKAGES[name]], check=True)
    return folder / "bin/python"


def example(name, port, changes=()):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs/clients.md").read_text("utf-8"), re.S | re.M)
    (text,) = (block for block in blocks if name in block)
    for old, new in ((":8080", f":{port}"), *changes):
        assert old in text
        text = text.replace(old, new)
    return text


def wait_until(condition, log, timeout_s=180):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, log.read_text()
        time.sleep(0.1)


@contextmanager
def running(command, log, **options):
    with log.open("wb") as output:
        process = subprocess.Popen(command, **{"stdout": output, "stderr": output, "env": OFFLINE} | options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Daemon(ExitStack):
    """`scripts/serve`. With `keeps_port_open`, this process holds its socket, as a supervisor would.

    Each daemon then starts before the last one stops, since a busy machine can outlast LiveKit's patience.
    """

    def __init__(self, triton, folder, *, keeps_port_open=False):
        super().__init__()
        self.port, self._overlaps = free_port(), keeps_port_open
        self._logs = (folder / f"daemon-{number}.log" for number in count())
        self._command = [
            ROOT / "scripts/serve",
            "--triton",
            triton.address,
            "--port",
            str(self.port),
            "--no-jobs",
        ]
        self._options = {"env": OFFLINE | {"XDG_STATE_HOME": str(folder)}}
        if keeps_port_open:
            self._options["stdin"] = self.enter_context(socket.create_server(("127.0.0.1", self.port)))
            self._command[:0] = ["sh", "-c", 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null', "sh"]
        self._process = self.enter_context(ExitStack())

    def restart(self):
        with self._process.pop_all() as last:
            if not self._overlaps:
                last.close()
            self._process.enter_context(running(self._command, log := next(self._logs), **self._options))
            wait_until(lambda: "listening on" in log.read_text(), log)


class Speaker:
    """A program, and the room that its microphone is in."""

    def __init__(self, stack, command, folder):
        self.log, self._printed = folder / "log", folder / "printed"
        printed = stack.enter_context(self._printed.open("wb"))
        self._process = stack.enter_context(running(command, self.log, stdin=subprocess.PIPE, stdout=printed))
        self._random = np.random.default_rng(0)
        self._seen = 0
        wait_until(lambda: "listening" in self._printed.read_text(), self.log)

    def play(self, samples):
        """In real time, over the hiss of a quiet room."""
        started_s, step = time.monotonic(), RATE_HZ // 10
        for first in range(0, len(samples), step):
            part = samples[first : first + step]
            self._process.stdin.write(pcm(part + self._random.normal(0, 10 ** (-60 / 20), len(part))))
            self._process.stdin.flush()
            time.sleep(max(0, started_s + (first + step) / RATE_HZ - time.monotonic()))

    def hear(self, *, speech, then_quiet_s):
        """The words that the program printed meanwhile."""
        if speech:
            self.play(soxr.resample(read_speech()[HELLO_SAMPLES:], 16_000, RATE_HZ))
        self.play(np.zeros(round(then_quiet_s * RATE_HZ), np.float32))
        lines = re.findall(r"^heard (.*)", self._printed.read_text(), re.M)
        new, self._seen = lines[self._seen :], len(lines)
        return plain_words(" ".join(new))


def converse(speaker, turn_s):
    """Speakers take turns, so that a small machine's Whisper answers within their timeouts."""
    speaker.hear(speech=False, then_quiet_s=turn_s)
    return speaker.hear(speech=True, then_quiet_s=5 * len(CASES) + 10 - turn_s)


@pytest.fixture(scope="module")
def conversations(tiny_triton, tmp_path_factory):
    """What each case heard at each step, or how it failed. They all go through the steps together."""
    pythons = {name: python_with(name) for name in {case.framework for case in CASES.values()}}
    with ExitStack() as stack, ThreadPoolExecutor(len(CASES)) as pool:
        daemons = {}
        for is_held in (False, True):
            daemon = Daemon(tiny_triton, tmp_path_factory.mktemp("daemon"), keeps_port_open=is_held)
            daemons[is_held] = stack.enter_context(daemon)
            daemon.restart()
        speakers = []
        for name, (framework, changes, is_held) in CASES.items():
            source = example(f"from {framework}", daemons[is_held].port, changes)
            command = [pythons[framework], PROGRAMS / f"with_{framework}.py", source]
            speakers.append(Speaker(stack, command, tmp_path_factory.mktemp(name)))

        def talk():
            return [pool.submit(converse, speaker, 5 * turn) for turn, speaker in enumerate(speakers)]

        def keep_quiet(seconds):
            return [pool.submit(speaker.hear, speech=False, then_quiet_s=seconds) for speaker in speakers]

        steps = {}
        for step, begin in {
            "at first": talk,
            "in the quiet": lambda: keep_quiet(QUIET_S),
            "after the quiet": talk,
            "in the restart": lambda: keep_quiet(60),
            "after the restart": talk,
        }.items():
            hearing = begin()
            for daemon in daemons.values() if step == "in the restart" else ():
                daemon.restart()
            steps[step] = [repr(each.exception()) if each.exception() else each.result() for each in hearing]
    return {name: {step: heard[index] for step, heard in steps.items()} for index, name in enumerate(CASES)}


@pytest.mark.parametrize("name", CASES)
def test_a_voice_framework_hears_speech_across_a_quiet_spell_and_a_restart(conversations, name):
    heard = conversations[name]
    print(heard)
    assert heard["in the quiet"] == heard["in the restart"] == ""
    for step in ("at first", "after the quiet", "after the restart"):
        assert jiwer.wer(HELLO_WORDS.removeprefix("hello "), heard[step]) < 0.1, step


@pytest.fixture
def daemon(tiny_triton, tmp_path):
    with Daemon(tiny_triton, tmp_path) as daemon:
        daemon.restart()
        yield daemon


def printed_words(*command):
    return plain_words(subprocess.check_output(command, cwd=ROOT, env=OFFLINE, text=True))


@pytest.mark.parametrize("more", ["", "stream=True, ", "stream=True, response_format='verbose_json', "])
def test_litellm(daemon, more):
    source = example("import litellm", daemon.port, [("api_base", f"{more}api_base")])
    assert printed_words(python_with("litellm"), "-c", source) == HELLO_WORDS


def test_home_assistants_bridge(daemon, tmp_path):
    python, port, log = python_with("wyoming", ">=3.12"), free_port(), tmp_path / "bridge.log"
    _, *arguments = shlex.split(example("wyoming_openai", daemon.port))

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running([python, *arguments, "--uri", uri := f"tcp://127.0.0.1:{port}"], log):
        wait_until(is_listening, log)
        assert printed_words(python, PROGRAMS / "ask_wyoming.py", uri, "samples/hello.wav") == HELLO_WORDS
