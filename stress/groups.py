"""What trials with a group of Python workers have in common."""

import re
from pathlib import Path

import farcall as rpc

LINKS = ("shm", "tcp")


def options_for(link: str) -> rpc.Options:
    return rpc.Options(_transports=["shm", "uv"] if link == "shm" else ["uv"])


def status_bytes(field: str) -> int:
    """A size in this process's status, such as "VmRSS"."""
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024
