import pytest
from numpy.linalg import LinAlgError

from controller.capacity.calibration_fit import Calibration
from controller.capacity.calibration_sweep import Point, Sample
from controller.capacity.engine_fit import fit_engine
from controller.core.orders import OrderName
from controller.core.settings import Settings
from controller.simulation.engines import BatchingModel, SlotsModel
from controller.traces.format import Traffic, WindowRow
from tests.support.traced import Recording, poisson

BATCH = BatchingModel(0.004, 0.001, 0.06)
SLOTS = SlotsModel(5, 0.2, 0.01)
BURST = ((10, 5), (8, 18), (10, 5))


def windows_of(*arguments, **keywords):
    return Traffic.of([], Recording(*arguments, **keywords).windows).windows


@pytest.mark.parametrize("settings", [Settings(observing=True), Settings(pinned_order=OrderName.SJF)])
def test_blocking_instances_are_counted_and_timed(settings):
    fitted = fit_engine(windows_of(SLOTS, poisson(*BURST), settings))
    assert (fitted.model.slots, fitted.filled) == (5, True)
    assert fitted.model.fixed_s + 20 * fitted.model.per_token_s == pytest.approx(0.4, rel=0.04)
    assert fitted.model.noise == pytest.approx(0.1, abs=0.04)


def test_a_batch_is_recognised_on_each_of_several_replicas():
    model = fit_engine(windows_of(BATCH, poisson(*((s, 2 * rate) for s, rate in BURST)), replicas=2)).model
    assert model.start_s + 21 * model.step_per_window_s == pytest.approx(0.081, rel=0.05)


def test_an_encoder_that_grows_with_the_audio_is_told_from_a_slow_decoder():
    short = SlotsModel(5, 0.05, 0.002, per_audio_second_s=0.04)
    assert fit_engine(windows_of(short, poisson(*BURST))).model.per_audio_second_s == pytest.approx(
        0.04, rel=0.2
    )
    assert fit_engine(windows_of(SLOTS, poisson(*BURST))).model.per_audio_second_s == 0


def test_light_traffic_promises_no_capacity_that_it_did_not_see():
    fitted = fit_engine(windows_of(SlotsModel(50, 0.2, 0.01), poisson((60, 3))))
    assert not fitted.filled
    assert 1 < fitted.model.slots <= fitted.peak_in_flight < 10


def test_a_few_windows_that_hung_do_not_bend_the_fit():
    windows = windows_of(SLOTS, poisson((100, 2)))
    windows["latency_s"][-3:] = 30
    model = fit_engine(windows).model
    assert model.network_s + model.fixed_s + 20 * model.per_token_s == pytest.approx(0.4, rel=0.05)


def break_solver(monkeypatch, name, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(f"scipy.optimize.{name}", fail)


@pytest.mark.parametrize(("solver", "error"), [("nnls", RuntimeError), ("least_squares", LinAlgError)])
def test_when_one_solver_fails_the_other_finds_the_times(monkeypatch, solver, error):
    break_solver(monkeypatch, solver, error)
    windows = [WindowRow(2.5 * number, 5, number, 0.2 + 0.01 * number, "a") for number in range(40)]
    model = fit_engine(Traffic.of([], windows).windows).model
    assert model.network_s + model.fixed_s + 20 * model.per_token_s == pytest.approx(0.4, rel=0.05)


def test_a_calibration_whose_solver_fails_on_clips_all_alike_ends_with_cautions(monkeypatch):
    break_solver(monkeypatch, "least_squares", ValueError)
    level = [Point(1, audio_s, (Sample(audio_s or 3, 0, 0.5),) * 6) for audio_s in (3, 10, None)]
    calibration = Calibration([level])
    assert calibration.best.model.fixed_s == pytest.approx(0.5)
    assert "each token is a guess" in " ".join(calibration.cautions())
