"""A gRPC call's entry in the ledger."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from controller.api.errors import describe
from controller.api.kserve.status import CallError, ended_by
from controller.core.outcome import Outcome
from controller.service.accounts.entry import Door, Entry, request_id
from controller.service.failure import RequestError


def open_entry(route: str, headers: dict[str, str]) -> Entry:
    offered = headers.get("x-request-id", "")
    return Entry(Door.GRPC, route, request_id(offered), status=grpc.StatusCode.CANCELLED.name)


@contextmanager
def noting_the_end(entry: Entry) -> Iterator[None]:
    """Write in the entry how the block ended. A RequestError leaves it as a CallError."""
    try:
        yield
    except (RequestError, CallError) as error:
        raise note_failure(entry, error) from None
    except Exception:
        entry.outcome, entry.status, entry.code = Outcome.FAILED, "INTERNAL", "internal_error"
        raise
    entry.outcome, entry.status = Outcome.COMPLETED, grpc.StatusCode.OK.name


def note_failure(entry: Entry, error: RequestError | CallError) -> CallError:
    failure = error if isinstance(error, CallError) else ended_by(error)
    problem = describe(failure.reason or RequestError(Outcome.INVALID, failure.status.details))
    entry.outcome, entry.code, entry.status = problem.outcome, problem.code, failure.status.code.name
    entry.cause = problem.message if problem.status >= 500 else None
    return failure
