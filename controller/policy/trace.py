"""The policy's `trace:` section: recording the traffic."""

from controller.policy.values import Section


class TracePolicy(Section):
    pass
