"""The policy's `access:` section: who may call, and as which tenant."""

from controller.policy.values import Section


class AccessPolicy(Section):
    def weights(self) -> dict[str, float]:
        return {}
