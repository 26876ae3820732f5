"""From the queue to the backends and back. Start at `dispatcher.py`."""
