import json
from dataclasses import asdict, replace

import pytest

from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.server import run_triton, shipped_model
from controller.simulation.engines import SlotsModel
from tests.support.stock_whisper import stock_tones
from tests.support.triton import stock_model


class Engine:
    """Holds the stock models' work, and tells which requests they have begun."""

    def __init__(self, folder):
        self.folder = folder

    def hold(self):
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)

    def begun(self):
        return (self.folder / "journal").read_text().split()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="session")
def server(folder):

    quick = SlotsModel(1, 0.001, 0.0, per_audio_second_s=1e-5)
    timed = {"engine": json.dumps(asdict(quick)), "seed": 0, "kappa": '{"de": 9, "th": 40}'}
    # Two seconds of Korean take it 40 s: long enough to be cancelled.
    slow = {"engine": json.dumps(asdict(SlotsModel(1, 0.001, 0.1))), "seed": 0, "kappa": '{"ko": 200}'}
    models = [
        stock_tones("infer_bls", folder),
        stock_tones("whisper_bls", folder, decoupled=True),
        stock_tones("nameless", folder),
        stock_model("other"),
        shipped_model("whisper_timed", timed),
        replace(shipped_model("whisper_timed", slow), name="slow"),
    ]
    flags = ["--model-control-mode=explicit", "--load-model=*"]
    with run_triton(prepare_environment(), models, flags=flags, allow_shared_memory=True) as triton:
        yield triton
        assert not triton.failure(), triton.log_tail()


@pytest.fixture
def engine(folder):
    (folder / "journal").write_text("")
    engine = Engine(folder)
    yield engine
    engine.release()
