import asyncio
import json
import random
import statistics
import zlib
from dataclasses import asdict, replace

import pytest

from controller.backends.backend import EngineCounts, Finish, WindowQuery
from controller.backends.embedded import embedded_timed
from controller.backends.embedded.environment import prepare_environment
from controller.backends.embedded.server import run_triton, shipped_model
from controller.simulation.engines import BatchingModel, SlotsModel
from tests.support.triton import connected, silence
from triton_models.shared.engine import Window
from triton_models.whisper_timed.engine import TimedEngine

INSTANT = SlotsModel(slots=4, fixed_s=0.0, per_token_s=0.0)


async def token_counts(seed, **fields):
    engine = TimedEngine(INSTANT, seed=seed, kappa={"fi": 5.0})
    return [(await engine.transcribe(Window(silence(10), 448, **fields))).tokens for _ in range(100)]


@pytest.mark.parametrize(
    ("fields", "kappa"),
    [
        ({}, 2.96),
        ({"language": "hi"}, 11.96),
        ({"language": "fi"}, 5.0),
        ({"language": "hi", "task": "translate"}, 2.96),
    ],
)
async def test_tokens_follow_the_language(fields, kappa):
    assert statistics.mean(await token_counts(1, **fields)) == pytest.approx(10 * kappa, rel=0.06)


async def test_noise_is_seeded():
    assert await token_counts(1) == await token_counts(1) != await token_counts(2)


async def test_it_keeps_the_simulators_schedule(monkeypatch):
    """On a clock that jumps straight to each alarm."""
    loop, now_s = asyncio.get_running_loop(), 0.0
    model = BatchingModel(step_s=0.0015, step_per_window_s=0.0006, start_s=0.04, noise=0.0)
    model = replace(model, per_audio_second_s=0.01)
    engine, reference = TimedEngine(model, seed=0, kappa={}), model.start(random.Random(0))

    async def finish(seconds):
        window = Window(silence(seconds), 448, full_pass=seconds == 5)
        return (await engine.transcribe(window)).tokens, loop.time()

    with monkeypatch.context() as patch:
        patch.setattr(loop, "time", lambda: now_s)
        finishing = asyncio.gather(*map(finish, [30, 2, 11, 5, 20, 1]))
        while not finishing.done() and now_s < 5:
            await asyncio.sleep(0)
            now_s += 0.0001
    for key, (tokens, _) in enumerate(finishing.result()):
        reference.submit(key, tokens, 0.0, [30, 2, 11, 30, 20, 1][key])
    expected = {}
    while len(expected) < 6:
        at_s = reference.next_event_s
        expected |= {finished.key: at_s for finished in reference.advance()}
    assert dict(enumerate(at_s for _, at_s in finishing.result())) == pytest.approx(expected, abs=0.001)


@pytest.fixture(scope="module")
def server():
    with embedded_timed(SlotsModel(1, 0.0, 0.0005, noise=0.0), kappa={"cy": 100}) as triton:
        yield triton


@pytest.mark.triton
async def test_the_whole_contract_with_placeholder_text(server):
    async with connected(server.address) as backend:
        reply = await backend.transcribe(WindowQuery(silence(30), language="cy", want_segments=True))
        timed = await backend.transcribe(WindowQuery(silence(10), want_words=True))
    assert (reply.tokens, reply.finish, reply.language) == (448, Finish.LENGTH, "cy")
    assert "".join(segment.text for segment in reply.segments) == reply.text
    assert len(reply.text) / len(zlib.compress(reply.text.encode())) < 2.4
    assert (len(timed.words), timed.words[-1].end_s, timed.finish) == (timed.tokens, 10, Finish.STOP)


@pytest.mark.triton
@pytest.mark.parametrize("decoupled", [True, False])
async def test_cancelling_frees_the_engine_and_spares_other_windows(decoupled):
    """The long windows would hold the one slot for minutes, and the short one needs a single token."""
    engine = json.dumps(asdict(SlotsModel(1, 0.0, 0.5, noise=0.0)))
    model = shipped_model("whisper_timed", {"engine": engine, "seed": 0, "kappa": '{"cy": 100}'})
    model = replace(model, config=model.config.replace("decoupled: true", f"decoupled: {decoupled}"))
    with run_triton(prepare_environment(), [model]) as triton:
        async with connected(triton.address) as backend:
            long = WindowQuery(silence(30), language="cy")
            unwanted = [asyncio.create_task(backend.transcribe(long)) for _ in range(20)]
            await asyncio.sleep(0.5)
            wanted = asyncio.create_task(backend.transcribe(WindowQuery(silence(0.1))))
            assert not (await asyncio.wait([wanted, *unwanted], timeout=0.8))[0]
            while (counts := await backend.counts()).waiting < 20:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert counts == EngineCounts(served=0, running=1, waiting=20)
            for task in unwanted:
                task.cancel()
            assert (await asyncio.wait_for(wanted, 30)).tokens == 1
            assert all(task.cancelled() for task in unwanted)
            assert await backend.counts() == EngineCounts(served=1, running=0, waiting=0)
