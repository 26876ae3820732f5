"""The command line of the locustfiles. Lists and paths stay text, as Locust's web form needs."""

import logging
import math
import re
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from controller.bench.load.schedule import CODECS, Planned
from controller.capacity.scenario import Scenario, ScenarioError, changed_scenario
from controller.client import base_url
from controller.traces.reading import Columns

DEFAULT_SCENARIO = "paper"
TENANT_HEADER = "X-Tenant"

_GRACE_S = 900.0


def add_common_options(parser: Any) -> None:
    add = parser.add_argument
    add("--seed", type=int, default=0, help="The same seed makes the same load.")
    add("--audio", default="", metavar="PATH", help="Cut the speech from this folder or file.")
    add("--model", default="", metavar="NAME", help="The model to ask for, if the policy lists none.")
    # The web form is open to the network: it must neither show a key nor choose which file is overwritten.
    add("--api-key", default="", env_var="SHORTCUE_API_KEY", metavar="KEY", include_in_web_ui=False)
    add(
        "--rows",
        default="shortcue-requests.csv",
        metavar="CSV",
        include_in_web_ui=False,
        help="Write one row for each request here.",
    )


def add_scenario_options(parser: Any) -> None:
    add = parser.add_argument
    add("--scenario", default="", metavar="FILE|NAME", help=f"The load to play; {DEFAULT_SCENARIO} if empty.")
    add("--rate", default="", metavar="R[,R...]", help="Requests a second in every phase. Several: a sweep.")
    add("--stretch", type=float, default=1.0, help="Run the clock, and the objectives, so many times slower.")
    add("--arrivals", default="", metavar="CSV", help="Replay the arrival times in this file.")
    add("--durations", default="", metavar="CSV", help="Draw clip lengths from this file.")
    add("--columns", default="", metavar="KEY=NAME,...", help="Those files' own column names.")
    add("--policy", default="", metavar="FILE|NAME", help="Judge the run by this policy's objectives.")
    add("--codecs", default="wav", metavar="LIST", help=f"Any of {', '.join(CODECS)}; or mixed, for all.")
    add("--stream", action="store_true", help="Ask for server-sent events, to time the first text.")
    add(
        "--priorities",
        default="",
        metavar="S[,S...]",
        help="Audio lengths that part Triton's priority levels.",
    )
    add(
        "--timeout",
        default="",
        metavar="S",
        help=f"Give a request up after so many seconds; if empty, {_GRACE_S:g} past its objectives.",
    )
    add("--tenant-header", default=TENANT_HEADER, metavar="NAME", help="The daemon's access.tenant_header.")
    add_common_options(parser)


@dataclass(frozen=True, slots=True)
class Target:
    """Where the requests go, and in what form."""

    url: str
    codecs: tuple[str, ...]
    priority_bounds_s: list[float]
    timeout_s: float | None
    model: str
    audio: str
    stream: bool
    tenant_header: str

    @property
    def is_triton(self) -> bool:
        return self.url.startswith("grpc://")

    def timeout_for(self, planned: Planned) -> float:
        return self.timeout_s or planned.allowed_s + _GRACE_S

    @classmethod
    def of(cls, host: str | None, options: Any) -> Self:
        url, codecs = _url(host), _codecs(options.codecs)
        bounds_s = sorted(_numbers("--priorities", options.priorities))
        timeouts_s, header = _numbers("--timeout", str(options.timeout)), options.tenant_header
        if len(timeouts_s) > 1:
            raise ScenarioError(f"--timeout takes one number, not {options.timeout!r}.")
        if not re.fullmatch(r"[A-Za-z0-9_-]+", header):
            raise ScenarioError(f"--tenant-header takes a header's name, not {header!r}.")
        timeout_s = next(iter(timeouts_s), None)
        target = cls(url, codecs, bounds_s, timeout_s, options.model, options.audio, options.stream, header)
        if target.is_triton and target.codecs != ("wav",):
            raise ScenarioError("--codecs does not go with grpc://, since Triton takes only samples.")
        if bounds_s and not target.is_triton:
            raise ScenarioError("--priorities is for Triton's own queue; give --host grpc://HOST:PORT.")
        return target


def rounds_of(options: Namespace) -> list[tuple[float | None, Scenario]]:
    """The scenario at each rate of the sweep, or as it is."""
    (stretch,) = _numbers("--stretch", str(options.stretch))
    durations, arrivals = (Path(name) if name else None for name in (options.durations, options.arrivals))
    for given in (options.scenario, options.policy, options.durations, options.arrivals, options.audio):
        if given and Path(given).resolve() == Path(options.rows).resolve():
            raise ScenarioError(f"The rows would overwrite {given}; give another file with --rows.")
    name = options.scenario or DEFAULT_SCENARIO
    try:
        columns = Columns.parse(options.columns)
    except ValueError as error:
        raise ScenarioError(f"--columns: {error}.") from None
    scenario = changed_scenario(name, options.policy, None, durations, arrivals, columns).stretched(stretch)
    for line in columns.report:
        logging.getLogger("shortcue").info("%s", line)
    rates = _numbers("--rate", options.rate)
    return [(rate, scenario.at_rate(rate)) for rate in rates] or [(None, scenario)]


def _url(host: str | None) -> str:
    with suppress(ValueError):
        return base_url(host or "", ("http", "https", "grpc"))
    given = f", not {host!r}" if host else ""
    raise ScenarioError(f"--host takes a URL such as http://127.0.0.1:8080 or grpc://127.0.0.1:8001{given}.")


def _codecs(text: str) -> tuple[str, ...]:
    names = tuple(_listed(text.lower())) or ("wav",)
    if names == ("mixed",):
        return CODECS
    if unknown := [name for name in names if name not in CODECS]:
        raise ScenarioError(f"--codecs takes mixed, or any of {', '.join(CODECS)}; not {unknown[0]!r}.")
    return names


def _numbers(flag: str, text: str) -> list[float]:
    with suppress(ValueError):
        numbers = list(map(float, _listed(text)))
        if all(0 < number < math.inf for number in numbers):
            return numbers
    raise ScenarioError(f"{flag} takes numbers above 0, not {text!r}.")


def _listed(text: str) -> list[str]:
    return text.replace(",", " ").split()


@dataclass(slots=True)
class ApiKey:
    """The key that Locust sends, which goes only to the host that was named beside it on the command line.

    Anyone who reaches Locust's web form can type another host, and a master hands its options to any worker
    that connects. So each process takes its own key out of its options as it starts.
    """

    _secret: str = field(default="", repr=False)
    _host: str = ""

    def take_from(self, options: Namespace) -> None:
        self._secret, self._host, options.api_key = options.api_key.strip(), options.host or "", ""

    def for_host(self, host: str) -> str:
        """Empty if there is no key. Raises ScenarioError if it cannot be sent there."""
        if not re.fullmatch(r"[ -~]*", self._secret):
            raise ScenarioError("--api-key has a character that a header cannot hold.")
        if self._secret and _origin(host) != _origin(self._host):
            raise ScenarioError(
                f"The key is not sent to {host}. It goes only to the --host on the command line, "
                "so start Locust, and each of its workers, with that --host."
            )
        return self._secret


API_KEY = ApiKey()  # this process's


def _origin(host: str) -> tuple[str, str]:
    parts = urlsplit(host if "://" in host else f"http://{host}")
    return parts.scheme, parts.netloc.lower()
