"""Logs as servers write them: the daemon's own, and other people's."""

import json
import logging

import numpy as np
import pytest

from controller.core.request import Outcome
from controller.policy.problems import PolicyError
from controller.telemetry.log import REQUEST_LOGGER
from controller.traces.reading import Columns, read_arrivals, read_durations, read_traffic
from tests.support.observed import observed
from tests.support.traced import arrivals_in, logged


@pytest.fixture
def saved(tmp_path):
    def save(*lines):
        (tmp_path / "log").write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / "log"

    return save


@pytest.mark.parametrize(
    "lines",
    [
        ("time_local,audio_s", "02/Mar/2026:09:00:00 +0000,1.125", "02/Mar/2026:10:00:07 +0100,3"),
        ("time,audio_s", "[02/Mar/2026:09:00:00 +0000],1.125", "[02/Mar/2026:09:00:07 +0000],3"),
        ('{"created_at": 5, "audio_s": 1.125, "a": {}}', '{"audio_s": "3", "b": "1,5", "created_at": 12}'),
        ('[{"time": 5, "audio_ms": 1125},', ' {"time": 12, "audio_ms": 3000}]'),
        ("[", " {", '  "time": 5,', '  "audio_s": 1.125', " },", ' {"time": 12, "audio_s": 3}', "]"),
    ],
)
def test_other_servers_logs_read_the_same(saved, lines):
    assert arrivals_in(saved(*lines)) == [logged(0, 1.125), logged(7, 3)]


@pytest.mark.parametrize(
    ("rest", "title"), [('"method": "POST"', "duration"), ('"request": {"audio_s": 4}', "request.audio_s")]
)
def test_a_duration_that_may_be_a_servers_latency_must_be_named(saved, rest, title):
    path = saved(f'{{"time": 5, "duration": 0.25, {rest}}}')
    with pytest.raises(PolicyError, match=r"could (both )?be the audio's length"):
        read_durations(path)
    assert read_durations(path, Columns({"audio": title})) == [0.25 if title == "duration" else 4]


def test_rows_that_lack_a_value_are_skipped_and_counted(saved):
    rows = (",2", "1,", "2,NULL", "3,0.0", *(f"{at_s},4" for at_s in range(10, 14)))
    columns = Columns()
    assert arrivals_in(saved("offset,audio_s", *rows), columns) == [logged(at_s, 4) for at_s in range(4)]
    assert str(columns.rows) == (
        "4 read, 4 skipped (1 with no offset, first at log:2; 3 with no audio_s, first at log:3)."
    )


def test_times_in_whole_seconds_are_spread_within_their_second(saved):
    columns = Columns()
    arrivals = read_arrivals(saved("offset,audio_s", *(f"{each // 20},2" for each in range(100))), columns)
    gaps_s = np.diff([each.at_s for each in arrivals])
    assert gaps_s.min() > 0 and gaps_s.max() < 0.5 and gaps_s.sum() == pytest.approx(5, abs=0.2)
    assert "rounded to 1 s" in str(columns.rows)


async def test_the_daemons_log_gives_the_requests_of_its_trace(saved, tmp_path, caplog):
    caplog.set_level(logging.INFO, "controller")
    keys = {"trace": {"folder": str(tmp_path / "trace")}, "queue": {"max_requests": 2}}
    async with observed(tmp_path, **keys) as seen:
        async with seen.holding(2, 40):
            assert await seen.upload(1) == 429
        assert (await seen.http.post("/v1/audio/transcriptions")).status == 400
        await seen.lose_the_backend()
        assert (await seen.http.get("/readyz")).status == 503
    lines = [record.message for record in caplog.records if record.name == REQUEST_LOGGER]
    job = json.dumps(json.loads(lines[1]) | {"route": "job"})
    refusal = next(each for each in map(json.loads, lines) if each["status"] == "429")
    routes = ("POST /v1/realtime/client_secrets", "ModelMetadata", "ModelInfer resnet")
    others = [json.dumps(refusal | {"route": route}) for route in routes]
    traced = read_traffic(tmp_path / "trace").requests

    for prefix in ("", "shortcue-1  | ", "Mar 02 09:00:00 gpu1 shortcue[7]: "):
        path = saved("INFO listening", *(prefix + line for line in lines), job, *others, lines[0][:90])
        requests = read_traffic(path, columns=(columns := Columns())).requests
        assert requests["at_s"] == pytest.approx(traced["at_s"], abs=0.05)
        served, expected = (each[each["outcome"] == Outcome.COMPLETED] for each in (requests, traced))
        for name in ("audio_s", "tokens", "windows", "attributes"):
            assert sorted(served[name], key=str) == sorted(expected[name], key=str)
        assert (len(served), columns.rows.read, columns.rows.skipped.total()) == (2, 3, 7)
    assert set(read_durations(path)) == {2, 40}
