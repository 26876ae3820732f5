"""`shortcue bench`."""


def bench() -> None:
    """Run one load through several set-ups, and write a report."""
