"""Stored jobs: recordings that have a due time, need no open connection, and survive a restart."""
