"""Jobs are submitted while the daemon is killed with SIGKILL at random moments. The backend reads tones."""

import asyncio
import random
from argparse import ArgumentParser, Namespace

from benchmarks.results import FIRST_SEED, Figure, Measurement
from tests.support.killed_jobs import run_trial
from tests.support.sounds import script

WORDS = (20, 300)  # two a second
LIFE_S = (0.1, 2.5)
PACE = {"window_s": 0.25, "upload_s": 0.3}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--recordings", type=int, default=200)
    parser.add_argument("--kills", type=int, default=20)


def measure(options: Namespace) -> Measurement:
    rng = random.Random(FIRST_SEED)
    words = [rng.randint(*WORDS) for _ in range(options.recordings)]
    lives_s = [rng.uniform(*LIFE_S) for _ in range(options.kills)]
    calm, killed = (asyncio.run(run_trial(words, each, **PACE)) for each in ([], lives_s))
    assert all(calm.results[number]["text"] == script(count, number) for number, count in enumerate(words))
    wrong = sum(killed.results.get(number) != result for number, result in calm.results.items())
    twice = killed.stored_jobs - len(words) + sum(count > 1 for count in killed.completions.values())
    in_flight_s = killed.in_flight_at_kills_s
    return Measurement(
        f"The daemon is killed {options.kills} times, {killed.kills_in_uploads} of them during uploads, "
        f"while {len(words)} recordings are submitted. The limits are the audio that the backend held then.",
        [
            Figure("Jobs lost, repeated or with other text", wrong + twice + killed.files_left, target=0),
            Figure(
                "Audio transcribed twice",
                killed.server.answered_s - calm.server.answered_s,
                "s",
                target=in_flight_s,
            ),
            Figure("Audio sent twice", killed.server.sent_s - calm.server.sent_s, "s", target=in_flight_s),
        ],
    )
