"""Puts the daemon's parts together, and takes them apart in the right order."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from controller.api.app import create_app
from controller.api.connections import Listening, Runner
from controller.api.monitoring import install_monitoring
from controller.api.openai.jobs import JobRoutes, error_json
from controller.audio import silero
from controller.backends.backend import Backend
from controller.jobs.service import Jobs
from controller.policy import Policy
from controller.policy.access import Keys
from controller.service.control_task import ControlTask
from controller.service.dispatcher import Dispatcher
from controller.service.events import NewWeights
from controller.service.live_policy import LivePolicy
from controller.service.services import Services
from controller.service.state_store import StateStore
from controller.telemetry.log import log_requests
from controller.telemetry.metrics.collector import Metrics
from controller.telemetry.recorder import Recorder
from controller.telemetry.shadow import Shadow
from controller.telemetry.sizer import Sizer
from controller.telemetry.status import Status
from controller.telemetry.tracing import tracing
from controller.tls import Tls

log = logging.getLogger(__name__)

_LAST_REPLIES_S = 2.0


@dataclass(frozen=True, slots=True)
class Daemon:
    url: str
    dispatcher: Dispatcher
    control_task: ControlTask
    grpc_address: str | None
    services: Services
    jobs: Jobs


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


@asynccontextmanager
async def running_daemon(
    policy: Policy,
    backends: Sequence[Backend],
    host: str,
    port: int,
    state_folder: Path,
    *,
    grpc_port: int | None = None,
    tls: Tls | None = None,
    keys: Keys | None = None,
    takes_jobs: bool = True,
    passed: Sequence[socket.socket] = (),
) -> AsyncIterator[Daemon]:
    """Serve until the block ends. Requests still open then get a 503, so drain first.

    The gRPC API is served only with a `grpc_port`, and needs backends that are Triton servers.
    """
    silero.load()  # a broken install must stop the start, not fail a request
    dispatcher = Dispatcher(policy.settings(), backends)
    control_task = ControlTask(dispatcher.scheduler, dispatcher.events)
    state_store = StateStore(dispatcher.scheduler, dispatcher.fleet.addresses, state_folder)
    log_requests(dispatcher.events)
    dispatcher.events.subscribe(NewWeights, lambda event: state_store.recall(event.backend))
    live = LivePolicy(policy, keys)
    live.on_change(lambda new: dispatcher.reconfigure(new.settings()))
    live.on_change(lambda _: control_task.reconfigure())
    services = Services(live, dispatcher)
    recorder, shadow = Recorder(services), Shadow(services)
    jobs = Jobs(services, state_folder, error_json, enabled=takes_jobs)
    sizer = Sizer(services, jobs)
    status = Status(services, control_task.loop, shadow, jobs, sizer)
    metrics = Metrics(services, control_task.loop, status.traffic, jobs, sizer)
    listening = Listening(host, port, grpc_port, tls, passed)
    app = create_app(services, listening)
    install_monitoring(app, dispatcher, metrics, status)
    app.add_routes(JobRoutes(services, jobs).routes())
    runner = Runner(app, services, shutdown_timeout=_LAST_REPLIES_S)

    async with AsyncExitStack() as stack:
        stack.callback(services.close)
        await stack.enter_async_context(tracing(dispatcher))
        await stack.enter_async_context(
            running_tasks(state_store.run(), control_task.run(), recorder.run(), shadow.run(), sizer.run())
        )
        await stack.enter_async_context(jobs.running())
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(dispatcher.close)
        await dispatcher.start()
        await runner.listen()
        url = f"{'https' if tls else 'http'}://{listening.address(listening.port)}"
        grpc_address = None if listening.grpc_port is None else listening.address(listening.grpc_port)
        yield Daemon(url, dispatcher, control_task, grpc_address, services, jobs)
