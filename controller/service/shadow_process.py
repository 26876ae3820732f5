"""Works out one report for `mode: observe`: a question in on standard input, and the answer out."""

import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from controller.control.engine_fit import describe, fit_engine
from controller.control.rehearsal import Rehearsal, Result, observed
from controller.core.settings import Settings
from controller.simulation.traffic import RequestRecord, Traffic, WindowRecord, engine_load

_NICENESS = 15  # nothing waits for it


class Question(NamedTuple):
    requests: Sequence[RequestRecord]
    windows: Sequence[WindowRecord]
    settings: Settings
    replicas: int


class Report(NamedTuple):
    requests: int
    span_s: float
    replicas: int
    engine: str
    observed: Result
    predicted: Result


def report(question: Question) -> Report:
    traffic = Traffic.of(question.requests, question.windows)
    requests, engine = engine_load(traffic.requests), fit_engine(traffic.windows).model
    return Report(
        len(requests),
        float(requests["at_s"][-1] - requests["at_s"][0]),
        question.replicas,
        describe(engine),
        observed(requests, question.settings.objectives),
        Rehearsal.of(requests, question.settings, engine).with_shortcue(question.replicas),
    )


def main() -> None:
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    with suppress(BrokenPipeError, EOFError):  # the daemon has gone
        sys.stdout.buffer.write(pickle.dumps(report(pickle.load(sys.stdin.buffer))))
        sys.stdout.flush()
