"""The policy's `realtime:` section: live transcription."""

from typing import Annotated

from pydantic import AfterValidator, Field

from controller.policy.values import Boolean, Count, Duration, Number, PositiveDuration, Section

# In seconds. They also bound what a client may set for its own session.
LEAD_RANGE = (0, 5)
HANGOVER_RANGE = (0, 10)
SEGMENT_RANGE = (2, 30)


def _between(least_s: int, most_s: int) -> AfterValidator:
    def check(seconds: float) -> float:
        if not least_s <= seconds <= most_s:
            raise ValueError(f"must be from {least_s}s to {most_s}s")
        return seconds

    return AfterValidator(check)


class RealtimePolicy(Section):
    threshold: Number = Field(
        0.5, ge=0, le=1, description="From 0 to 1: how far above the background a sound must be to be speech."
    )
    lead: Annotated[Duration, _between(*LEAD_RANGE)] = Field(
        0.3, description="Audio kept before the start of speech."
    )
    hangover: Annotated[Duration, _between(*HANGOVER_RANGE)] = Field(
        0.5, description="A pause this long ends an utterance."
    )
    max_segment: Annotated[Duration, _between(*SEGMENT_RANGE)] = Field(
        15.0, description="An utterance that grows this long is cut at the quietest place in its second half."
    )
    context: Boolean = Field(
        True, description="Prompt the model with the text before each utterance, where it takes a prompt."
    )
    beams: Count = Field(5, le=16, description="Beam width for utterances, where the backend has one.")
    max_connections: Count = Field(200, description="The most open connections. One more gets a 429.")
    max_buffered: Annotated[Duration, _between(SEGMENT_RANGE[1], 3600)] = Field(
        300.0, description="The most audio that one connection may have waiting for its text."
    )
    max_speed: Number = Field(
        4.0,
        ge=1,
        description="How many times real time a client may send at, after a burst of `max_buffered`.",
    )
    idle_timeout: PositiveDuration = Field(
        120.0, description="A connection that sends nothing, and is owed no text, for this long is closed."
    )
