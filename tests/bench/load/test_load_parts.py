from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest

from controller.audio.decode import DecodeOptions, Decoder
from controller.audio.recording import Recording
from controller.bench.load.options import ApiKey, Target
from controller.bench.load.rows import Row, RowWriter, read_rows, summarise_rows
from controller.bench.load.schedule import CODECS, Clips, Planned, draw_schedule
from controller.capacity.calibration_sweep import Speech, sample_files
from controller.capacity.scenario import ScenarioError, draw_workload, load_scenario
from controller.core.request import Attributes
from controller.core.settings import Settings
from controller.core.slo import BUILT_IN_OBJECTIVES, Match, Objective
from controller.traces.format import RequestRow

ROW = Row(
    index=0,
    rate=None,
    offset_s=0.5,
    unix_s=1.8e9,
    scored=True,
    audio_s=2.0,
    language="en",
    tenant="=app",
    request_class="command",
    codec="wav",
    bytes=64_044,
    lag_s=0.001,
    first_text_s=0.25,
    latency_s=0.25,
    outcome="completed",
    stages_ms={"queueing": 1.5},
)


@pytest.fixture
def clips(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Clips(Speech(sample_files()[:1]).loop)


def test_a_seed_gives_the_simulators_requests_whatever_the_codecs():
    scenario = load_scenario("paper")
    arrivals = draw_workload(scenario, 7).arrivals
    plain, mixed = (draw_schedule(scenario, 7, codecs) for codecs in (["wav"], CODECS))
    assert [(each.offset_s, each.audio_s) for each in plain] == [each[:2] for each in arrivals]
    assert {each.codec for each in mixed} == set(CODECS)
    for exact, rounded in zip(plain, mixed, strict=True):
        assert rounded.offset_s == exact.offset_s
        assert rounded.audio_s == pytest.approx(exact.audio_s, abs=0.2501)
        assert (rounded.audio_s <= 5) == (exact.audio_s <= 5)


def test_a_request_is_waited_for_as_long_as_its_objectives_allow():
    trace = [RequestRow(0, 600, attributes=Attributes(request_class=name)) for name in ("batch", "other")]
    settings = Settings((Objective("nightly", 99, 21_600, match=Match(request_class="batch")),))
    schedule = draw_schedule(replace(load_scenario("calm").replaying(trace), settings=settings), 0, ["wav"])
    target = Target("", ("wav",), [], None, "", "", False, "X-Tenant")
    assert list(map(target.timeout_for, schedule)) == [22_500, 900]
    assert replace(target, timeout_s=5).timeout_for(schedule[0]) == 5


def test_a_name_that_no_header_can_hold_stops_the_run():
    trace = [RequestRow(0, 1, attributes=Attributes(tenant="two\nlines"))]
    with pytest.raises(ScenarioError, match=r"'two\\nlines' cannot be sent"):
        draw_schedule(load_scenario("calm").replaying(trace), 0, ["wav"])


@pytest.mark.parametrize("codec", CODECS)
def test_a_clip_longer_than_the_speech_decodes_to_its_length(clips, codec):
    planned = Planned(3, 0.0, 9.95, "en", "transcribe", codec, True)
    clips.prepare([planned])
    blocks = Decoder(Recording(b"".join(clips.file(planned))), DecodeOptions(max_duration_s=60)).blocks()
    samples = np.concatenate([block[0] for block in blocks])
    assert len(samples) / 16_000 == pytest.approx(9.95, abs=0.04)
    assert samples[-32_000:].std() > 0.01


def test_an_encoded_clip_is_taken_from_the_cache(clips, tmp_path):
    planned = Planned(0, 0.0, 0.95, "en", "transcribe", "flac", True)
    clips.prepare([planned])
    (cached,) = tmp_path.rglob("*.flac")
    cached.write_bytes(b"from the cache")
    again = Clips(Speech(sample_files()[:1]).loop)
    again.prepare([planned])
    assert again.file(planned) == [b"from the cache"]


def test_rows_come_back_as_written_but_for_a_formula_and_an_unfinished_line(tmp_path):
    failed = replace(ROW, outcome="failed", first_text_s=None, error='=HYPERLINK("x"),\né', stages_ms={})
    writer = RowWriter(tmp_path / "rows.csv")
    writer.write(ROW)
    writer.write(failed)
    writer.close()
    with (tmp_path / "rows.csv").open("a") as file:
        file.write("1,2,,0.7")
    assert read_rows(tmp_path / "rows.csv") == [ROW, replace(failed, error='\'=HYPERLINK("x"), é')]


def test_late_and_refused_rows_miss_and_a_warm_up_does_not_count():
    rows = [ROW, ROW, replace(ROW, latency_s=3), replace(ROW, outcome="refused"), replace(ROW, scored=False)]
    summary = summarise_rows(rows, BUILT_IN_OBJECTIVES)
    assert (summary.requests, summary.refused, summary.miss_rate) == (4, 1, 0.5)


@pytest.mark.parametrize(
    ("host", "flags", "cause"),
    [
        (None, {}, "--host takes a URL"),
        ("http://127.0.0.1:eighty", {}, "--host takes a URL"),
        ("127.0.0.1:8080", {"codecs": "wav,aac"}, "not 'aac'"),
        ("127.0.0.1:8080", {"priorities": "5"}, "grpc://"),
        ("grpc://127.0.0.1:8001", {"codecs": "mixed"}, "only samples"),
        ("grpc://127.0.0.1:8001", {"priorities": "5,nan"}, "above 0"),
        ("127.0.0.1:8080", {"tenant_header": "X Tenant"}, "a header's name"),
    ],
)
def test_a_mistake_in_the_target_is_named(host, flags, cause):
    usual = {"codecs": "wav", "priorities": "", "timeout": 9.0, "model": "", "audio": "", "stream": False}
    options = Namespace(**usual | {"tenant_header": "X-Tenant"} | flags)
    with pytest.raises(ScenarioError, match=cause):
        Target.of(host, options)


def test_the_key_leaves_the_options_that_a_master_hands_to_workers():
    key, options = ApiKey(), Namespace(api_key="secret\n", host="127.0.0.1:8080")
    key.take_from(options)
    assert "secret" not in f"{options} {key}"
    assert key.for_host("http://127.0.0.1:8080/v1") == "secret"


@pytest.mark.parametrize(
    ("secret", "named", "typed", "words"),
    [
        ("secret", "http://127.0.0.1:8080", "http://127.0.0.1:8081", "only to the --host"),
        ("secret", "https://127.0.0.1:8080", "http://127.0.0.1:8080", "only to the --host"),
        ("secret", None, "http://127.0.0.1:8080", "only to the --host"),
        ("a\nb", "127.0.0.1:8080", "127.0.0.1:8080", "a header cannot hold"),
    ],
)
def test_the_key_goes_to_no_host_but_that_of_the_command_line(secret, named, typed, words):
    key = ApiKey()
    key.take_from(Namespace(api_key=secret, host=named))
    with pytest.raises(ScenarioError, match=words):
        key.for_host(typed)
