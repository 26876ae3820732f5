"""The fit on engines whose truth is known, the sweep on a fake backend, and the command on a mock server."""

import asyncio
import os
import random
import socket
import sys
from dataclasses import astuple, replace

import numpy as np
import pytest
from typer.testing import CliRunner

from controller.backends.backend import BackendUnavailableError
from controller.capacity.calibration_fit import Calibration, knee, replay
from controller.capacity.calibration_sweep import CalibrationError, Point, Sample, Speech, Sweep
from controller.capacity.scenario import load_engine
from controller.cli import app
from controller.simulation.engines import BatchingModel, SlotsModel
from tests.support.fake_backend import FakeBackend, state_the_length
from tests.support.mock_vllm import MockVllm
from tests.support.sounds import encode, say, wav

LENGTHS_S = (3, 10, 25)


def modelled_sweep(model, concurrencies, kappa=3):
    rng = random.Random(1)

    def point(concurrency, audio_s):
        lengths_s = [audio_s or LENGTHS_S[index % 3] for index in range(max(18, 4 * concurrency))]
        rng.shuffle(lengths_s)
        tokens = [round(kappa * each * rng.gauss(1, 0.2)) for each in lengths_s]
        latencies_s = replay(model, concurrency, lengths_s, tokens, rng.random())
        return Point(concurrency, audio_s, tuple(map(Sample, lengths_s, tokens, latencies_s)))

    return [[point(count, audio_s) for audio_s in (*LENGTHS_S, None)] for count in concurrencies]


def test_the_replay_queues_windows_behind_busy_slots():
    engine = SlotsModel(2, fixed_s=1, per_token_s=0.5, noise=0, network_s=0.25)
    assert replay(engine, 3, [5] * 4, [2, 4, 0, 0]) == [2.25, 3.25, 3.25, 2.0]


@pytest.mark.parametrize(
    "truth",
    [load_engine("a100"), SlotsModel(5, 0.15, 0.012), BatchingModel(0.01, 0.001, 0.04, max_batch=6)],
    ids=["batching", "slots", "capped batch"],
)
def test_the_file_holds_the_engine_that_was_measured(truth, tmp_path):
    calibration = Calibration(modelled_sweep(truth, (1, 2, 4, 8, 16)))
    file = tmp_path / "engine.yaml"
    file.write_text(calibration.engine_file("a name\nversion: 2"))
    found = load_engine(str(file))
    assert found.noise == pytest.approx(truth.noise, abs=0.03)
    assert found.kind == truth.kind
    found_figures, true_figures = (
        astuple(replace(it, noise=0, network_s=0, kind=0)) for it in (found, truth)
    )
    assert found_figures == pytest.approx(true_figures, rel=0.15)
    assert calibration.best.error < 0.05 < calibration.other.error


def test_the_file_tells_an_encoder_that_grows_with_the_audio_from_a_slow_decoder(tmp_path):
    truth = SlotsModel(2, 0.05, 0.007, per_audio_second_s=0.02)
    (file := tmp_path / "engine.yaml").write_text(
        Calibration(modelled_sweep(truth, (1, 2, 4))).engine_file("")
    )
    found = load_engine(str(file))
    assert (found.slots, found.per_audio_second_s) == (2, pytest.approx(0.02, rel=0.25))
    assert found.per_audio_second_s + 3 * found.per_token_s == pytest.approx(0.041, rel=0.05)


@pytest.mark.parametrize(("name", "least", "most"), [("cpu", 1, 1), ("slots8", 8, 8), ("a100", 10, 14)])
def test_the_knee_is_where_throughput_stops_growing(name, least, most):
    assert least <= knee(load_engine(name), range(8, 38)) <= most


def test_a_sweep_that_cannot_tell_says_so():
    cautions = " ".join(Calibration(modelled_sweep(load_engine("slots8"), (1, 2), kappa=0)).cautions())
    assert "the knee is a guess" in cautions
    assert "each token is a guess" in cautions


@pytest.fixture
def speech(tmp_path):
    (tmp_path / "clip.wav").write_bytes(wav(say(9)))
    return Speech([tmp_path])


async def test_the_sweep_doubles_until_throughput_is_flat(speech, monkeypatch):
    clock_s, engine = 0.0, asyncio.Lock()

    async def one_at_a_time(query):
        nonlocal clock_s
        async with engine:
            for _ in range(10):  # the last reply reaches its client, and that sends again
                await asyncio.sleep(0)
            clock_s += 1
        return state_the_length(query)

    monkeypatch.setattr("controller.capacity.calibration_sweep.perf_counter", lambda: clock_s)
    backend = FakeBackend(one_at_a_time)
    sweep = Sweep(backend, speech, (1, 2), 30, "de")
    await sweep.run((), lambda *_: None)
    assert [level[0].concurrency for level in sweep.levels] == [1, 2, 4]
    assert (backend.most_in_flight, {query.language for query in backend.queries}) == (4, {"de"})
    assert {sample.audio_s for sample in sweep.levels[0][-1].samples} == {1, 2}


async def test_an_overloaded_backend_ends_the_sweep_and_what_was_measured_is_kept(speech):
    def respond(query):
        if backend.in_flight > 2:
            raise BackendUnavailableError("Its queue is full.")
        return state_the_length(query)

    backend = FakeBackend(respond)
    sweep = Sweep(backend, speech, (1, 2), 0, "en")
    await sweep.run((1, 2, 4, 8), lambda *_: None)
    assert (len(sweep.levels), backend.in_flight) == (2, 0)
    assert sweep.failure == "The sweep stopped at 4 in flight. Its queue is full."


def test_a_folder_gives_distinct_clips_of_any_length_and_names_what_is_not_audio(tmp_path):
    (tmp_path / "day 1").mkdir()
    (tmp_path / "day 1" / "call.m4a").write_bytes(encode(say(6), "mp4", "aac"))
    (tmp_path / "notes.txt").write_text("Not audio.")
    speech = Speech([tmp_path])
    first, second = speech.clip(25), speech.clip(25)
    assert (len(first), first.dtype, first[-16_000:].std() > 0.1) == (400_000, np.float32, True)
    assert not np.array_equal(first, second)
    assert ["notes.txt" in cause for cause in speech.skipped] == [True]
    with pytest.raises(CalibrationError, match=r"notes\.txt"):
        Speech([tmp_path / "notes.txt"])


async def test_the_command_measures_a_server_and_writes_a_file_that_loads(tmp_path):
    (tmp_path / "speech.wav").write_bytes(wav(say(20)))
    output = tmp_path / "mine.yaml"
    async with MockVllm().running() as server:
        command = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "controller", "calibrate", "--openai", server.url, "-o", output),
            *("--audio", tmp_path, "--lengths", "1s, 4s", "--concurrency", "2", "--seconds", "0"),
            env=os.environ | {"OPENAI_API_KEY": "sk-for-openai", "SHORTCUE_BACKEND_API_KEY": ""},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        shown = (await command.communicate())[0].decode()
    assert (command.returncode, server.keys) == (0, {""}), shown
    assert "Measuring openai/whisper-tiny with 2 in flight" in shown
    assert "The knee is at" in shown
    assert f"{load_engine(str(output)).kind}:" in shown
    assert {len(form["samples"]) for form in server.forms} == {16_000, 64_000}


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ("--lengths 5", 2, "two or more"),
        ("--lengths 5,31", 2, "two or more"),
        ("--concurrency 0", 2, "whole numbers"),
        ("--language auto", 2, "code or name"),
        ("--audio absent.wav", 2, "absent.wav: No such file"),
        ("-o absent/engine.yaml", 2, "folder that exists"),
        ("-o policy.yaml", 2, "not calibrate's own"),
        ("", 1, "no connection could be made"),
    ],
)
def test_a_mistake_is_named_and_no_file_is_touched(tmp_path, monkeypatch, options, code, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.yaml").write_text("version: 1\n")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        result = CliRunner().invoke(app, ["calibrate", "--triton", address, *options.split()])
    assert (result.exit_code, words in result.output) == (code, True), result.output
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("policy.yaml", "version: 1\n")]
