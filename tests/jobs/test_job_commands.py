"""`shortcue transcribe FOLDER` and `shortcue jobs`, against the whole daemon."""

import asyncio
import json
import os
import socket
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

from controller.cli import app, folder
from controller.cli.folder import due_time
from tests.support.fake_backend import FakeBackend, until
from tests.support.jobs import job_daemon
from tests.support.sounds import say, script, wav
from tests.support.tone_model import tone_model


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shortcue(url, *arguments):
    invoking = asyncio.to_thread(CliRunner().invoke, app, [*arguments, "--url", url], catch_exceptions=False)
    return asyncio.create_task(invoking)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def tree(root):
    files = (path for path in Path(root).rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_text("utf-8").strip() for path in files}


async def test_a_tree_becomes_a_tree_and_no_work_is_done_twice(tmp_path):
    clips = {"in/a.wav": 2, "in/a.MP3": 3, "in/ü [x]/b.c.wav": 4, "in/copy.wav": 4, "in/kept.wav": 5}
    write({name: wav(say(words)) for name, words in clips.items()})
    write({"in/._a.wav": b"x", "in/notes.pdf": b"x", "in/bad\x1b.wav": b"", "out/kept.txt": b"corrected"})
    async with job_daemon(tmp_path) as client:
        first = await shortcue(client.daemon.url, "transcribe", "in", "--out", "out", "--due", "6h")
        expected = {"a.wav.txt": 2, "a.MP3.txt": 3, "ü [x]/b.c.txt": 4, "copy.txt": 4}
        assert tree("out") == {name: script(words) for name, words in expected.items()} | {
            "kept.txt": "corrected"
        }
        assert (await client.get())["data"][0]["due_at"] == pytest.approx(time.time() + 6 * 3600, abs=300)

        write({"in/bad\x1b.wav": wav(say(6))})
        second = await shortcue(
            client.daemon.url, "transcribe", "in", "--out", "subtitles", "--format", "srt"
        )
    assert (first.exit_code, second.exit_code, len(client.backend.queries)) == (1, 0, 5)
    for said in ("in/bad\\x1b.wav: The file is empty.", "1 .pdf", "5 of 6 files were transcribed"):
        assert said in first.stderr
    assert tree("subtitles")["a.wav.srt"] == f"1\n00:00:00,000 --> 00:00:00,800\n{script(2)}"


async def test_it_waits_for_a_daemon_that_is_away_or_full_and_resends_to_one_that_forgot(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("controller.cli.folder._LONGEST_WAIT_S", 0.03)
    write({f"in/{words}.wav": wav(say(words)) for words in (2, 3, 4)})
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = shortcue(f"127.0.0.1:{port}", "transcribe", "in", "--out", "out", "--jobs", "1")
    held = FakeBackend(tone_model())
    held.gate.clear()
    async with job_daemon(tmp_path / "lost", held, port=port, jobs={"max_size": "100kB"}) as client:
        await until(lambda: client.daemon.jobs.total.jobs == 2, timeout_s=60)
    async with job_daemon(tmp_path / "new", port=port, jobs={"max_size": "100kB"}):
        result = await command
    assert (result.exit_code, tree("out")) == (0, {f"{words}.txt": script(words) for words in (2, 3, 4)})
    assert "sending it again" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
async def test_a_name_need_not_be_utf_8(tmp_path):
    stem = os.fsdecode("café".encode("latin-1"))
    write({f"in/{stem}.wav": wav(say(2))})
    async with job_daemon(tmp_path) as client:
        result = await shortcue(client.daemon.url, "transcribe", "in", "--out", "in/out")
    assert (result.exit_code, tree("in/out")) == (0, {f"{stem}.txt": script(2)})


async def test_files_that_change_while_it_waits_get_no_stale_text(tmp_path, monkeypatch):
    def read_and_then_replaced(recording, fields):
        key = key_of(recording, fields)
        if recording.stem == "replaced":
            recording.write_bytes(wav(say(7)))
        return key

    key_of = folder._key_of
    monkeypatch.setattr(folder, "_key_of", read_and_then_replaced)
    clips = {"grown": 2, "moved": 3, "replaced": 4, "typed": 5}
    write({f"in/{stem}.wav": wav(say(words)) for stem, words in clips.items()})
    async with job_daemon(tmp_path) as client:
        client.backend.gate.clear()
        command = shortcue(client.daemon.url, "transcribe", "in", "--out", "out", "--jobs", "1")
        await until(lambda: client.daemon.jobs.total.jobs == 4, timeout_s=60)
        write({"in/grown.wav": wav(say(6)), "out/typed.txt": b"by hand"})
        await asyncio.to_thread(Path("in/moved.wav").rename, "moved.wav")
        client.backend.gate.set()
        result = await command
        assert len((await client.get(status="cancelled"))["data"]) == 1
    assert (result.exit_code, tree("out")) == (1, {"moved.txt": script(3), "typed.txt": "by hand"})
    assert "grown.wav: changed" in result.stderr and "replaced.wav: changed" in result.stderr


async def test_a_mistake_stops_it_before_any_work(tmp_path):
    write({"in/a.wav": wav(say(2)), "other/a.wav": b"", "empty/notes.pdf": b""})
    mistakes = {
        "in --due 6h": "add --out",
        "in": "for a folder, add --out",
        "in --out out --due 25:00": "not a duration",
        "missing --out out": "missing: No such file",
        "empty --out out": "no recordings",
        "in other --out out": "would both be written",
        "in --out in/a.wav": "File exists",
        "in --out out --language Klingon": "language",
    }
    async with job_daemon(tmp_path) as client:
        for arguments, cause in mistakes.items():
            result = await shortcue(client.daemon.url, "transcribe", *arguments.split())
            assert result.exit_code and cause in result.stderr, result.stderr
        assert (await client.get())["data"] == []


def test_a_time_of_day_is_the_next_one_on_the_local_clock(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        evening = datetime(2027, 3, 27, 22)  # the clocks go forward in that night
        found = [due_time(text, evening) for text in ("06:00", "23:30", "8h", "2027-03-28T06:00")]
    time.tzset()
    expected = [(28, 4, 0), (27, 22, 30), (28, 5, 0), (28, 4, 0)]
    assert found == [datetime(2027, 3, *each, tzinfo=UTC) for each in expected]


async def test_jobs_are_listed_shown_and_cancelled(tmp_path, monkeypatch):
    monkeypatch.setattr("controller.cli.jobs.PAGE_JOBS", 2)
    async with job_daemon(tmp_path) as client:
        url, done = client.daemon.url, await client.submit(wav(say(2)))
        await client.until(done)
        client.backend.gate.clear()
        waiting = [await client.submit(wav(say(2))) for _ in range(2)]

        newest, everything = (
            await shortcue(url, "jobs"),
            await shortcue(url, "jobs", "list", "--all", "--json"),
        )
        assert [line.split()[0] for line in newest.stdout.splitlines()] == ["ID", *waiting[::-1]]
        assert [json.loads(line)["id"] for line in everything.stdout.splitlines()] == [*waiting[::-1], done]
        assert (await shortcue(url, "jobs", "show", done, "--format", "text")).stdout == f"{script(2)}\n"
        assert (await shortcue(url, "jobs", "secret")).stdout.startswith("whsec_")
        assert "2 open" in (await shortcue(url, "status")).stdout

        cancelled = await shortcue(url, "jobs", "cancel", "--all")
        assert sorted(cancelled.stdout.splitlines()) == [f"{each}: cancelled" for each in waiting]
        shown = await shortcue(url, "jobs", "show", "nonsense", done)
        assert (shown.exit_code, json.loads(shown.stdout)["status"]) == (1, "completed")
    assert [(await shortcue(url, "jobs", *words)).exit_code for words in (["cancel"], ["list"])] == [2, 4]
