import importlib
import json
import math
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as runner
from benchmarks.catalog import BENCHMARKS, Benchmark
from benchmarks.page import PAGE, render_page
from benchmarks.results import RESULTS, Figure, Measurement, read_results

MOST_WORDS = 2300


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == render_page(read_results(RESULTS)), "run: python -m benchmarks page"


def test_the_page_is_short():
    assert len(re.findall(r"[^\s|]*\w[^\s|]*", PAGE.read_text("utf-8"))) <= MOST_WORDS


def test_every_benchmark_has_a_result_or_is_listed_as_never_run():
    paragraphs = [each for each in PAGE.read_text("utf-8").split("\n\n") if each.startswith("**Never run")]
    never_run = re.findall(r"`(\w+)`", " ".join(paragraphs))
    assert sorted([*read_results(RESULTS), *never_run]) == sorted(BENCHMARKS)


@pytest.mark.parametrize("benchmark", BENCHMARKS.values(), ids=list(BENCHMARKS))
def test_every_benchmark_imports_and_its_smoke_run_is_not_kept(benchmark):
    if benchmark.subject == "gpu":
        pytest.importorskip("torch")
    run = runner.prepare(benchmark, benchmark.smoke.split())
    assert callable(run.module.measure)
    assert not run.unknown
    assert not run.is_standard


@pytest.mark.parametrize("module", ["fuzz.targets", "gpu.vllm_cpu", "rivals.tuning"])
def test_the_programs_beside_them_import(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "atheris", SimpleNamespace(instrument_imports=lambda **_: nullcontext()))
    assert callable(importlib.import_module(f"benchmarks.{module}").main)


@pytest.mark.parametrize(
    ("figure", "comparison", "verdict"),
    [
        (Figure("", 1, baselines={"a": 2, "b": 3}, target=1), "better", "met"),
        (Figure("", 2.5, baselines={"a": 2, "b": 3}, target=2), "worse", "missed"),
        (Figure("", 2.05, baselines={"a": 2}), "level", None),
        (Figure("", 90, baselines={"a": 50, "b": 99}, better="higher", target=80), "worse", "met"),
        (Figure("", math.nan, better="higher", target=80), None, "missed"),
    ],
)
def test_a_figure_is_judged_against_its_best_baseline_and_its_target(figure, comparison, verdict):
    assert (figure.comparison, figure.verdict) == (comparison, verdict)


@pytest.fixture
def committed(tmp_path, monkeypatch):
    """The folder of results, with one benchmark, `echo`, whose latency is its option."""

    def add_options(parser):
        parser.add_argument("--seconds", type=float, default=1)
        parser.add_argument("--data", type=type(tmp_path))

    def measure(options):
        return Measurement("It echoes.", [Figure("P50", options.seconds, "s", {"Rival": 2}, target=3)])

    module = SimpleNamespace(add_options=add_options, measure=measure)
    monkeypatch.setitem(sys.modules, "benchmarks.overhead.echo", module)
    monkeypatch.setitem(BENCHMARKS, "echo", Benchmark("echo", "overhead.echo", "", "none", 0, "--seconds 2"))
    monkeypatch.setattr(runner, "RESULTS", tmp_path / "committed")
    return tmp_path / "committed"


def test_a_standard_run_is_kept_without_the_paths_of_its_machine(committed):
    assert runner.main(["run", "echo", "--data", "/somewhere"]) == 0
    assert read_results(committed)["echo"]["command"] == "python -m benchmarks run echo --data PATH"


@pytest.mark.parametrize("options", [["--smoke"], ["--seconds", "2"]])
def test_other_runs_are_kept_only_where_asked(committed, tmp_path, options):
    runner.main(["run", "echo", *options])
    runner.main(["run", "echo", *options, "--out", str(tmp_path)])
    assert not committed.exists()
    assert read_results(tmp_path)["echo"]["command"].endswith("echo --seconds 2.0")


@pytest.mark.parametrize("arguments", [["echo", "--second", "2"], ["ohce"], []])
def test_a_mistyped_command_runs_nothing(committed, arguments):
    with pytest.raises(SystemExit):
        runner.main(["run", *arguments])
    assert not committed.exists()


def test_a_loss_fails_the_run_and_is_bold_on_the_page(committed, tmp_path):
    assert runner.main(["run", "echo", "--seconds", "4.5", "--out", str(committed)]) == 1
    runner.main(["page", "--out", str(tmp_path / "page.md")])
    assert "|P50 (s)|4.50|2|**worse**; **misses ≤3**|" in (tmp_path / "page.md").read_text("utf-8")


def test_a_result_of_another_version_is_refused(tmp_path):
    (tmp_path / "burst.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(SystemExit, match="version 1"):
        read_results(tmp_path)
