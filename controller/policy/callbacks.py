"""Which URLs a job's callback may go to.

A client chooses the URL and the daemon calls it from inside the network, so a prefix is not compared as text:
`https://app.example.com` would then allow `https://app.example.com.evil.test`. Whatever two servers might
read in two ways is refused instead of normalised.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_PORTS = {"http": 80, "https": 443}
_URL = re.compile(r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d+)?([/?][!-~]*)?", re.ASCII | re.IGNORECASE)
_MAX_CHARACTERS = 2000
# In a path that is decoded once: a way up, as in `..` or Tomcat's `..;`, a backslash, or a second encoding.
_WAY_OUT = re.compile(r"/\.\.|\\|%|[\x00-\x1f]")


class _Target(NamedTuple):
    origin: tuple[str, str | None, int]
    folder: str  # its path, ending in a slash


def _target(url: str) -> _Target | None:
    with suppress(ValueError):
        if len(url) <= _MAX_CHARACTERS and _URL.fullmatch(url) and "#" not in url:
            parts = urlsplit(url)
            port = _PORTS[parts.scheme] if parts.port is None else parts.port
            if not _WAY_OUT.search(unquote(parts.path)):
                return _Target((parts.scheme, parts.hostname, port), parts.path.removesuffix("/") + "/")
    return None


def callback_prefix(text: str) -> str:
    if _target(text := text.strip()) is None or re.search(r"[?*]", text):
        raise ValueError(
            "must be the start of a URL, such as https://app.example.com/hooks/, in ASCII and with no "
            "password, query or '*'"
        )
    return text


def may_call(url: str, prefixes: Iterable[str]) -> bool:
    """A prefix ends at a slash, whether or not it is written with one."""
    target = _target(url)
    return target is not None and any(
        target.origin == listed.origin and target.folder.startswith(listed.folder)
        for listed in filter(None, map(_target, prefixes))
    )
