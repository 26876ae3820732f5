import asyncio
import json
import signal
import ssl
import sys

import trustme
from typer.testing import CliRunner

from controller.cli import app
from controller.telemetry.shadow import Shadow
from tests.support.observed import KEY, observed, shadow_report

NAME = "[red]a[/b] :smile:"


async def status(url, *flags, key=KEY):
    environment = {"SHORTCUE_API_KEY": key, "COLUMNS": "200"}
    return await asyncio.to_thread(CliRunner().invoke, app, ["status", "--url", url, *flags], env=environment)


async def test_it_shows_the_state_and_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr(Shadow, "as_json", lambda _: shadow_report(NAME))
    keys = {
        "objectives": [{"name": NAME, "within": "1h"}],
        "access": {"tenants": [{"name": NAME, "keys": KEY}]},
    }
    async with observed(tmp_path, order="hrrn", **keys) as seen:
        url = seen.daemon.url
        await seen.upload(1)
        seen.daemon.services.policy.trouble = "a \x1b[2J\x9b1m\u202e b"
        async with seen.holding(2, 2, 2):
            shown, raw = await status(url), await status(url, "--json")
        keyless, wrong, elsewhere = (
            await status(url, key=""),
            await status(url, key="x"),
            await status(f"{url}/x"),
        )
    gone = await status(url)

    lines = [" ".join(line.split()) for line in shown.stdout.splitlines()]
    assert (shown.exit_code, lines[0]) == (0, "The objectives hold")
    assert {
        f"{NAME} holds 100% 0 95% of all requests within 1h",
        "Order hrrn, with normal fill. The policy pins it.",
        f"{NAME}, on time 80% 99%",
        f"{NAME} 1 2 1 0",
    } <= set(lines)
    assert "windows/s (a guess so far)" in shown.stdout
    assert r"a \x1b[2J\x9b1m\u202e b" in shown.stdout
    assert json.loads(raw.stdout)["queued_requests"] == 2
    assert [each.exit_code for each in (keyless, wrong, elsewhere, gone)] == [1, 1, 1, 4]
    assert "wants a key" in keyless.stderr and "SHORTCUE_API_KEY" in keyless.stderr
    assert "the key was refused" in wrong.stderr
    assert "is --url right?" in elsewhere.stderr
    assert "cannot reach shortcue" in gone.stderr


async def test_watching_outlasts_the_daemon_and_ends_quietly(tmp_path):
    async with observed(tmp_path) as seen:
        command = ["-m", "controller", "status", "--url", seen.daemon.url, "--watch", "--json"]
        pipe = asyncio.subprocess.PIPE
        watcher = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=pipe, stderr=pipe)
        first = await watcher.stdout.readline()
    complaint = await watcher.stderr.readline()
    watcher.send_signal(signal.SIGINT)
    _, rest = await watcher.communicate()
    assert json.loads(first)["state"] == "idle"
    assert b"cannot reach" in complaint
    assert (watcher.returncode, b"Traceback" in rest) == (0, False)


async def test_a_certificate_that_is_not_trusted_is_not_taken_for_a_daemon_that_is_down():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0, ssl=context) as server:
        result = await status(f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    assert result.exit_code == 4
    assert "SSL_CERT_FILE" in result.stderr and "shortcue serve" not in result.stderr
