"""Run in a clean environment: the installed package must call, and compile, without torch."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import farcall as rpc
from farcall.testing import Group


@rpc.script
def scaled_sum(x, y):  # type: ignore[no-untyped-def]
    return (x + y) * 0.5


def check_calls() -> None:
    x = np.arange(1000, dtype=np.float32)
    with Group(2) as group:
        total = group.run(0, lambda: rpc.rpc_sync("worker1", rpc.ops.add, (x, x)))
    np.testing.assert_array_equal(total, 2 * x)


def check_compiling() -> None:
    x = np.arange(1000, dtype=np.float32)
    scaled_sum(x, x)
    scaled_sum.wait_until_compiled(timeout=120)
    np.testing.assert_array_equal(scaled_sum(x, x), x)
    stats = scaled_sum.stats()
    assert stats["stage"] >= 1 and stats["compile_jobs"] >= 1, stats


def check_programs() -> None:
    subprocess.run([Path(sys.prefix, "bin/farcall"), "--help"], check=True, capture_output=True)
    assert Path(rpc.__file__).with_name("compat").joinpath("_startup/sitecustomize.py").exists()


if __name__ == "__main__":
    assert rpc.__file__.startswith(sys.prefix), f"{rpc.__file__} is not the installed package"
    assert importlib.util.find_spec("torch") is None, "this environment has torch"
    check_calls()
    check_programs()
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["FARCALL_CACHE_DIR"] = empty_cache
        check_compiling()
    print("The installed package makes calls and compiles scripts, without torch.")
