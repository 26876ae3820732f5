"""However the embedded Triton ends, it leaves nothing behind."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from controller.backends.backend import BackendUnavailableError, WindowQuery
from controller.backends.embedded import EmbeddedTritonError, Tuning, embedded_timed, embedded_whisper
from controller.backends.embedded.environment import prepare_environment
from controller.bench.engine import Engine, EngineChoice
from controller.bench.loads import Load
from controller.simulation.engines import SlotsModel
from tests.support.triton import connected, silence

pytestmark = pytest.mark.triton

SLOW_ENGINE = SlotsModel(slots=1, fixed_s=0.0, per_token_s=1.0)
COMMAND = "import typer; from controller.cli.triton import triton; typer.run(triton)"


def footprint(supervisor_pid):
    """The server's processes (supervisor, server, stub), and its files."""
    supervisor = psutil.Process(supervisor_pid)
    run_folder = Path(supervisor.cmdline()[4])
    files = [run_folder, *Path("/dev/shm").glob(f"{run_folder.name}*")]
    processes = [supervisor, *supervisor.children(recursive=True)]
    assert len(processes) == 3
    assert len(files) == 2
    return processes, files


def test_no_other_user_can_ever_open_its_shared_memory(monkeypatch):
    monkeypatch.setattr(Path, "chmod", lambda *_: None)  # it must be so from its creation
    with embedded_timed(SLOW_ENGINE) as triton:
        _, files = footprint(triton.pid)
        assert [file.stat().st_mode & 0o777 for file in files] == [0o700, 0o600]
        with InferenceServerClient(triton.address) as client:
            for headers in ({}, {"triton-grpc-protocol-never": "allowed"}):
                with pytest.raises(InferenceServerException, match="restricted"):
                    client.register_system_shared_memory("its own", files[1].name, 4096, headers=headers)


def assert_gone(processes, files):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline_s = time.monotonic() + 20
    while any(map(running, processes)) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    assert not list(filter(running, processes))
    assert not list(filter(Path.exists, files))


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)])
def test_it_ends_with_the_command_that_started_it(ending, status):
    arguments = [sys.executable, "-c", COMMAND, "--timed", "a100", "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as owner:
        try:
            advice = owner.stdout.readline() + owner.stdout.readline()
            (supervisor,) = psutil.Process(owner.pid).children()
            processes, files = footprint(supervisor.pid)
            listening = [c.laddr for c in processes[1].net_connections() if c.status == psutil.CONN_LISTEN]
            with ExitStack() as stack:
                choice = EngineChoice(f"127.0.0.1:{listening[0].port}", None, None, Tuning(), None)
                assert Engine(choice, Load("calm"), stack).facts.name == "a100"  # as a report calls it
        finally:
            owner.send_signal(ending)
    assert owner.returncode == status
    assert_gone(processes, files)
    ((host, port),) = listening
    assert host.endswith("127.0.0.1")
    assert re.search(rf"shortcue serve --triton 127.0.0.1:{port} --model whisper_timed$", advice)


@pytest.mark.parametrize(("victim", "cause"), [(1, "Triton exited with status -9"), (2, "process died")])
async def test_a_death_fails_the_running_window_and_is_reported(victim, cause):
    with embedded_timed(SLOW_ENGINE) as server:
        processes, files = footprint(server.pid)
        async with connected(server.address) as backend:
            running = asyncio.create_task(backend.transcribe(WindowQuery(silence(30))))
            await backend.probe()
            assert server.failure() is None
            processes[victim].kill()
            with pytest.raises(BackendUnavailableError):
                await running
            assert cause in server.wait()
        assert_gone(processes, files)


async def test_a_backend_finds_what_a_restarted_server_now_has():
    with embedded_timed(SLOW_ENGINE) as first:
        processes, files = footprint(first.pid)
        async with connected(first.address) as backend:
            before = backend.capabilities
            os.kill(first.pid, signal.SIGTERM)
            first.wait()
            with pytest.raises(BackendUnavailableError):
                await backend.probe()
            with embedded_timed(SlotsModel(1, 0.0, 0.0), port=int(first.address.split(":")[1])):
                await asyncio.sleep(1)  # the longest reconnect backoff
                await backend.probe()
                assert backend.capabilities.weights != before.weights
    assert_gone(processes, files)


async def test_a_reply_from_other_weights_is_not_taken_though_no_call_failed():
    quick = SlotsModel(1, 0.0, 0.0)
    with embedded_timed(quick) as first:
        async with connected(first.address) as backend:
            os.kill(first.pid, signal.SIGTERM)
            await asyncio.to_thread(first.wait)
            with embedded_timed(quick, port=int(first.address.split(":")[1]), kappa={"en": 9.0}):
                with pytest.raises(BackendUnavailableError, match="other weights"):
                    await backend.transcribe(WindowQuery(silence(1)))
                await backend.probe()
                assert (await backend.transcribe(WindowQuery(silence(1)))).text


def test_the_server_does_not_outlive_its_supervisor():
    with embedded_timed(SLOW_ENGINE) as server:
        processes, files = footprint(server.pid)
        processes[0].kill()
        assert server.wait() == "it was killed"
        assert_gone(processes, [])
    assert_gone([], files)


def test_it_runs_from_a_cache_whose_path_is_not_plain(tmp_path, monkeypatch):
    (tmp_path / "José's cache").symlink_to(prepare_environment().folder.parents[2])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "José's cache"))
    with embedded_timed(SLOW_ENGINE) as server:
        assert server.failure() is None


def test_a_port_in_use_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(EmbeddedTritonError, match="already in use"),
        embedded_timed(SLOW_ENGINE, port=taken.getsockname()[1]),
    ):
        pass


def test_a_model_that_fails_to_load_gives_its_reason():
    with (
        pytest.raises(EmbeddedTritonError, match=r"^Triton did not start: .*compute type: int7$"),
        embedded_whisper("openai/whisper-tiny", tuning=Tuning(device="cpu", compute_type="int7")),
    ):
        pass
