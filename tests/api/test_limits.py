"""Every limit is in the manual, and a real daemon under a memory cap refuses what is past it."""

import re
from pathlib import Path

import pytest

from controller.policy import load_policy
from tests.support.past_limits import capped_daemon, try_each

PAGE = (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8")


def test_the_page_has_every_bound_of_the_policy_with_its_default():
    defaults = load_policy(None).model_dump(mode="json")
    bounds = {
        f"{section}.{key}": str(value).removesuffix(".0")
        for section, keys in defaults.items()
        if isinstance(keys, dict)
        for key, value in keys.items()
        if re.match(r"max_|min_|.*(timeout|stall)$", key) and value is not None
    }
    del bounds["audio.max_pause"]  # where windows are cut, which refuses nothing
    stated = dict(re.findall(r"\| `([\w.]+)` \| `(\w+)` \|", PAGE))
    assert {key: stated.get(key) for key in bounds} == bounds


@pytest.fixture
def daemon():
    with capped_daemon() as daemon:
        yield daemon


@pytest.mark.triton
async def test_input_past_each_limit_is_refused_under_a_memory_cap(daemon):
    results = [result async for result in try_each(daemon)]
    assert {limit: answer for limit, _, answer, _ in results} == {limit: due for limit, due, _, _ in results}
    assert "Traceback" not in daemon.log
