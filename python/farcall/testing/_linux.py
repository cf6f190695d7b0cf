"""System calls that Python 3.11 lacks."""

import ctypes
import os

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)


def signal_when_parent_dies(signal: int) -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal)


def adopt_orphans() -> None:
    """A descendant that loses its parent becomes a child of this process."""
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1)


def make_namespaces(kinds: int) -> None:
    _call("unshare", kinds)


def enter_namespace(path: str) -> None:
    with open(path) as namespace:
        _call("setns", namespace.fileno(), 0)


def _call(function: str, *args: int) -> None:
    if getattr(_libc, function)(*map(ctypes.c_ulong, args)) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
