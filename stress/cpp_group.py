"""Large groups of C++ workers on two cores: how time, memory and threads grow."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from stress.groups import LINKS
from stress.processes import (
    cpp_workers,
    next_lines,
    on_two_cores,
    outputs_at_exit,
    parse_report,
    tell_all,
)
from stress.trial import Figure, Settings, require

# The program's own, the loop, the leader, the watchdog, and one for each handler or callback that
# may run at once.
_MAX_THREADS = 4 + 2 * 16
_SPARE_THREADS = 8  # On a busy machine, a leader that is descheduled seems slow, and is replaced.


@dataclass(frozen=True)
class Outcome:
    seconds_until_joined: float
    seconds_until_called: float
    seconds: float
    kib: float  # The median worker's, as are the next two.
    descriptors: float
    threads: float
    most_threads: float


def all_to_all(size: int, link: str) -> Outcome:
    start = time.monotonic()
    with on_two_cores(), cpp_workers(size, link, "all-to-all") as workers:
        joined = next_lines(workers)
        tell_all(workers, "go")
        outputs = outputs_at_exit(workers)
        end = time.monotonic()
    reports = [parse_report(first + rest) for first, rest in zip(joined, outputs, strict=True)]

    def each(name: str) -> list[float]:
        return [report[name] for report in reports]

    return Outcome(
        max(each("joined")) - start,
        max(each("called")) - start,
        end - start,
        statistics.median(each("linked.kib")),
        statistics.median(each("linked.descriptors")),
        statistics.median(each("linked.threads")),
        max(each("linked.threads")),
    )


def run(settings: Settings) -> Iterator[Figure]:
    for link in LINKS:
        pair = all_to_all(2, link)
        for size in (8, 64) if settings.short else (8, 64, 256):
            group = all_to_all(size, link)
            name = f"{link}, {size} workers:"
            target = 20 if size == 64 else None
            yield Figure(f"{name} all have joined after", group.seconds_until_joined, "s")
            yield Figure(f"{name} all have called all after", group.seconds_until_called, "s")
            yield Figure(f"{name} all have exited after", group.seconds, "s", at_most=target)
            yield Figure(f"{name} memory per peer", (group.kib - pair.kib) / (size - 2), "KiB")
            descriptors = (group.descriptors - pair.descriptors) / (size - 2)
            yield Figure(f"{name} descriptors per peer", descriptors)
            yield Figure(f"{name} threads of the median worker", group.threads)
            yield Figure(f"{name} threads of the worker with most", group.most_threads)
            require(group.most_threads <= _MAX_THREADS, "a worker has too many threads")
            require(group.threads <= pair.threads + _SPARE_THREADS, "threads grow with the group")
