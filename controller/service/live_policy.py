"""The policy in force, which a reload replaces while the daemon runs."""

from collections.abc import Callable

from controller.policy import Policy


class LivePolicy:
    """Read `current` at each use. Only what is built from the policy needs `on_change`."""

    def __init__(self, policy: Policy) -> None:
        self.current = policy
        self.reloads = 0
        self.failed_reloads = 0
        self.trouble: str | None = None  # why the file on disk is not the policy in force
        self._listeners: list[Callable[[Policy], None]] = []

    def on_change(self, listener: Callable[[Policy], None]) -> None:
        self._listeners.append(listener)

    def replace(self, policy: Policy) -> None:
        self.current, self.trouble = policy, None
        self.reloads += 1
        for listener in self._listeners:
            listener(policy)
