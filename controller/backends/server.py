"""The kinds of backend, and a server as the operator named it.

To add a kind, write a folder with a `Backend`, and list that in `KINDS`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from ipaddress import ip_address
from urllib.parse import urlsplit

from controller.backends.backend import AddressError, Backend, at_ip
from controller.backends.openai.backend import OpenAIBackend
from controller.backends.triton.backend import TritonBackend
from controller.tls import Tls

# By the name of the option. Each reads an address as the operator wrote it, or raises AddressError.
KINDS: Mapping[str, Callable[..., Backend]] = {"triton": TritonBackend, "openai": OpenAIBackend}

_LOCALHOST = re.compile(r"^(\w+://)?localhost\b(?![.-])", re.IGNORECASE)


class Server:
    """Behind a DNS name there may be many replicas. Nothing is contacted until one is probed."""

    def __init__(
        self,
        kind: str,
        address: str,
        model: str | None = None,
        max_tokens: int | None = None,
        tls: Tls | None = None,
        **options: str,
    ) -> None:
        """Without `tls`, the address's scheme decides. `options` are the kind's own. Raises AddressError."""
        self._replica = partial(KINDS[kind], address, model, max_tokens=max_tokens, tls=tls, **options)
        self.location = self._replica().address  # HOST:PORT or a URL
        self.host = urlsplit(self.location if "://" in self.location else f"//{self.location}").hostname or ""

    @property
    def has_dns_name(self) -> bool:
        """`localhost` is one server, on whichever loopback address it listens."""
        try:
            ip_address(self.host)
        except ValueError:
            return self.host != "localhost"
        return False

    def address(self, ip: str | None = None) -> str:
        return at_ip(self.location, ip)

    def backend(self, ip: str | None = None) -> Backend:
        """The replica at one of the name's addresses. It is still called, and verified, by the name."""
        return self._replica(ip=ip)


def distinct_servers(
    addresses: Mapping[str, Sequence[str]],
    model: str | None = None,
    max_tokens: int | None = None,
    tls: Tls | None = None,
    **options: str,
) -> list[Server]:
    """The servers of one queue, from the addresses given for each kind. Raises AddressError."""
    if len(flags := [f"--{kind}" for kind in addresses if addresses[kind]]) > 1:
        raise AddressError(f"Give {' or '.join(flags)}, not both: the replicas of one queue must be alike.")
    distinct: dict[str, Server] = {}
    for kind in addresses:
        for address in addresses[kind]:
            server = Server(kind, address, model, max_tokens, tls, **options)
            distinct.setdefault(_LOCALHOST.sub(r"\g<1>127.0.0.1", server.location), server)
    return list(distinct.values())
