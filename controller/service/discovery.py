"""Keeps one replica for each address that the operator's servers have, as pods come and go."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from controller.backends.backend import Backend
from controller.backends.server import Server
from controller.service.fleet import Fleet

log = logging.getLogger(__name__)

LOOKUP_EVERY_S = 2.0
_FIRST_LOOKUP_S = 3.0  # a slow name server does not hold up the start for longer

Resolver = Callable[[str], Awaitable[Sequence[str]]]  # a name's IP addresses, or OSError


async def system_resolver(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


class Discovery:
    """Until a name has resolved, it stands as one replica itself, which is down and says why."""

    def __init__(self, servers: Sequence[Server], resolve: Resolver = system_resolver) -> None:
        self._resolve = resolve
        self._servers = servers  # as last named; `_ips` follows
        self._replaced = asyncio.Event()
        self._ips: dict[Server, Sequence[str | None]] = {}
        self._failing: set[Server] = set()
        self._addresses: list[str] = []  # those given to the fleet

    async def first_backends(self) -> list[Backend]:
        await self._look_up_all()
        wanted = self._wanted()
        self._addresses = list(wanted)
        return [server.backend(ip) for server, ip in wanted.values()]

    def replace(self, servers: Sequence[Server]) -> None:
        """The operator may have named others."""
        if [each.location for each in servers] != [each.location for each in self._servers]:
            self._servers = servers
            self._replaced.set()

    async def follow(self, fleet: Fleet) -> None:
        """Each name keeps its own pace, so one slow lookup delays no other."""
        while True:
            async with asyncio.TaskGroup() as tasks:
                following = [
                    tasks.create_task(self._follow(it, fleet)) for it in self._ips if it.has_dns_name
                ]
                await self._replaced.wait()
                for task in following:
                    task.cancel()
            self._replaced.clear()
            await self._look_up_all()
            await self._apply(fleet)

    async def refresh(self, server: Server, fleet: Fleet) -> None:
        await self._look_up(server)
        await self._apply(fleet)

    async def _look_up_all(self) -> None:
        known = {server.location: ips for server, ips in self._ips.items()}
        self._ips = {server: known.get(server.location, [None]) for server in self._servers}
        lookups = asyncio.gather(*(self._look_up(server) for server in self._ips if server.has_dns_name))
        with suppress(TimeoutError):
            await asyncio.wait_for(lookups, _FIRST_LOOKUP_S)

    async def _apply(self, fleet: Fleet) -> None:
        wanted = self._wanted()
        known, self._addresses = self._addresses, list(wanted)
        gone = [address for address in known if address not in wanted]
        come = [each.backend(ip) for address, (each, ip) in wanted.items() if address not in known]
        if gone or come:
            log.info("the backends are now %s", ", ".join(wanted))
        try:
            await asyncio.gather(*map(fleet.add, come))  # first, so that none is never left
        finally:
            for address in gone:
                fleet.retire(address)

    async def _follow(self, server: Server, fleet: Fleet) -> None:
        while True:
            await asyncio.sleep(LOOKUP_EVERY_S)
            try:
                await self.refresh(server, fleet)
            except Exception:  # if this loop ended, no new pod would ever be used
                log.exception("following %s went wrong", server.host)

    async def _look_up(self, server: Server) -> None:
        try:
            ips = sorted(set(await self._resolve(server.host)))
            if not ips:
                raise OSError("it has no address")
        except (OSError, UnicodeError) as error:
            if server not in self._failing:
                self._failing.add(server)
                log.warning("cannot look up %s, and will keep trying: %s", server.host, error)
        else:
            self._failing.discard(server)
            # A dual-stack pod has an address of each family, and Triton listens on IPv4 by default.
            self._ips[server] = [ip for ip in ips if ":" not in ip] or ips

    def _wanted(self) -> dict[str, tuple[Server, str | None]]:
        """By address, so that two names of one server make one replica."""
        return {server.address(ip): (server, ip) for server, ips in self._ips.items() for ip in ips}
