"""A job's record, and the JSON that clients and callbacks get for it. Times are Unix seconds."""

import re
import secrets
import time
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from controller.audio.windows import CutRules
from controller.service.options import Options

ID = re.compile(r"job_[\da-f]{28}")
_MOST_OPEN_PROGRESS = 0.99


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class CallbackStatus(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


def new_id() -> str:
    """Ids sort by age, so that any of them marks a place in a listing, even once its job is erased."""
    return f"job_{time.time_ns():016x}{secrets.token_hex(6)}"


@dataclass(frozen=True, slots=True)
class Spec:
    """How its audio is to be transcribed. The prompt is in here, so it is erased with the audio."""

    options: Options
    rules: CutRules


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    id: str
    tenant: str
    status: JobStatus = JobStatus.QUEUED
    task: str
    model: str = ""  # its name in the policy; empty where that listed none
    served_by: str | None = None  # once it has completed, by the name that clients see
    created_at: float
    due_at: float
    ended_at: float | None = None
    audio_s: float = 0.0
    done_audio_s: float = 0.0
    error: dict[str, Any] | None = None  # as in the body of a failed upload

    # For its result, when the request for that names none.
    response_format: str = "json"
    wants_words: bool = False
    wants_logprobs: bool = False
    names_language: bool = False
    split_channels: bool = False

    idempotency_key: str | None = None
    digest: str | None = None  # of what was sent with that key
    callback_url: str | None = None
    callback_status: CallbackStatus | None = None
    callback_attempts: int = 0

    @property
    def rank(self) -> str:
        """As text, it sorts jobs by due time and then by age."""
        return f"{round(1000 * self.due_at):015}{self.id}"

    @staticmethod
    def due_at_of(rank: str) -> float:
        return int(rank.partition("job_")[0]) / 1000

    def as_json(self, expected_at: float | None = None) -> dict[str, Any]:
        is_completed = self.status is JobStatus.COMPLETED
        progress = min(self.done_audio_s / (self.audio_s or 1), _MOST_OPEN_PROGRESS)
        ends_at = self.ended_at or expected_at or time.time()
        callback = {"status": self.callback_status, "attempts": self.callback_attempts}
        return {
            "id": self.id,
            "object": "audio.job",
            "status": self.status,
            "task": self.task,
            "model": self.served_by or self.model or None,
            "duration": round(self.audio_s, 3),
            "progress": 1.0 if is_completed else round(progress, 4),
            "created_at": round(self.created_at, 3),
            "due_at": round(self.due_at, 3),
            "expected_at": expected_at and round(expected_at, 3),
            "ended_at": self.ended_at and round(self.ended_at, 3),
            "late": ends_at > self.due_at,
            "error": self.error,
            "callback": callback if self.callback_status else None,
        }
