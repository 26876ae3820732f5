"""Tight work beside work that can wait: room is kept for the one, and the other is still served."""

import math
import random
from dataclasses import replace

import pytest

from controller.capacity.scenario import DURATIONS_S, load_engine
from controller.core.cost.latency import LatencyModel
from controller.core.deadlines import ExpectedWindow
from controller.core.fill import Fill, price
from controller.core.orders import OrderName
from controller.core.replicas import ReplicaProfile
from controller.core.request import Attributes, Outcome, Request, Window
from controller.core.scheduler import Scheduler
from controller.core.settings import Goal, Settings
from controller.core.slo import Match, Objective
from controller.simulation.driver import Arrival, Simulation
from tests.support.queued import arrive, expired, scheduler_with, serve_one

COMMANDS = Objective("commands", 95, 0.8, match=Match(request_class="command"))
NIGHTLY = Objective("nightly", 99, 6 * 3600, match=Match(request_class="batch"))
FOUR_SLOTS = ReplicaProfile(LatencyModel(0.15, 0.012, knee=4), limit=4)


def night(**settings):
    return scheduler_with(
        "deadline", [FOUR_SLOTS], **{"in_flight": 4, "objectives": (COMMANDS, NIGHTLY)} | settings
    )


def after_a_command(scheduler):
    arrive(scheduler, 2, request_class="command")
    serve_one(scheduler, 0)
    return scheduler


def run_night(engine_name, *, goal=Goal.LATENCY, tenant="default", profile=ReplicaProfile()):  # noqa: B008
    rng, engine = random.Random(0), load_engine(engine_name)
    calls = [Arrival(0.0, 600, Attributes(tenant=tenant, request_class="batch"), 3.0)] * 30
    times_s = sorted(rng.uniform(0, 50) for _ in range(100))
    commands = [Arrival(at_s, 2, Attributes(request_class="command"), 3.0) for at_s in times_s]
    scheduler = Scheduler(Settings((COMMANDS, NIGHTLY), OrderName.DEADLINE, goal=goal), [profile])
    scheduler.replicas[0].state_knee(getattr(engine, "slots", None))
    simulation = Simulation(scheduler, [engine.start(rng)], calls + commands)
    simulation.run()
    assert {request.outcome for request in simulation.requests} == {Outcome.COMPLETED}
    return COMMANDS.attainment(simulation.requests), max(each.ended_s for each in simulation.requests[:30])


def test_a_restart_into_a_batch_of_equal_windows_does_not_take_the_engine_for_boundless():
    saved = ReplicaProfile(LatencyModel(0.04, 0.002, 0.0006, 0.04), limit=40, mean_tokens=90, fitted_up_to=30)
    assert run_night("a100", profile=saved)[0].on_time > 0.9


@pytest.mark.parametrize("tenant", ["default", "archive"])
@pytest.mark.parametrize("engine_name", ["a100", "slots8"])
def test_commands_hold_beside_recordings_which_lose_little_by_it(engine_name, tenant):
    kept, ended_s = run_night(engine_name, tenant=tenant)
    filled, soonest_s = run_night(engine_name, tenant=tenant, goal=Goal.THROUGHPUT)
    assert kept.on_time >= 0.97 > filled.on_time
    assert ended_s < 1.2 * soonest_s


def test_a_slot_is_kept_only_while_tight_work_is_to_be_expected():
    def windows_sent(scheduler, now):
        arrive(scheduler, 600, now, request_class="batch")
        return len(scheduler.dispatch(now))

    assert windows_sent(night(), 1) == 4
    assert windows_sent(after_a_command(night()), 1) == 3
    assert windows_sent(after_a_command(night()), 60) == 4
    assert windows_sent(after_a_command(night(goal=Goal.THROUGHPUT)), 1) == 4


def test_rare_commands_are_expected_for_longer():
    scheduler = after_a_command(night())
    arrive(scheduler, 2, 300, request_class="command")
    serve_one(scheduler, 300)
    arrive(scheduler, 600, 600, request_class="batch")
    assert len(scheduler.dispatch(600)) == 3


def test_background_work_takes_the_kept_slot_as_its_deadline_nears():
    scheduler = night()
    arrive(scheduler, 600, request_class="batch")
    arrive(scheduler, 2, now := NIGHTLY.within_s - 20, request_class="command")
    command, *others = scheduler.dispatch(now)
    scheduler.finish(command, now, None)
    assert len(others + scheduler.dispatch(now)) == 4


def test_a_command_that_is_late_does_not_wait_behind_the_night():
    scheduler = night(in_flight=1)
    arrive(scheduler, 600, request_class="batch")
    late = arrive(scheduler, 2, request_class="command")
    assert serve_one(scheduler, 10) is late


def test_a_request_does_not_expire_before_its_objective_allows():
    scheduler = night(objectives=(replace(COMMANDS, max_wait_s=5), NIGHTLY))
    command, other, call = (
        arrive(scheduler, 2, request_class=name) for name in ("command", "default", "batch")
    )
    ends = [expired(scheduler, now) for now in (4.9, 5, 120, NIGHTLY.within_s - 1, NIGHTLY.within_s)]
    assert ends == [[], [command], [other], [], [call]]


@pytest.mark.parametrize(("max_wait_s", "waits_s"), [(120, 190), (30, 30)])
def test_the_built_in_objectives_yield_to_a_max_wait_that_was_lowered(max_wait_s, waits_s):
    Settings(max_wait_s=max_wait_s).set_waits(request := Request(0.0, 3600.0))
    assert request.max_wait_s == waits_s


def test_background_work_is_not_bound_by_what_could_be_served_within_max_wait():
    scheduler = night()
    scheduler.admission.occupancy.servable = 2
    calls = [arrive(scheduler, 60, request_class="batch") for _ in range(5)]
    commands = [arrive(scheduler, 2, request_class="command") for _ in range(3)]
    assert [each.outcome for each in calls + commands] == [None] * 7 + [Outcome.REJECTED]
    assert math.isclose(scheduler.queue.audio_s, 304)


def test_time_spent_before_admission_comes_out_of_the_time_for_service():
    """A live utterance reaches the queue with its hangover already gone."""
    scheduler = night()
    request = Request(-0.3, 2.0, Attributes(request_class="command"))
    scheduler.admission.admit(request, 0)
    scheduler.offer(Window(request, 2.0), 0)
    assert [each.allowance_s for each in scheduler.deadlines.expected(0)] == [pytest.approx(0.5)]


@pytest.mark.parametrize("within_s", [0.01, 600], ids=["lost at any fill", "safe at any"])
def test_an_objective_that_fill_cannot_change_costs_no_throughput(within_s):
    scheduler = after_a_command(night(objectives=(replace(COMMANDS, within_s=within_s), NIGHTLY)))
    arrive(scheduler, 600, 1, request_class="batch")
    assert len(scheduler.dispatch(1)) == 4


def test_a_window_that_one_replica_holds_back_goes_to_another():
    wide = ReplicaProfile(LatencyModel(0.3, 0.05, knee=12), limit=12)
    scheduler = scheduler_with("deadline", [FOUR_SLOTS, wide], in_flight=4, objectives=(COMMANDS, NIGHTLY))
    arrive(after_a_command(scheduler), 600, 1, request_class="batch")
    scheduler.dispatch(1)
    assert [len(replica.running) for replica in scheduler.replicas] == [3, 4]


def test_a_higher_fill_keeps_more_in_flight():
    def sent(fill):
        scheduler = night(in_flight=60)
        scheduler.replicas[0].assume(
            ReplicaProfile(LatencyModel(0.04, 0.003, 0.002, 0.0, 256), mean_tokens=90)
        )
        after_a_command(scheduler).switch(OrderName.DEADLINE, 0, fill)
        arrive(scheduler, 3600, 1, request_class="batch")
        return len(scheduler.dispatch(1))

    assert 1 < sent(Fill.LOW) < sent(Fill.NORMAL) < sent(Fill.HIGH)


def test_a_request_that_is_held_back_does_not_keep_a_command_from_the_room_kept_for_it():
    profile = ReplicaProfile(LatencyModel(0.15, 0.012, knee=8), limit=8)
    scheduler = scheduler_with("deadline", [profile], in_flight=None, objectives=(COMMANDS,))
    after_a_command(scheduler)
    for _ in range(9):
        arrive(scheduler, 30)
        scheduler.dispatch(0)
    assert scheduler.queue
    command = arrive(scheduler, 1, request_class="command")
    assert [window.request for window in scheduler.dispatch(0)] == [command]


@pytest.mark.parametrize(
    "other",
    [
        replace(NIGHTLY, within_s=0.5, per_audio_second_s=1.0),
        Objective("unused", 95, 0.7, match=Match(tenant="x")),
        Objective("unused", 95, 0.1, match=Match(tenant="x")),
    ],
    ids=["grows with the audio", "is a little tighter", "is far tighter, and has no traffic"],
)
def test_commands_stay_the_tight_work_beside_an_objective_that(other):
    scheduler = night(objectives=(COMMANDS, other))
    assert arrive(scheduler, 2, request_class="command").is_tight
    assert not arrive(scheduler, 600, request_class="batch").is_tight


def test_waiting_work_stops_being_tight_when_tighter_work_comes():
    scheduler = night(objectives=(COMMANDS, replace(NIGHTLY, within_s=60)))
    recording = arrive(scheduler, 600, request_class="batch")
    assert recording.is_tight
    command = arrive(scheduler, 2, request_class="command")
    assert not recording.is_tight
    assert scheduler.dispatch(0)[0].request is command


def test_a_reload_judges_the_tightness_of_waiting_work_again():
    scheduler = night(objectives=(NIGHTLY,))
    recording = arrive(scheduler, 600, request_class="batch")
    scheduler.reconfigure(replace(scheduler.settings, objectives=(COMMANDS, NIGHTLY)), 0)
    assert not recording.is_tight


def test_a_reload_remembers_which_objectives_have_traffic():
    unused = Objective("unused", 95, 0.1, match=Match(tenant="x"))
    scheduler = night(objectives=(COMMANDS, unused))
    command = arrive(scheduler, 2, request_class="command")
    scheduler.reconfigure(replace(scheduler.settings, objectives=(COMMANDS, unused, NIGHTLY)), 0)
    assert command.is_tight


def test_an_overdue_recording_goes_after_later_requests_that_have_no_objective():
    scheduler = night(in_flight=1)
    arrive(scheduler, 600, request_class="batch")
    clip = arrive(scheduler, 10, now=7 * 3600)
    assert serve_one(scheduler, 7 * 3600) is clip


def test_a_quiet_night_does_not_keep_room_through_the_next_one():
    scheduler = night()
    for now in (0, 12 * 3600):
        arrive(scheduler, 2, now=now, request_class="command")
    assert scheduler.deadlines.expected(12 * 3600 + 60)
    assert not scheduler.deadlines.expected(13 * 3600)


def test_best_effort_work_goes_after_another_tenants_unless_that_can_wait():
    scheduler = night(in_flight=1)
    guest = Request(0, 2, Attributes(tenant="guest"), best_effort=True)
    scheduler.admission.admit(guest, 0)
    scheduler.offer(Window(guest, 2), 0)
    commands = [arrive(scheduler, 2, request_class="command") for _ in range(3)]
    recording = arrive(scheduler, 30, request_class="batch")
    assert [serve_one(scheduler, 0) for _ in range(5)] == [*commands, guest, recording]


BATCH = ReplicaProfile(LatencyModel(0.04, 0.002, 0.0006, 0.04, 256), limit=40, mean_tokens=90)


def sent_beside_a_clip(waited_s, *, is_tight=True, met_standing_queue=False):
    """How many windows of a recording join a 30 s clip, which is due in 10 s."""
    clips = Objective("clips", 95, 10.0, match=Match(request_class="clip"))
    objectives = (replace(COMMANDS, within_s=4.0), clips, NIGHTLY)
    scheduler = scheduler_with("deadline", [BATCH], in_flight=20, objectives=objectives)
    if not is_tight:
        after_a_command(scheduler)
    clip = arrive(scheduler, 30, request_class="clip")
    assert clip.is_tight == is_tight
    clip.met_standing_queue = met_standing_queue
    scheduler.dispatch(waited_s)
    arrive(scheduler, 1200, waited_s, request_class="batch")
    return len(scheduler.dispatch(waited_s))


@pytest.mark.parametrize("is_tight", [True, False])
def test_a_batch_stays_small_only_while_that_can_save_a_running_window(is_tight):
    safe, nearly_due, lost = (sent_beside_a_clip(waited_s, is_tight=is_tight) for waited_s in (0, 9.3, 10.1))
    assert nearly_due < 5
    assert safe == lost == 19


def test_a_window_from_a_standing_queue_does_not_hold_the_batch_down():
    assert sent_beside_a_clip(9.3, met_standing_queue=True) == 19


def test_a_pause_of_some_seconds_does_not_give_the_kept_slot_away():
    scheduler = after_a_command(night())
    arrive(scheduler, 600, 20, request_class="batch")
    assert len(scheduler.dispatch(20)) == 3


def test_a_batch_too_large_for_any_command_does_not_look_harmless():
    model, commands = LatencyModel(0.04, 0.003, 0.002), [ExpectedWindow(6, 0.3, 1.0)]
    assert model.latency_s(6, 80, 90) > 3 * 0.3
    assert price(model, commands, 80, 90, is_tight=False) > 1


@pytest.mark.parametrize("engine_name", ["a100", "wide"])
def test_a_lasting_overload_keeps_the_throughput_of_a_full_engine(engine_name):
    """Windows are then sent at the last moment, and sparing each of them would shrink the batch for good."""

    def ended_s(goal):
        rng, engine = random.Random(0), load_engine(engine_name)
        rate_per_s = {"a100": 24, "wide": 57}[engine_name]
        clips = [
            Arrival(index / rate_per_s, rng.choice(DURATIONS_S), Attributes(), 3.0)
            for index in range(80 * rate_per_s)
        ]
        scheduler = Scheduler(Settings(pinned_order=OrderName.DEADLINE, goal=goal))
        simulation = Simulation(scheduler, [engine.start(rng)], clips)
        simulation.run()
        assert {request.outcome for request in simulation.requests} == {Outcome.COMPLETED}
        return max(request.ended_s for request in simulation.requests)

    assert ended_s(Goal.THROUGHPUT) / ended_s(Goal.LATENCY) >= 0.98
