"""Why one request took as long as it did. docs/monitoring.md describes the document.

Ending a request only appends to a bounded list. What was ahead of it and beside it is worked out when
someone asks, from the windows that the replicas were sent. It holds no text or audio.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile

from controller.core.request import Outcome
from controller.core.slo import Objective
from controller.service.events import Bypassed, Ended, Returned
from controller.service.models import Models
from controller.service.record import RequestRecord, Stage
from controller.telemetry.log import fields_of
from controller.telemetry.traffic import Json, unix_time
from controller.telemetry.words import counted, duration

REQUESTS_KEPT, MISSES_KEPT, WINDOWS_KEPT = 5000, 1000, 50_000
_MOST_WITH_ONE_ID, _MISSES_SHOWN, _GROUPS_SHOWN = 5, 5, 10
_LEAST_WAIT_S = 0.005  # any window spends a moment in the queue


class Explainer:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._requests: deque[RequestRecord] = deque(maxlen=REQUESTS_KEPT)
        self._misses: deque[RequestRecord] = deque(maxlen=MISSES_KEPT)  # or others would push them out
        self._windows: deque[Returned] = deque(maxlen=WINDOWS_KEPT)
        models.events.subscribe(Ended, lambda event: self._keep(event.record))
        models.events.subscribe(Bypassed, lambda event: None if event.is_poll else self._keep(event.record))
        models.events.subscribe(Returned, self._windows.append)

    def explain(self, request_id: str) -> list[Json]:
        """Newest first, since a client may send one id again when it retries."""
        still_open = (handle.record for each in self._models.dispatchers for handle in each.handles.values())
        known = chain(still_open, self._requests, self._misses)
        # A job's record covers only its next windows.
        found = {each for each in known if each.id == request_id and not each.is_job}
        newest = sorted(found, key=lambda record: -record.stages.started_s)[:_MOST_WITH_ONE_ID]
        return [self._explain(record, time.monotonic()) for record in newest]

    def recent_misses(self) -> list[Json]:
        return [
            {
                "id": record.id,
                "time": unix_time(record.ended_s),
                "latency_s": record.latency_s,
                "code": record.code,
                "missed": record.missed,
            }
            for record in islice(reversed(self._misses), _MISSES_SHOWN)
        ]

    def _keep(self, record: RequestRecord) -> None:
        self._requests.append(record)
        if record.missed:
            self._misses.append(record)

    def _explain(self, record: RequestRecord, now: float) -> Json:
        is_open = record.ended_s == math.inf
        objectives = record.objectives
        if is_open:
            record.stages.book()
            model = next(each for each in self._models.dispatchers if record in each.handles)
            objectives = model.scheduler.settings.objectives
        latency_s = min(now, record.ended_s) - record.arrived_s
        verdicts = [it for each in objectives if (it := _verdict(each, record, latency_s, is_open=is_open))]
        ahead, beside = self._neighbours(record, now)
        # The windows are in order of return, so all that returned after the oldest are there.
        is_whole = len(self._windows) < WINDOWS_KEPT or self._windows[0].returned_s < record.arrived_s
        sentences = [
            _ending(record, latency_s, is_open=is_open),
            *([words for _, words in verdicts] or ["It counts toward no objective."]),
            *_whereabouts(record, latency_s),
            *([] if is_whole else ["It is too old for all that ran with it to be remembered."]),
        ]
        return fields_of(record) | {
            "time": unix_time(record.arrived_s),
            "outcome": None if is_open else record.outcome,
            "status": None if is_open or record.status is None else str(record.status),
            "cause": _cause(record),
            "missed": [figures["name"] for figures, _ in verdicts if figures["missed"]],
            "summary": sentences,
            "objectives": [figures for figures, _ in verdicts],
            "ahead": _groups(ahead, record) if is_whole else None,
            "beside": _groups(beside, record) if is_whole else None,
        }

    def _neighbours(self, record: RequestRecord, now: float) -> tuple[list[Returned], list[Returned]]:
        """The windows that ran while it waited, and those that shared a replica with its own."""
        returned = takewhile(lambda window: window.returned_s > record.arrived_s, reversed(self._windows))
        in_flight = (window for each in self._models.dispatchers for window in each.windows_in_flight(now))
        windows = [window for window in chain(returned, in_flight) if window.model == record.model]
        own = [window for window in windows if window.serial == record.serial]
        others = [window for window in windows if window.serial != record.serial]
        spans_s: dict[str, tuple[float, float]] = {}
        for window in own:
            first_s, last_s = spans_s.get(window.address, (math.inf, -math.inf))
            spans_s[window.address] = min(first_s, window.sent_s), max(last_s, window.returned_s)
        beside = [
            window
            for window in others
            if (span_s := spans_s.get(window.address))
            and window.sent_s < span_s[1]
            and window.returned_s > span_s[0]
        ]
        if record.stages.seconds[Stage.QUEUEING] < _LEAST_WAIT_S:
            return [], beside
        is_all_sent = own and len(own) >= record.calls
        until_s = max(window.sent_s for window in own) if is_all_sent else record.ended_s
        return [window for window in others if window.sent_s < until_s], beside


def _verdict(
    objective: Objective, record: RequestRecord, latency_s: float, *, is_open: bool
) -> tuple[Json, str] | None:
    """In figures and in words. None if the request does not count toward the objective."""
    audio_s = objective.match.min_audio_s if math.isnan(record.audio_s) else record.audio_s
    allowed_s = objective.allowance_s(audio_s)
    late_s, name = max(0.0, latency_s - allowed_s), objective.name
    if is_open and objective.covers(record):
        missed = True if late_s else None
    elif is_open or (missed := objective.missed_by(record)) is None:
        return None
    if late_s:
        words = f"It missed {name}, which allows {duration(allowed_s)}, by {duration(late_s)}."
    elif missed:
        words = f"It missed {name}, since it was not served."
    else:
        words = f"It {'can still meet' if is_open else 'met'} {name}, which allows {duration(allowed_s)}."
    return {"name": name, "allowed_s": allowed_s, "late_s": late_s, "missed": missed}, words


def _ending(record: RequestRecord, latency_s: float, *, is_open: bool) -> str:
    who = f"tenant {record.attributes.tenant}, class {record.attributes.request_class}"
    audio = "" if math.isnan(record.audio_s) else f" with {duration(record.audio_s)} of audio"
    if is_open:
        ending = f"is still open after {duration(latency_s)}"
    elif record.outcome is Outcome.COMPLETED:
        ending = f"completed in {duration(latency_s)}"
    else:
        code = f" ({record.code})" if record.code else ""
        ending = f"ended as {record.outcome}{code} after {duration(latency_s)}"
    return f"The request ({who}){audio} {ending}. {_cause(record) or ''}".rstrip()


def _cause(record: RequestRecord) -> str | None:
    """A backend's words may quote the prompt or the text, and the reader may be of another tenant."""
    return "The log has the cause." if record.cause and record.outcome is Outcome.FAILED else record.cause


def _whereabouts(record: RequestRecord, latency_s: float) -> Iterator[str]:
    if record.overflowed_from:
        yield f"It asked for {record.overflowed_from}, and overflowed to {record.model}."
    if not record.calls:
        return
    seconds = {stage: time_s for stage, time_s in record.stages.seconds.items() if stage is not Stage.CAPTURE}
    longest = max(seconds, key=seconds.__getitem__)
    yield f"Its longest stage was {longest}, at {duration(seconds[longest])} of {duration(latency_s)}."
    if record.replicas:
        retries = f", with {counted(record.retries, 'resend')} after a fault" * bool(record.retries)
        yield f"It had {counted(record.calls, 'window')}, and ran on {', '.join(record.replicas)}{retries}."
    else:
        yield "None of it reached a replica."


def _groups(windows: Iterable[Returned], record: RequestRecord) -> list[Json]:
    """By caller, with the most time in flight first."""
    groups: defaultdict[tuple[str, str], list[Returned]] = defaultdict(list)
    for window in windows:
        groups[window.attributes.tenant, window.attributes.request_class].append(window)

    def in_flight_s(group: Sequence[Returned]) -> float:
        return sum(window.returned_s - window.sent_s for window in group)

    return [
        {
            "tenant": tenant,
            "class": request_class,
            "requests": len({window.serial for window in group}),
            "arrived_later": len({window.serial for window in group if window.serial > record.serial}),
            "windows": len(group),
            "audio_s": round(sum(window.audio_s for window in group), 3),
        }
        for (tenant, request_class), group in sorted(groups.items(), key=lambda it: -in_flight_s(it[1]))
    ][:_GROUPS_SHOWN]
