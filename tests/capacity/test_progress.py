import time

from controller.capacity import progress
from controller.capacity.scenario import load_scenario
from controller.capacity.simulate import compare, run_trial
from controller.traces.format import RequestRow

SCENARIO = load_scenario("calm").replaying([RequestRow(0.0, 300.0)])


def test_a_log_gets_nothing_from_a_short_step_and_a_line_from_one_that_never_calls_back(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_TICK_S", 0.001)
    with progress.Progress() as shown:
        shown.begin("Short")
        shown.begin("Long [red]", lambda: 0.25)
        assert not capsys.readouterr().err
        monkeypatch.setattr(progress, "_LEAST_SILENCE_S", 0.0)
        while not (said := capsys.readouterr().err):
            time.sleep(0.001)
    assert said.startswith("Long [red] (25% done, ")


def test_one_run_tells_the_share_of_its_windows_that_are_served():
    shares = []
    run_trial(SCENARIO.on("cpu"), "direct", 0, shares.append)
    assert list(dict.fromkeys(shares)) == [served / 10 for served in range(11)]


def test_a_comparison_adds_up_its_runs():
    seen = []
    compare(SCENARIO, ["direct"], [0, 1], 1, lambda text, share: seen.extend([text, share(), share]))
    assert (*seen[:2], seen[2]()) == ("Simulating 2 runs", 0, 1)
