"""What the subcommands that call a running daemon share."""

import os
import ssl
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

import typer

from controller.cli.exits import checking
from controller.client import base_url, why

DEFAULT_URL = "http://127.0.0.1:8080"
KEY_VARIABLE = "SHORTCUE_API_KEY"  # not a flag, which `ps` and the shell's history would show
_BIDI_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}

Url = Annotated[str, typer.Option(help="Where the daemon listens.")]


@dataclass(frozen=True, slots=True)
class Request:
    """What `transcribe` asks for, be it by upload or live."""

    base_url: str
    headers: Mapping[str, str]
    fields: Mapping[str, str | None]
    wants_json: bool
    translate: bool = False


def checked_url(url: str) -> str:
    with checking("--url", ValueError):
        return base_url(url)


def key_headers() -> dict[str, str]:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key.isprintable():
        raise typer.BadParameter("a key is one line of text", param_hint=KEY_VARIABLE)
    return {"Authorization": f"Bearer {key}"} if key else {}


def printable(text: str) -> str:
    """With escapes for what would steer a terminal, and for the bytes of a file name that are not text."""
    return "".join(ascii(each)[1:-1] if _is_control(each) else each for each in text)


def _is_control(character: str) -> bool:
    is_bidi = unicodedata.bidirectional(character) in _BIDI_CONTROLS
    return is_bidi or unicodedata.category(character) in ("Cc", "Cs")


def unreachable(url: str, error: Exception) -> str:
    address = urlsplit(url).netloc.rpartition("@")[2]
    if isinstance(error, ssl.SSLError):
        advice = "Check that it serves TLS, and name its certificate's authority in SSL_CERT_FILE."
    else:
        advice = "Start it with `shortcue serve`, or give its address with --url."
    return f"cannot reach shortcue at {address} ({why(error)}). {advice}"
