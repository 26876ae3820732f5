from dataclasses import replace

import pytest

from controller.core.cost.latency import LatencyModel
from controller.core.orders import OrderName
from controller.core.overflow import Overflow, next_review_s, route
from controller.core.replicas import ReplicaProfile
from controller.core.request import Attributes, Request, Window
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.core.slo import Match, Objective

RULES = {"a": Overflow("b"), "b": Overflow("c")}
SETTINGS = Settings(
    (Objective("commands", 95, 2.0, match=Match(request_class="command")), Objective("all", 99, 10.0)),
    in_flight=1,
)


def model(settings=SETTINGS, window_s=0.1):
    """One slot, and the same time for every window."""
    return Scheduler(settings, [ReplicaProfile(LatencyModel(window_s, 0.0, knee=1), 1)], learns=False)


def request(asked="a", at_s=0.0, audio_s=10.0, **attributes):
    return Request(at_s, audio_s, Attributes(model=asked, **attributes))


def fill(scheduler, count, asked="a", **attributes):
    requests = [request(asked, **attributes) for _ in range(count)]
    for each in requests:
        scheduler.admission.admit(each, 0.0)
        scheduler.offer(Window(each, each.audio_s), 0.0)
    return requests


@pytest.fixture
def models():
    return {name: model() for name in "abc"}


@pytest.mark.parametrize("order", OrderName)
@pytest.mark.parametrize(("waiting", "served_by"), [(0, "a"), (70, "a"), (110, "b")])
def test_a_request_moves_only_once_it_would_be_late(models, order, waiting, served_by):
    models["a"] = model(replace(SETTINGS, pinned_order=order))
    fill(models["a"], waiting)
    assert route(request(), "a", RULES, models, 0.0) == served_by


@pytest.mark.parametrize(("order", "served_by"), [(OrderName.DEADLINE, "a"), (OrderName.FCFS, "b")])
def test_a_backlog_that_a_request_would_overtake_does_not_move_it(models, order, served_by):
    models["a"] = model(replace(SETTINGS, pinned_order=order))
    fill(models["a"], 200)
    assert route(request(request_class="command"), "a", RULES, models, 0.0) == served_by


def test_another_tenants_flood_does_not_move_it(models):
    fill(models["a"], 200, tenant="flood")
    assert [route(request(tenant=it), "a", RULES, models, 0.0) for it in ("flood", "quiet")] == ["b", "a"]


def test_the_window_in_flight_counts_as_well_as_the_queue():
    models = {"a": model(window_s=1.2), "b": model()}
    assert route(request(request_class="command"), "a", RULES, models, 0.0) == "a"
    fill(models["a"], 1)
    models["a"].dispatch(0.0)
    assert route(request(request_class="command"), "a", RULES, models, 0.0) == "b"


def test_a_request_behind_a_window_that_overruns_moves_at_its_review(models):
    _, waiting = fill(models["a"], 2)
    models["a"].dispatch(0.0)
    assert [route(waiting, "a", RULES, models, now) for now in (1.0, next_review_s(waiting, 1.0))] == [
        "a",
        "b",
    ]


def test_it_stays_if_it_would_be_late_there_too(models):
    fill(models["a"], 110)
    assert route(request(), "a", RULES, {"a": models["a"], "b": model(window_s=11.0)}, 0.0) == "a"


def test_it_moves_for_its_next_objective_if_its_tightest_is_lost_anywhere():
    models = {"a": model(replace(SETTINGS, pinned_order=OrderName.FCFS)), "b": model(window_s=3.0)}
    fill(models["a"], 50)
    assert route(request(request_class="command"), "a", RULES, models, 0.0) == "a"
    fill(models["a"], 60)
    assert route(request(request_class="command"), "a", RULES, models, 0.0) == "b"


def test_a_model_with_requests_of_its_own_spares_less(models):
    fill(models["a"], 110)
    fill(models["b"], 30, "a")
    assert route(request(), "a", RULES, models, 0.0) == "b"
    models["b"] = model()
    fill(models["b"], 30, "b")
    assert route(request(), "a", RULES, models, 0.0) == "c"


def test_a_chain_ends_at_a_rule_that_does_not_match_and_passes_over_a_model_that_is_left_out(models):
    models["a"].replicas[0].up = False
    del models["b"]
    rules = RULES | {"b": Overflow("c", Match(request_class="command"))}
    assert route(request(request_class="command"), "a", rules, models, 0.0) == "c"
    assert route(request(), "a", rules, models, 0.0) == "a"


def test_a_stored_job_never_moves(models):
    models["a"].replicas[0].up = False
    assert route(Request(0.0, 10.0, due_s=1.0), "a", RULES, models, 0.0) == "a"


def test_a_full_queue_moves_a_newcomer_but_not_the_request_that_took_its_last_place(models):
    models["a"] = model(replace(SETTINGS, max_requests=2))
    _, last = fill(models["a"], 2)
    assert [route(each, "a", RULES, models, 0.0) for each in (last, request())] == ["a", "b"]


def test_from_a_model_that_is_down_it_goes_behind_the_others_own_and_takes_at_most_half_its_queue():
    models = {"a": model(), "b": model(replace(SETTINGS, max_requests=200))}
    models["a"].replicas[0].up = False
    own = fill(models["b"], 90, "b")
    moved = request(request_class="command")
    assert route(moved, "a", RULES, models, 0.0) == "b"
    models["b"].admission.admit(moved, 0.0)
    models["b"].offer(Window(moved, 10.0), 0.0)
    assert [window.request for window in models["b"].dispatch(0.0)] == own[:1]
    fill(models["b"], 9, "b")
    assert route(request(), "a", RULES, models, 0.0) == "a"


@pytest.mark.parametrize("order", [OrderName.FCFS, OrderName.SJF, OrderName.HRRN])
@pytest.mark.parametrize(("its_queue_asked_for", "served_by"), [("a", "b"), ("b", "a")])
def test_an_order_that_could_not_keep_it_behind_takes_it_only_with_none_of_its_own(
    order, its_queue_asked_for, served_by
):
    models = {"a": model(), "b": model(replace(SETTINGS, pinned_order=order))}
    models["a"].replicas[0].up = False
    fill(models["b"], 30, its_queue_asked_for)
    assert route(request(), "a", RULES, models, 0.0) == served_by


def test_in_order_of_arrival_it_leaves_the_others_commands_time_to_be_served():
    models = {"a": model(window_s=11.0), "b": model(replace(SETTINGS, pinned_order=OrderName.FCFS), 0.8)}
    fill(models["a"], 1)
    fill(models["b"], 1, "a")
    assert route(request(), "a", RULES, models, 0.0) == "b"
    (command,) = fill(models["b"], 1, "b", request_class="command")
    models["b"].admission.release(command, 0.0)
    assert route(request(), "a", RULES, models, 0.0) == "a"


def test_stored_jobs_do_not_keep_it_from_a_model(models):
    fill(models["a"], 110)
    fill(models["b"], 20, "a")
    for _ in range(60):
        job = Request(0.0, 10.0, Attributes(model="b"), due_s=3600.0)
        models["b"].admission.admit(job, 0.0)
        models["b"].offer(Window(job, 10.0), 0.0)
    assert route(request(), "a", RULES, {name: models[name] for name in "ab"}, 0.0) == "b"


def test_a_waiting_request_is_reviewed_while_there_is_still_time_to_move_it(models):
    (waiting,) = fill(models["a"], 1)
    assert [next_review_s(waiting, now) for now in (0.0, 5.0, 7.5, 8.75)] == [5.0, 7.5, 8.75, float("inf")]
    assert route(waiting, "a", RULES, models, 5.0) == "a"
    fill(models["a"], 60, at_s=5.0, request_class="command")
    assert route(waiting, "a", RULES, models, 5.0) == "b"


def test_a_model_that_is_too_slow_even_when_idle_keeps_a_few_requests_to_learn_from(monkeypatch):
    models = {"a": model(window_s=3.0), "b": model()}
    commands = [request(at_s=at_s / 7, request_class="command") for at_s in range(1000)]
    assert route(commands[0], "a", RULES, models, 0.0) == "a"  # so far its speed is only a guess
    monkeypatch.setattr(type(models["a"].replicas[0]), "fitted", True)
    kept = sum(route(each, "a", RULES, models, each.arrived_s) == "a" for each in commands)
    assert 0 < kept < 25  # half of the objective's error budget
