"""`shortcue plan`."""


def plan() -> None:
    """Find how many replicas hold the objectives on a trace."""
