"""The policy's `uploads:` section: bounds on uploads in progress."""

from controller.policy.values import Section


class UploadsPolicy(Section):
    pass
