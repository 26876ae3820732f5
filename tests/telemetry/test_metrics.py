"""/metrics of the whole daemon, and the counting behind it."""

import asyncio
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest

from controller.backends.backend import EncoderPass
from controller.control.regimes import Cause
from controller.core.replicas import Fault
from controller.core.request import Attributes, Outcome, Task
from controller.core.scheduler import Scheduler
from controller.service.record import Frontend, RequestRecord, Stage, StageClock
from controller.telemetry.metrics.catalog import CATALOG, Histogram
from controller.telemetry.metrics.collector import _RECENT_S, RequestMetrics
from controller.telemetry.traffic import Traffic
from tests.support.fake_backend import FakeBackend, state_the_length, until
from tests.support.prometheus import samples
from tests.support.whole_daemon import policy_of, upload, whole_daemon

MANUAL = Path(__file__).parents[2] / "docs/monitoring.md"
ODD = 'say "hi" \\ {x}'
SHORT = {"name": ODD, "within": "77s", "match": {"max_audio": "5s"}}


async def scrape(http, headers=None):
    return samples(await (await http.get("/metrics", headers=headers)).text())


def nonzero(values, name):
    return {key[1:]: value for key, value in values.items() if key[0] == name and value}


def ended(latency_s, outcome=Outcome.COMPLETED, *, at_s=1000.0, audio_s=2.0, **attributes):
    stages = StageClock(at_s - latency_s, now=lambda: at_s)
    stages.enter(Stage.INFERENCE, stages.started_s)
    record = RequestRecord(
        frontend=Frontend.HTTP,
        route="",
        stages=stages,
        attributes=Attributes(**attributes),
        audio_s=audio_s,
        outcome=outcome,
    )
    record.close()
    return record


async def test_windows_are_counted_by_their_encoder_pass(tmp_path):
    passes = iter([EncoderPass.SHORT, EncoderPass.REDONE, EncoderPass.SHORT])
    backend = FakeBackend(lambda query: replace(state_the_length(query), encoder_pass=next(passes)))
    async with whole_daemon([backend], tmp_path, order="sjf") as (_, http):
        assert [await upload(http, 2) for _ in range(3)] == [200] * 3
        assert nonzero(await scrape(http), "encoder_passes_total") == {("short",): 2, ("redone",): 1}


async def test_every_request_is_counted_once_wherever_it_is_refused(tmp_path):
    backend = FakeBackend()
    tenants = [
        {"name": ODD, "keys": ["key-of-the-app-0001"], "may": ["transcribe", "monitor"]},
        {"name": "trial", "keys": ["key-of-the-trial-0002"], "max_requests": 1},
    ]
    app, trial = ({"Authorization": f"Bearer {tenant['keys'][0]}"} for tenant in tenants)
    keys = {"access": {"tenants": tenants}, "queue": {"max_requests": 2}, "audio": {"max_upload": "500kB"}}
    async with whole_daemon([backend], tmp_path, order="sjf", objectives=[SHORT], **keys) as (daemon, http):
        assert [await upload(http, 1), await upload(http, 20, app)] == [401, 413]
        backend.gate.clear()
        accepted = [asyncio.create_task(upload(http, 2, trial))]
        await until(lambda: backend.in_flight)
        assert await upload(http, 1, trial) == 429
        accepted.append(asyncio.create_task(upload(http, 9, app)))
        await until(lambda: len(daemon.dispatcher.scheduler.queue))
        assert await upload(http, 1, app) == 429
        during = await scrape(http, app)
        backend.gate.set()
        await asyncio.gather(*accepted)
        assert (await http.get("/metrics")).status == 401
        after = await scrape(http, app)

    assert nonzero(after, "requests_total") == {
        ("http", outcome): 2 for outcome in ("completed", "invalid", "rejected")
    }
    assert nonzero(after, "tenant_requests_total") == {
        ("default", "invalid", "default"): 1,
        ("default", "invalid", ODD): 1,
        **{("default", outcome, name): 1 for outcome in ("completed", "rejected") for name in (ODD, "trial")},
    }
    assert list(nonzero(after, "errors_total").values()) == [1] * 4
    assert nonzero(after, "objective_requests_total") == {(ODD, "met"): 1, (ODD, "missed"): 1}
    assert after["objective_attainment_ratio", ODD] == 0.5  # the quota's refusal does not count
    assert after["request_latency_seconds_bucket", "default", "77.0", "trial"] == 1
    assert after["stage_seconds_bucket", "77.0", "queueing"] == after["window_seconds_count",] == 2
    assert after["audio_seconds_total", "default", ODD] == 9
    assert after["kappa", "en", "transcribe"] == pytest.approx(3)
    in_stages_s = sum(nonzero(after, "stage_seconds_sum").values()) - after["stage_seconds_sum", "capture"]
    assert in_stages_s == pytest.approx(sum(nonzero(after, "request_latency_seconds_sum").values()))

    gauges = ("open_requests", "queued_requests", "utilisation_ratio", "replicas_up")
    assert [during[name,] for name in gauges] == [2, 1, 1, 1]
    assert [after[name,] for name in gauges] == [0, 0, 0, 1]
    assert during["backlog_seconds",] > after["backlog_seconds",] == 0
    assert during["queued_audio_seconds",] > after["queued_audio_seconds",] == 0
    assert nonzero(after, "order") == {("sjf",): 1}
    assert nonzero(after, "fill") == {("normal",): 1}
    assert [after["capacity_bound_windows_per_second", end] for end in ("lower", "upper")] == [0, math.inf]


async def test_series_follow_reloads_and_replicas(tmp_path):
    dropped = {"name": "dropped", "within": "33s"}
    async with whole_daemon([FakeBackend()], tmp_path, objectives=[SHORT, dropped]) as (daemon, http):
        await upload(http, 2)
        objectives = [SHORT | {"within": "88s"}, {"name": "new", "within": "1h"}]
        daemon.services.policy.replace(policy_of(mode="observe", objectives=objectives))
        await daemon.dispatcher.fleet.add(FakeBackend(address="fake:2"))
        daemon.dispatcher.fleet.retire("fake:1")
        await until(
            lambda: (
                [(each.backend.address, each.up) for each in daemon.dispatcher.fleet.endpoints]
                == [("fake:2", True)]
            )
        )
        await upload(http, 2)
        values = await scrape(http)
        daemon.dispatcher.fleet.retire("fake:2")
        await until(lambda: not daemon.dispatcher.fleet.endpoints)
        without_replicas = await scrape(http)

    assert nonzero(values, "objective_requests_total") == {(ODD, "met"): 2, ("new", "met"): 1}
    assert not [key for key in values if {"dropped", "33.0", "77.0", "fake:1"} & set(key)]
    assert values["request_latency_seconds_bucket", "default", "88.0", "default"] == 2
    assert nonzero(values, "mode") == {("observe",): 1}
    assert nonzero(values, "policy_reloads_total") == {("applied",): 1}
    assert nonzero(values, "replica_up") == {("fake:2",): 1}
    assert [without_replicas[name,] for name in ("replicas_up", "ready", "utilisation_ratio")] == [0, 0, 0]


def test_one_refused_unread_misses_each_objective_that_it_may_have_matched():
    matches = {
        "short": {"max_audio": "5s"},
        "long French": {"min_audio": "1h", "language": "fr"},
        "its tenant": {"tenant": "app"},
        "another tenant": {"tenant": "web"},
        "another task": {"task": "translate"},
    }
    objectives = [{"name": name, "within": "1s", "match": match} for name, match in matches.items()]
    metrics = RequestMetrics(policy_of(objectives=objectives))
    metrics.count(ended(0, Outcome.REJECTED, audio_s=math.nan, tenant="app", task=Task.TRANSCRIBE))
    counted = [key for key, count in metrics.read()["objective_requests_total"].items() if count]
    assert counted == [("short", "missed"), ("long French", "missed"), ("its tenant", "missed")]


def test_attainment_allows_for_length_and_forgets_after_five_minutes():
    policy = policy_of(objectives=[{"name": "all", "within": "1s", "per_audio_second": "1s"}])
    metrics = RequestMetrics(policy)
    scheduler = Scheduler(policy.settings())
    traffic = Traffic(scheduler)
    for record in (ended(4, audio_s=2, at_s=1000), ended(4, audio_s=3, at_s=1200)):
        metrics.count(record)
        traffic.ended(record)
    [objective] = scheduler.settings.objectives
    shares = [traffic.attainment(objective, now - _RECENT_S).on_time for now in (1200, 1400, 1600)]
    assert shares == [0.5, 1, None]
    assert dict(metrics.read()["objective_allowance_used_ratio"]["all"].buckets())["1.0"] == 1


def test_names_that_the_policy_lacks_make_one_series():
    metrics = RequestMetrics(policy_of())
    for number in range(50):
        metrics.count(ended(1, tenant=f"tenant {number}", request_class=f"class {number}"))
    assert metrics.read()["audio_seconds_total"] == {("default", "default"): 0, ("other", "other"): 100}


def test_a_histogram_keeps_its_counts_when_its_edges_change():
    histogram = Histogram([1, 2, 5])
    for value in (1, 1.5, 4, 9):
        histogram.observe(value)
    histogram.set_edges([1, 3, 5])
    histogram.observe(3)
    assert histogram.buckets() == [("1.0", 1), ("3.0", 3), ("5.0", 4), ("+Inf", 5)]


def test_the_manual_has_each_metric_as_the_code_does():
    manual = MANUAL.read_text(encoding="utf-8")
    rows = [
        f"| `{name}` | {spec.kind} | {', '.join(f'`{label}`' for label in spec.labels)} | {spec.meaning} |"
        for name, spec in CATALOG.items()
    ]
    assert re.findall(r"^\| `\w+` \| (?:counter|gauge|histogram) \|.*", manual, re.MULTILINE) == rows
    for label, values in (("reason", Cause), ("cause", Fault)):
        assert f"| `{label}` | {', '.join(f'`{value}`' for value in values)} |" in manual
