"""`shortcue rules`, judged by promtool."""

import json
import re
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from controller.cli import app
from controller.policy import ready_policies
from controller.telemetry.metrics.catalog import CATALOG
from tests.support.prometheus import needs_prometheus, promtool

DOCS = Path(__file__).parents[2] / "docs"
ODD_NAMES = ['say "hi" \\ {x}', "{{ $value }} `{{", "a: #b 'c' %s", "null", ".*", "дзвінки 🎙 👩\u200d💻"]
BURNING, SLIPPING = "ShortcueObjectiveBurning", "ShortcueObjectiveSlipping"
DAEMON = {"job": "asr", "instance": "a:8080"}
REPLICA = DAEMON | {"replica": "triton:8001"}


def rules(*arguments):
    result = CliRunner().invoke(app, ["rules", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout_bytes.decode()


def all_rules(text):
    return [rule for group in yaml.safe_load(text)["groups"] for rule in group["rules"]]


def series(metric, values, **labels):
    matchers = ",".join(f"{name}={json.dumps(text, ensure_ascii=False)}" for name, text in labels.items())
    return {"series": f"{metric}{{{matchers}}}", "values": values}


def traffic(objective, *spells, job="asr"):
    """Each spell is minutes, and the requests met and missed in each of them."""
    for result, column in (("met", 1), ("missed", 2)):
        totals = [0]
        for spell in spells:
            totals += [totals[-1] + spell[column] * (minute + 1) for minute in range(spell[0])]
        values = " ".join(map(str, totals))
        yield series("shortcue_objective_requests_total", values, job=job, objective=objective, result=result)


def firing(at, *alerts):
    """Exactly these fire. Each is a name and the labels beside its severity."""
    expected = [
        {"labels": series("", "", alertname=name, **labels)["series"], "value": 1} for name, labels in alerts
    ]
    expression = 'count without (alertstate, severity) (ALERTS{alertstate="firing"})'
    return {"promql_expr_test": [{"expr": expression, "eval_time": at, "exp_samples": expected}]}


@pytest.fixture
def judge(tmp_path):
    def run(objectives, inputs, expectation, *arguments, every="1m"):
        def write(name, content):
            (tmp_path / name).write_text(yaml.safe_dump(content, allow_unicode=True), encoding="utf-8")
            return tmp_path / name

        listed = [{"name": name, "percentile": at, "within": "2s"} for name, at in objectives.items()]
        text = rules(write("policy.yaml", {"version": 1, "objectives": listed}), *arguments)
        (tmp_path / "rules.yaml").write_text(text, encoding="utf-8")
        case = {"interval": "1m", "input_series": list(inputs), **expectation}
        suite = {"rule_files": ["rules.yaml"], "evaluation_interval": every, "tests": [case]}
        promtool("test", "rules", write("test.yaml", suite))

    return run


def daemon(*, healthy):
    for metric, labels, well, ill in (
        ("up", DAEMON, "1x10", "1 0x9"),
        ("shortcue_ready", DAEMON, "1x10", "1 stale"),
        ("shortcue_replicas_up", DAEMON, "1x10", "0x10"),
        ("shortcue_overloaded_seconds", DAEMON, "0x8 40 0", "30+60x10"),
        ("shortcue_replica_up", REPLICA, "1x7 0 0 0", "0x10"),
        ("shortcue_replica_ejections_total", REPLICA, "0x7 1 1 1", "0+1x10"),
        ("shortcue_late_jobs", DAEMON, "0x7 3 3 0", "3x10"),
        ("shortcue_policy_last_reload_successful", DAEMON, "1x10", "0x10"),
    ):
        yield series(metric, well if healthy else ill, **labels)
    yield series("up", "0x10", job="another", instance="b:9100")


@needs_prometheus
def test_the_rules_of_every_ready_policy_pass_promtool(tmp_path):
    for name in ready_policies():
        (tmp_path / f"{name}.yaml").write_text(rules(name), encoding="utf-8")
    assert "duplicate" not in promtool("check", "rules", *tmp_path.iterdir())


@needs_prometheus
def test_nothing_fires_while_all_is_well(judge):
    inputs = [
        *daemon(healthy=True),
        *traffic("p99", (10, 995, 5)),
        *traffic("p50", (10, 55, 45)),
        *traffic("idle", (10, 0, 0)),
        *traffic("one late request", (3, 0, 0), (1, 0, 1), (6, 0, 0)),
    ]
    judge({"p99": 99, "p50": 50, "idle": 99, "one late request": 99}, inputs, firing("10m"))


@needs_prometheus
def test_each_fault_of_a_daemon_fires_its_alert(judge):
    of_daemon = ["ShortcueDown", "ShortcueNoBackend", "ShortcueOverloaded", "ShortcuePolicyReloadFailed"]
    of_daemon.append("ShortcueJobsLate")
    of_replica = ["ShortcueReplicaEjected", "ShortcueReplicaFlapping"]
    alerts = [(name, DAEMON) for name in of_daemon] + [(name, REPLICA) for name in of_replica]
    judge({"any": 95}, daemon(healthy=False), firing("10m", *alerts))


@needs_prometheus
def test_overflow_is_an_alert_only_if_it_lasts(judge):
    shares = {"lasting": "0.2x20", "burst": "0x10 0.6x5 0x5", "rare": "0.01x20"}
    inputs = [series("shortcue_overflow_ratio", each, model=name, **DAEMON) for name, each in shares.items()]
    judge({"any": 95}, inputs, firing("16m", ("ShortcueOverflowing", DAEMON | {"model": "lasting"})))


@needs_prometheus
@pytest.mark.parametrize("percentile", [50, 90, 95, 99.9])
def test_an_outage_pages_at_any_percentile(judge, percentile):
    alert = (BURNING, {"job": "asr", "objective": "calls"})
    judge({"calls": percentile}, traffic("calls", (10, 100, 0), (45, 0, 100)), firing("55m", alert))


@needs_prometheus
def test_a_page_ends_once_the_misses_have(judge):
    judge({"calls": 95}, traffic("calls", (10, 0, 1000), (35, 100, 0)), firing("45m"))


@needs_prometheus
def test_a_slow_burn_is_only_a_warning(judge):
    alert = (SLIPPING, {"job": "asr", "objective": "calls"})
    judge({"calls": 99}, traffic("calls", (120, 98, 2)), firing("2h", alert), every="10m")


@needs_prometheus
def test_odd_names_stay_text_in_selectors_and_summaries(judge):
    inputs = [each for name in ODD_NAMES for each in traffic(name, (10, 80, 20))]
    alerts = [
        {
            "exp_labels": {"job": "asr", "objective": name, "severity": "critical"},
            "exp_annotations": {
                "summary": f"Objective {name} is missed by 20% of its requests.",
                "runbook": "docs/runbook.md#shortcueobjectiveburning",
            },
        }
        for name in ODD_NAMES
    ]
    expectation = {"alert_rule_test": [{"eval_time": "10m", "alertname": BURNING, "exp_alerts": alerts}]}
    judge(dict.fromkeys(ODD_NAMES, 99), inputs, expectation)


@needs_prometheus
def test_rules_for_one_job_leave_the_others_alone(judge):
    inputs = [*daemon(healthy=False), *traffic("calls", (10, 0, 9)), *traffic("calls", (10, 0, 9), job="eu")]
    judge({"calls": 99}, inputs, firing("10m", (BURNING, {"job": "eu", "objective": "calls"})), "--job", "eu")


def test_a_bad_policy_exits_with_2_and_prints_no_rules(tmp_path):
    (tmp_path / "policy.yaml").write_text("version: 1\nordr: sjf\n")
    result = CliRunner().invoke(app, ["rules", str(tmp_path / "policy.yaml")])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "ordr" in result.stderr


def test_the_rules_read_only_metrics_that_exist():
    expressions = " ".join(rule["expr"] for rule in all_rules(rules(next(iter(ready_policies())))))
    assert set() < set(re.findall(r"(?<![:\w])shortcue_(\w+)", expressions)) <= CATALOG.keys()


def test_the_runbook_has_an_entry_for_each_alert_and_no_other():
    alerts = [rule for rule in all_rules(rules(next(iter(ready_policies())))) if "alert" in rule]
    entries = re.findall(r"^## (.*)", (DOCS / "runbook.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert entries == [alert["alert"] for alert in alerts]
    links = [alert["annotations"]["runbook"] for alert in alerts]
    assert links == [f"docs/runbook.md#{entry.lower()}" for entry in entries]
