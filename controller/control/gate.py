"""Gate: one cheap answer, hold or replan.

It opens at a regime's edge, and in the middle of one when an objective is at risk. Trouble that lasts is
not news, so after each replan the pause is as long as the trouble has lasted, up to a plan's life. Under an
order that ignores deadlines, the first tight request to queue cuts it short.
"""

import math

from controller.control.observe import Observation
from controller.control.regimes import Cause, Trigger
from controller.core.orders import OrderName
from controller.core.settings import Settings

PLAN_LIFE_S = 10.0  # after its snapshot
_RISKY_BACKLOG = 0.25  # of the tightest objective's time, which is also the shortest pause


class Gate:
    def __init__(self, settings: Settings) -> None:
        self._objectives = settings.objectives
        self._tightest = min(settings.objectives, key=lambda objective: objective.within_s)
        self._sensitivity = settings.gate_sensitivity
        # A loose objective must not blind the gate.
        self._risky_s = _RISKY_BACKLOG * min(self._tightest.within_s, PLAN_LIFE_S) / self._sensitivity
        self._trouble_since_s = math.inf
        self._paused_until_s = -math.inf
        self._regime = self._tight_requests = 0  # when it last opened

    def reason_to_replan(
        self, seen: Observation, change: Trigger | None, order: OrderName, now: float
    ) -> Trigger | None:
        """None means hold. `change` is what began the present regime."""
        is_urgent = seen.tight_requests and not self._tight_requests and order is not OrderName.DEADLINE
        if seen.regime != self._regime:
            reason, self._trouble_since_s = change, now
        elif now < self._paused_until_s and not is_urgent:
            return None
        elif reason := self._trouble(seen):
            self._trouble_since_s = min(self._trouble_since_s, now)
        else:
            self._trouble_since_s = math.inf
            return None
        self._paused_until_s = now + min(PLAN_LIFE_S, max(self._risky_s, now - self._trouble_since_s))
        self._regime, self._tight_requests = seen.regime, seen.tight_requests
        return reason

    def _trouble(self, seen: Observation) -> Trigger | None:
        if seen.queued_requests < 2:
            return None  # no order can help
        if seen.backlog_s > self._risky_s:
            words = f"a backlog of {seen.backlog_s:.1f} s puts objective {self._tightest.name!r} at risk"
            return Trigger(Cause.BACKLOG, words)
        for objective in self._objectives:
            if seen.slow_shares[objective.name] * self._sensitivity > objective.allowed_miss_share:
                return Trigger(Cause.OBJECTIVE_AT_RISK, f"objective {objective.name!r} is at risk")
        return None
