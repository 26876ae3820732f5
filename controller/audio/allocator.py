"""Keeps glibc from handing a clip's buffers back to the kernel, only to fault them in for the next clip.

That is some 700 page faults for 10 s of WAV, and twice as many for MP3. Left alone, glibc raises these two
thresholds by chance, to as much as 32 and 64 MiB, according to the largest block that was ever freed.
"""

import ctypes
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MOST_SPARE_BYTES = 16 * 2**20  # at the top of each heap
_LARGEST_REUSED_BYTES = 4 * 2**20  # a block or a window is at most 2 MiB


def reuse_freed_buffers() -> None:
    """It holds for the whole process."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_TRIM_THRESHOLD, _MOST_SPARE_BYTES)
            mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
