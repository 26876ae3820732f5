import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from controller.cli import app

SCENARIO = """
version: 1
policy:
  objectives: [{name: zoes, match: {tenant: Zoë, class: urgent}, within: 1h}]
load:
  - {requests: 4, rate: 20, scored: false}
  - {requests: 13, rate: 20}
  - {requests: 7, rate: 20, tenant: Zoë, class: urgent}
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--setup adaptiv", "did you mean 'adaptive'"),
        ("papr", "did you mean 'paper'"),
        ("--sweep thread=2", "did you mean 'threads'"),
        ("--sweep batch=0", "whole numbers"),
        ("--engine a100 --sweep threads", "a modelled engine takes no"),
        ("--triton 127.0.0.1:1 --threads 2", "embedded Whisper only"),
        ("--triton nowhere", "not HOST:PORT"),
        ("--triton-metrics 127.0.0.1:1", "goes with --triton"),
        ("--audio .", "no audio"),
        ("--out gone/report.html", "no folder gone"),
        ("overflow --model smal=tiny", "did you mean 'small'"),
        ("overflow --setup direct", "reaches only the first model"),
        ("overflow --sweep threads", "with one model"),
        ("--device tpu", "cpu or cuda"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(tmp_path, arguments, cause):
    result = CliRunner().invoke(app, ["bench", *arguments.split()], env={"COLUMNS": "300"})
    assert result.exit_code == 2 and cause in " ".join(result.output.replace("│", "").split())
    assert not list(tmp_path.iterdir())


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "locust", None)
    result = CliRunner().invoke(app, ["bench"])
    assert result.exit_code == 2 and "pip install '.[locust]'" in result.output


@pytest.mark.triton
def test_ctrl_c_keeps_the_runs_that_were_measured_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "short.yaml").write_text(SCENARIO, "utf-8")
    (tmp_path / "mine.yaml").write_text("{version: 1, order: sjf, api: {aliases: [ours]}}")
    (tmp_path / "temporary").mkdir()
    command = [sys.executable, "-m", "controller", "bench", "short.yaml", "--out", "a report.html"]
    command += ["--setup", "direct,mine.yaml,adaptive"]
    variables = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=variables
    ) as bench:
        said = ""
        while "adaptive: sending" not in said:
            said += (line := bench.stderr.readline())
            assert line, said
        children = psutil.Process(bench.pid).children(recursive=True)
        bench.send_signal(signal.SIGINT)
        assert "Traceback" not in bench.stderr.read()
        assert "direct 7 100.0% holds" in " ".join(bench.stdout.read().split())
    assert bench.returncode == 130
    assert children and not psutil.wait_procs(children, timeout=30)[1]
    assert not list((tmp_path / "temporary").iterdir())

    results = json.loads((tmp_path / "a report.json").read_text())
    (engine,) = results["engines"]
    direct, sjf, *_ = engine["runs"]  # on a busy machine, the signal can come late
    assert engine["facts"]["modelled"] and engine["facts"]["server"].startswith("triton 2.")
    for run in (direct, sjf):
        assert run["warm_up_requests"] == 4
        assert run["latency_s"]["count"] == run["first_text_s"]["count"] == 20
        (zoes,) = run["objectives"]
        assert (zoes["requests"], zoes["latency_s"]["count"], zoes["holds"]) == (7, 7, True)
    assert direct["audio_s"] == sjf["audio_s"]
    assert 0 < sjf["work"]["inference_rtf"] < sjf["work"]["request_rtf"]
    assert {moment["order"] for moment in sjf["timeline"]} - {None} == {"sjf"}
    assert "It was interrupted" in (tmp_path / "a report.html").read_text("utf-8")
