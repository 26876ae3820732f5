from tests.support.killed_jobs import run_trial
from tests.support.sounds import script

WORDS = [200, 20, 130, 70, 20, 130]


async def test_every_accepted_job_completes_once_through_sigkill():
    trial = await run_trial(WORDS, [0.45], window_s=0.15, upload_s=0.2)
    texts = {number: result["text"] for number, result in trial.results.items()}
    assert texts == {number: script(words, number) for number, words in enumerate(WORDS)}
    assert (trial.stored_jobs, trial.files_left, trial.kills_in_uploads) == (len(WORDS), 0, 1)
    assert max(trial.completions.values()) == 1
