"""An engine with nothing in front of it: each window is sent at its moment, whatever has come back."""

import math
import random
from collections.abc import Sequence

from controller.simulation.engines import EngineModel


def reply_times(
    model: EngineModel, sent_s: Sequence[float], tokens: Sequence[int], rng: random.Random
) -> list[float]:
    """When each window's reply is back. `sent_s` is in order."""
    engine = model.start(rng)
    replied_s = [math.inf] * len(sent_s)
    for index, now in enumerate([*sent_s, math.inf]):
        while (event_s := engine.next_event_s) < now:
            for finished in engine.advance():
                replied_s[finished.key] = event_s + model.network_s
        if index < len(sent_s):
            engine.submit(index, tokens[index], now)
    return replied_s
