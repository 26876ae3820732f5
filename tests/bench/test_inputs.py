"""Set-ups, reference texts and GPU readings."""

import json
from pathlib import Path

import pytest

from controller.bench import machine
from controller.bench.accuracy import Reference, read_references, score
from controller.bench.processes import policy_document
from controller.bench.run import choose_setups
from controller.policy import PolicyError, load_policy, ready_policies


@pytest.mark.parametrize("name", ready_policies())
def test_a_daemon_gets_the_policy_that_was_asked_for(tmp_path, name):
    (tmp_path / "policy.yaml").write_text(json.dumps(policy_document(load_policy(name))))
    assert load_policy(str(tmp_path / "policy.yaml")).settings() == load_policy(name).settings()


def test_a_policys_own_servers_are_kept_from_the_daemon_that_is_overloaded(tmp_path):
    (tmp_path / "two.yaml").write_text(
        "version: 1\nmodels:\n- {name: a, triton: 'big:8001', model: x, overflow: {to: b}}\n"
        "- {name: b, embedded: y}\n- {name: c, openai: 'http://vendor', key_variable: VENDOR_KEY}\n"
    )
    setups = choose_setups(["no-overflow", "mixed"], load_policy(str(tmp_path / "two.yaml")))
    assert [policy_document(each.policy)["models"] for each in setups] == [
        [{"name": "a"}, {"name": "b"}, {"name": "c"}],
        [{"name": "a", "overflow": {"to": "b"}}, {"name": "b"}, {"name": "c"}],
    ]


def test_an_order_is_pinned_on_the_loads_own_policy_and_files_keep_distinct_names(tmp_path):
    (tmp_path / "sjf.yaml").write_text("version: 1\nin_flight: 3\n")
    base = load_policy("mixed")
    direct, pinned, own = choose_setups(["Direct", "sjf", "sjf", str(tmp_path / "sjf.yaml")], base)
    assert direct.policy is None
    assert (pinned.policy.order, pinned.policy.objectives) == ("sjf", base.objectives)
    assert (own.name, own.policy.in_flight) == (str(tmp_path / "sjf.yaml"), 3)


@pytest.mark.parametrize(
    "manifest",
    [
        'file,text,language\na.wav,"Café, please",French\n'.encode(),
        "File;Language;Text\r\na.wav;fr;Café, please\r\n\r\n".encode("utf-8-sig"),
        "path\tsentence\tlang\r\n.\\a.wav\tCafé, please\tfr\r\n".encode("utf-16"),
    ],
)
def test_a_manifest_is_read_as_people_save_it(tmp_path, manifest):
    (tmp_path / "a.wav").touch()
    (tmp_path / "manifest.csv").write_bytes(manifest)
    assert read_references(tmp_path) == [Reference(tmp_path / "a.wav", "Café, please", "fr")]


def test_a_manifest_that_lists_a_missing_file_names_the_line(tmp_path):
    (tmp_path / "manifest.csv").write_text("file,text\ngone.wav,hello\n")
    with pytest.raises(PolicyError, match=r"manifest.csv:2.*no file .*gone.wav"):
        read_references(tmp_path)


def test_a_text_beside_a_recording_is_its_reference(tmp_path):
    for name in ("a.flac", "b.flac"):
        (tmp_path / name).touch()
    (tmp_path / "a.txt").write_text("one\ntwo")
    assert read_references(tmp_path) == [Reference(tmp_path / "a.flac", "one two")]


def test_errors_are_counted_in_words_and_a_lost_recording_is_all_errors():
    references = [Reference(Path(), text) for text in ("Don't stop, now!", "你好。", "नमस्ते दुनिया", "one")]
    accuracy = score(references, ["dont STOP now", "你们", "नमस्ते दुनिया", None])
    assert (accuracy.word_error_rate, accuracy.words, accuracy.failed) == (2 / 8, 8, 1)


@pytest.mark.parametrize(
    ("script", "reading"),
    [("echo '40, 1024'; echo '80, 1024'", (0.6, 2**31)), ("echo '[N/A], 5'", None), ("exit 9", None)],
)
def test_nvidia_smi_is_read_when_it_has_figures(tmp_path, monkeypatch, script, reading):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert machine.read_local_gpus() == reading


def test_tritons_gpu_metrics_are_read(monkeypatch):
    lines = [
        "# TYPE nv_gpu_utilization gauge",
        'nv_gpu_utilization{gpu_uuid="GPU-a"} 0.25',
        'nv_gpu_utilization{gpu_uuid="GPU-b"} 0.75',
        "# TYPE nv_gpu_memory_used_bytes gauge",
        'nv_gpu_memory_used_bytes{gpu_uuid="GPU-a"} 1000',
        'nv_gpu_memory_used_bytes{gpu_uuid="GPU-b"} 2000',
    ]
    monkeypatch.setattr(machine, "fetch", lambda _: "\n".join(lines).encode())
    assert machine.read_triton_gpus("any") == (0.5, 3000)
    monkeypatch.setattr(machine, "fetch", lambda _: b"nv_cpu_utilization 0.5\n")
    assert machine.read_triton_gpus("any") is None
