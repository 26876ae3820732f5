"""The policy's `realtime:` section: live transcription."""

from controller.policy.values import Section


class RealtimePolicy(Section):
    pass
