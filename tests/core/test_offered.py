import random
from itertools import accumulate, takewhile
from statistics import median

import pytest

from controller.core.offered import Offered


def rate_after(*phases, seed):
    """Each phase is its seconds and its rate."""
    offered, rng, start_s = Offered(), random.Random(seed), 0.0
    for span_s, rate in phases:
        times_s = accumulate(iter(lambda rate=rate: rng.expovariate(rate), None))
        for at_s in takewhile(lambda at_s, span_s=span_s: at_s < span_s, times_s):
            offered.add(1, 20, start_s + at_s)
        start_s += span_s
    return offered.rate(start_s, 1, 10)


@pytest.mark.parametrize(("before", "after"), [(5, 20), (20, 4), (0.001, 10)])
def test_a_change_shows_whole_within_two_seconds(before, after):
    rates = [rate_after((30, before), (2, after), seed=seed).windows_per_s for seed in range(21)]
    assert median(rates) == pytest.approx(after, rel=0.15)


def test_steady_traffic_is_averaged_over_the_whole_stretch():
    rates = [rate_after((30.5, 10), seed=seed) for seed in range(100)]
    assert sum(7 < each.windows_per_s < 13 for each in rates) >= 95
    assert all(each.tokens_per_s == pytest.approx(20 * each.windows_per_s) for each in rates)


def test_traffic_that_has_stopped_is_no_load():
    assert rate_after((30, 10), (2, 1e-9), seed=0) == (0, 0)
