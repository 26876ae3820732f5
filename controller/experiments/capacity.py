"""How many replicas hold the objectives on some traffic, with shortcue and without."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from controller.control.rehearsal import Rehearsal, Result
from controller.simulation.direct import reply_times

MOST_REPLICAS = 512
_SATURATING_WINDOWS = 2000


@dataclass(frozen=True, slots=True)
class Search:
    needed: int | None  # None: not even the most that were tried
    tried: dict[int, Result]


@dataclass(frozen=True, slots=True)
class Need:
    """What one amount of traffic needs. The counts leave out objectives that no count can meet."""

    growth: float
    least: int  # fewer would fall ever further behind, though the sample may be too short to show it
    with_shortcue: Search
    round_robin: Search


def find_need(
    rehearsal: Rehearsal,
    growth: float,
    hopeless: Collection[str],
    also: Collection[int],
    lasting_pace: float,
    progress: Callable[[str], None],
) -> Need:
    """`also` are counts to try whatever the search needs. `lasting_pace` is in rehearsals a second."""
    busy_s = _busy_s(rehearsal)
    span_s = rehearsal.arrivals[-1].at_s + rehearsal.settings.loosest_within_s
    least = max(1, math.ceil(busy_s * lasting_pace))
    keeps_up = min(max(least, math.ceil(busy_s / span_s)), MOST_REPLICAS)

    def holds(result: Result) -> bool:
        return all(each.holds or each.name in hopeless for each in result.objectives)

    def search(name: str, run: Callable[[int], Result], guess: int, most: int) -> Search:
        tried: dict[int, Result] = {}

        def holds_with(replicas: int) -> bool:
            if replicas not in tried:
                progress(f"Simulating {name}: traffic x {growth:g}, replicas {replicas}")
                tried[replicas] = run(replicas)
            return holds(tried[replicas])

        needed = _fewest(holds_with, least, guess, most)
        for replicas in also if tried else [*also, most]:
            holds_with(replicas)
        return Search(needed, dict(sorted(tried.items())))

    without = search("without shortcue", rehearsal.round_robin, keeps_up, MOST_REPLICAS)
    # Runs without are cheap, and runs in deep overload are dear, so start between the two bounds.
    guess = (keeps_up + (without.needed or keeps_up)) // 2
    # Far past the count that holds without it, what fails is the policy, and more replicas will not help.
    most = min(4 * (without.needed or MOST_REPLICAS) + 4, MOST_REPLICAS)
    with_shortcue = search("with shortcue", rehearsal.with_shortcue, guess, most)
    for replicas in with_shortcue.tried.keys() - without.tried.keys():
        without.tried[replicas] = rehearsal.round_robin(replicas)
    return Need(growth, least, with_shortcue, replace(without, tried=dict(sorted(without.tried.items()))))


def _busy_s(rehearsal: Rehearsal) -> float:
    """How long it would keep one replica fully busy."""
    tokens = rehearsal.window_tokens()
    sent = random.Random(0).choices(tokens, k=_SATURATING_WINDOWS)
    busy_s = max(reply_times(rehearsal.engine, [0.0] * len(sent), sent, random.Random(0)))
    return busy_s / len(sent) * len(tokens)


def _fewest(holds_with: Callable[[int], bool], least: int, guess: int, most: int) -> int | None:
    """Step away from the guess by ever longer strides until the answer changes, and then bisect."""
    too_few, enough = least - 1, most + 1
    replicas, stride = guess, max(1, guess // 8)
    while enough - too_few > 1:
        if holds_with(replicas):
            enough, replicas = replicas, replicas - stride
        else:
            too_few, replicas = replicas, min(replicas + stride, most)
        stride *= 2
        if not too_few < replicas < enough:
            replicas = (too_few + enough) // 2
    return enough if enough <= most else None
