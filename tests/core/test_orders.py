import random
from fractions import Fraction

import pytest

from controller.core.cost.latency import LatencyModel
from controller.core.orders import OrderName
from controller.core.orders.hrrn import Hrrn
from controller.core.replicas import ReplicaProfile
from controller.core.request import Request, Task
from controller.core.slo import Match, Objective
from tests.support.queued import arrive, expired, scheduler_with, serve_all, serve_one

# One slot, on which a window takes a tenth of its audio's length.
TENTH = [ReplicaProfile(LatencyModel(fixed_s=1e-6, per_token_s=1 / 30, knee=1))]
COMMANDS = Objective("commands", 95, 2.0, match=Match(max_audio_s=5))


def lengths(requests):
    return [request.audio_s for request in requests]


@pytest.mark.parametrize(("order", "expected"), [("fcfs", [20, 2, 9, 2]), ("sjf", [2, 2, 9, 20])])
def test_fixed_ranks(order, expected):
    scheduler = scheduler_with(order)
    requests = [arrive(scheduler, audio_s) for audio_s in (20, 2, 9, 2)]
    served = serve_all(scheduler)
    assert lengths(served) == expected
    assert served.index(requests[1]) < served.index(requests[3]), "a tie goes to the earlier arrival"


def test_sjf_sizes_by_tokens_not_seconds():
    scheduler = scheduler_with(
        "sjf", starting_kappa={("en", Task.TRANSCRIBE): 3, ("hi", Task.TRANSCRIBE): 12}
    )
    arrive(scheduler, 4, language="hi")
    arrive(scheduler, 10, language="en")
    assert lengths(serve_all(scheduler)) == [10, 4]


def test_a_long_file_yields_at_every_window():
    scheduler = scheduler_with("sjf")
    file = arrive(scheduler, 90)
    assert serve_one(scheduler, 0) is file
    clip = arrive(scheduler, 2, now=1)
    assert serve_all(scheduler, now=1) == [clip, file, file]


def test_hrrn_ranks_cross_as_time_passes():
    def next_at(now):
        scheduler = scheduler_with("hrrn")
        arrive(scheduler, 20, now=0)
        arrive(scheduler, 2, now=9)
        return serve_one(scheduler, now).audio_s

    assert (next_at(9.9), next_at(10.1)) == (20, 2)


@pytest.mark.parametrize("seed", range(10))
def test_hrrn_equals_brute_force(seed):
    rng, order, held, now = random.Random(seed), Hrrn(None), [], 0
    for serial in range(900):
        now += rng.choice([0, 0, 1, 2])  # whole numbers make ties common
        if rng.random() < 0.6 or not held:
            held.append(Request(now, 0, serial=serial, tokens=rng.randint(1, 12)))
            order.add(held[-1], now)
        elif rng.random() < 0.3:
            order.remove(held.pop(rng.randrange(len(held))))
        else:
            best = max(held, key=lambda r: (Fraction(now - r.arrived_s + r.tokens, r.tokens), -r.serial))
            assert order.pop(now) is best
            held.remove(best)


def test_the_order_can_change_while_requests_wait():
    scheduler = scheduler_with(None, candidates=(OrderName.FCFS, OrderName.SJF))
    for audio_s in (20, 15, 9, 2):
        arrive(scheduler, audio_s)
    assert serve_one(scheduler, 0).audio_s == 20
    scheduler.switch(OrderName.SJF, 0)
    assert lengths(serve_all(scheduler)) == [2, 9, 15]


def test_deadline_serves_the_tightest_class_first_and_the_rest_by_latest_start():
    scheduler = scheduler_with("deadline", TENTH, objectives=(COMMANDS, Objective("all", 99, 10.0)))
    for audio_s in (8, 20, 3):
        arrive(scheduler, audio_s)
    assert lengths(serve_all(scheduler)) == [3, 20, 8]


def test_deadline_defers_one_costly_request_to_save_several():
    scheduler = scheduler_with("deadline", TENTH, objectives=(Objective("all", 99, 4.0),))
    for audio_s in (30, 6, 6, 6, 6):
        arrive(scheduler, audio_s)
    assert lengths(serve_all(scheduler, each_s=0.6)) == [6, 6, 6, 6, 30]


@pytest.mark.parametrize(("commands", "first_s"), [(1, 6), (6, 2.5)])
def test_commands_let_a_request_that_is_due_sooner_go_first_only_if_all_of_them_can_wait(commands, first_s):
    scheduler = scheduler_with("deadline", TENTH, objectives=(COMMANDS, Objective("all", 99, 10.0)))
    arrive(scheduler, 6)
    for _ in range(commands):
        arrive(scheduler, 2.5, now=8.5)
    assert serve_one(scheduler, 8.5).audio_s == first_s


@pytest.mark.parametrize(
    ("stood_s", "emptied", "first_s"), [(10, False, 30), (100, False, 1), (100, True, 30)]
)
def test_a_request_is_sent_at_the_last_moment_in_a_burst_but_not_from_a_standing_queue(
    stood_s, emptied, first_s
):
    scheduler = scheduler_with("deadline", TENTH, objectives=(Objective("all", 99, 10.0),))
    arrive(scheduler, 1)
    for now in range(stood_s):
        arrive(scheduler, 1, now)
        serve_one(scheduler, now)
    if emptied:
        scheduler.admission.release(*scheduler.queue.newest(1), stood_s)
        arrive(scheduler, 1, stood_s)
    arrive(scheduler, 30, now=stood_s - 10 + 1.25 * scheduler.service_rate.service_s(90))
    assert serve_one(scheduler, stood_s).audio_s == first_s


def test_a_late_request_gives_way_but_is_still_served():
    scheduler = scheduler_with("deadline", TENTH, objectives=(COMMANDS, Objective("all", 99, 10.0)))
    hopeless, late, fresh = (arrive(scheduler, 2, now=now) for now in (0, 8, 11))
    assert serve_all(scheduler, now=11) == [fresh, late, hopeless]


def test_a_request_that_missed_its_only_deadline_does_not_wait_behind_files():
    files = Objective("files", 95, 60.0, match=Match(min_audio_s=31))
    scheduler = scheduler_with("deadline", TENTH, objectives=(COMMANDS, files))
    arrive(scheduler, 90)
    clip = arrive(scheduler, 2)
    assert serve_one(scheduler, 2.5) is clip


def test_an_objective_at_the_median_goes_to_the_cheaper_half():
    scheduler, rng = scheduler_with("deadline", objectives=(Objective("median", 50, 1.0),)), random.Random(0)
    requests = [arrive(scheduler, rng.uniform(1, 30)) for _ in range(1500)][500:]
    given = [request for request in requests if request.deadlines]
    assert 0.5 < len(given) / len(requests) < 0.62
    assert max(lengths(given)) < 19


@pytest.mark.parametrize("order", ["hrrn", "deadline", None])
def test_a_flood_of_short_clips_cannot_starve_a_long_file(order):
    scheduler = scheduler_with(order, candidates=(OrderName.SJF,))
    file = arrive(scheduler, 3000)
    served_at_s = list(flood(scheduler, file, 110))
    assert served_at_s[0] < 30
    assert len(served_at_s) >= 3
    assert not expired(scheduler, 110)


def test_pinned_sjf_is_the_papers_and_does_starve():
    scheduler = scheduler_with("sjf")
    file = arrive(scheduler, 30)
    assert not list(flood(scheduler, file, 121))
    assert expired(scheduler, 121) == [file]


def flood(scheduler, victim, span_s):
    """Keep one-second clips waiting, and yield each time at which the victim is served."""
    for tick in range(20 * span_s):
        while len(scheduler.queue) < 3:
            arrive(scheduler, 1, now=tick / 20 - 0.5)
        if serve_one(scheduler, tick / 20) is victim:
            yield tick / 20


def test_rescue_takes_at_most_a_tenth_of_the_dispatches():
    scheduler = scheduler_with(None, candidates=(OrderName.SJF,))
    for audio_s in [9] * 100 + [2] * 200:
        arrive(scheduler, audio_s)
    served = lengths(serve_all(scheduler, now=115))[:200]
    assert 15 <= served.count(9) <= 20


def test_a_request_that_leaves_is_never_served():
    for order in OrderName:
        scheduler = scheduler_with(order)
        requests = [arrive(scheduler, 3) for _ in range(300)]
        for request in requests[:-2]:
            scheduler.admission.release(request, 0)
        assert serve_all(scheduler) == requests[-2:]
