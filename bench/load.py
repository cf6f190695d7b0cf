"""Many callers at once, each making one small call after another."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple

from bench.sampling import Samples
from bench.workloads import time_small_call


class Load(NamedTuple):
    workers: int
    callees: Callable[[int], list[int]]  # Whom the worker of a rank calls, in turn.
    threads: int = 1  # On each worker that calls.
    cores: int | None = None  # To which the whole group is confined.


LOADS = {
    "crowd": Load(8, lambda rank: [(rank + step) % 8 for step in range(1, 8)], cores=2),
    "16-threads": Load(2, lambda rank: [] if rank == 0 else [0], threads=16),
    "8-callers": Load(9, lambda rank: [] if rank == 0 else [0]),
}


def open_links(rpc: ModuleType, load: str) -> None:
    for callee in LOADS[load].callees(rpc.get_worker_info().id):
        time_small_call(rpc, callee)


def keep_calling(rpc: ModuleType, load: str, start: float, seconds: float) -> Samples:
    """The latencies of the calls that this worker begins in that span of the monotonic clock."""
    callees, threads = LOADS[load].callees(rpc.get_worker_info().id), LOADS[load].threads

    def call() -> Samples:
        peers = itertools.cycle(callees)
        while time.monotonic() < start:
            time_small_call(rpc, next(peers))
        samples: Samples = []
        while time.monotonic() < start + seconds:
            samples.append(time_small_call(rpc, next(peers)))
        return samples

    if not callees:
        return []
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(call) for _ in range(threads - 1)]
        return call() + [sample for other in others for sample in other.result()]
