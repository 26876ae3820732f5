import json
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from controller.capacity import replay
from controller.capacity.summary import judge
from controller.cli import app
from controller.policy import load_policy
from controller.simulation.engines import SlotsModel
from tests.support.traced import Recording, poisson

ENGINE = SlotsModel(2, 0.1, 0.01)  # about 6 requests a second
LOAD = poisson((10, 3), (8, 14), (10, 3))
POLICY = """version: 1
mode: observe
order: sjf
objectives:
  - {name: "[/red]$x^$", match: {max_audio: 5s}, percentile: 90, within: 1s}
  - {name: all, percentile: 95, within: 15s}
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(replay, "_MOST_RUNS", 1)

    def run(*arguments, policy=POLICY):
        Path("policy.yaml").write_text(policy)
        result = CliRunner().invoke(
            app, ["plan", *arguments, "--policy", "policy.yaml", "--json", "out.json"]
        )
        result.said = " ".join(result.output.split())
        result.found = json.loads(Path("out.json").read_text()) if Path("out.json").exists() else None
        return result

    return run


def plain(rows, header="offset_s,duration_s"):
    Path("plain.csv").write_text("\n".join([header, *rows]))
    return "plain.csv"


def test_a_recorded_trace_is_enough_to_plan_from(plan, tmp_path):
    observing = Recording(ENGINE, LOAD)
    observing.save(tmp_path / "trace.csv")
    result = plan("trace.csv", "--chart", "out.png")
    assert result.exit_code == 0, result.output
    traced, doubled = result.found["needs"]
    counts = [
        need[side]["replicas"] for need in (traced, doubled) for side in ("with_shortcue", "round_robin")
    ]
    assert counts[0] < counts[1] < counts[3] and counts[0] <= counts[2] < counts[3]
    assert f"as traced {counts[0]} {counts[1]} with one down {counts[0] + 1} {counts[1] + 1}" in result.said
    for search in (traced["round_robin"], doubled["with_shortcue"]):
        held = {it["replicas"]: all(o["holds"] for o in it["objectives"].values()) for it in search["tried"]}
        assert held[search["replicas"]] and not held.get(search["replicas"] - 1, search["replicas"] > 1)
    assert "[/red]$x^$" in result.stdout
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    settings = replace(load_policy("policy.yaml").settings(), observing=False)
    # A daemon keeps what it learned while observing. One burst's median moves by a fifth by chance alone.
    profiles = [replica.profile for replica in observing.scheduler.replicas]
    runs = [Recording(ENGINE, LOAD, settings, seed=seed, profiles=profiles).requests for seed in range(1, 6)]
    reached = judge(runs, ())
    predicted = traced["with_shortcue"]["tried"][0]
    assert (predicted["p50_s"], predicted["p95_s"]) == pytest.approx((reached.p50_s, reached.p95_s), rel=0.2)
    assert result.found["recorded"]["p50_s"] > 2 * reached.p50_s


def test_a_plain_trace_needs_an_engine(plan):
    trace = plain(f"{number // 4},3" for number in range(120))
    refused = plan(trace)
    assert refused.exit_code == 2 and "says nothing of the engine's speed" in refused.said
    result = plan(trace, "--engine", "cpu", "--growth", "1", "--sample", "100")
    (need,) = result.found["needs"]
    assert need["with_shortcue"]["replicas"] == 3  # 4 a second, of half a second each, with room for chance
    assert "rounded to 1 s" in result.said and "the 100 requests around" in result.said


def test_a_sample_too_short_for_the_backlog_to_show_does_not_lower_the_count(plan):
    trace = plain(f"{number / 9},3" for number in range(10_000))  # of half a second each
    policy = "version: 1\norder: fcfs\nobjectives: [{name: all, within: 60s}]"
    result = plan(trace, "--engine", "cpu", "--sample", "100", policy=policy)
    counts = [
        [need[side]["replicas"] for side in ("with_shortcue", "round_robin")]
        for need in result.found["needs"]
    ]
    assert counts == [[5, 5], [9, 9]]
    assert "fewer than 5 replicas cannot keep up" in result.said


def test_an_objective_that_no_count_meets_is_explained_and_the_others_are_planned(plan):
    policy = POLICY.replace("within: 1s", "within: 0.2s") + "  - {name: none, match: {tenant: x}, within: 1s}"
    result = plan(
        plain(f"{number},3" for number in range(40)), "--engine", "cpu", "--growth", "1", policy=policy
    )
    assert result.exit_code == 1
    assert "even alone on an idle replica, only 0.0% of its requests are on time" in result.said
    assert "Objective 'none' covers no request" in result.said
    search = result.found["needs"][0]["with_shortcue"]
    assert (result.found["version"], search["replicas"]) == (2, 1)
    assert search["tried"][0]["objectives"] == {
        "[/red]$x^$": {"requests": 40, "on_time": 0.0, "holds": False},
        "all": {"requests": 40, "on_time": 1.0, "holds": True},
        "none": {"requests": 0, "on_time": None, "holds": True},
    }


def test_a_policy_that_refuses_too_much_is_named_as_the_cause(plan):
    trace = plain(f"{number / 10},3" for number in range(40))
    result = plan(trace, "--engine", "cpu", "--growth", "1", policy=POLICY + "queue: {max_requests: 2}")
    assert result.exit_code == 1
    assert result.found["needs"][0]["with_shortcue"]["replicas"] is None
    assert "requests are refused; see `queue`" in result.said


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("offset_s", ["1", "2"], "does not say how long each recording is"),
        ("time,duration", ["2026-03-01,3", "2026-03-01,4"], "arrive at one moment"),
    ],
)
def test_a_trace_that_cannot_be_planned_from_says_why(plan, header, rows, message):
    result = plan(plain(rows, header), "--engine", "a100")
    assert result.exit_code == 2 and message in result.said


def test_it_reads_the_chosen_columns_and_says_which(plan):
    path = plain([f"{second}.5,282,2000" for second in range(10)], "received,duration,wav_ms")
    result = plan(path, "--engine", "a100", "--growth", "1", "--columns", "time=received,audio=wav_ms")
    assert "Columns: time=received, audio=wav_ms; none for tenant, class" in result.said
    assert (result.found["trace"]["audio_s"], result.found["columns"]["audio"]) == (20, ["wav_ms"])


TWO_MODELS = """version: 1
order: deadline
objectives: [{name: all, percentile: 95, within: 5s}]
models:
  - {name: large, triton: big:8001, overflow: {to: small}}
  - {name: small, triton: small:8001, aliases: [tiny]}
"""


def test_it_finds_how_many_of_a_small_model_stand_in_for_a_large_replica(plan):
    asked = ["large", "whisper-1", "older", "large"] * 5 + ["tiny"]
    trace = plain((f"{at / 2.4},5,{asked[at % 21]}" for at in range(168)), "offset_s,duration_s,model")
    result = plan(trace, "--engine", "cpu", "--engine", "small=slots8", "--growth", "1", policy=TWO_MODELS)
    assert result.exit_code == 0, result.output
    models, (without, fewer) = result.found["models"], result.found["mixes"]
    assert {name: it["trace"]["requests"] for name, it in models.items()} == {"large": 160, "small": 8}
    assert [it["modelled_engine"]["source"] for it in models.values()] == ["cpu", "slots8"]
    assert (without["replicas"], fewer["replicas"]) == ({"large": 2, "small": 1}, {"large": 1, "small": 1})
    assert fewer["holds"] and 0.1 < fewer["overflowed"] < 0.3  # one replica serves 1.8 of 2.3 a second
    assert f"with overflow 1 1 {fewer['overflowed']:.1%}" in result.said
    assert "40 requests ask for models that the policy does not list, such as 'older'" in result.said


@pytest.mark.parametrize(
    ("engine", "cause"), [("large=cpu", "give --engine small=FILE"), ("smal=cpu", "did you mean 'small'")]
)
def test_each_model_needs_an_engine(plan, engine, cause):
    result = plan(plain(["0,5", "1,5"]), "--engine", engine, policy=TWO_MODELS)
    assert result.exit_code == 2 and cause in result.said
