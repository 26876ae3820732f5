"""Which weights get short windows under `auto`."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from controller.backends import embedded
from controller.backends.embedded import EmbeddedTritonError, Tuning, verdicts
from controller.backends.embedded.verdicts import VERSION, Verdict, own_verdicts, why_unqualified

PASSED = Verdict(VERSION, "mine", "f00d", "2026-03-02", passed=True, findings=())


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(verdicts, "shipped_verdicts", lambda: tmp_path / "shipped")
    return tmp_path / "shipped"


def test_a_verdict_holds_for_its_own_weights_only():
    PASSED.write(own_verdicts())
    assert (why_unqualified("f00d"), why_unqualified("beef")) == (None, "these weights have no verdict")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (replace(PASSED, passed=False).write, "did not pass on 2026-03-02"),
        (replace(PASSED, version=VERSION + 1).write, f"of version {VERSION + 1}"),
        (lambda folder: PASSED.write(folder).write_text('{"passed": tr'), "cannot be read"),
    ],
)
def test_the_machines_own_verdict_overrules_a_shipped_pass(shipped, write, cause):
    PASSED.write(shipped)
    assert why_unqualified("f00d") is None
    write(own_verdicts())
    assert cause in why_unqualified("f00d")


@pytest.mark.parametrize(
    ("tuning", "fingerprint", "is_short"),
    [
        (Tuning("cpu"), "f00d", True),
        (Tuning("cpu", compute_type="int8_float32"), "f00d", True),
        (Tuning("cpu"), "beef", False),
        (Tuning("cpu", compute_type="float32"), "f00d", False),
        (Tuning("cuda", compute_type="int8"), "f00d", False),
        (Tuning("cpu", short_windows="off"), "f00d", False),
        (Tuning("cpu", compute_type="float32", short_windows="on"), "beef", True),
    ],
)
def test_auto_runs_only_what_was_tried(tuning, fingerprint, is_short, monkeypatch):
    PASSED.write(own_verdicts())
    for step in ("prepare_environment", "prepare_weights", "prepare_short_encoder", "run_tool"):
        monkeypatch.setattr(embedded, step, lambda *_, **__: None)
    monkeypatch.setattr(embedded, "fingerprint_of", lambda _: fingerprint)
    monkeypatch.setattr(embedded, "shipped_model", lambda _, parameters: parameters)
    monkeypatch.setattr(embedded, "run_triton", lambda _, models, **__: nullcontext(models[0]))
    with embedded.embedded_whisper(tuning=tuning) as parameters:
        assert ("short_encoder" in parameters) == is_short


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"short_windows": "yes"}, "auto, on or off"), ({"short_windows": "on", "device": "cuda"}, "CPU")],
)
def test_an_impossible_setting_is_refused(settings, cause):
    with pytest.raises(EmbeddedTritonError, match=cause):
        Tuning(**settings)


@pytest.mark.parametrize(("cores", "instances", "threads"), [(1, 1, 1), (2, 2, 1), (4, 2, 2), (16, 8, 2)])
def test_short_windows_get_more_instances_of_fewer_threads(cores, instances, threads):
    fitted = Tuning(short_windows="on").fitted("cpu", cores)
    assert (fitted.instances, fitted.threads) == (instances, threads)
