import statistics
from collections import Counter

import pytest

from controller.capacity.scenario import ScenarioError, draw_workload, load_engine, load_scenario
from controller.capacity.simulate import run_trial
from controller.capacity.summary import summarise
from controller.core.request import Attributes, Outcome, Request
from controller.core.slo import Objective
from controller.policy import PolicyError
from controller.policy.document import ready_files
from controller.traces.format import RequestRow


def between(arrivals, from_s, to_s):
    return [arrival for arrival in arrivals if from_s <= arrival.at_s < to_s]


@pytest.mark.parametrize("name", sorted(ready_files("scenarios").keys() - {"bursty"}))
def test_a_seed_decides_the_workload(name):
    first, again, other = (draw_workload(load_scenario(name), seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_seed_decides_the_whole_run():
    assert len({run_trial(load_scenario("paper"), "deadline", 3).summary for _ in range(2)}) == 1


@pytest.mark.parametrize(
    ("span_s", "rate", "audio_s"), [((0, 60), 10, 7.3), ((140, 200), 14.5, 14.2), ((240, 280), 22.5, 3.7)]
)
def test_phases_have_their_rates_and_lengths(span_s, rate, audio_s):
    arrivals = between(draw_workload(load_scenario("drift"), 0).arrivals, *span_s)
    assert len(arrivals) / (span_s[1] - span_s[0]) == pytest.approx(rate, rel=0.12)
    assert statistics.fmean(arrival.audio_s for arrival in arrivals) == pytest.approx(audio_s, rel=0.08)


def test_languages_have_their_shares_and_kappas():
    arrivals = between(draw_workload(load_scenario("languages"), 0).arrivals, 120, 240)
    hindi = [arrival.tokens_per_s for arrival in arrivals if arrival.attributes.language == "hi"]
    assert len(hindi) / len(arrivals) == pytest.approx(0.5, abs=0.05)
    assert statistics.fmean(hindi) == pytest.approx(12, rel=0.05)


def test_warm_ups_repeats_and_extras():
    assert Counter(draw_workload(load_scenario("paper"), 0).scored) == {False: 500, True: 500}
    assert sum(phase.duration_s for phase in load_scenario("switching").phases) == 1200
    for name, audio_s, count in (("files", 1800, 6), ("starvation", 30, 11)):
        assert [a.audio_s for a in draw_workload(load_scenario(name), 0).arrivals].count(audio_s) == count


def test_a_trace_is_needed_sped_up_or_taken_as_it_is():
    with pytest.raises(ScenarioError, match="--arrivals"):
        draw_workload(load_scenario("bursty"), 0)
    trace = [RequestRow(offset_s, 4.0, attributes=Attributes(language="de")) for offset_s in (0, 10, 100)]
    for name, times_s in (("bursty", [0, 0.05, 0.5]), ("files", [0, 10, 100])):
        arrivals = draw_workload(load_scenario(name).replaying(trace), 0).arrivals
        assert [arrival.at_s for arrival in arrivals] == pytest.approx(times_s)
        assert {(arrival.audio_s, arrival.attributes.language) for arrival in arrivals} == {(4.0, "de")}


def test_phases_and_extras_have_their_own_lengths_tenants_and_classes_unless_a_trace_names_them(tmp_path):
    (tmp_path / "night.yaml").write_text(
        "version: 1\ndurations: [9s]\nload:\n"
        "- {requests: 5, rate: 2, durations: [2s], tenant: app, class: command}\n"
        "- {trace: true, tenant: web, class: live}\n"
        "besides: [{audio: 10min, count: 3, at: 0s, class: batch}]"
    )
    trace = [RequestRow(0, attributes=Attributes(tenant="mine"))]
    arrivals = draw_workload(load_scenario(str(tmp_path / "night.yaml")).replaying(trace), 0).arrivals
    assert [(each.audio_s, each.attributes.tenant, each.attributes.request_class) for each in arrivals] == [
        *[(600, "default", "batch")] * 3,
        *[(2, "app", "command")] * 5,
        (9, "mine", "live"),
    ]
    assert arrivals[2].at_s == 0


def test_an_engine_file_is_found_beside_its_scenario(tmp_path):
    (tmp_path / "mine.yaml").write_text("version: 1\nslots: {count: 3, fixed: 0.2 s, per_token: 5ms}\n")
    (tmp_path / "load.yaml").write_text("version: 1\nengine: mine.yaml\nload:\n- {for: 1 min, rate: 2}\n")
    assert load_scenario(str(tmp_path / "load.yaml")).engine.slots == 3


@pytest.mark.parametrize(
    ("load", "text", "message"),
    [
        (load_scenario, "load:\n- {for: 60s, rat: 2}", r":3: load\[0\].rat: .*'rate'"),
        (load_scenario, "load:\n- {for: 60s}", r":3: load\[0\]: `for` needs a `rate`"),
        (load_scenario, "load:\n- {for: 60s, requests: 5, rate: 2}", "exactly one of"),
        (load_scenario, "load:\n- {for: 1000 h, rate: 100}", "more than 2,000,000"),
        (load_scenario, "engine: a10\nload:\n- {for: 1s, rate: 1}", "did you mean 'a100'"),
        (load_scenario, "load: [{trace: true}]\nbesides: [{audio: 1s, every: 1s, at: 0s}]", "with `count`"),
        (load_engine, "noise: 0.1", "either a `batching` section or a `slots` section"),
    ],
)
def test_mistakes_are_explained(tmp_path, load, text, message):
    (tmp_path / "file.yaml").write_text(f"version: 1\n{text}\n")
    with pytest.raises(PolicyError, match=message):
        load(str(tmp_path / "file.yaml"))


def test_a_summary_counts_refusals_as_misses_and_judges_each_period():
    def request(arrived_s, latency_s, outcome=Outcome.COMPLETED):
        return Request(arrived_s, 1, outcome=outcome, ended_s=arrived_s + latency_s)

    requests = [
        request(0, 1),
        request(1, 3),
        request(30, 3),
        request(31, 0, Outcome.REJECTED),
        request(32, 1),
    ]
    summary = summarise(requests, [Objective("median", 50, 2.0)])
    assert (summary.refused, summary.miss_rate, summary.periods_held) == (1, 0.6, 0.5)
    assert (summary.p50_s, summary.max_s, summary.throughput_per_s) == (2, 3, 4 / 33)
