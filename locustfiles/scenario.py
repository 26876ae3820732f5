"""Plays a scenario against a daemon or a Triton server."""
