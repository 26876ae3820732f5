import math
import random
from dataclasses import replace

import pytest

from controller.capacity.needed import ReplicasNeeded, size
from controller.capacity.replay import Replay
from controller.capacity.scenario import MOST_REPLICAS
from controller.core.request import Attributes, Request, Window
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.core.slo import Match, Objective
from controller.simulation.engines import SlotsModel
from controller.traces import reshaping
from controller.traces.format import RequestRow, Traffic
from tests.support.traced import Recording, poisson

ENGINE = SlotsModel(slots=1, fixed_s=0.3, per_token_s=0.01)  # about 2 requests a second
TIGHT = Settings((Objective("tight", 95, 1.1),))
RATE, END_S = 4.0, 130


@pytest.fixture(autouse=True)
def _short_replays(monkeypatch):
    monkeypatch.setattr("controller.capacity.needed._SAMPLE_WINDOWS", 400)
    monkeypatch.setattr("controller.capacity.replay._MOST_RUNS", 1)


def test_it_finds_a_count_that_holds_follows_the_load_and_asks_again_only_after_a_change():
    arrivals = poisson((END_S, RATE))
    recording = Recording(ENGINE, arrivals, TIGHT, replicas=6)
    scheduler, needed = recording.scheduler, ReplicasNeeded(recording.scheduler)
    assert needed.question(END_S) is None
    for row in (*recording.records, *recording.windows):
        needed.keep(row)
    needed.sizing = size(needed.question(END_S))
    count = needed.value(END_S)
    assert needed.question(END_S + 1) is None

    replay = Replay(arrivals, TIGHT, ENGINE)
    assert 2.5 < count <= 4  # two could keep up
    assert [replay.with_shortcue(each).objectives[0].holds for each in (2, 4)] == [False, True]

    for tick in range(20 * 12):
        scheduler.demand.count(None, END_S + tick / 12, refused=True)
    assert 2 * count < needed.value(END_S + 20) < 3 * count  # a larger pool can be fuller
    for is_up, expected in ((False, needed.value(END_S + 20)), (True, 0.001)):
        for replica in scheduler.replicas:
            replica.up = is_up
        assert needed.value(END_S + 200) == expected

    loose = Objective("loose", 95, 30), Objective("hopeless", 95, 0.01)
    scheduler.reconfigure(replace(TIGHT, objectives=loose), END_S + 20)
    assert needed.question(END_S + 200) is None  # an idle daemon replays nothing
    sizing = size(needed.question(END_S + 20))
    assert (sizing.engine, sizing.utilisation) == (needed.sizing.engine, 0.9)


@pytest.mark.parametrize(("within_s", "least", "most"), [(6 * 3600, 0, 0.01), (10, 0.5, 100)])
def test_a_heap_of_work_counts_by_the_time_that_it_has(within_s, least, most):
    objective = Objective("files", 99, within_s, match=Match(request_class="batch"))
    scheduler = Scheduler(Settings((objective,), in_flight=4))
    for _ in range(20):
        request = Request(0.0, 600, Attributes(request_class="batch"))
        scheduler.admission.admit(request, 0.0)
        scheduler.offer(Window(request, 30), 0.0)
    assert least < ReplicasNeeded(scheduler).value(1.0) < most


def test_it_is_never_zero_and_has_a_ceiling():
    needed = ReplicasNeeded(Scheduler(TIGHT))
    assert [math.ceil(needed.value(0.0, job_load)) for job_load in (0, 1e6)] == [1, MOST_REPLICAS]


def test_levelling_keeps_short_bursts_and_takes_out_slow_swings():
    def busiest(times_s, among):
        sample = Traffic.of((RequestRow(at_s, 1.0) for at_s in times_s), ()).requests
        at_s = reshaping.levelled(sample, len(times_s))["at_s"]
        assert at_s[-1] == pytest.approx(len(times_s))
        return among / (at_s[among:] - at_s[:-among]).min()

    rng = random.Random(0)
    ramp_s = [3600 * rng.random() ** 0.3 for _ in range(3000)]
    bursts_s = [20 * (each // 100) + rng.uniform(0, 4) for each in range(3000)]
    assert busiest(ramp_s, 300) < 1.1 and busiest(bursts_s, 50) > 4
