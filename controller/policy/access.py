"""The policy's `access:` section: who may call, and as which tenant.

Only the SHA-256 of an API key is kept, so nothing that is printed can hold one.
"""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from controller.policy.problems import PolicyError, Problem
from controller.policy.tree import read_lines
from controller.policy.values import (
    Count,
    Name,
    PositiveDuration,
    PositiveNumber,
    Section,
    Words,
    distinct_names,
    one_of,
)

DEFAULT_TENANT = "default"
ANY = "*"

_DEFAULT_PORTS = {"http": 80, "https": 443}
_KEY = re.compile(r"[!-~]{1,1024}")  # what any client can put in a header
_SOURCE = re.compile(r"(env|file|sha256)\s*:\s*(.*)", re.IGNORECASE)
_SWITCHES = ("none", "true", "false", "yes", "no", "on", "off")  # each would be a key that anyone can guess
_FORMS = "write env:NAME, file:/PATH, sha256:HEX or the key itself"


def digest_of(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def keys_in(lines: list[str]) -> list[str]:
    return [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]


@dataclass(frozen=True, slots=True)
class KeySource:
    """One of the three is set. A variable or a file is read only by the daemon, which has the secrets."""

    variable: str = ""
    file: Path | None = None
    digest: bytes = field(default=b"", repr=False)

    def __str__(self) -> str:
        return f"env:{self.variable}" if self.variable else f"file:{self.file}" if self.file else "(hidden)"

    def digests(self, files: dict[Path, list[str]]) -> list[bytes]:
        """A variable or a file may hold several keys, one on each line. Raises ValueError."""
        if self.digest:
            return [self.digest]
        keys = keys_in(self._lines(files))
        if not keys:
            raise ValueError(f"{self} holds no key")
        if not all(map(_KEY.fullmatch, keys)):
            raise ValueError(f"{self} must hold one key on each line, in ASCII and without spaces")
        return [digest_of(key) for key in keys]

    def _lines(self, files: dict[Path, list[str]]) -> list[str]:
        if self.file is None:
            if self.variable not in os.environ:
                raise ValueError(f"the environment variable {self.variable} is not set")
            return os.environ[self.variable].splitlines()
        if self.file not in files:
            files[self.file] = read_lines(self.file, whole=True)
        return files[self.file]


def _parse(value: object) -> KeySource:
    """No message here quotes the value."""
    if isinstance(value, KeySource):
        return value
    if isinstance(value, dict) and len(value) == 1:  # `env: NAME`, with a space
        [(kind, name)] = value.items()
        value = f"{kind}:{name or ''}"
    if not isinstance(value, str):
        raise ValueError(f"is not a key; {_FORMS}")
    if source := _SOURCE.fullmatch(value.strip()):
        return _named(source[1].lower(), source[2])
    # Taken as it stands, `enw:NAME` or an unfilled `${NAME}` would be a key that anyone can guess.
    if not _KEY.fullmatch(key := value.strip()) or ":" in key or key.startswith("$"):
        raise ValueError(f"{_FORMS}, in ASCII and without a space, a colon or a leading $")
    if key.lower() in _SWITCHES:
        raise ValueError(f"is not a switch; {_FORMS}, or leave this line out")
    return KeySource(digest=digest_of(key))


def _named(kind: str, name: str) -> KeySource:
    if kind == "env":
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError("env: must be followed by a variable's name, as in env:APP_KEY")
        return KeySource(variable=name)
    if kind == "file":
        if not (path := Path(name)).is_absolute():
            raise ValueError("file: must be followed by a whole path, as in file:/run/secrets/app")
        return KeySource(file=path)
    if not re.fullmatch(r"[0-9A-Fa-f]{64}", name):
        raise ValueError("sha256: must be followed by 64 hexadecimal digits")
    return KeySource(digest=bytes.fromhex(name))


Key = Annotated[
    KeySource,
    PlainValidator(_parse),
    PlainSerializer(str, when_used="json"),
    WithJsonSchema({"title": "key", "type": ["string", "object"]}),
]


class Right(StrEnum):
    TRANSCRIBE = "transcribe"
    MONITOR = "monitor"  # read the status routes, which show every tenant
    DELEGATE = "delegate"  # name another tenant in the trusted header
    ADMINISTER = "administer"  # make the gRPC calls that change Triton


def _header(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("must be a header's name, such as X-Tenant")
    return name


def _origin(text: str) -> str:
    """As a browser would send it."""
    if (text := text.strip()) == ANY:
        return text
    with suppress(ValueError):
        url = urlsplit(text)
        if url.scheme and url.hostname and re.fullmatch(r"[^/]+//[^/@*?#\s]+/?", text):
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname.encode("idna").decode()
            port = "" if url.port in (None, _DEFAULT_PORTS.get(url.scheme)) else f":{url.port}"
            return f"{url.scheme}://{host}{port}"
    raise ValueError("must be a scheme and a host with no path, such as https://app.example.com, or '*'")


def _host(text: str) -> str:
    if (text := text.strip()) == ANY:
        return text
    with suppress(ValueError):
        if name := re.fullmatch(r"([\w.-]+)(:\d+)?", text):
            return name[1].lower().removesuffix(".").encode("idna").decode()
    raise ValueError("must be a host's name, such as speech.example.com, or '*'")


def _one_or_more(keys: object) -> object:
    if not keys:  # as an unfilled template leaves it, which must not let every caller in
        raise ValueError("is empty; give a key, or leave this line out")
    return [keys] if isinstance(keys, dict) else keys


class TenantPolicy(Section):
    name: Name = "tenant-N"
    """For SLOs, logs and metrics. N counts from 1."""
    keys: Annotated[Words[Key], BeforeValidator(_one_or_more)] = ()
    """Each is `env:NAME`, `file:/PATH`, `sha256:HEX` or the key itself."""
    may: Words[Annotated[Right, one_of(Right)]] | None = None
    """What its keys allow. Unset: `transcribe`, and for a sole tenant `monitor` too."""
    weight: PositiveNumber = Field(1.0, le=1e6)
    """Its weight in fair queueing."""
    default_class: Name = "default"
    """For requests that ask for none."""
    classes: Words[Name] | None = None
    """The other classes that it may ask for. Unset: those less important."""
    max_requests: Count | None = None
    """Quota: the most open requests."""
    audio_per_minute: PositiveDuration | None = None
    """Rate limit: its average audio a minute."""

    def allowed_classes(self, ranked: tuple[str, ...]) -> tuple[str, ...]:
        """Those that it may ask for. `ranked` are the policy's, most important first."""
        allowed = self.classes
        if allowed is None:
            peer = self.default_class if self.default_class in ranked else "default"
            allowed = ranked[ranked.index(peer) :] if peer in ranked else ()
        return tuple(dict.fromkeys([self.default_class, *allowed]))

    @model_validator(mode="before")
    @classmethod
    def _blank_keys_are_not_unset(cls, data: object) -> object:
        return data | {"keys": ()} if isinstance(data, dict) and data.get("keys", ()) is None else data


Keys = dict[bytes, TenantPolicy]  # each key's SHA-256, and its tenant


class AccessPolicy(Section):
    origins: Words[Annotated[str, AfterValidator(_origin)]] = ()
    """CORS origins whose pages may call, such as `https://app.example.com`."""
    hosts: Words[Annotated[str, AfterValidator(_host)]] = ()
    """The public DNS names of a daemon with no keys."""
    tenant_header: Annotated[str, AfterValidator(_header)] | None = None
    """A header in which a trusted proxy names the tenant."""
    tenants: Annotated[tuple[TenantPolicy, ...], distinct_names("tenant")] = ()
    """Once any tenant has a key, every caller needs one."""

    @property
    def needs_keys(self) -> bool:
        return any(tenant.keys for tenant in self.tenants)

    def rights(self, tenant: TenantPolicy, was_shared: bool = False) -> frozenset[Right]:
        if not self.needs_keys:
            return frozenset(Right)
        if tenant.may is not None:
            return frozenset(tenant.may)
        is_sole = len(self.tenants) == 1 and not was_shared
        return frozenset([Right.TRANSCRIBE, Right.MONITOR] if is_sole else [Right.TRANSCRIBE])

    def weights(self) -> dict[str, float]:
        """Of the tenants that may send work."""
        return {each.name: each.weight for each in self.tenants if Right.TRANSCRIBE in self.rights(each)}

    def key_files(self) -> list[Path]:
        return [key.file for tenant in self.tenants for key in tenant.keys if key.file]

    def read_keys(self, file: str = "the policy", key_files: dict[Path, list[str]] | None = None) -> Keys:
        """Raises PolicyError, which names `file`. The lines that were read are left in `key_files`."""
        key_files = {} if key_files is None else key_files
        owners: Keys = {}
        problems = []
        for index, tenant in enumerate(self.tenants):
            for place, source in enumerate(tenant.keys):
                try:
                    for digest in source.digests(key_files):
                        if (owner := owners.setdefault(digest, tenant)) is not tenant:
                            raise ValueError(f"the tenant {owner.name!r} has the same key")
                except ValueError as error:
                    problems.append(Problem(str(error), path=("access", "tenants", index, "keys", place)))
        if problems:
            raise PolicyError(file, problems)
        return owners
