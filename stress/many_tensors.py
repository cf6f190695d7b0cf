"""A message's time and memory grow in proportion to the number of its tensors."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import farcall as rpc
from farcall.testing import Group
from stress.groups import LINKS, options_for, status_bytes
from stress.trial import Figure, Settings, require

_FEW, _MANY = 1_000, 10_000

# What both workers together may spend on a tensor, beside one copy of its bytes.
_MAX_OVERHEAD_BYTES = 4096


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")


def note_arrival(tensors: list[Any]) -> tuple[float, bool]:
    arrived = time.monotonic()
    return arrived, all(tensor[0] == tensor[-1] == i for i, tensor in enumerate(tensors))


def send(library: str, count: int, size_bytes: int, repeats: int) -> tuple[float, float]:
    """Returns the seconds until the handler starts, and the growth of both workers' peak memory."""
    arrays = [np.full(size_bytes // 4, i, np.int32) for i in range(count)]
    tensors = [torch.from_numpy(array) for array in arrays] if library == "torch" else arrays
    rpc.rpc_sync("worker1", note_arrival, (tensors[:100],))
    workers = ("worker0", "worker1")
    before = sum(rpc.rpc_sync(worker, reset_peak) for worker in workers)
    samples = []
    peak = 0
    for _ in range(repeats):
        start = time.monotonic()
        arrived, intact = rpc.rpc_sync("worker1", note_arrival, (tensors,))
        require(intact, "a tensor has arrived changed, or out of its place")
        samples.append(arrived - start)
        peak = peak or sum(rpc.rpc_sync(worker, status_bytes, ("VmHWM",)) for worker in workers)
    return statistics.median(samples), peak - before


def compare(link: str, library: str, size_bytes: int, repeats: int) -> Iterator[Figure]:
    name = f"{link}, {library}, {size_bytes:,} bytes each:"
    seconds = {}
    for count in (_FEW, _MANY):
        with Group(2, options_for(link), preload=[__name__]) as group:
            seconds[count], grown = group.run(0, send, library, count, size_bytes, repeats)
        yield Figure(f"{name} time for {count:,}", 1e3 * seconds[count], "ms")
        yield Figure(f"{name} memory for {count:,}", grown / 2**20, "MiB")
    require(grown <= _MANY * (1.15 * size_bytes + _MAX_OVERHEAD_BYTES), f"{name} too much memory")
    yield Figure(f"{name} ten times as many take", seconds[_MANY] / seconds[_FEW], "x", at_most=20)


def run(settings: Settings) -> Iterator[Figure]:
    # The larger size is one that gets a block of its own from the pool.
    for size_bytes in (256,) if settings.short else (256, 80 << 10):
        for link in LINKS:
            for library in ("torch", "numpy"):
                yield from compare(link, library, size_bytes, 1 if settings.short else 5)
