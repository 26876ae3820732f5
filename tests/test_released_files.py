"""Every version must read the files of release 0.1 whole. Never regenerate those in released/.

That release wrote the trace, the engine files and the learned state. The policy sets each of its keys to
something other than the default, and policy.json is what it made of them. No command reads JSON results.
"""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from controller.capacity.scenario import draw_workload, load_engine, load_scenario
from controller.core.cost.latency import LatencyModel
from controller.core.replicas import ReplicaProfile
from controller.core.request import Attributes, Outcome, Task
from controller.core.scheduler import Scheduler
from controller.core.settings import Settings
from controller.core.slo import Objective
from controller.policy import load_policy
from controller.service.state_store import StateStore
from controller.simulation.engines import BatchingModel, SlotsModel
from controller.traces.reading import read_traffic
from tests.support.fake_backend import FULL, FakeBackend

RELEASED = Path(__file__).parent / "released"
NOON_S = 1_772_366_400.0
SLOTS = SlotsModel(3, fixed_s=1.25, per_token_s=0.0073, noise=0.12, network_s=0.004)
BATCHING = BatchingModel(0.0042, 0.00031, 0.055, max_batch=48, noise=0.07, network_s=0.0015)


def test_every_key_of_a_policy_keeps_its_meaning():
    policy = load_policy(str(RELEASED / "policy.yaml"))
    found = policy.model_dump(mode="json", by_alias=True, exclude_unset=True)
    assert found == json.loads((RELEASED / "policy.json").read_bytes())


@pytest.mark.parametrize("model", [SLOTS, BATCHING], ids=lambda model: model.kind)
def test_an_engine_file_gives_the_model_that_was_calibrated(model):
    assert load_engine(str(RELEASED / f"{model.kind}.yaml")) == model


def test_a_scenario_draws_the_same_requests():
    scenario = load_scenario(str(RELEASED / "scenario.yaml"))
    assert (scenario.engine, scenario.settings.objectives) == (SLOTS, (Objective("all", 90, 4),))
    arrivals, scored = draw_workload(scenario, seed=0)
    assert (len(arrivals), sum(scored), sum(each.audio_s for each in arrivals)) == (33, 28, 785)
    assert arrivals[-1].at_s == pytest.approx(28.781460)
    assert sum(each.tokens_per_s for each in arrivals) == pytest.approx(295.413013)


def test_a_trace_keeps_its_windows_and_every_request_that_needed_an_engine():
    traffic = read_traffic(RELEASED / "trace.csv")
    assert traffic.windows.tolist() == [(NOON_S + 0.125, 1.0, 4, 0.125, "10.0.0.1:8001", "")]
    served, *others = traffic.requests.tolist()
    attributes = Attributes(Task.TRANSLATE, "hi", "=1+1", "é")
    assert served == (NOON_S, 1.125, 1.0, 1, 4, 0.002, 0.25, Outcome.COMPLETED, attributes)
    outcomes = {2: "cancelled", 4: "rejected", 5: "shed", 6: "expired", 7: "unavailable", 8: "failed"}
    assert others == [
        (NOON_S + second, 40.5, 0, 0, 0, 0.5, second, Outcome(outcome), Attributes(tenant="007"))
        for second, outcome in outcomes.items()
    ]


def test_learned_state_is_found_by_its_name_and_recalled(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)  # a file that seems damaged would be renamed
    scheduler = Scheduler(Settings(), [ReplicaProfile()] * 2)
    backend = FakeBackend(capabilities=replace(FULL, weights="openai/whisper-base"))
    StateStore(scheduler, ["a:1", "b:1"], tmp_path).recall(backend)
    assert [replica.profile for replica in scheduler.replicas] == [
        ReplicaProfile(LatencyModel(0.04, 0.002, 0.0006, 0.03, math.inf), 17.5, 22.0),
        ReplicaProfile(LatencyModel(0.2, 0.01, 0.001, 0.02, 4), 5.0, 31.0),
    ]
    assert scheduler.kappas.of("hi", Task.TRANSCRIBE) == 11.5
    assert scheduler.kappas.of(None, Task.TRANSLATE) == 3.5
