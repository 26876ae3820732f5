"""Live streams, in no protocol's words. Start at `session.py`."""
