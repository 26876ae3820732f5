"""The policy's `api:` section: how the OpenAI routes behave."""

from pydantic import Field

from controller.policy.values import Boolean, Count, Name, PositiveDuration, Section, Words


class ApiPolicy(Section):
    aliases: Words[Name] = Field(
        ("whisper-1", "gpt-transcribe", "gpt-4o-transcribe", "gpt-4o-mini-transcribe"),
        description="Model names that clients may send beside the backend's own. `'*'` accepts any.",
    )
    force_stream_usage: Boolean = Field(
        False, description="End every stream with its token counts, as if the client had asked for them."
    )
    keep_alive: PositiveDuration = Field(
        15.0, description="A stream with no text for this long gets an empty delta, to keep proxies waiting."
    )
    upload_stall: PositiveDuration = Field(
        60.0, description="An upload that sends nothing for this long gets a 408."
    )
    idle_timeout: PositiveDuration = Field(
        120.0, description="A connection that sends no request, or reads no reply, for this long is closed."
    )
    max_idle_connections: Count = Field(
        10_000, description="Past this many connections with no request, the one idle longest is closed."
    )
