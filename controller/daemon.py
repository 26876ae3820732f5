"""Puts the daemon's parts together, and takes them apart in the right order."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import scipy.optimize  # noqa: F401  # now, or loading it for the first fit would stall the event loop

from controller.api.app import create_app
from controller.api.connections import Listening, Runner
from controller.api.monitoring import install_monitoring
from controller.api.openai.jobs import JobRoutes, error_json
from controller.audio import silero
from controller.backends.backend import AddressError, Backend, UnsuitableModelError
from controller.backends.embedded import EmbeddedTritonError
from controller.jobs.service import Jobs
from controller.policy import Policy
from controller.policy.access import Keys
from controller.policy.problems import unusable
from controller.service.control_task import ControlTask
from controller.service.dispatcher import Dispatcher
from controller.service.events import NewWeights
from controller.service.live_policy import LivePolicy
from controller.service.models import Models
from controller.service.services import Services
from controller.service.sources import Given, Source, Sources
from controller.service.state_store import StateStore
from controller.telemetry.log import log_requests
from controller.telemetry.metrics.collector import Metrics
from controller.telemetry.recorder import Recorder
from controller.telemetry.status import Status
from controller.telemetry.tracing import tracing
from controller.tls import Tls

log = logging.getLogger(__name__)

_LAST_REPLIES_S = 2.0


@dataclass(frozen=True, slots=True)
class Daemon:
    url: str
    grpc_address: str | None
    services: Services
    jobs: Jobs
    hosting: "ModelHost"

    @property
    def dispatcher(self) -> Dispatcher:
        """The default model's."""
        return self.services.models.default


@asynccontextmanager
async def running_tasks(*work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    """They are cancelled when the block ends. A failure to begin is raised, and a later one is logged."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.sleep(0)  # one that is cancelled before it begins would not clean up
        for task in tasks:
            if task.done():
                task.result()
            task.add_done_callback(_log_failure)
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task went wrong, and has stopped", exc_info=error)


@dataclass(frozen=True, slots=True, eq=False)
class Hosted:
    """The parts that each model has of its own."""

    source: Source
    dispatcher: Dispatcher
    control_task: ControlTask
    running: AsyncExitStack


class ModelHost:
    """Starts and stops models as the policy lists them.

    A reload first starts its new models, beside the old. It applies once all have started, or not at all.
    """

    def __init__(self, services: Services, status: Status, state_folder: Path, sources: Sources) -> None:
        self.hosted: dict[str, Hosted] = {}
        self._services, self._status, self._state_folder = services, status, state_folder
        self._sources = sources
        self._next: dict[str, tuple[Hosted, Source]] = {}
        self._started: list[Hosted] = []
        self._leaving: set[asyncio.Task[None]] = set()
        services.policy.prepare = self._prepare_reload
        services.policy.on_change(self._apply)

    async def start(self, sources: Mapping[str, Source]) -> None:
        await self._prepare(self._services.policy.current, sources)
        self._apply(self._services.policy.current)

    async def close(self) -> None:
        await asyncio.gather(*self._leaving, *map(self._stop, list(self._started)))

    async def _prepare_reload(self, policy: Policy, file: str) -> None:
        try:
            await self._prepare(policy, self._sources(policy))
        except (AddressError, UnsuitableModelError, EmbeddedTritonError) as error:
            raise unusable(file, " ".join(str(error).split())) from None

    async def _prepare(self, policy: Policy, sources: Mapping[str, Source]) -> None:
        before, prepared = list(self._started), {}
        try:
            for name, source in sources.items():
                kept = self.hosted.get(name)
                if kept is None or kept.source.identity != source.identity:
                    kept = await self._start(name, source, policy)
                prepared[name] = kept, source
        except BaseException:
            await asyncio.gather(*(self._stop(each) for each in list(self._started) if each not in before))
            raise
        self._next = prepared

    def _apply(self, policy: Policy) -> None:
        before = self.hosted
        if self._next:
            self.hosted = {name: hosted for name, (hosted, _) in self._next.items()}
        for hosted, source in self._next.values():
            hosted.source.adopt(source)
        self._next = {}
        self._services.models.adopt(policy, [each.dispatcher for each in self.hosted.values()])
        for name, hosted in before.items():
            if self.hosted.get(name) is hosted:
                hosted.dispatcher.reconfigure(policy.settings(name))
                hosted.control_task.reconfigure()
                self._status.models[hosted.dispatcher].shadow.reconfigure()
            else:
                self._leaving.add(task := asyncio.create_task(self._see_off(hosted)))
                task.add_done_callback(self._leaving.discard)

    async def _start(self, name: str, source: Source, policy: Policy) -> Hosted:
        if self.hosted:
            log.info("starting the model %s; the policy applies once it has started", name)
        dispatcher = Dispatcher(policy.settings(name), await source.first_backends(), name)
        control_task = ControlTask(dispatcher.scheduler, dispatcher.events, name)
        state_store = StateStore(dispatcher.scheduler, dispatcher.fleet.addresses, self._state_folder, name)
        dispatcher.events.subscribe(NewWeights, lambda event: state_store.recall(event.backend))
        status = self._status.add(dispatcher, control_task.loop)
        self._started.append(hosted := Hosted(source, dispatcher, control_task, stack := AsyncExitStack()))
        stack.callback(self._status.models.pop, dispatcher)
        stack.push_async_callback(asyncio.to_thread, source.close)
        stack.push_async_callback(dispatcher.close)
        await stack.enter_async_context(
            running_tasks(state_store.run(), control_task.run(), status.shadow.run(), status.sizer.run())
        )
        try:
            await dispatcher.start()
        except UnsuitableModelError as error:
            raise UnsuitableModelError(f"The model {name}: {error}" if name else str(error)) from None
        await stack.enter_async_context(running_tasks(source.follow(dispatcher.fleet)))
        return hosted

    async def _see_off(self, hosted: Hosted) -> None:
        await self._services.models.see_off(hosted.dispatcher)
        await self._stop(hosted)
        log.info("the model %s has left", hosted.dispatcher.public_name)

    async def _stop(self, hosted: Hosted) -> None:
        if hosted in self._started:
            self._started.remove(hosted)
            await hosted.running.aclose()


@asynccontextmanager
async def running_daemon(
    policy: Policy,
    backends: Sequence[Backend] | Mapping[str, Source],
    host: str,
    port: int,
    state_folder: Path,
    *,
    sources: Sources | None = None,
    grpc_port: int | None = None,
    tls: Tls | None = None,
    keys: Keys | None = None,
    takes_jobs: bool = True,
    passed: Sequence[socket.socket] = (),
) -> AsyncIterator[Daemon]:
    """Serve until the block ends. Requests still open then get a 503, so drain first.

    `backends` are the replicas of the one model, or else the source of each model that the policy lists.
    `sources` gives those of a reloaded policy. The gRPC API is served only with a `grpc_port`.
    """
    silero.load()  # a broken install must stop the start, not fail a request
    first = backends if isinstance(backends, Mapping) else {"": Given(backends)}
    services = Services(LivePolicy(policy, keys), models := Models(policy))
    log_requests(models.events)
    recorder = Recorder(services)
    jobs = Jobs(services, state_folder, error_json, enabled=takes_jobs)
    status = Status(services, jobs)
    metrics = Metrics(services, status, jobs)
    hosting = ModelHost(services, status, state_folder, sources or (lambda _: first))
    listening = Listening(host, port, grpc_port, tls, passed)
    app = create_app(services, listening)
    install_monitoring(app, models, metrics, status)
    app.add_routes(JobRoutes(services, jobs).routes())
    runner = Runner(app, services, shutdown_timeout=_LAST_REPLIES_S)

    async with AsyncExitStack() as stack:
        stack.callback(services.close)
        await stack.enter_async_context(tracing(models))
        await stack.enter_async_context(running_tasks(recorder.run()))
        stack.push_async_callback(hosting.close)
        await hosting.start(first)
        await stack.enter_async_context(jobs.running())
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(models.drain, 0)
        await runner.listen()
        url = f"{'https' if tls else 'http'}://{listening.address(listening.port)}"
        grpc_address = None if listening.grpc_port is None else listening.address(listening.grpc_port)
        yield Daemon(url, grpc_address, services, jobs, hosting)
