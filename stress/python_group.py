"""Python workers on two cores start, call all-to-all and shut down, on farcall and on torch RPC."""

import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from stress.groups import LINKS
from stress.processes import (
    Process,
    free_address,
    next_lines,
    on_two_cores,
    outputs_at_exit,
    started,
    tell_all,
)
from stress.trial import Figure, Settings

_TORCH = "torch.distributed.rpc"

# On its default links, 24 workers of torch's that all call each other need over 24 GiB of memory.
_LINKS_OF = {"farcall": LINKS, _TORCH: ["tcp"]}


@dataclass(frozen=True)
class Outcome:
    starting: float  # From the first process's start until all have imported.
    rounds: dict[tuple[str, str], float]  # By library and link: from init_rpc to after shutdown.


def when_all_have_answered(processes: list[Process]) -> float:
    return max(map(float, next_lines(processes)))


def time_round(processes: list[Process], library: str, link: str) -> float:
    order = f"{library} {link} {free_address()}"
    start = time.monotonic()
    tell_all(processes, order)
    return when_all_have_answered(processes) - start


def measure(size: int, libraries: list[str], repeats: int) -> Outcome:
    """The libraries take turns in the same processes."""
    samples: dict[tuple[str, str], list[float]] = {}
    command = [sys.executable, "-m", "stress.python_member"]
    start = time.monotonic()
    with on_two_cores(), started(command, size, *libraries) as processes:
        starting = when_all_have_answered(processes) - start
        for _ in range(repeats):
            for library in libraries:
                for link in _LINKS_OF[library]:
                    seconds = time_round(processes, library, link)
                    samples.setdefault((library, link), []).append(seconds)
        outputs_at_exit(processes)
    return Outcome(starting, {key: statistics.median(each) for key, each in samples.items()})


def figures(name: str, outcome: Outcome) -> Iterator[Figure]:
    yield Figure(f"{name}: start and import", outcome.starting, "s")
    for (library, link), seconds in outcome.rounds.items():
        yield Figure(f"{name}: {library} on {link}", seconds, "s")


def run(settings: Settings) -> Iterator[Figure]:
    size, repeats = (4, 1) if settings.short else (24, 3)
    alone = measure(size, ["farcall"], repeats)
    yield from figures(f"{size} workers without torch", alone)
    if settings.short:
        return  # The rest only measures torch.
    both = measure(size, ["farcall", _TORCH], repeats)
    yield from figures(f"{size} workers with torch", both)

    theirs = both.rounds[_TORCH, "tcp"]
    ours = both.rounds["farcall", "shm"]
    ours_alone = alone.starting + alone.rounds["farcall", "shm"]
    yield Figure("lead, from init_rpc to after shutdown", theirs / ours, "x", at_least=5)
    whole = both.starting + theirs
    yield Figure("lead with start and imports", whole / ours_alone, "x", at_least=5)
    yield Figure(
        "the same if the program imports torch anyway", whole / (both.starting + ours), "x"
    )
