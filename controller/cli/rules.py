"""`shortcue rules`."""


def rules() -> None:
    """Print Prometheus rules for a policy."""
