"""Runs the daemon as a process: its backends, its files, its signals and its exit code."""

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from controller.api.connections import passed_sockets
from controller.audio.processes import reuse_freed_buffers
from controller.backends.backend import AddressError, UnsuitableModelError
from controller.backends.embedded import EmbeddedTritonError, Tuning
from controller.backends.server import KINDS
from controller.cli.exits import ExitCode, fail, failing_on
from controller.daemon import Daemon, running_daemon, running_tasks
from controller.folders import state_folder
from controller.jobs.service import FolderError
from controller.policy import Policy, PolicyError, find_policy, load_policy
from controller.service.live_policy import FileWatch, watch_certificates, watch_policy
from controller.service.sources import Embedded, Flags
from controller.telemetry.log import REQUEST_LOGGER, relay
from controller.telemetry.tracing import TracingError, otlp_protocol
from controller.tls import Tls, TlsError, TlsFiles

log = logging.getLogger(__name__)

_EMBEDDED_CHECK_S = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ServeOptions:
    policy: str | None
    addresses: Mapping[str, Sequence[str]]  # by kind of backend
    model: str | None
    host: str
    port: int
    grpc_port: int | None
    drain_s: float
    takes_jobs: bool
    api_tls: TlsFiles
    backend_tls: TlsFiles
    tuning: Tuning


def run(options: ServeOptions) -> None:
    _prepare_process()
    with (
        ExitStack() as logs,
        failing_on(AddressError, PolicyError, TlsError, TracingError, UnsuitableModelError),
        failing_on(EmbeddedTritonError, FolderError, code=ExitCode.FAILED),
    ):
        process = _Process(options)
        with ExitStack() as stack, suppress(KeyboardInterrupt):
            process.embed_tritons(stack)
            # After the downloads, whose progress needs the terminal, and until the last error is written.
            logs.enter_context(relay.running())
            with asyncio.Runner(loop_factory=_new_loop) as runner:
                runner.run(process.serve())


class _Process:
    def __init__(self, options: ServeOptions) -> None:
        """Checks all that it was given, before a model is downloaded and loaded and not minutes after."""
        otlp_protocol()
        try:
            self._passed = passed_sockets()
        except OSError as error:
            fail(f"Cannot use the sockets in LISTEN_FDS: {error}.")
        if self._passed:
            options = replace(options, host=self._passed[0].getsockname()[0], port=0)
        self._options = options
        self._policy = load_policy(options.policy)
        _check_combination(options, self._policy)
        file = None if options.policy is None else find_policy(options.policy)
        self._policy_file = file if file and file.is_file() else None  # a pipe cannot be read again
        self._keys = self._policy.access.read_keys(str(file))
        self._api_tls = Tls(options.api_tls, server=True) if options.api_tls.paths() else None
        self._backend_tls = Tls(options.backend_tls, server=False) if options.backend_tls.paths() else None
        max_tokens = self._policy.backend.max_tokens
        self._flags = Flags(options.addresses, options.model, options.tuning, self._backend_tls, max_tokens)
        self._sources = self._flags.sources(self._policy)
        self._embedded = [source for source in self._sources.values() if isinstance(source, Embedded)]
        if options.grpc_port is not None:
            _check_port(options.host, options.grpc_port, "--grpc-port")
        _check_port(options.host, options.port, "--port")

    def embed_tritons(self, stack: ExitStack) -> None:
        for source in self._embedded:
            stack.callback(source.close)
            source.start()

    async def serve(self) -> None:
        options, loop, signalled = self._options, asyncio.get_running_loop(), asyncio.Event()
        if sys.platform != "win32":
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, signalled.set)
        async with running_daemon(
            self._policy,
            self._sources,
            options.host,
            options.port,
            state_folder(),
            sources=self._flags.sources,
            grpc_port=options.grpc_port,
            tls=self._api_tls,
            keys=self._keys,
            takes_jobs=options.takes_jobs,
            passed=self._passed,
        ) as daemon:
            watches = [
                watch_policy(daemon.services.policy, self._policy_file),
                *(watch_certificates(tls) for tls in (self._api_tls, self._backend_tls) if tls),
            ]
            if sys.platform != "win32":
                loop.add_signal_handler(signal.SIGHUP, _reload, watches)
            async with running_tasks(*(watch.watch() for watch in watches)):
                _announce(daemon, options)
                await _until_signalled(signalled, [each for each in self._embedded if not each.restarts])
                await _drain(daemon, options.drain_s, signalled)


def _check_combination(options: ServeOptions, policy: Policy) -> None:
    remote_options = " or ".join(f"--{kind}" for kind in KINDS)
    if options.grpc_port is not None and (other := options.addresses.keys() - {"triton"}):
        fail(f"--grpc-port passes calls on to Triton, so it cannot be used with --{min(other)}.")
    if options.grpc_port is not None and policy.models and all(model.openai for model in policy.models):
        fail("--grpc-port passes calls on to Triton, and none of the policy's models is on one.")
    if options.grpc_port == options.port != 0:
        fail(f"--grpc-port and --port are both {options.port}. Give each its own.")
    if options.api_tls.paths() and not options.api_tls.cert:
        fail("--tls-key and --tls-client-ca need --tls-cert.")
    if options.backend_tls.key and not options.backend_tls.cert:
        fail("--backend-key needs --backend-cert.")
    if options.backend_tls.paths() and not (options.addresses or policy.models):
        fail(f"--backend-ca and --backend-cert need {remote_options}.")
    if options.tuning != Tuning() and options.addresses:
        fail(
            "Each of --device, --instances, --threads, --batch, --compute-type and --short-windows tunes "
            f"the embedded Triton only, so it cannot be used with {remote_options}."
        )


def _check_port(host: str, port: int, option: str) -> None:
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address[:2], family=family).close()
    except socket.gaierror as error:
        fail(f"Cannot listen on {host}: {error.strerror}.", ExitCode.FAILED)
    except OSError as error:
        advice = f" Choose another with {option}." if error.errno == errno.EADDRINUSE else ""
        fail(f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}.{advice}", ExitCode.FAILED)


def _prepare_process() -> None:
    reuse_freed_buffers()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("controller").setLevel(logging.INFO)
    requests = logging.getLogger(REQUEST_LOGGER)  # its lines are JSON, with their own time and level
    requests.handlers, requests.propagate = [logging.StreamHandler()], False
    # Until the event loop takes over, leaving by an exception stops an embedded server first.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32":
        import resource

        signal.signal(signal.SIGHUP, lambda *_: None)  # the files are read again once it serves, anyway
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):  # each waiting request holds a socket, and 1,024 is usual
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _announce(daemon: Daemon, options: ServeOptions) -> None:
    gc.freeze()  # a full collection would otherwise walk every imported module, in the middle of serving
    is_local = options.host.startswith("127.") or options.host in ("localhost", "::1")
    if not (is_local or daemon.services.authenticator.needs_keys or options.api_tls.ca):
        log.warning("the policy lists no API key, so whoever can reach %s is let in", options.host)
    log.info("listening on %s", daemon.url)
    if daemon.grpc_address:
        log.info("taking Triton's gRPC clients on %s", daemon.grpc_address)


async def _until_signalled(signalled: asyncio.Event, essential: Sequence[Embedded]) -> None:
    while not signalled.is_set():
        if cause := next(filter(None, (each.failure() for each in essential)), None):
            raise EmbeddedTritonError(f"The embedded Triton stopped: {cause}")
        with suppress(TimeoutError):
            await asyncio.wait_for(signalled.wait(), _EMBEDDED_CHECK_S)


async def _drain(daemon: Daemon, drain_s: float, signalled: asyncio.Event) -> None:
    log.info("stopping; open requests get up to %g s, or signal again to stop now", drain_s)
    signalled.clear()
    waits = [
        asyncio.create_task(daemon.services.models.drain(drain_s)),
        asyncio.create_task(signalled.wait()),
    ]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        wait.cancel()


def _reload(watches: list[FileWatch]) -> None:
    for watch in watches:
        watch.ask()
