"""Takes one entry for each request that any door has answered."""


class Ledger:
    """Writes the log line, and tells the metrics."""
