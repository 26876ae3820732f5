"""Decides who is calling, and whether they may."""

from controller.service.dispatcher import Dispatcher
from controller.service.live_policy import LivePolicy


class Gatekeeper:
    def __init__(self, policy: LivePolicy, dispatcher: Dispatcher) -> None:
        self._policy = policy
        self._dispatcher = dispatcher
