"""Backpressure, deadlines and reloads against the real dispatcher, on virtual time."""

import asyncio
from dataclasses import replace

import pytest

from controller.core.orders import OrderName
from controller.core.request import Attributes, Outcome
from controller.core.settings import WhenFull
from controller.policy import Policy
from controller.service.errors import RequestError
from controller.service.models import Models
from controller.service.record import Frontend, RequestRecord
from controller.simulation.engines import SlotsModel
from tests.support.frontend import admitted
from tests.support.saturated import crowd, dispatching, through
from tests.support.virtual import Clip, Server, now, transcribe, virtually

ONE_A_SECOND = SlotsModel(1, 1.0, 0.0, noise=0.0)


async def send(dispatcher, audio_s, allowed_s=1e6, **attributes):
    """Start a request. Its task gives how it ended: a code, or else an outcome."""

    async def request():
        try:
            await transcribe(
                dispatcher, Clip(audio_s), attributes=Attributes(**attributes), deadline_s=now() + allowed_s
            )
        except RequestError as error:
            return error.code or error.outcome
        return Outcome.COMPLETED

    task = asyncio.create_task(request())
    await asyncio.sleep(0)
    return task


def one_slot(**settings):
    return dispatching(Server(ONE_A_SECOND), **{"in_flight": 1} | settings)


@pytest.mark.parametrize(
    ("when_full", "expected"),
    [
        (WhenFull.REJECT, ["completed", "completed", "rejected", "completed"]),
        (WhenFull.SHED, ["completed", "shed", "completed", "completed"]),
        (WhenFull.WAIT, ["completed"] * 4),
    ],
)
@virtually
async def test_the_queue_is_bounded_in_audio(when_full, expected):
    async with one_slot(max_audio_s=50, when_full=when_full) as dispatcher:
        tasks = [await send(dispatcher, audio_s) for audio_s in (20, 25, 10, 5)]
        assert dispatcher.scheduler.admission.occupancy.audio_s <= 50
        assert await asyncio.gather(*tasks) == expected


@virtually
async def test_a_recording_longer_than_the_bound_is_taken_alone():
    async with one_slot(max_audio_s=10) as dispatcher:
        tasks = [await send(dispatcher, audio_s) for audio_s in (30, 1)]
        assert await asyncio.gather(*tasks) == ["completed", "rejected"]


@virtually
async def test_the_least_important_class_is_shed_first_however_short():
    async with one_slot(max_requests=3, when_full=WhenFull.SHED) as dispatcher:
        sent = [(1, "batch"), (30, "unlisted"), (1, "batch"), (20, "live"), (1, "batch"), (25, "live")]
        tasks = [await send(dispatcher, audio_s, request_class=name) for audio_s, name in sent]
        assert await asyncio.gather(*tasks) == [
            "completed",
            "shed",
            "shed",
            "completed",
            "rejected",
            "completed",
        ]


@pytest.mark.parametrize("when_full", WhenFull)
@virtually
async def test_a_flood_that_fills_the_queue_does_not_shut_out_another_tenant(when_full):
    async with one_slot(max_requests=20, when_full=when_full) as dispatcher:
        flood = [await send(dispatcher, 1, tenant="flood") for _ in range(30)]
        dispatcher.check_room(Attributes(tenant="quiet"))
        quiet = await send(dispatcher, 9, tenant="quiet")
        flood += [await send(dispatcher, 1, tenant="flood") for _ in range(30)]
        assert (await quiet, now() < 3.1) == (Outcome.COMPLETED, True)
        assert (await asyncio.gather(*flood)).count(Outcome.SHED) == 1


@virtually
async def test_the_tenant_that_holds_most_gives_way_whatever_the_class_of_a_small_one():
    async with one_slot(max_requests=10) as dispatcher:
        flood = [await send(dispatcher, 1, tenant="flood") for _ in range(8)]
        others = [await send(dispatcher, 1, tenant="small", request_class="batch") for _ in range(2)]
        others.append(await send(dispatcher, 1, tenant="new"))
        assert set(await asyncio.gather(*others)) == {Outcome.COMPLETED}
        assert (await asyncio.gather(*flood)).count(Outcome.SHED) == 1


@pytest.mark.parametrize(("audio_s", "ending", "shed"), [(15, "completed", 15), (25, "rejected", 0)])
@virtually
async def test_one_long_recording_cannot_take_more_of_the_queue_than_it_leaves(audio_s, ending, shed):
    async with one_slot(max_audio_s=30) as dispatcher:
        clips = [await send(dispatcher, 1, tenant="clips") for _ in range(30)]
        assert await (await send(dispatcher, audio_s, tenant="long")) == ending
        assert (await asyncio.gather(*clips)).count(Outcome.SHED) == shed


@virtually
async def test_a_tenant_whose_request_fits_does_not_wait_for_room_behind_a_flood():
    async with one_slot(max_audio_s=50, when_full=WhenFull.WAIT) as dispatcher:
        flood = [await send(dispatcher, 20, tenant="flood") for _ in range(30)]
        quiet = await send(dispatcher, 5, tenant="quiet")
        assert (await quiet, now() < 3.1) == (Outcome.COMPLETED, True)
        assert set(await asyncio.gather(*flood)) == {Outcome.COMPLETED}


@virtually
async def test_a_crowd_that_is_overdue_at_once_is_ended_a_part_at_a_time():
    async with one_slot() as dispatcher:
        tasks = [await send(dispatcher, 1) for _ in range(500)]
        await asyncio.sleep(0.52)
        dispatcher.reconfigure(replace(dispatcher.scheduler.settings, max_wait_s=0.1))
        left = [await asyncio.sleep(0, len(dispatcher.handles)) for _ in range(20)]
        assert sorted(set(left), reverse=True) == [500, 400, 300, 200, 100, 1]
        assert (await asyncio.gather(*tasks)).count(Outcome.EXPIRED) == 499


@pytest.mark.parametrize(("order", "short_ones_get_in"), [(OrderName.HRRN, True), (OrderName.FCFS, False)])
@virtually
async def test_a_long_overload_holds_only_what_could_be_served(order, short_ones_get_in):
    async def timed(task):
        started_s = now()
        return await task, now() - started_s

    async with one_slot(pinned_order=order, max_wait_s=240) as dispatcher:
        short, long, held = [], [], []
        while now() < 600:
            is_short = (len(short) + len(long)) % 10 == 0
            task = await send(dispatcher, 0.2 if is_short else 20 + len(long) % 9)
            (short if is_short else long).append(asyncio.create_task(timed(task)))
            held.append(dispatcher.scheduler.open_requests)
            await asyncio.sleep(1 / 3)
        assert 290 < min(held[-900:]) <= max(held) < 310
        assert dispatcher.fleet.endpoints[0].backend.server.served > 0.98 * 600
        ends = await asyncio.gather(*short[-90:])
        assert (
            all(ending is Outcome.COMPLETED and took_s < 10 for ending, took_s in ends) is short_ones_get_in
        )
        await asyncio.gather(*long)


@pytest.mark.parametrize("when_full", WhenFull)
@virtually
async def test_when_less_can_be_served_than_is_held_it_is_one_in_one_out(when_full):
    async with one_slot(pinned_order=OrderName.SJF, when_full=when_full, max_wait_s=1000) as dispatcher:
        await asyncio.gather(*[await send(dispatcher, 2 + number % 9) for number in range(40)])
        flood = [await send(dispatcher, 20, tenant="flood") for _ in range(400)]
        small = await send(dispatcher, 25, tenant="small")
        dispatcher.reconfigure(replace(dispatcher.scheduler.settings, max_wait_s=100))
        quiet = await send(dispatcher, 25, tenant="quiet")
        flood.append(await send(dispatcher, 25, tenant="flood"))
        assert dispatcher.scheduler.open_requests == 401
        assert await asyncio.gather(small, quiet) == [Outcome.COMPLETED] * 2
        endings = await asyncio.gather(*flood)
        assert endings.count(Outcome.SHED) == 1
        assert (endings[-1] is Outcome.REJECTED) is (when_full is not WhenFull.WAIT)


@virtually
async def test_a_full_queue_refuses_before_the_audio_is_read():
    async with one_slot(max_requests=1) as dispatcher:
        running = await send(dispatcher, 3)
        with pytest.raises(RequestError, match=r"queue\.max_requests"):
            dispatcher.check_room(Attributes())
        await running
        dispatcher.check_room(Attributes())


@pytest.mark.parametrize(
    ("order", "audio_s", "allowed_s", "ending"),
    [
        ("fcfs", 2, 5, "deadline_unreachable"),
        ("fcfs", 2, 23, "completed"),
        ("fcfs", 2, 19, "deadline_exceeded"),  # too close to call
        ("sjf", 2, 5, "completed"),
        ("sjf", 20, 5, "deadline_unreachable"),
        ("deadline", 8, 5, "completed"),
        ("deadline", 2, 0.3, "deadline_unreachable"),
    ],
)
@virtually
async def test_only_what_cannot_be_on_time_is_refused_at_once(order, audio_s, allowed_s, ending):
    server = Server(SlotsModel(1, 0.85, 0.005, noise=0.0))  # so that no two lengths tie; 10 s take a second
    async with dispatching(server, in_flight=1, pinned_order=OrderName(order)) as dispatcher:
        await asyncio.gather(*[await send(dispatcher, 2 + number % 9) for number in range(40)])
        others = [await send(dispatcher, 10) for _ in range(20)]
        sent_s = now()
        assert await (await send(dispatcher, audio_s, allowed_s)) == ending
        assert now() - sent_s <= (0 if ending == "deadline_unreachable" else allowed_s + 1e-6)
        await asyncio.gather(*others)


@pytest.mark.parametrize("order", ["fcfs", "sjf", "deadline"])
@virtually
async def test_audio_that_may_be_silence_refuses_neither_its_own_request_nor_another(order):
    async def mostly_silent_hour():
        async with admitted(dispatcher, Attributes(), 3600, deadline_s=now() + 20) as handle:
            await handle.submit(Clip(5))
            handle.seek(3590)
            await handle.submit(Clip(5))
        return handle.record.outcome

    async with one_slot(pinned_order=OrderName(order)) as dispatcher:
        await asyncio.gather(*[await send(dispatcher, 2 + number % 9) for number in range(40)])
        running, hour = await send(dispatcher, 3), asyncio.create_task(mostly_silent_hour())
        await asyncio.sleep(0)
        behind = await send(dispatcher, 3, 10)
        assert await asyncio.gather(running, hour, behind) == [Outcome.COMPLETED] * 3


@virtually
async def test_a_deadline_far_past_max_wait_is_not_refused_for_the_work_ahead():
    async with one_slot() as dispatcher:
        await asyncio.gather(*[await send(dispatcher, 2 + number % 9) for number in range(40)])
        hours = asyncio.create_task(transcribe(dispatcher, *[Clip(30)] * 1200))
        await asyncio.sleep(5)
        assert await (await send(dispatcher, 3, 600)) is Outcome.COMPLETED  # by the starvation guard
        hours.cancel()


@virtually
async def test_a_lasting_overload_does_not_spend_the_engine_on_requests_about_to_be_dropped():
    async with one_slot() as dispatcher:
        tasks = []
        while now() < 120:
            tasks.append(await send(dispatcher, 2 + len(tasks) % 9, 6))
            await asyncio.sleep(1 / 3)
        last_minute = await asyncio.gather(*tasks[-180:])
        assert last_minute.count(Outcome.COMPLETED) > 0.9 * 60


@pytest.mark.parametrize(("gap_s", "span_s", "said"), [(0.5, 60, True), (0.5, 20, False), (1.25, 200, False)])
@virtually
async def test_only_a_lasting_overload_is_called_one(gap_s, span_s, said):
    async with one_slot(max_requests=10) as dispatcher:
        scheduler, tasks = dispatcher.scheduler, []
        while now() < span_s:
            tasks.append(await send(dispatcher, 5))
            await asyncio.sleep(gap_s)
        assert scheduler.demand.load(now()) == pytest.approx(1 / gap_s, rel=0.2)
        assert scheduler.pool.capacity_per_s == pytest.approx(1, rel=0.05)
        assert bool(scheduler.demand.overloaded_s(now())) is said
        await asyncio.sleep(15)
        assert not scheduler.demand.overloaded_s(now())


@virtually
async def test_observing_forwards_at_once_and_a_reload_starts_to_hold():
    server = Server(ONE_A_SECOND)
    async with dispatching(server, observing=True, pinned_order=OrderName.SJF, in_flight=2) as dispatcher:
        tasks = [await send(dispatcher, 30 - number) for number in range(20)]
        await asyncio.sleep(0.1)
        assert (len(server.held), dispatcher.scheduler.order) == (20, OrderName.FCFS)
        dispatcher.reconfigure(replace(dispatcher.scheduler.settings, observing=False))
        tasks.append(await send(dispatcher, 3))
        assert (len(dispatcher.scheduler.queue), dispatcher.scheduler.order) == (1, OrderName.SJF)
        await asyncio.gather(*tasks)
        assert dispatcher.scheduler.replicas[0].fitted


@virtually
async def test_learning_can_be_frozen_and_thawed():
    def learned():
        return replica.model, replica.limit, dispatcher.scheduler.kappas.values()

    async with dispatching(Server(ONE_A_SECOND), learning=False) as dispatcher:
        (replica,) = dispatcher.scheduler.replicas
        before = learned()
        async with crowd(through(dispatcher), 20):
            await asyncio.sleep(60)
            assert learned() == before
            dispatcher.reconfigure(replace(dispatcher.scheduler.settings, learning=True))
            await asyncio.sleep(60)
        assert all(new != old for new, old in zip(learned(), before, strict=True))


@virtually
async def test_a_drain_waits_for_work_that_holds_it():
    async with one_slot() as dispatcher:
        models = Models(Policy(version=1), [dispatcher])
        with models.holding_drain(RequestRecord(frontend=Frontend.HTTP, route="")):
            drain = asyncio.create_task(models.drain(60))
            await asyncio.sleep(5)
            assert await (await send(dispatcher, 3)) is Outcome.UNAVAILABLE
            assert await transcribe(dispatcher, Clip(3, "late"), during_drain=True) == ["late"]
        await drain
        assert now() < 7


@virtually
async def test_observe_mode_refuses_nobody_for_the_policys_own_bounds():
    async with one_slot(observing=True, max_requests=2, max_audio_s=10) as dispatcher:
        tasks = [await send(dispatcher, 8) for _ in range(4)]
        assert await asyncio.gather(*tasks) == ["completed"] * 4


@virtually
async def test_the_arrival_rate_counts_those_never_decoded_and_falls_when_they_stop():
    async with one_slot() as dispatcher:
        for _ in range(120):
            with pytest.raises(RequestError):
                async with admitted(dispatcher, Attributes(), 1.0):
                    await asyncio.sleep(0.5)
                    raise RequestError(Outcome.EXPIRED, "It waited too long to be decoded.")
        assert dispatcher.scheduler.demand.rate_per_s(now()) == pytest.approx(2, rel=0.05)
        assert dispatcher.scheduler.demand.rate_per_s(now() + 60) < 0.01
