"""The search for the highest rate, and the sweep of tunings."""

import itertools
import random

import pytest

from controller.backends.embedded import Tuning
from controller.bench.benchmark import parse_axes, variations
from controller.bench.loads import Load, RateSearch, Step, kept_up, steady_load
from controller.bench.report import highest_rate


def searched(limit_per_s):
    search = RateSearch("any", 30)
    while rate := search.next_rate(10):
        search.add(Step(rate, 100, 1, 2, ["tail"] * (rate > limit_per_s), True, True))
    return search


@pytest.mark.parametrize("limit_per_s", [2.2, 7, 10, 12.3, 31])
def test_the_search_brackets_the_limit_closely(limit_per_s):
    search = searched(limit_per_s)
    assert search.highest_per_s <= limit_per_s < search.fails_at_per_s <= 1.08 * search.highest_per_s


@pytest.mark.parametrize(("limit_per_s", "words"), [(0, "below 0.58"), (1e9, "at least 171")])
def test_a_search_that_finds_no_edge_ends_and_says_so(limit_per_s, words):
    assert highest_rate(searched(limit_per_s)).startswith(words)


@pytest.mark.parametrize(("load", "level"), [(0.7, True), (1.2, False)])
def test_a_backlog_that_grows_fails_a_step_whatever_the_latencies(load, level):
    rng, stays, free_s = random.Random(1000), [], 0.0
    for start_s in itertools.accumulate(rng.expovariate(20 * load) for _ in range(800)):
        free_s = max(free_s, start_s) + 1 / 20
        stays.append((start_s, free_s))
    assert kept_up(stays, first_s=10) is level


def test_a_step_has_the_requests_of_the_users_load(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "version: 1\ndurations: [2s, 45s]\nload:\n  - {for: 9s, rate: 9, languages: {no: 1, hi: 1}}\n"
        "besides: [{audio: 10min, count: 20, tenant: calls, class: batch}]"
    )
    arrivals, scored = steady_load(Load(str(tmp_path / "mine.yaml")), 50, 30, tmp_path).draw()
    kinds = {(each.audio_s, each.attributes.tenant, each.attributes.request_class) for each in arrivals}
    assert kinds == {(2, "default", "default"), (45, "default", "default"), (600, "calls", "batch")}
    assert {each.attributes.language for each in arrivals} == {"no", "hi"}
    assert sum(scored) == pytest.approx(50 * 30, rel=0.1)


@pytest.mark.parametrize("capacity_per_s", [0.05, 1.5, 400])
def test_the_default_load_overloads_any_engine_for_a_while(tmp_path, capacity_per_s):
    load = Load(str(tmp_path / "burst.yaml"), is_fitted=True)
    load.fit(capacity_per_s)
    phases = load.read().phases
    assert phases[-1].rate < capacity_per_s < max(phase.rate for phase in phases)
    assert sum(phase.duration_s for phase in phases) <= 180


def test_each_tuning_of_a_sweep_differs_from_the_baseline_in_one_setting():
    axes = parse_axes(["threads", "Batch=1, 4", "compute_type=float32"])
    assert variations(Tuning("cpu", 1, 4, 1, "int8"), axes, cores=4) == {
        "threads 1": Tuning("cpu", 1, 1, 1, "int8"),
        "threads 2": Tuning("cpu", 1, 2, 1, "int8"),
        "batch 4": Tuning("cpu", 1, 4, 4, "int8"),
        "compute-type float32": Tuning("cpu", 1, 4, 1, "float32"),
    }
