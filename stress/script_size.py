"""A script's cost grows in proportion to its length, and one that is too large is refused.

Each case runs in a process of its own, whose memory is capped.
"""

import json
import linecache
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import farcall as rpc
from stress.groups import status_bytes
from stress.trial import Figure, Settings, require

Lines = list[str]

_ROOT = Path(__file__).parent.parent
_ROOM_BYTES = 1 << 30  # Of address space, beyond what the imports have taken.
_SHORT, _LONG = 100, 1000
_TABLE = tuple(range(10_000))


def _each(count: int, *patterns: str) -> Lines:
    return [pattern.format(i=i) for i in range(count) for pattern in patterns]


# Bodies of about n lines, for `def f(x, k)`.
STYLES: dict[str, Callable[[int], Lines]] = {
    "straight": lambda n: _each(n, "x = x * 0.5 + {i}"),
    "branches on a number": lambda n: _each(n // 2, "if k > {i} % 7:", "    x = x + {i}"),
    "branches on data": lambda n: _each(n // 2, "if x.sum() > -{i}:", "    x = x + {i}"),
    "loops": lambda n: _each(n // 2, "for _ in range(k):", "    x = x + {i}"),
    "uses of a large global": lambda n: _each(n, "x = x + TABLE[{i}]"),
    "variables": lambda n: _each(n // 2, "v{i} = x + {i}") + _each(n // 2, "x = x + v{i}"),
    "variables and branches on data": lambda n: (
        _each(n // 3, "v{i} = x + {i}") + _each(n // 3, "if x.sum() > 0:", "    x = x + v{i}")
    ),
}


def function_of(name: str, body: Lines, parameters: str = "x, k", **scope: Any) -> Any:
    lines = [f"def {name}({parameters}):\n", *(f"    {line}\n" for line in [*body, "return x"])]
    linecache.cache[name] = (0, None, lines, name)
    exec(compile("".join(lines), name, "exec"), scope)
    return scope[name]


def _doubling(innermost: Lines, levels: int) -> Any:
    """Each level calls the one below twice."""
    function = function_of("f0", innermost)
    for level in range(1, levels):
        function = function_of(f"f{level}", ["x = g(g(x, k), k)"], g=rpc.script(function))
    return function


def _doubled_tuple(levels: int) -> tuple[Any, ...]:
    return (0,) if levels == 0 else (_doubled_tuple(levels - 1),) * 2


def _fanning_out(helper: Lines, calls: int) -> Any:
    return function_of("f", _each(calls, "x = g(x, k)"), g=rpc.script(function_of("g", helper)))


def _calling_many(count: int) -> Any:
    helpers = {f"g{i}": rpc.script(function_of(f"g{i}", [])) for i in range(count)}
    return function_of("f", _each(count, "x = g{i}(x, k)"), "x, k", **helpers)


# What the refusal must say, and the function.
TOO_LARGE: dict[str, tuple[str, Callable[[], Any]]] = {
    "text": ("1 MiB", lambda: function_of("f", _each(3000, "x = x  # " + "." * 1000))),
    "brackets": ("too deep", lambda: function_of("f", ["x = x" + ".abs()" * 700])),
    "a dotted name": ("too deep", lambda: function_of("f", ["x = x" + ".T" * 1500])),
    "parameters": ("1000 parameters", lambda: function_of("f", [], ",".join(_each(1001, "p{i}")))),
    "inlined instructions": ("100,000 instructions", lambda: _doubling(["x = -x"], 40)),
    "inlined text": ("16 MiB", lambda: _fanning_out([repr("." * 100_000)], 10_000)),
    "inlined constants": (
        "million expressions",
        lambda: _fanning_out(["k = max(" + "0," * 1000 + ")"], 3000),
    ),
    "a global": ("2 million items", lambda: function_of("f", ["k = T"], T=_doubled_tuple(30))),
    "uses of a string": (
        "2 million items",
        lambda: function_of("f", _each(1000, "k = T"), T="." * 100_000),
    ),
    "other scripts": ("1000 scripts", lambda: _calling_many(1000)),
    "variables across branches": (
        "too many variables",
        lambda: function_of("f", _each(4000, "v{i} = -x") + _each(4000, "if k: x = v{i}")),
    ),
    "names of a list": (
        "too many lists",
        lambda: function_of(
            "f", ["a = []", *_each(2000, "v{i} = a"), *_each(2000, "if k: v{i}.append(x)")]
        ),
    ),
}


def _seconds(action: Callable[[], Any]) -> float:
    """Of this thread alone, so that neither compiles nor other programs count."""
    start = time.thread_time()
    action()
    return time.thread_time() - start


def _costs(style: str, name: str, lines: int) -> dict[str, float]:
    function = function_of(name, STYLES[style](lines), TABLE=_TABLE)
    made: list[Any] = []
    before = status_bytes("VmRSS")
    costs = {"define": _seconds(lambda: made.append(rpc.script(function)))}
    # The second call makes the sizes dynamic, and the third has only to plan.
    for step, width in {"first call": 8, "second variant": 9, "plan": 10}.items():
        x = np.ones((4, width))
        costs[step] = _seconds(lambda x=x: made.append(made[0](x, 3)))  # type: ignore[misc]
        require(np.allclose(made.pop(), function(x, 3)), f"{style}: {step} gives a wrong result")
    return costs | {"memory": status_bytes("VmRSS") - before}


def measure(style: str) -> list[dict[str, float]]:
    """Ten short scripts stand against one long one, which evens out the noise."""
    _costs(style, "warm_up", _SHORT)
    short = [_costs(style, f"short{i}", _SHORT) for i in range(_LONG // _SHORT)]
    mean = {key: sum(each[key] for each in short) / len(short) for key in short[0]}
    return [mean, _costs(style, "long", _LONG)]


def refuse(case: str) -> float:
    expected, make = TOO_LARGE[case]
    start = time.thread_time()
    try:
        rpc.script(make())
    except rpc.ScriptError as error:
        require(expected in str(error), f"{case}: the refusal is {str(error)[:200]!r}")
        return time.thread_time() - start
    raise AssertionError(f"{case}: there is no refusal")


def _in_a_capped_process(task: Callable[[str], Any], cases: list[str]) -> list[Any]:
    command = [sys.executable, "-m", __name__, task.__name__, *cases]
    with tempfile.TemporaryDirectory() as cache:
        # Nothing is compiled, and no thread reserves address space for a heap of its own.
        env = os.environ | {"CC": "false", "FARCALL_CACHE_DIR": cache, "MALLOC_ARENA_MAX": "1"}
        done = subprocess.run(
            command, env=env, cwd=_ROOT, capture_output=True, text=True, timeout=300
        )
    require(done.returncode == 0, f"{cases} ended with {done.returncode}: {done.stderr[-2000:]}")
    return list(json.loads(done.stdout))


def run(settings: Settings) -> Iterator[Figure]:
    for style in list(STYLES)[-1:] if settings.short else STYLES:
        ((short, long),) = _in_a_capped_process(measure, [style])
        total = sum(seconds for step, seconds in long.items() if step != "memory")
        yield Figure(f"{style}: {_LONG:,} lines, all steps", total * 1e3, "ms")
        for step in long:
            growth = long[step] / max(short[step], 1e-9)
            yield Figure(f"{style}: {step}, over {_SHORT} lines", growth, "x", at_most=20)
    for case, seconds in zip(TOO_LARGE, _in_a_capped_process(refuse, [*TOO_LARGE]), strict=True):
        yield Figure(f"too large: {case}: made and refused in", seconds, "s", at_most=3)


if __name__ == "__main__":
    cap = status_bytes("VmSize") + _ROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    chosen = {"measure": measure, "refuse": refuse}[sys.argv[1]]
    print(json.dumps([chosen(case) for case in sys.argv[2:]]))
