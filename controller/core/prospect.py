"""The soonest that a new request could end. Refusing wrongly is worse than trying, so it errs early."""

from collections.abc import Iterable

from controller.core.jobs import Request
from controller.core.pace import Pace
from controller.core.settings import OrderName

_OPTIMISM = 0.7  # predictions are rough, and silence in a long file costs nothing


def soonest_end_s(
    request: Request,
    waiting: Iterable[Request],
    orders: tuple[OrderName, ...],
    pace: Pace,
    alone_s: float,
    now: float,
) -> float:
    """`alone_s` is one of its windows' time on an idle replica. `orders` are those that may serve it."""
    ahead = [
        other
        for other in waiting
        if other.traits.tenant == request.traits.tenant
        and all(_goes_first(order, other, request, now) for order in orders)
    ]
    windows = request.windows_left - 1 + sum(other.windows_left for other in ahead)
    tokens = request.tokens - request.window_tokens + sum(other.tokens for other in ahead)
    return now + _OPTIMISM * (pace.cost_s(windows, tokens) + alone_s)


def _goes_first(order: OrderName, other: Request, newcomer: Request, now: float) -> bool:
    if order is OrderName.FCFS:
        return True
    if order is OrderName.DEADLINE and not any(
        now < at_s <= newcomer.client_deadline_s for at_s, _ in other.deadlines or ()
    ):
        return False
    return other.tokens <= newcomer.tokens
