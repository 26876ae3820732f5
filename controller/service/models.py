"""The models behind one address: which one a request asks for, and which one serves it.

Each has a dispatcher of its own, and `core.overflow` decides between them. The model that flags describe is
the case of one, with an empty name.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from controller.core.overflow import chain, route
from controller.policy import Policy
from controller.policy.access import ANY
from controller.service.dispatcher import CallBackend, Dispatcher, Handle
from controller.service.errors import InvalidRequestError, RequestError
from controller.service.events import Draining, Events
from controller.service.record import RequestRecord

MODEL_HEADER = "x-shortcue-model"
_LEAVING_POLL_S = 0.25

CanServe = Callable[[Dispatcher], bool]  # whether a model can do all that one request asks


class _Removal(NamedTuple):
    at_s: float
    policy: Policy  # the last that had the model


class Models:
    def __init__(self, policy: Policy, dispatchers: Sequence[Dispatcher] = ()) -> None:
        self.events = Events()  # of all the models
        self.serving: dict[str, Dispatcher] = {}  # by name, in the policy's order
        self.leaving: dict[Dispatcher, _Removal] = {}  # they finish what they were asked before a reload
        self.draining = False
        self.call_backend: CallBackend = lambda _, backend, query: backend.transcribe(query)  # or tracing's
        self._policy = policy
        self._holds: set[RequestRecord] = set()
        self._released = asyncio.Event()
        self.adopt(policy, dispatchers)

    @property
    def default(self) -> Dispatcher:
        return next(iter(self.serving.values()))

    @property
    def dispatchers(self) -> list[Dispatcher]:
        return [*self.serving.values(), *self.leaving]

    @property
    def ready(self) -> bool:
        """One that is down must not take the others out of a balancer."""
        return any(each.ready for each in self.serving.values())

    def unready(self) -> RequestError:
        return self.default.unready()

    def adopt(self, policy: Policy, dispatchers: Sequence[Dispatcher]) -> None:
        """Serve these, which are the policy's. Follow each that is left out with `see_off`."""
        for each in self.serving.values():
            if each not in dispatchers:
                self.leaving[each] = _Removal(time.monotonic(), self._policy)
        self._policy, self.rules = policy, policy.overflow_rules()
        for each in dispatchers:
            each.overflows = each.name in self.rules
            each.events.parent = self.events
            each.call_backend = lambda *call: self.call_backend(*call)
            if self.draining:
                each.stop_admitting()
        self.serving = {each.name: each for each in dispatchers}
        self.own_aliases = {alias: model.name for model in policy.models for alias in model.aliases}

    async def see_off(self, dispatcher: Dispatcher) -> None:
        """Return when nothing is left that a model which has been removed must serve."""
        name, removed_s = dispatcher.name, self.leaving[dispatcher].at_s

        def may_need_it(record: RequestRecord) -> bool:
            if record.model is None:  # an upload can name its model last
                return record.stages.started_s < removed_s
            return record.attributes.model == name and name not in self.serving

        while dispatcher.is_open and (dispatcher.handles or any(map(may_need_it, self._holds))):  # noqa: ASYNC110
            await asyncio.sleep(_LEAVING_POLL_S)
        del self.leaving[dispatcher]

    def names(self) -> list[str]:
        """Those that clients are told of."""
        policy = self._policy
        own = [model.name for model in policy.models] or self.default.backend_names
        return [name for name in dict.fromkeys([*own, *self.own_aliases, *policy.api.aliases]) if name != ANY]

    def find(self, name: str | None, since_s: float = math.inf) -> Dispatcher | None:
        """By what a client sent as `model`, in a request that began at `since_s`."""
        if (listed := self._policy.model_named(name)) in self.serving:
            return self.serving[listed]
        leaving = {each: it.policy for each, it in self.leaving.items() if since_s < it.at_s}
        for dispatcher, policy in leaving.items():
            if policy.model_named(name) == dispatcher.name:
                return dispatcher
        folded, known = (name or "").casefold(), (*self.serving.values(), *leaving)
        return next((each for each in known if folded in map(str.casefold, each.backend_names)), None)

    def choose(self, name: str | None, since_s: float = math.inf) -> Dispatcher:
        """As `find`, but it raises RequestError."""
        if dispatcher := self.find(name, since_s):
            return dispatcher
        if not self.default.name and self.default.fleet.capabilities is None:
            raise self.unready()  # no backend has named its model yet
        raise InvalidRequestError(
            f"The model {(name or '')[:100]!r} is not served here. Use one of {', '.join(self.names())}, "
            "or have the operator add it to api.aliases.",
            param="model",
            code="model_not_found",
            status=404,
        )

    def named(self, name: str) -> Dispatcher:
        """By the name of one that was chosen earlier, and may be leaving by now. Raises RequestError."""
        return self._named(name) or self.choose(name)

    def candidates(self, record: RequestRecord) -> list[Dispatcher]:
        """The model that it asks for, and those that might stand in."""
        _, *others = chain(record.attributes.model, self.rules if record.may_overflow else {})
        return [self.named(record.attributes.model), *(self.serving[name] for name in others)]

    def check_room(self, record: RequestRecord) -> None:
        """Raise what admission would, whichever model it asks for, so that its audio need not be read."""
        if len(self.serving) == 1:
            _check_room(self.default, record)
        elif not self.ready:
            raise self.unready()

    def check_room_at(self, name: str | None, record: RequestRecord) -> None:
        """After `check_room`, for an upload that names one of several models ahead of its audio."""
        # A drain lets an upload that has begun finish.
        if name and len(self.serving) > 1 and not self.draining and (home := self.find(name)):
            _, *others = chain(home.name, self.rules if record.may_overflow else {})
            if not any(self.serving[each].ready for each in others):
                _check_room(home, record)

    def admit(
        self, record: RequestRecord, can_serve: CanServe, *, during_drain: bool
    ) -> AbstractAsyncContextManager[Handle]:
        """As `Dispatcher.admit`, for the model of its attributes."""
        home, reroute = self.named(record.attributes.model), partial(self._route, record, can_serve)
        record.arrived_s = record.stages.captured_s
        # Whether it would be late is asked at its first window, when the rest of a burst is queued too.
        first = home if home.has_room(record) else reroute(home, ()) or home
        return first.admit(record, during_drain=during_drain, reroute=reroute)

    def end(self, record: RequestRecord) -> None:
        """End a request for a transcript, once its reply has gone or its client has. Call it exactly once."""
        (self._named(record.model or "") or self.default).end(record)

    def bypass(self, record: RequestRecord, *, is_poll: bool = False) -> None:
        (self._named(record.model or "") or self.default).bypass(record, is_poll=is_poll)

    @contextmanager
    def holding_drain(self, record: RequestRecord) -> Iterator[None]:
        """For work that was accepted and is in no queue, such as an upload or a live stream."""
        self._holds.add(record)
        try:
            yield
        finally:
            self._holds.discard(record)
            self._released.set()

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and give those already accepted this long to finish."""
        until_s = time.monotonic() + timeout_s
        if not self.draining:
            self.draining = True
            self.events.publish(Draining())
        for each in self.dispatchers:
            each.stop_admitting()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._holds:
                    self._released.clear()
                    await self._released.wait()
        await asyncio.gather(*(each.drain(until_s - time.monotonic()) for each in self.dispatchers))

    def _named(self, name: str) -> Dispatcher | None:
        return self.serving.get(name) or next((each for each in self.leaving if each.name == name), None)

    def _route(
        self, record: RequestRecord, can_serve: CanServe, present: Dispatcher, failed: Collection[Dispatcher]
    ) -> Dispatcher | None:
        """None if it should stay. With no rule, it can go only to a model that has replaced its own."""
        # One that may not overflow keeps to its present model, which a stream's headers may have named.
        asked, rules = (record.attributes.model, self.rules) if record.may_overflow else (present.name, {})
        is_orphan = record.may_overflow and asked not in self.serving and not present.scheduler.pool.any_up
        if is_orphan and (heir := self.find(asked)):
            asked = heir.name
        if asked not in rules and self.serving.get(asked) is present:
            return None
        able = {
            name: each.scheduler
            for name in chain(asked, rules)
            if (each := self.serving.get(name)) and each.is_open and each not in failed and can_serve(each)
        }
        chosen = route(record, asked, rules, able, time.monotonic())
        target = self.serving[chosen] if chosen in able else present
        return target if target is not present and target.has_room(record) else None


def _check_room(model: Dispatcher, record: RequestRecord) -> None:
    try:
        model.check_room(replace(record.attributes, model=model.name))
    except RequestError:
        record.ask_for(model.name, model.public_name)
        raise
