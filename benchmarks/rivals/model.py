"""The rivals in the simulator: a limit set by hand, and priority classes by size."""

import bisect
import heapq
import math
import random
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from controller.capacity.scenario import Workload
from controller.core.request import WINDOW_AUDIO_S, Outcome, Request
from controller.simulation.engines import EngineModel

WAV_BYTES_A_SECOND = 32_000


class Knobs(NamedTuple):
    """Sizes are in seconds of 16 kHz WAV, whatever an upload really holds."""

    limit: int
    bounds_s: tuple[float, ...]  # between the priority classes
    apart_above_s: float = math.inf  # larger uploads go to a second backend section,
    apart_limit: int = 0  # which has this limit of its own


class Load(NamedTuple):
    seed: int
    workload: Workload
    sizes_s: Sequence[float]  # of each arrival


def simulate(model: EngineModel, load: Load, knobs: Knobs, *, by_window: bool) -> list[Request]:
    """The scored requests. HAProxy's limit counts requests; Triton's counts windows."""
    arrivals, engine = load.workload.arrivals, model.start(random.Random(f"engine {load.seed}"))
    requests = [Request(each.at_s, each.audio_s, each.attributes) for each in arrivals]
    windows = [math.ceil(each.audio_s / WINDOW_AUDIO_S) for each in arrivals]
    unfinished, pools = windows.copy(), [int(size_s > knobs.apart_above_s) for size_s in load.sizes_s]
    room, queues = [knobs.limit, knobs.apart_limit], ([], [])
    coming = deque(range(len(requests)))
    while coming or engine.next_event_s < math.inf:
        if coming and (now := arrivals[coming[0]].at_s) < engine.next_event_s:
            number = coming.popleft()
            level = bisect.bisect_left(knobs.bounds_s, load.sizes_s[number])
            for _ in range(windows[number] if by_window else 1):
                heapq.heappush(queues[pools[number]], (level, number))
        else:
            now = engine.next_event_s
            for number, _ in engine.advance():
                unfinished[number] -= 1
                room[pools[number]] += by_window or not unfinished[number]
                requests[number].outcome = Outcome.COMPLETED
                requests[number].ended_s = now + model.network_s
        for pool, queue in enumerate(queues):
            while queue and room[pool]:
                _, number = heapq.heappop(queue)
                arrival = arrivals[number]
                room[pool] -= 1
                tokens = max(1, round(arrival.tokens_per_s * arrival.audio_s / windows[number]))
                for _ in range(1 if by_window else windows[number]):
                    engine.submit(number, tokens, now, arrival.audio_s / windows[number])
    return [request for request, scored in zip(requests, load.workload.scored, strict=True) if scored]
