"""A remote exception is raised as itself."""

import json
import sys
import threading
import traceback

import pytest
import torch

import farcall as rpc

pytestmark = pytest.mark.usefixtures("in_worker0")


class Awkward(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.code = code
        self.detail = detail


class Slotted(ValueError):
    __slots__ = ("slot",)

    def __init__(self):
        super().__init__("fixed text")
        self.slot = 7


class AwkwardOsError(OSError):
    def __init__(self, path):
        super().__init__(2, "gone", path)


EXCEPTIONS = {
    "builtin": lambda: KeyError("key", 2),
    "awkward": lambda: Awkward(3, detail=torch.ones(1)),
    "slots": Slotted,
    "os": lambda: FileNotFoundError(2, "gone", "a.txt"),
    "awkward os": lambda: AwkwardOsError("a.txt"),
    "unicode": lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"),
    "own reduce": lambda: json.JSONDecodeError("bad", "{", 1),
    "group": lambda: ExceptionGroup("several", [Awkward(1, detail=2)]),
    "stop": lambda: StopIteration(5),
    "surrogate": lambda: ValueError("\ud800"),
    "farcall": lambda: rpc.RpcTimeout("of a nested call"),
}


def fail_with(name):
    raise EXCEPTIONS[name]()


def facts(exception):
    fields = ("args", "code", "detail", "slot", "errno", "filename", "reason", "pos", "value")
    return type(exception), str(exception), [repr(getattr(exception, f, None)) for f in fields]


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_type_text_and_attributes_survive(name):
    expected = EXCEPTIONS[name]()
    with pytest.raises(type(expected)) as raised:
        rpc.rpc_sync("worker1", fail_with, (name,))
    assert facts(raised.value) == facts(expected)


def relay(name):
    return rpc.rpc_sync("worker2", fail_with, (name,))


def test_the_traceback_shows_every_worker_on_the_way():
    with pytest.raises(Awkward) as raised:
        rpc.rpc_sync("worker1", relay, ("awkward",))
    shown = "".join(traceback.format_exception(raised.value))
    for part in ("worker1", "in relay", "worker2", "in fail_with", "raise EXCEPTIONS[name]()"):
        assert part in shown


def fail_with_a_lock():
    raise ValueError("holds a lock", threading.Lock())


class Unloadable(Exception):
    def __reduce__(self):
        return int, ("not a number",)


def fail_unloadably():
    raise Unloadable("holds a lock")


@pytest.mark.parametrize("function", [fail_with_a_lock, fail_unloadably])
def test_an_exception_that_cannot_travel_becomes_an_rpc_error_with_its_text(function):
    with pytest.raises(rpc.RpcError, match=rf"(?s)holds a lock.*in {function.__name__}"):
        rpc.rpc_sync("worker1", function)


async def exit_later():
    sys.exit(3)


@pytest.mark.parametrize("function", [sys.exit, exit_later])
def test_a_handlers_exit_ends_neither_process(function):
    for _ in range(2):
        with pytest.raises(rpc.RpcError, match="SystemExit"):
            rpc.rpc_sync("worker1", function)


def test_a_cpp_exception_becomes_an_rpc_error():
    with pytest.raises(rpc.RpcError, match="on purpose"):
        rpc.rpc_sync("worker1", rpc.builtin("fail"), ("on purpose",))


def test_every_wait_raises_again():
    future = rpc.rpc_async("worker1", fail_with, ("awkward",))
    rref = rpc.remote("worker1", fail_with, ("awkward",))
    for fetch in (future.wait, future.value, rref.to_here, rref.to_here):
        with pytest.raises(Awkward):
            fetch()
    assert not rref.confirmed_by_owner()
