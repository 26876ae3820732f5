import random

import pytest

from controller.control.forecast import forecast
from controller.core.request import Attributes
from controller.simulation.driver import Arrival


def history(phases):
    rng, start_s, past = random.Random(0), 0.0, []
    for span_s, rate in phases:
        times_s = sorted(rng.uniform(start_s, start_s + span_s) for _ in range(round(span_s * rate)))
        past += [Arrival(at_s, rng.uniform(2, 12), Attributes(), 3.0) for at_s in times_s]
        start_s += span_s
    return past, start_s


def rate_ahead(phases, from_s, to_s):
    past, now = history(phases)
    future_s = [each.at_s - now for each in forecast(past, phases[-1][0], 30, now)]
    assert future_s == sorted(future_s)
    assert 0 < future_s[0] <= future_s[-1] <= 30
    return sum(from_s <= at_s < to_s for at_s in future_s) / (to_s - from_s)


def test_a_first_burst_is_taken_to_go_on():
    assert rate_ahead([(60, 5), (4, 25)], 5, 25) == pytest.approx(25, rel=0.25)


def test_a_recurring_burst_is_expected_to_end_as_the_last_one_did():
    phases = [(20, 2), (5, 30), (23, 2), (3, 30)]
    assert rate_ahead(phases, 0, 1.5) > 20
    assert rate_ahead(phases, 4, 20) < 4


def test_no_arrivals_forecast_none():
    assert not list(forecast([], 0.0, 30, now=5.0))
