"""`shortcue status`."""


def status() -> None:
    """Show what a running daemon is doing."""
