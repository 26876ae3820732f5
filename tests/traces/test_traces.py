import csv
import io
import json
import re

import pytest

from controller.capacity.scenario import draw_workload, load_scenario
from controller.core.request import Attributes, Outcome, Task
from controller.policy import PolicyError
from controller.traces.format import HEADER, RequestRow, WindowRow, lines
from controller.traces.reading import read_arrivals, read_durations, read_traffic
from tests.support.traced import arrivals_in, logged

NOON_S = 1_772_366_400.0
REQUESTS = [
    RequestRow(
        NOON_S, 1.125, 1.0, 1, 4, 0.002, 0.25, Outcome.COMPLETED, Attributes(Task.TRANSLATE, "hi", "=1+1")
    ),
    RequestRow(
        NOON_S + 2.5, 1200.5, 0, 0, 0, 0.5, 0.001, Outcome.SHED, Attributes(tenant="007", request_class="é")
    ),
]
WINDOWS = [WindowRow(NOON_S + 0.125, 1.0, 4, 0.125, "10.0.0.1:8001")]
RECORDED = HEADER + "".join(lines([*WINDOWS, *REQUESTS]))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "mine.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        "id,duration_s\na,1.125\nb,12.5\n",
        "\ufeffID;Duration (s)\r\na;1,125\r\nb;12,5\r\n;\r\n",
        'Calls, March\n\nid,duration\n"a, first","1,125"\nb,"12,5"',
        "sep=;\nid;audio_ms\na;1125\nb;12500\n",
        "id\tduration\na\t1.125 s\nb\t12500ms\n".encode("utf-16"),
        "nom,durée,length\né,x,1.125\nè,y,12.5\n".encode("cp1252"),
        "1.125\n12.5\n",
        "id,length\na,00:00:01.125\nb,0:00:12.5\nTotal,0:00:13.625\n",
        "id;length_ms\na;1.125,0\nb;12 500,0\n",
        "duration\n1,125\n12,5\n",
        "Durations;\nid;duration_s\na;1,125\nb;12,5\n",
    ],
)
def test_files_as_people_save_them_read_the_same(saved, content):
    assert read_durations(saved(content)) == [1.125, 12.5]


@pytest.mark.parametrize(
    "times",
    [
        ("107.5", "100"),
        ("02.03.2026 00:00:05.5", "01.03.2026 23:59:58"),
        ("3/1/26 1:00:00.5 PM", "3/1/26 12:59:53 PM"),
        ("1 Apr 2026 0:00:07.5", "1 Apr 2026"),
        ("01/04/2026 00:00:00.5", "31/03/2026 23:59:53"),
        ("2026/03/01 12:00:07.5", "2026/03/01 12:00:00"),
        ("2026-03-01 12:00:07.5", "2026-03-01T12:00:00"),
        ("2026-03-01T13:00:07.5+01:00", "2026-03-01T12:00:00Z"),
    ],
)
def test_arrivals_are_sorted_and_count_from_the_first(saved, times):
    content = f"timestamp,audio_s,language\n{times[0]},3,Hindi\n{times[1]},4,\n"
    assert arrivals_in(saved(content)) == [logged(0, 4), logged(7.5, 3, language="hi")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,size\na,3\n", "no column with a name such as duration_s"),
        ("duration_s\n", "no rows"),
        ("", "no rows"),
        ("id,duration_s\na,3\nb,soon\n", r":3: duration_s: 'soon' is not a number"),
        ("id,duration_s\na,3\nb,\nc,0\n", r":3: duration_s: is empty or 0, which leaves 1 of 3 rows"),
        ("id,duration_s\na,-3\n", "not a duration"),
        ("id,duration_s\na,inf\n", "not a number"),
        ("id;duration_s\na;1,500\n", "ambiguous"),
        ("id,duration_s\na,1,5\n", ":2: has 3 values, but the header has 2"),
        ("duration_s,duration_ms\n1,1000\n", "could both be"),
    ],
)
def test_what_cannot_be_read_is_explained(saved, content, message):
    with pytest.raises(PolicyError, match=message):
        read_durations(saved(content))


def test_a_trace_has_the_model_that_each_request_asked_for_and_that_served_each_window(saved):
    request = REQUESTS[0]._replace(attributes=Attributes(model="large"))
    traffic = read_traffic(saved(HEADER + "".join(lines([request, WINDOWS[0]._replace(model="=small")]))))
    assert (traffic.requests["attributes"][0].model, traffic.windows["model"][0]) == ("large", "=small")


def test_the_daemons_log_is_read_for_the_model_that_was_asked_for(saved):
    line = {"route": "POST /v1/audio/transcriptions", "outcome": "completed", "code": None, "door": "http"}
    line |= {"audio_s": 5, "sent_audio_s": 5, "calls": 1, "latency_ms": 100, "model": "small"}
    entries = (
        line | {"time": f"2026-03-01T12:00:0{at}.5Z", "overflowed_from": asked}
        for at, asked in enumerate([None, "large"])
    )
    arrivals = read_arrivals(saved("\n".join(map(json.dumps, entries))))
    assert [each.attributes.model for each in arrivals] == ["small", "large"]


def test_a_column_of_file_names_is_not_taken_for_durations(saved):
    assert arrivals_in(saved("time,audio,length\n5,a.wav,3\n")) == [logged(0, 3)]


@pytest.mark.parametrize(
    ("time", "message"),
    [
        ("1772366400000", "timestamp_ms"),
        ("46082.5", "spreadsheet's date"),
        ("01/03/2026 12:00\n02/03/2026 12:00", "could have the day or the month first"),
        ("31/02/2026 12:00", "not all real dates"),
        ("2026-03-01 12:00\nnoon", ":3: timestamp: 'noon' is not an ISO time"),
        ("40:38.1", "has lost its date"),
        ("23:59:58\n00:00:05", ":3: timestamp: 00:00:05 could be on the next day"),
        ("1.77237E+09\n1.77238E+09", "has lost its last digits"),
    ],
)
def test_times_that_could_be_misread_are_refused(saved, time, message):
    with pytest.raises(PolicyError, match=message):
        read_arrivals(saved(f"timestamp\n{time}\n"))


def test_a_file_for_each_day_is_not_laid_over_the_others(tmp_path):
    for day in (1, 2):
        (tmp_path / f"{day}.csv").write_text(f"time,duration\n0{day}.03.2026 12:00:00,3\n")
    assert [each.at_s for each in read_arrivals(tmp_path)] == [0, 86_400]
    (tmp_path / "3.csv").write_text("time,duration\n04/03/2026 12:00:00,3\n")
    with pytest.raises(PolicyError, match="could have the day or the month first"):
        read_arrivals(tmp_path)


def from_a_german_spreadsheet(text):
    """It drops trailing zeros, groups thousands, and takes a leading apostrophe to mean text."""

    def cell(value):
        if re.fullmatch(r"\d+\.\d+", value):
            return f"{float(value):,g}".translate(str.maketrans(",.", ".,"))
        return value.removeprefix("'")

    saved = io.StringIO()
    rows = [["Verkehr im März"], *([cell(value) for value in row] for row in csv.reader(io.StringIO(text)))]
    csv.writer(saved, delimiter=";").writerows(rows)
    return saved.getvalue().encode("utf-16")


@pytest.mark.parametrize(
    "content",
    [
        RECORDED,
        from_a_german_spreadsheet(RECORDED),
        RECORDED + "\0" * 100,
        RECORDED + HEADER,
        RECORDED
        + "".join(lines([REQUESTS[0]._replace(outcome=Outcome.INVALID), REQUESTS[0]._replace(windows=0)])),
    ],
    ids=["as written", "spreadsheet", "power cut", "joined", "requests that need no engine"],
)
def test_a_recorded_trace_reads_back(saved, content):
    traffic = read_traffic(saved(content))
    assert traffic.requests.tolist() == REQUESTS
    assert traffic.windows.tolist() == WINDOWS


def test_a_last_line_cut_anywhere_is_left_out(saved):
    (line,) = lines(REQUESTS[1:])
    for length in range(len(line.encode()) - 1):
        assert read_traffic(saved(RECORDED.encode() + line.encode()[:length])).requests.tolist() == REQUESTS


def test_a_language_that_a_backend_made_up_does_not_spoil_the_trace(saved):
    written = lines([REQUESTS[0]._replace(attributes=Attributes(language="=klingon"))])
    assert read_traffic(saved(HEADER + written[0])).requests["attributes"].tolist() == [Attributes()]


def test_no_cell_of_a_recorded_trace_is_a_formula():
    names = ["=cmd|'x'!A0", "+1", "-1", "@SUM(1)", "\t=1", "a\n=1", 'a","=1']
    written = lines(
        REQUESTS[0]._replace(attributes=Attributes(tenant=name, request_class=name)) for name in names
    )
    rows = list(csv.reader(io.StringIO("".join(written))))
    assert [len(row) for row in rows] == [HEADER.count(",") + 1] * len(names)
    assert not any(cell.startswith(("=", "+", "-", "@", "\t")) for row in rows for cell in row)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RECORDED.replace(",1\n", ",2\n"), ":2: version: this shortcue reads version 1, not '2'"),
        (RECORDED.replace("latency_s", "remark"), "lost its column for latency"),
        (RECORDED.replace("shed", "lost"), ":4: outcome: unknown value 'lost'"),
        (HEADER, "no rows"),
    ],
    ids=["newer", "column", "outcome", "empty"],
)
def test_a_damaged_recording_is_explained(saved, content, message):
    with pytest.raises(PolicyError, match=message):
        read_traffic(saved(content))


def test_a_folder_is_one_trace_that_a_scenario_can_replay(tmp_path):
    contents = [HEADER + lines(REQUESTS)[1], HEADER + "".join(lines([REQUESTS[0], *WINDOWS])), HEADER[:9], ""]
    for number, content in enumerate(contents):
        (tmp_path / f"trace-2026030{number}T120000.0Z-ab.csv").write_text(content, encoding="utf-8")
    (tmp_path / "my copy.csv").write_text(RECORDED, encoding="utf-8")
    assert sorted(read_durations(tmp_path)) == [1.125, 1200.5]
    first, second = draw_workload(load_scenario("calm").replaying(read_arrivals(tmp_path)), 0).arrivals
    assert (first.attributes, first.tokens_per_s) == (REQUESTS[0].attributes, 4 / 1.125)
    assert (second.at_s, second.attributes.tenant) == (2.5, "007")
    assert second.tokens_per_s > 1  # it was shed, so the trace does not know its tokens
