"""Seeded episodes of faults, hang-ups and reloads against the real dispatchers, which check the promise:

every request ends exactly once, with all of its own text from one model that may serve it, or with an
explicit error, in bounded time.
"""

import asyncio
import math
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from controller.control.loop import VirtualLoop
from controller.core.orders import OrderName
from controller.core.request import Attributes, Outcome
from controller.core.settings import Settings, WhenFull
from controller.core.slo import Objective
from controller.policy import Policy
from controller.service.dispatcher import Dispatcher
from controller.service.errors import RequestError
from controller.service.events import Arrived, Ended, Moved
from controller.service.handle import MovedError
from controller.service.models import Models
from controller.service.record import Frontend, RequestRecord
from controller.simulation.engines import BatchingModel, SlotsModel
from tests.support.virtual import Clip, Connection, Server, now, run_virtually

ENGINES = (
    BatchingModel(0.0015, 0.0006, 0.04),
    BatchingModel(0.012, 0.0001, 0.008),
    SlotsModel(8, 0.15, 0.012),
)
MOST_WAIT_S, MOST_TIMEOUT_S, MOST_ATTEMPTS, MOST_REQUESTS = 10.0, 8.0, 4, 300
# A window waits for its turn and for its retries, and each attempt can time out (later, when observing).
WINDOW_BOUND_S = 2 * MOST_WAIT_S + MOST_ATTEMPTS * (MOST_TIMEOUT_S + MOST_WAIT_S) + 1
NAMES = ("large", "medium", "small")  # overflow goes only to a later one
_EXPIRY_LAG_S = 0.25
_HARMS = (("", "crashes", "failed", "hangs"), (5000, 1, 10, 2))


def run_episode(seed, requests, *, several=False):
    """Returns a count of outcomes and of what was done to cause them. With `several`, models come and go."""
    try:
        return run_virtually(_Episode(seed, several).play(requests))
    except BaseException as error:
        error.add_note(f"seed {seed}, {requests} requests")
        raise


def _random_settings(rng):
    return Settings(
        objectives=(Objective("all", 95, rng.choice((0.5, 1.0))),),
        pinned_order=None if rng.random() < 0.1 else rng.choice(list(OrderName)),
        in_flight=rng.choice((None, None, None, 2, 16)),
        max_wait_s=rng.uniform(1, MOST_WAIT_S),
        max_requests=rng.choice((20, 100, MOST_REQUESTS)),
        max_audio_s=rng.choice((300, 3000, 1e6)),
        when_full=rng.choice(list(WhenFull)),
        window_timeout_s=rng.uniform(2, MOST_TIMEOUT_S),
        attempts=rng.randint(1, MOST_ATTEMPTS),
        observing=rng.random() < 0.05,
        learning=rng.random() < 0.8,
        tenant_weights={"a": rng.choice((1, 5))},
    )


class _Signing(Connection):
    """Its text says which model made it."""

    def __init__(self, server, name):
        super().__init__(server)
        self._name = name

    async def transcribe(self, clip):
        reply = await super().transcribe(clip)
        return replace(reply, text=f"{self._name} {reply.text}")


class _Model:
    def __init__(self, name, rng):
        self.name, self.rng = name, rng
        self.connections = []
        self.reloaded_s = 0.0
        self.dispatcher = Dispatcher(_random_settings(rng), [], name)
        self.loop = VirtualLoop(self.dispatcher.scheduler)
        self.unchecked = 0  # the stream of events would swallow a failed assertion
        self.dispatcher.events.subscribe(Arrived, lambda event: self.arrived(*event))
        self.dispatcher.events.subscribe(Ended, lambda event: self.loop.ended(event.record))

    def arrived(self, request, at_s):
        self.unchecked += 1
        self.loop.arrived(request, at_s)
        scheduler = self.dispatcher.scheduler
        if request in scheduler.admission.occupancy and not scheduler.settings.observing:  # which lifts it
            assert scheduler.open_requests <= MOST_REQUESTS
        oldest_s = next(iter(scheduler.queue.waiting_since_s.values()), at_s)
        assert at_s <= max(oldest_s + scheduler.settings.max_wait_s, self.reloaded_s) + _EXPIRY_LAG_S
        assert all(window.request in scheduler.admission.occupancy for window in scheduler.pool.waiting)
        self.unchecked -= 1

    async def join(self, address=None):
        rng = self.rng
        server = Server(
            rng.choice(ENGINES),
            address or f"modelled:{len(self.connections)}",
            speed=rng.uniform(0.5, 1.5),
            max_queue=rng.choice((None, None, 6)),
            cancels=rng.random() < 0.7,
        )
        self.connections.append(_Signing(server, self.name))
        await self.dispatcher.fleet.add(self.connections[-1])

    def reload(self):
        self.dispatcher.reconfigure(_random_settings(self.rng))
        self.loop.reconfigure(now())
        self.reloaded_s = now()

    async def upset_server(self, kind):
        fleet = self.dispatcher.fleet
        server = self.rng.choice(fleet.endpoints).backend.server
        if kind in ("leave", "return"):
            if len(fleet.endpoints) > 2 or self.rng.random() < 0.2:
                fleet.retire(server.address)
            if kind == "return":
                await self.join(server.address)
            return
        if kind == "kill":
            server.kill()
        else:
            server.state = kind
        asyncio.get_running_loop().call_later(self.rng.expovariate(0.25), server.revive)

    async def check_and_close(self):
        await asyncio.sleep(MOST_TIMEOUT_S + MOST_WAIT_S + 1)  # slots of stock models are held to the end
        scheduler = self.dispatcher.scheduler
        assert not self.unchecked
        assert not any((scheduler.open_requests, scheduler.admission.occupancy.audio_s, scheduler.backlog_s))
        assert not any((scheduler.pool.waiting, scheduler.pool._resent, scheduler.pool._reserved))
        assert not any(replica.running for replica in scheduler.replicas)
        assert not any(member.retiring for member in self.dispatcher.fleet.endpoints)
        await self.dispatcher.close()
        assert all(connection.closed for connection in self.connections)


class _Episode:
    def __init__(self, seed, several):
        self.rng = random.Random(seed)
        self.several = several
        self.tally = Counter()
        self.told = Counter()  # outcomes as the clients saw them
        self.recorded = Counter()  # and as the events told
        self.endings = set()
        self.moves = Counter()  # by request
        self.rate_per_s = 30.0
        self.hosted = {}
        self.models = Models(Policy(version=1))
        self.models.events.subscribe(Ended, lambda event: self.ended(event.record))
        self.models.events.subscribe(Moved, lambda event: self.moves.update([event.record]))
        self.tasks = asyncio.TaskGroup()

    def ended(self, request):
        self.endings.add(request)
        self.recorded[request.outcome] += 1

    async def list_models(self):
        """A reload that may add, remove or replace any of them, and change where they overflow."""
        rng, before, after = self.rng, self.hosted, {}
        names = [name for name in NAMES if rng.random() < 0.8] or NAMES[:1] if self.several else [""]
        for name in names:
            after[name] = before[name] if name in before and rng.random() < 0.9 else _Model(name, rng)
            for _ in range(0 if after[name].connections else rng.randint(1, 3) if self.several else 3):
                await after[name].join()
        listed = [{"name": name, "triton": "unused:1"} for name in names if name]
        for index, model in enumerate(listed[:-1]):
            if rng.random() < 0.8:
                match = rng.choice(({}, {}, {"class": "default"}))
                model["overflow"] = {"to": rng.choice(names[index + 1 :]), "match": match}
        self.hosted = after
        self.models.adopt(Policy(version=1, models=listed), [each.dispatcher for each in after.values()])
        for model in before.values():
            if model not in after.values():
                self.tally["model removed"] += 1
                self.tasks.create_task(self.see_off(model))

    async def see_off(self, model):
        await self.models.see_off(model.dispatcher)
        await self.finish(model)

    async def finish(self, model):
        await model.check_and_close()
        self.tally.update({f"resent: {fault}": count for fault, count in model.dispatcher.retries.items()})

    async def play(self, requests):
        async with asyncio.timeout(requests + 1000), self.tasks as group:  # or one that never ends would hang
            await self.list_models()
            group.create_task(self.upset())
            stop_at = requests - self.rng.randrange(50)
            for number in range(requests):
                await asyncio.sleep(self.rng.expovariate(self.rate_per_s))
                for model in self.hosted.values():
                    model.loop.step(now())
                client = group.create_task(self.request(number))
                if self.rng.random() < 0.05:
                    asyncio.get_running_loop().call_later(self.rng.expovariate(1.0), client.cancel)
                if number == stop_at:
                    group.create_task(self.models.drain(self.rng.choice((0, 2, 1000))))
            self.rate_per_s = 0.0  # which ends the upsets
        await asyncio.gather(*map(self.finish, self.hosted.values()))
        assert self.told == self.recorded
        assert self.told.total() == len(self.endings) == requests, "each ends once"
        assert not self.models.leaving
        assert len(asyncio.all_tasks()) == 1
        return self.tally + self.told

    async def request(self, number):
        rng, started_s = self.rng, now()
        windows = rng.randint(2, 8) if rng.random() < 0.03 else 1
        clips = [
            Clip(rng.uniform(1, 15), f"{number}.{index}", rng.choices(*_HARMS)[0], rng.random() < 0.98)
            for index in range(windows)
        ]
        asked = rng.choice([next(iter(self.hosted)), *self.hosted])
        tenant, request_class = rng.choice("aab"), rng.choice(("default", "batch"))
        allowed_s = rng.uniform(0.05, 5) if rng.random() < 0.2 else math.inf
        record = RequestRecord(
            audio_s=sum(clip.audio_s for clip in clips),
            attributes=Attributes(language="en", tenant=tenant, request_class=request_class, model=asked),
            client_deadline_s=started_s + allowed_s,
            frontend=Frontend.HTTP,
            route="",
            may_overflow=rng.random() < 0.9,
        )
        able = {asked, *(name for name in NAMES if rng.random() < 0.9)}
        record.uploaded()
        try:
            async with self.models.admit(record, lambda it: it.name in able, during_drain=False) as handle:
                replies = await _replies(handle, clips)
            assert replies == [f"{handle.dispatcher.name} {clip.text}" for clip in clips]
            assert record.model == handle.dispatcher.public_name
            assert handle.dispatcher.name in (able if record.may_overflow else [asked])
            record.outcome = Outcome.COMPLETED
            self.tally["overflowed"] += record.overflowed_from is not None
        except RequestError as error:
            assert error.outcome not in (Outcome.COMPLETED, Outcome.CANCELLED)
            assert str(error) not in (
                "",
                "The request has left the queue.",
                "The call to the backend went wrong.",
            )
            assert "stopping" not in str(error) or self.models.draining, "no reload loses a request"
            record.outcome = error.outcome
        except asyncio.CancelledError:
            record.outcome = Outcome.CANCELLED
        self.told[record.outcome] += 1
        self.models.end(record)
        moves = self.moves.pop(record, 0)
        self.tally["moved from a queue"] += moves
        bound_s = (1 + moves) * (MOST_WAIT_S + windows * WINDOW_BOUND_S)
        assert now() - started_s <= min(allowed_s + 0.001, bound_s)

    async def upset(self):
        rng = self.rng
        kinds = ("kill", "frozen", "stuck", "failing", "join", "leave", "return", "reload", "reload", "rate")
        while True:
            await asyncio.sleep(rng.expovariate(0.5 * len(self.hosted)))
            if not self.rate_per_s:
                return
            model = rng.choice(list(self.hosted.values()))
            kind = (
                rng.choice(kinds + ("models",) * self.several) if model.dispatcher.fleet.endpoints else "join"
            )
            self.tally[kind] += 1
            if kind == "join":
                if len(model.dispatcher.fleet.endpoints) < 5:
                    await model.join()
            elif kind == "reload":
                model.reload()
            elif kind == "models":
                await self.list_models()
            elif kind == "rate":
                self.rate_per_s = rng.choice((10.0, 30.0, 60.0, 150.0))
            else:
                await model.upset_server(kind)


async def _replies(handle, clips):
    """As the pipeline gets them."""

    async def reply_to(clip, reply):
        while True:
            with suppress(MovedError):
                return (await reply).text
            await handle.room()
            reply = handle.submit(clip)

    waits = []
    try:
        for clip in clips:
            await handle.room()
            handle.route()
            waits.append(asyncio.ensure_future(reply_to(clip, handle.submit(clip))))
        return [await each for each in waits]
    finally:
        for each in waits:
            if not each.cancel() and not each.cancelled():
                each.exception()
