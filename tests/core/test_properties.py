"""What holds under every order, through random arrivals, revisions, hang-ups, failures and switches."""

import random
from collections import Counter

import pytest

from controller.core.orders import OrderName
from controller.core.replicas import ReplicaProfile
from controller.core.request import Attributes, Request, Window
from controller.core.scheduler import Scheduler
from controller.core.settings import Goal, Settings
from controller.core.slo import Match, Objective

OBJECTIVES = (
    Objective("median", 50, 0.5, per_audio_second_s=0.2),
    Objective("hindi", 90, 1.5, match=Match(language="hi")),
    Objective("all", 99, 3.0),
)


class World:
    """Drives a scheduler at random, and keeps its own books to check it against."""

    def __init__(self, order, seed):
        self.rng = random.Random(seed)
        self.switches = order is None
        settings = Settings(
            OBJECTIVES,
            order,
            in_flight=self.rng.choice([1, 3, None]),
            max_wait_s=20,
            max_requests=40,
            goal=Goal.THROUGHPUT if seed % 3 else Goal.LATENCY,
        )
        self.scheduler = Scheduler(settings, [ReplicaProfile(limit=2)] * self.rng.choice([1, 2]))
        self.now = 0.0
        self.waiting = {}  # open request -> its windows not yet dispatched, in the order due
        self.running = []
        self.sent = Counter()
        self.endings = Counter()
        self.requests = []

    def step(self, *, arrivals):
        rng = self.rng
        self.now += rng.choice([0, 0, 0.01, 0.1, 0.5])
        moves = [self.finish] * 4 + [self.revise, self.switch]
        if arrivals:
            moves += [self.arrive] * 4 + [self.decode_more, self.send_again, self.hang_up]
        rng.choice(moves)()
        self.scheduler.admission.expire(self.now)
        self.follow_admission()
        self.dispatch()

    def arrive(self):
        attributes = Attributes(language=self.rng.choice(["en", "hi", None]), tenant=self.rng.choice("aab"))
        request = Request(self.now, self.rng.choice([0.01, 1, 2, 2, 7, 30, 95]), attributes)
        self.requests.append(request)
        had_room = len(self.waiting) < 40
        self.scheduler.admission.admit(request, self.now)
        self.follow_admission()
        assert request in self.waiting or not had_room
        assert len(self.waiting) == self.scheduler.open_requests <= 40

    def follow_admission(self):
        while self.scheduler.admission.decisions:
            request, refusal, _ = self.scheduler.admission.decisions.popleft()
            if refusal:
                self.endings[request] += 1
                self.waiting.pop(request, None)
            else:
                self.waiting[request] = []
                self.offer(request, again=False)

    def offer(self, request, again):
        window = Window(request, min(request.audio_s, 30), again=again)
        windows = self.waiting[request]
        windows.insert(sum(each.again for each in windows) if again else len(windows), window)
        self.scheduler.offer(window, self.now)

    def any_open(self):
        return [self.rng.choice(list(self.waiting))] if self.waiting else []

    def decode_more(self):
        for request in self.any_open():
            self.offer(request, again=False)

    def send_again(self):
        for request in self.any_open():
            self.offer(request, again=True)

    def revise(self):
        for request in self.any_open():
            self.scheduler.revise(request, self.rng.uniform(0.1, 90), "hi", self.now)

    def hang_up(self):
        for request in self.any_open():
            self.end(request)

    def switch(self):
        if self.switches:
            self.scheduler.switch(self.rng.choice(list(OrderName)), self.now)

    def finish(self):
        if self.running:
            window = self.running.pop(self.rng.randrange(len(self.running)))
            self.scheduler.finish(window, self.now, self.rng.choice([None, 0, 5, 20, 448]))
            request = window.request
            if self.waiting.get(request) == [] and all(each.request is not request for each in self.running):
                self.end(request)

    def end(self, request):
        self.scheduler.admission.release(request, self.now)
        self.endings[request] += 1
        del self.waiting[request]

    def dispatch(self):
        before = [len(replica.running) for replica in self.scheduler.replicas]
        for window in self.scheduler.dispatch(self.now):
            assert window is self.waiting[window.request].pop(0), "a request's windows go in order"
            self.sent[window] += 1
            self.running.append(window)
        for index, replica in enumerate(self.scheduler.replicas):
            running = sum(window.replica == index for window in self.running)
            assert running == len(replica.running) <= max(before[index], replica.limit)
            # Fill may keep room for tight work, but never leaves a replica idle.
            is_filled = self.scheduler.settings.goal is Goal.THROUGHPUT
            least = min(replica.limit, replica.loose_limit if is_filled else 1)
            assert running >= least or not any(self.waiting.values()), "a slot is free while work waits"
        assert len(self.scheduler.queue) == sum(map(bool, self.waiting.values()))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("order", [*OrderName, None], ids=lambda order: order or "switching")
def test_nothing_is_lost_or_served_twice_and_no_slot_idles(order, seed):
    world = World(order, seed)
    for _ in range(700):
        world.step(arrivals=True)
    for _ in range(5000):
        if world.waiting or world.running:
            world.step(arrivals=False)

    assert world.endings == dict.fromkeys(world.requests, 1)
    assert set(world.sent.values()) == {1}
    assert (world.scheduler.open_requests, world.scheduler.backlog_s) == (0, 0)
