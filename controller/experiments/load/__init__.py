"""Live load: the parts of `locustfiles/scenario.py`, and the means to run it and read its rows.

Importing Locust patches the interpreter. `conductor` and `player` do that, so only a locustfile may
import them.
"""
