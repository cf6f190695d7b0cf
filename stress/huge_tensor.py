"""A tensor whose size needs more than 32 bits arrives intact."""

import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import farcall as rpc
from farcall.testing import Group
from stress.groups import LINKS, options_for
from stress.trial import Figure, Settings, require

Words = NDArray[np.uint64]

_BLOCK = 1 << 20  # Words compared at a time, so that checking needs no second copy.


def first_wrong_block(words: Words, seed: int) -> int | None:
    """No two words are alike, so a slice that is lost, repeated or misplaced shows."""
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        expected = np.arange(seed + start, seed + start + len(block), dtype=np.uint64)
        if not np.array_equal(block, expected):
            return start
    return None


def inspect(words: Words, seed: int) -> tuple[float, int, int | None]:
    return time.monotonic(), words.nbytes, first_wrong_block(words, seed)


def send(size_bytes: int, seed: int) -> float:
    words = np.arange(seed, seed + size_bytes // 8, dtype=np.uint64)
    start = time.monotonic()
    arrived, received_bytes, wrong = rpc.rpc_sync("worker1", inspect, (words, seed), timeout=600)
    require(received_bytes == size_bytes, f"{received_bytes} of {size_bytes} bytes arrived")
    require(wrong is None, f"the block at word {wrong} differs")
    return float(arrived - start)


def run(settings: Settings) -> Iterator[Figure]:
    size_bytes = 64 << 20 if settings.short else 5 << 30
    for link in LINKS:
        with Group(2, options_for(link), preload=["numpy"]) as group:
            seconds = group.run(0, send, size_bytes, abs(settings.seed))
        yield Figure(f"{link}: {size_bytes >> 20:,} MiB arrive intact in", seconds, "s")
