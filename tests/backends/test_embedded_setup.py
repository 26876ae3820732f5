"""The first start: what is built once, what is chosen, and what is refused."""

import json
import os
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

from controller.backends.embedded import EmbeddedTritonError, Tuning, embedded_whisper
from controller.backends.embedded import environment as interpreter
from controller.backends.embedded.environment import Environment, build_once, prepare_environment
from controller.backends.embedded.weights import prepare_short_encoder, prepare_weights
from controller.cores import usable_cores


def refusal(weights, **options):
    with pytest.raises(EmbeddedTritonError) as caught, embedded_whisper(weights, **options):
        pass
    return str(caught.value)


def test_an_interrupted_build_is_thrown_away(tmp_path):
    folder = tmp_path / "environment"

    def interrupted():
        (folder / "half").mkdir(parents=True)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_once(folder, interrupted)
    build_once(folder, lambda: (folder / "whole").mkdir(parents=True))
    assert [path.name for path in folder.glob("[a-z]*")] == ["whole"]


@pytest.mark.parametrize("damage", [None, b"", b"\0" * 21], ids=["lost", "empty", "zeroed"])
@pytest.mark.parametrize("name", ["source_config.json", "encoder.onnx", "weights.bin"])
def test_a_damaged_file_in_the_cache_is_built_again(name, damage, tmp_path, monkeypatch):
    files = {"convert": ["model.bin", "source_config.json"], "encoder_graph": ["encoder.onnx", "weights.bin"]}
    content, built = b'{"fingerprint": "f0"}', []

    def run_tool(_, tool, arguments, failure):
        built.append(tool)
        arguments[1].mkdir()
        for file in files[tool]:
            (arguments[1] / file).write_bytes(content)

    def start():
        prepare_short_encoder(str(tmp_path), prepare_weights(str(tmp_path), None), None, int8=True)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("controller.backends.embedded.weights.run_tool", run_tool)
    start()
    start()
    assert built == list(files)
    (file,) = tmp_path.rglob(name)
    file.unlink() if damage is None else file.write_bytes(damage)
    start()
    assert file.read_bytes() == content


def test_starts_at_the_same_moment_build_once(tmp_path):
    folder, builds, together = tmp_path / "environment", [], threading.Barrier(4)

    def build():
        builds.append(threading.get_ident())
        threading.Event().wait(0.1)
        folder.mkdir()

    def start(_):
        together.wait()
        build_once(folder, build)
        return folder.is_dir()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(start, range(4)))
    assert len(builds) == 1
    build_once(folder, build, usable=lambda: False)
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_says_how_to_move_it(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert "Set XDG_CACHE_HOME" in refusal("openai/whisper-tiny")


@pytest.mark.parametrize(
    ("system", "libc", "found"),
    [("Darwin", ("", ""), "macOS"), ("Windows", ("", ""), "Windows"), ("Linux", ("glibc", "2.31"), "2.31")],
)
def test_other_systems_are_told_what_to_do(monkeypatch, system, libc, found):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "libc_ver", lambda: libc)
    message = refusal("openai/whisper-tiny")
    assert found in message
    assert "--triton HOST:PORT" in message


def fake_python(folder, version, *, shared):
    folder.mkdir()
    if shared:
        (folder / f"libpython{version}.so.1.0").touch()
    executable = folder / "python"
    executable.write_text(f"#!/bin/sh\necho '{json.dumps([version, str(executable), [str(folder)]])}'\n")
    executable.chmod(0o755)
    return executable


def test_the_first_python_that_triton_can_embed_is_chosen(tmp_path, monkeypatch):
    pythons = [
        fake_python(tmp_path / "too-new", "3.13", shared=True),
        fake_python(tmp_path / "static", "3.12", shared=False),
        tmp_path / "missing",
        fake_python(tmp_path / "good", "3.11", shared=True),
    ]
    monkeypatch.setattr(interpreter, "_candidates", lambda: pythons)
    assert interpreter.find_interpreter().executable == pythons[-1]

    pythons.pop()
    monkeypatch.setattr(interpreter, "find_uv_bin", lambda: "false")
    with pytest.raises(EmbeddedTritonError, match=r"(?s)shared libpython.*apt install"):
        interpreter.find_interpreter()


@pytest.mark.triton
def test_numpy_2_is_refused(tmp_path):
    folder = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (folder / "libpython").symlink_to(prepare_environment().folder / "libpython")
    environment = Environment(folder)
    (environment.site_packages / "numpy-2.1.0.dist-info").mkdir()
    (environment.site_packages / "numpy-2.1.0.dist-info" / "METADATA").write_text(
        "Name: numpy\nVersion: 2.1.0"
    )
    with pytest.raises(EmbeddedTritonError, match=r"numpy 2\.1\.0.*corrupts"):
        environment.check_numpy()


def test_a_first_start_with_no_network_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    assert "The first start needs the network" in refusal("openai/whisper-tiny")


@pytest.mark.triton
def test_only_a_first_start_asks_the_hub(tiny_triton, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    assert (prepare_weights("openai/whisper-tiny", prepare_environment()) / "model.bin").exists()
    assert "Could not download openai/whisper-tinny: no route" in refusal("openai/whisper-tinny")


@pytest.mark.triton
def test_a_download_that_fails_without_a_message_is_explained(monkeypatch):
    def stalled(*_, **__):
        raise TimeoutError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", stalled)
    assert "Could not download openai/whisper-tinny: TimeoutError" in refusal("openai/whisper-tinny")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no config.json"),
        ({"config.json": '{"model_type": "bert"}'}, "a bert model"),
        ({"config.json": '{"model_type": "whisper"}', "pytorch_model.bin": ""}, "no weights in safetensors"),
        ({"config.json": '{"model_type": "whisper"}', "model.safetensors": ""}, "no tokenizer.json"),
    ],
)
def test_a_folder_that_is_not_whisper_is_explained(tmp_path, files, cause):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert cause in refusal(str(tmp_path))


@pytest.mark.parametrize("name", ["", "tiny", "./no/such/folder", "openai/whisper tiny"])
def test_a_bad_name_is_refused_with_good_ones(name):
    assert "openai/whisper-base" in refusal(name)


@pytest.mark.triton
def test_a_gpu_that_does_not_work_is_an_error_only_if_it_was_asked_for(tiny_triton, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(Environment, "has_gpu_libraries", True)
    assert "No GPU can run the model" in refusal("openai/whisper-tiny", tuning=Tuning(device="cuda"))
    with embedded_whisper("openai/whisper-tiny"):
        assert "device cpu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("asked", "cores", "instances", "threads"),
    [
        (Tuning(), 1, 1, 1),
        (Tuning(), 2, 1, 2),
        (Tuning(), 6, 2, 3),
        (Tuning(), 16, 4, 4),
        (Tuning(threads=1), 8, 8, 1),
        (Tuning(instances=4), 2, 4, 1),
    ],
)
def test_defaults_fit_the_cores(asked, cores, instances, threads):
    assert asked.fitted("cpu", cores) == Tuning("cpu", instances, threads, 1, "int8")


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 4), ("250000 100000", 2), ("50000 100000", 1)])
def test_cores_are_physical_and_within_the_quota(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for cpu in range(8):
        topology = tmp_path / f"devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
    (tmp_path / "fs/cgroup").mkdir(parents=True)
    (tmp_path / "fs/cgroup/cpu.max").write_text(quota)
    assert usable_cores(tmp_path, tmp_path / "none") == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/system.slice/a.service", {"system.slice/a.service/cpu.max": "300000 100000"}),
        ("0::/outer/inner", {"outer/cpu.max": "350000 100000", "outer/inner/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/docker/abc", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}),
        (
            "1:cpu:/job\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/job/cpu.cfs_quota_us": "150000",
                "cpu/job/cpu.cfs_period_us": "50000",
            },
        ),
    ],
)
def test_a_quota_counts_under_either_cgroup_version_and_at_any_level(
    tmp_path, monkeypatch, membership, files
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    (tmp_path / "cgroup").write_text(membership)
    for name, text in files.items():
        (tmp_path / "fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs/cgroup" / name).write_text(text)
    assert usable_cores(tmp_path, tmp_path / "cgroup") == 3


def test_a_checkpoint_that_is_replaced_is_converted_again_though_its_size_and_date_are_kept(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("controller.backends.embedded.weights.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("controller.backends.embedded.weights.build_once", lambda *_, **__: None)
    file, targets = tmp_path / "model.safetensors", []
    for content in (b"legal", b"medic"):
        file.write_bytes(content)
        os.utime(file, (0, 0))
        targets.append(prepare_weights(str(tmp_path), None))
        time.sleep(0.02)  # a tick of the file system's clock
    assert targets[0] != targets[1] == prepare_weights(str(tmp_path), None)
