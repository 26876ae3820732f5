"""Where one replica of a named server is."""

import re

_HOST = re.compile(r"^(\w+://)?[^:/]+")


def at_ip(location: str, ip: str | None) -> str:
    """`HOST:PORT` or a URL, with `ip` in the place of its DNS name."""
    if ip is None:
        return location
    return _HOST.sub(lambda match: (match[1] or "") + (f"[{ip}]" if ":" in ip else ip), location)
