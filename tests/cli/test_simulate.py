import json

import pytest
from typer.testing import CliRunner

from controller.cli import app

SCENARIO = "version: 1\nengine: slots8\nload:\n  - {requests: 120, rate: 40}\n"


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[red]$x^$.yaml").write_text(SCENARIO)
    return lambda *arguments: CliRunner().invoke(app, ["simulate", "[red]$x^$.yaml", *arguments])


def test_it_prints_a_table_and_writes_json_and_a_chart(simulate, tmp_path):
    result = simulate("--orders", "SJF, adaptive", "--seeds", "1", "--json", "out.json", "--chart", "out.png")
    assert result.exit_code == 0, result.output
    assert "[red]$x^$ on the modelled engine slots8" in result.stdout
    setups = json.loads((tmp_path / "out.json").read_text())["setups"]
    assert list(setups) == ["direct", "sjf", "adaptive"]
    assert setups["sjf"]["median"]["p50_s"] < setups["direct"]["median"]["p50_s"]
    assert f"{setups['sjf']['median']['p50_s']:.2f}" in result.stdout
    commands = setups["sjf"]["median"]["objectives"]["commands"]
    assert commands["requests"] and commands["holds"] == (commands["on_time"] >= 0.95)
    assert f"{commands['on_time']:.1%}" in result.stdout
    assert "deadline" in setups["adaptive"]["first_seed_decisions"][0]["scores"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_it_takes_the_users_own_files(simulate, tmp_path):
    (tmp_path / "arrivals.csv").write_text("offset_s\n0\n10\n20\n")
    (tmp_path / "durations.csv").write_text("duration_s\n30\n")
    files = ("--arrivals", "arrivals.csv", "--durations", "durations.csv", "--json", "out.json")
    assert (
        simulate(*files, "--engine", "cpu", "--policy", "batch", "--orders", "fcfs", "--jobs", "1").exit_code
        == 0
    )
    direct = json.loads((tmp_path / "out.json").read_text())["setups"]["direct"]["median"]
    assert direct["requests"] == 3
    assert direct["p50_s"] == pytest.approx(0.44 + 90 * 0.0073, rel=0.15)


def test_it_compares_overflow_with_none_on_an_engine_for_each_model(simulate, tmp_path):
    (tmp_path / "two.yaml").write_text(
        "{version: 1, objectives: [{within: 1500ms}], models: "
        "[{name: large, triton: 'a:1', overflow: {to: small}}, {name: small, triton: 'b:1'}]}"
    )
    flags = "--policy two.yaml --engine small=wide --replicas small=2 --orders adaptive --seeds 1 --jobs 1"
    result = simulate(*flags.split(), "--json", "out.json")
    assert "slots8 for large and 2 x wide for small" in result.stdout
    found = json.loads((tmp_path / "out.json").read_text())
    assert [(it["name"], it["replicas"]) for it in found["models"]] == [("large", 1), ("small", 2)]
    direct, without, moving = (each["median"] for each in found["setups"].values())
    assert direct["overflowed"] == without["overflowed"] == 0 < moving["overflowed"]
    assert moving["miss_rate"] < without["miss_rate"] / 2
    assert f"{moving['overflowed']:.1%}" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--orders", "hrnn"], "'hrrn'"),
        (["--engine", "h100x"], "no such file"),
        (["--engine", "small=cpu"], "unknown model 'small'"),
        (["--replicas", "0"], "not from 1 to"),
        (["--durations", "missing.csv"], "missing.csv: cannot be read"),
        (["--json", "nowhere/out.json"], "no folder nowhere"),
        (["--chart", "out.txt"], ".png"),
    ],
)
def test_mistakes_are_explained(simulate, arguments, cause):
    result = simulate(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_it_stops_at_an_unclear_log_and_then_says_which_columns_it_used(simulate, tmp_path):
    (tmp_path / "log.csv").write_text("offset,duration_ms,input_secs,team\n0,282,30,a\n9,300,30,b\n")
    arguments = (
        "--arrivals",
        "log.csv",
        "--orders",
        "fcfs",
        "--seeds",
        "1",
        "--jobs",
        "1",
        "--engine",
        "cpu",
    )
    unclear = simulate(*arguments)
    assert (unclear.exit_code, "'duration_ms' and 'input_secs'" in unclear.stderr) == (2, True)
    result = simulate(*arguments, "--columns", "audio=input_secs,tenant=team", "--json", "out.json")
    assert "Columns: time=offset, audio=input_secs, tenant=team; none for class" in result.stdout
    found = json.loads((tmp_path / "out.json").read_text())
    assert found["rows"] == {"read": 2, "skipped": 0, "rounded_to_s": None}
    assert found["columns"]["audio"] == ["input_secs"]
    assert found["setups"]["direct"]["median"]["p50_s"] == pytest.approx(0.44 + 90 * 0.0073, rel=0.15)


def test_a_log_that_no_objective_covers_is_not_called_on_time(simulate, tmp_path):
    (tmp_path / "log.csv").write_text("offset,duration,type\n0,2,command\n1,,command\n9,3,command\n")
    (tmp_path / "p.yaml").write_text("version: 1\nobjectives: [{match: {class: command}, within: 1s}]\n")
    arguments = ("--arrivals=log.csv", "--policy=p.yaml", "--orders=fcfs", "--seeds=1", "--jobs=1")
    unnamed, named = simulate(*arguments).stdout, simulate(*arguments, "--columns", "class=type").stdout
    assert "Rows: 2 read, 1 skipped (1 with no duration, first at log.csv:3)." in unnamed
    assert "No objective covers any request" in unnamed and "0.0%" not in unnamed
    assert "Name one of 'type' with --columns class=NAME." in unnamed
    assert "100.0%" in named and "covers" not in named
