"""The format of the files: see core/timeline.h and core/timeline_files.cc."""

import enum
import struct
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_MAGIC = b"farcalltrace"
_VERSION = 1
_HEADER = struct.Struct("<12sIIIq40s72s")
_RECORD = struct.Struct("<qQQIHBx")


class Step(enum.IntEnum):
    MADE = 0
    ENCODED = 1
    SENT = 2
    ANSWERED = 3
    SETTLED = 4
    ARRIVED = 5
    STARTED = 6
    FINISHED = 7
    REPLIED = 8
    COMPILE_ASKED = 9
    COMPILE_ANSWERED = 10
    COMPILE_ENDED = 11
    NAMED = 12
    DROPPED = 13


class Record(NamedTuple):
    nanoseconds: int
    amount: int
    thread: int
    text: bytes


# The first record of each step of one call or compile.
Steps = dict[int, Record]


@dataclass(eq=False)
class Process:
    host: str
    pid: int
    clock: tuple[bytes, int]  # Equal for processes that read the same one.
    offset: int  # What to add to its nanoseconds.
    workers: dict[str, None] = field(default_factory=dict)
    calls: dict[int, Steps] = field(default_factory=lambda: defaultdict(dict))
    served: dict[int, Steps] = field(default_factory=lambda: defaultdict(dict))
    compiles: dict[int, Steps] = field(default_factory=lambda: defaultdict(dict))
    dropped: int = 0


def decoded(text: bytes) -> str:
    return text.decode(errors="replace")


def read_processes(paths: Iterable[Path]) -> tuple[list[Process], list[str]]:
    """Also returns a sentence for each file that cannot be read."""
    processes: dict[tuple[int, int], Process] = {}
    problems = []
    for path in paths:
        try:
            _read(path.read_bytes(), processes)
        except (OSError, ValueError) as error:
            problems.append(f"{path}: {getattr(error, 'strerror', error)}")
    return list(processes.values()), problems


def _read(data: bytes, processes: dict[tuple[int, int], Process]) -> None:
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError("it is not a farcall trace file")
    _, version, pid, token, to_wall_clock, boot_id, host = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise ValueError(f"it has version {version}. Merge it with the farcall that wrote it")
    # A container may have a clock of its own, which then shows in the offset.
    clock = (boot_id.strip(b"\0") or b"%d" % token, round(to_wall_clock / 1e9))
    process = processes.setdefault(
        (pid, token), Process(decoded(host.rstrip(b"\0")), pid, clock, to_wall_clock)
    )
    tables = [process.calls] * 5 + [process.served] * 4 + [process.compiles] * 3
    place = _HEADER.size
    while place + _RECORD.size <= len(data):  # A kill may have cut the last record short.
        nanoseconds, key, amount, thread, text_bytes, step = _RECORD.unpack_from(data, place)
        place += _RECORD.size + text_bytes
        text = data[place - text_bytes : place]
        if step < len(tables):
            tables[step][key].setdefault(step, Record(nanoseconds, amount, thread, text))
        elif step == Step.NAMED:
            process.workers[decoded(text)] = None
        elif step == Step.DROPPED:
            process.dropped += amount
        else:
            raise ValueError(f"it is damaged from byte {place - _RECORD.size - text_bytes} on")
