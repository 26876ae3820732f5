"""Real Locust against the real daemon and real Triton. The rows are checked, not their timing."""

import json
import socket
import socketserver
import threading
from contextlib import contextmanager

import pytest

from controller.backends.embedded import embedded_timed
from controller.bench.load.rows import STAGES
from controller.bench.load.schedule import CODECS, draw_schedule
from controller.capacity.scenario import ScenarioError, load_scenario
from controller.simulation.engines import SlotsModel
from tests.support.daemon_process import daemon_process
from tests.support.locust_run import run_locust

pytestmark = pytest.mark.triton

KEY = "a-key-for-this-test-only"
SCENARIO = """
version: 1
durations: [1s, 2.5s]
load:
  - {requests: 3, rate: 50, scored: false}
  - {requests: 16, rate: 50, languages: {en: 1, hi: 1}}
besides:
  - {audio: 65s, count: 1, tenant: calls, class: batch}
"""


@pytest.fixture(scope="module")
def triton():
    with embedded_timed(SlotsModel(slots=8, fixed_s=0.01, per_token_s=0.0)) as server:
        yield server


@pytest.fixture(scope="module")
def daemon(triton):
    tenants = f"[{{name: app, keys: [{KEY}], may: [transcribe, delegate, monitor]}}, {{name: calls}}]"
    policy = f"access: {{tenant_header: X-Tenant, tenants: {tenants}}}"
    with daemon_process(policy=policy, triton=triton) as daemon:
        yield daemon


@pytest.fixture
def send(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda host, **flags: run_locust(host, tmp_path / "load.yaml", tmp_path / "rows.csv", **flags)


@pytest.fixture(autouse=True)
def scenario(tmp_path):
    (tmp_path / "load.yaml").write_text(SCENARIO)
    return load_scenario(str(tmp_path / "load.yaml"))


def assert_sent(rows, schedule):
    rows = sorted(rows, key=lambda row: row.index)
    assert [(row.index, row.audio_s, row.language, row.request_class, row.scored) for row in rows] == [
        (each.number, each.audio_s, each.language, each.request_class, each.scored) for each in schedule
    ]
    assert [row.offset_s for row in rows] == pytest.approx([each.offset_s for each in schedule], abs=1e-6)
    for row in rows:
        assert (row.outcome, row.error) == ("completed", "")
        assert 0 <= row.lag_s <= row.first_text_s <= row.latency_s


def test_two_workers_share_each_rate_of_a_sweep(send, scenario, daemon):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    workers = {"processes": 2, "master_bind_host": "127.0.0.1", "master_bind_port": port, "master_port": port}
    rows = send(daemon.url, seed=5, rate="40,80", codecs="mixed", stream=True, api_key=KEY, **workers)
    for rate in (40, 80):
        assert_sent(
            [row for row in rows if row.rate == rate], draw_schedule(scenario.at_rate(rate), 5, CODECS)
        )
    assert {row.worker for row in rows} == {0, 1}
    assert {row.codec for row in rows} == set(CODECS)
    for row in rows:
        assert (row.status, tuple(row.stages_ms)) == ("200", STAGES)
        assert sum(row.stages_ms.values()) == pytest.approx(2 * row.stages_ms["total"], abs=0.01)
        (line,) = (json.loads(line) for line in daemon.log.splitlines() if row.request_id in line)
        assert (line["tenant"], line["class"]) == (
            ("calls", "batch") if row.audio_s > 60 else ("app", "default")
        )


def test_direct_sends_every_window_to_triton(send, scenario, triton):
    rows = send(f"grpc://{triton.address}", priorities="2,30")
    assert_sent(rows, draw_schedule(scenario, 0, ["wav"]))
    assert {(row.audio_s, row.windows) for row in rows} == {(1, 1), (2.5, 1), (65, 3)}


def test_a_request_is_given_up_at_its_timeout_and_a_run_at_its_run_time(send, triton, tmp_path):
    (tmp_path / "trace.csv").write_text("time_s,duration_s\n0,600\n3600,1\n")
    (row,) = send(f"grpc://{triton.address}", arrivals=tmp_path / "trace.csv", timeout=0.001, run_time=1)
    assert (row.outcome, row.error) == ("failed", "no answer in 0.001 s")


def test_a_trace_is_replayed_and_a_request_that_fails_keeps_its_row(send, daemon, tmp_path):
    (tmp_path / "trace.csv").write_text("time_s,duration_s\n100,3\n100.25,600\n")
    rows = send(daemon.url, arrivals=tmp_path / "trace.csv", api_key="wrong")
    assert sorted((row.offset_s, row.audio_s, row.outcome, row.status, row.error) for row in rows) == [
        (0, 3, "failed", "401", "invalid_api_key"),
        (0.25, 600, "failed", "401", "invalid_api_key"),
    ]


def test_a_server_that_is_not_there_is_named_and_earlier_rows_are_kept(send, tmp_path):
    (tmp_path / "rows.csv").write_text("earlier")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(ScenarioError, match=r"Cannot connect to .* refused"):
            send(f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert (tmp_path / "rows.csv").read_text() == "earlier"


@contextmanager
def serving(handler):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


class Http2Greeting(socketserver.StreamRequestHandler):
    """Triton greets likewise, but then resets the connection, which may arrive first."""

    def handle(self):
        if self.rfile.readline():
            self.wfile.write(bytes.fromhex("000000040000000000"))  # an empty SETTINGS frame
            self.connection.shutdown(socket.SHUT_WR)
            self.rfile.read()


def test_http_to_a_grpc_port_advises_the_other_scheme(send, tmp_path):
    (tmp_path / "trace.csv").write_text("time_s,duration_s\n0,1\n")
    with serving(Http2Greeting) as url:
        (row,) = send(url, arrivals=tmp_path / "trace.csv")
    assert row.outcome == "failed"
    assert "use grpc://" in row.error


class EarlyRefusal(socketserver.StreamRequestHandler):
    def handle(self):
        if self.rfile.readline():
            self.wfile.write(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")


def test_a_refusal_counts_even_if_the_server_reads_none_of_the_upload(send, tmp_path):
    (tmp_path / "trace.csv").write_text("time_s,duration_s\n" + "".join(f"{n / 20},600\n" for n in range(20)))
    with serving(EarlyRefusal) as url:
        rows = send(url, arrivals=tmp_path / "trace.csv")
    assert [(row.outcome, row.status) for row in rows] == [("refused", "503")] * 20


def test_rows_that_cannot_be_written_name_the_option(send, tmp_path):
    (tmp_path / "rows.csv").mkdir()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(ScenarioError, match=r"--rows: cannot write .*rows\.csv: Is a directory"),
    ):
        send(f"http://127.0.0.1:{server.getsockname()[1]}")
