import pytest


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("controller.jobs.runner._FIRST_BACKOFF_S", 0.01)
    monkeypatch.setattr("controller.jobs.service._FORECAST_S", 0.03)
    monkeypatch.setattr("controller.jobs.service._UPKEEP_S", 0.03)
    monkeypatch.setattr("controller.cli.folder._POLL_S", 0.03)
