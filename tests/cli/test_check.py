import pytest
import typer
from typer.testing import CliRunner

from controller.cli.check import check


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(check)

    def run(text, file="policy.yaml"):
        (tmp_path / "policy.yaml").write_text(text)
        return CliRunner().invoke(app, [file])

    return run


def test_a_good_policy_is_put_into_words(run):
    result = run("""
        version: 1
        objectives:
          - {name: "[b]", match: {max_audio: 5000ms, language: no}, percentile: p99.9, within: 1 min}
        order: hrrn
        candidates: [sjf]
        in_flight: 4
        backend: {max_tokens: 96}
        starting_kappa: {English: 2.5}
    """)
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "policy.yaml: ok",
        "objectives:",
        "  [b]: 99.9% of requests with at most 5s of audio and language Norwegian within 60s",
        "order: hrrn",
        "goal: latency",
        "in-flight limit: 4 for each replica",
        "queue: up to 10000 requests, then new ones are refused",
        "longest wait for a window: 120s",
        "backend.max_tokens: 96",
        "starting_kappa.en: 2.5",
        "note: candidates has no effect while an order is pinned",
    ]


def test_a_ready_policy_is_checked_by_name(run):
    result = run("", file="sjf")
    assert result.exit_code == 0
    assert "objectives (built in):" in result.stdout
    assert "order: sjf" in result.stdout


def test_a_bad_policy_exits_with_2_and_names_file_line_and_key(run):
    result = run("version: 1\nqueue:\n  when_full: rejct\n")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr == "policy.yaml:3: queue.when_full: unknown value 'rejct'; did you mean 'reject'?\n"


def test_a_missing_file_exits_with_2(run):
    result = run("", file="absent.yaml")
    assert result.exit_code == 2
    assert result.stderr == "absent.yaml: cannot be read: No such file or directory\n"


@pytest.mark.parametrize(
    ("match", "tenant", "note"),
    [
        ("class: comand", "default_class: command", "use the class 'comand'; did you mean 'command'?"),
        ("class: command", "default_class: COMMAND", "use the class 'command'; did you mean 'COMMAND'?"),
        ("tenant: asistant", "weight: 2", "'asistant' is not in access.tenants; did you mean 'assistant'?"),
        ("class: command", "weight: 2", "'command'; give it to one as default_class, or in its classes"),
        ("class: batch, tenant: assistant", "classes: command", "assistant may not use the class 'batch'"),
        ("class: command", "classes: command", None),
        ("class: batch, tenant: assistant", "weight: 2", None),
        ("class: live, tenant: default", "weight: 2", None),
    ],
)
def test_an_objective_that_can_cover_no_request_is_named(run, match, tenant, note):
    result = run(f"""
        version: 1
        classes: [live, command, default, batch]
        objectives: [{{name: fast, match: {{{match}}}, within: 1s}}]
        access: {{tenant_header: X-Team, tenants: [{{name: assistant, {tenant}}}]}}
    """)
    first, *lines = result.stdout.splitlines()
    notes = [line for line in lines if line.startswith("note: objective 'fast' can cover no request")]
    assert (result.exit_code, first == "policy.yaml: ok") == (0, note is None)
    assert [note in each for each in notes] == ([True] if note else [])
