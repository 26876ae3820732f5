"""Serves the page's own files, under a policy that lets a browser load nothing else."""

import base64
import hashlib
import re
from importlib import resources
from pathlib import PurePath

from aiohttp import web
from aiohttp.typedefs import Handler

_INDEX = "index.html"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class Assets:
    def __init__(self) -> None:
        folder = resources.files(__package__) / "page"
        self._files = {
            file.name: file.read_text("utf-8")
            for file in folder.iterdir()
            if PurePath(file.name).suffix in _TYPES
        }
        self._headers = {
            "Content-Security-Policy": _security_policy(self._files[_INDEX]),
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-cache",
        }

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/" if name == _INDEX else f"/page/{name}", self._serving(name)) for name in self._files
        ]

    def _serving(self, name: str) -> Handler:
        async def serve(_: web.Request) -> web.Response:
            content_type = _TYPES[PurePath(name).suffix]
            return web.Response(text=self._files[name], content_type=content_type, headers=self._headers)

        return serve


def _security_policy(html: str) -> str:
    digests = (
        hashlib.sha256(s.encode()).digest() for s in re.findall("<script>(.*?)</script>", html, re.DOTALL)
    )
    inline = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    return (
        f"default-src 'none'; script-src 'self' {inline}; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
