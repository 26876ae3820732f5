"""A decoding process's own loop: clips in on standard input, their blocks out on standard output."""

import pickle
import sys
from contextlib import suppress

from controller.audio.allocator import reuse_freed_buffers
from controller.audio.decode import Decoder, Job
from controller.audio.errors import BadAudioError
from controller.audio.recording import Recording
from controller.audio.samples import Samples, to_seconds
from controller.audio.windows import MAX_WINDOW


def decode_clip(job: Job) -> list[Samples] | None:
    """None if it is long or bad. The daemon then decodes it as usual, and finds that out for itself."""
    longest_s = min(job.max_duration_s, to_seconds(MAX_WINDOW))
    try:
        decoder = Decoder(Recording(job.content), max_duration_s=longest_s, split_channels=job.split_channels)
        return list(decoder.blocks()) if decoder.stated_s() <= longest_s else None
    except BadAudioError:
        return None


def main() -> None:
    reuse_freed_buffers()
    answer = None  # the first only says that this process is ready
    with suppress(ConnectionError, EOFError, pickle.UnpicklingError):  # the daemon has gone
        while True:
            pickle.dump(answer, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()
            answer = decode_clip(pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
