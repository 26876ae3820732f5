"""Why the order was reconsidered."""

from enum import StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    RATE_ROSE = "rate_rose"
    RATE_FELL = "rate_fell"
    CLIPS_LONGER = "clips_longer"
    CLIPS_SHORTER = "clips_shorter"
    BACKLOG = "backlog"
    OBJECTIVE_AT_RISK = "objective_at_risk"
    PREDICTION_ERROR = "prediction_error"
    POLICY = "policy"


class Trigger(NamedTuple):
    cause: Cause
    words: str
