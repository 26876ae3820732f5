"""Turns tokens into seconds, for the whole pool of replicas when it is full."""

from collections.abc import Sequence
from typing import NamedTuple

from controller.core.replica import Replica, ReplicaProfile
from controller.core.settings import Settings


class Pace(NamedTuple):
    # Cost: how much of the pool's time work uses up.
    window_cost_s: float
    token_cost_s: float
    # Service: how long one window is in flight.
    window_service_s: float
    token_service_s: float

    def cost_s(self, windows: float, tokens: float) -> float:
        return self.window_cost_s * windows + self.token_cost_s * tokens

    def service_s(self, tokens: float) -> float:
        return self.window_service_s + self.token_service_s * tokens


def pace_of(replicas: Sequence[Replica]) -> Pace:
    """Each replica counts by its share of the throughput."""
    serving = [replica for replica in replicas if replica.up] or replicas
    serving = serving or [Replica(ReplicaProfile(), Settings())]  # a name may not have resolved yet
    rates = [1 / replica.window_cost_s for replica in serving]
    total_rate = sum(rates)
    window_cost_s = token_cost_s = window_service_s = token_service_s = 0.0
    for replica, rate in zip(serving, rates, strict=True):
        model, limit, share = replica.model, replica.settled_limit, rate / total_rate
        cost_s = [model.cost_s(tokens, limit) / replica.our_share for tokens in (0, 1)]
        service_s = [model.latency_s(tokens, limit, replica.mean_tokens) for tokens in (0, 1)]
        # Twice the share: a replica gets that share of the windows, and is that share of the pool.
        window_cost_s += share * share * cost_s[0]
        token_cost_s += share * share * (cost_s[1] - cost_s[0])
        window_service_s += share * service_s[0]
        token_service_s += share * (service_s[1] - service_s[0])
    return Pace(window_cost_s, token_cost_s, window_service_s, token_service_s)
