"""The installed package must call, compile and multiply. It first imports the modules named."""

import importlib.util
import subprocess
import sys
from pathlib import Path

for module in sys.argv[1:]:
    importlib.import_module(module)

import numpy as np  # noqa: E402

import farcall as rpc  # noqa: E402
from farcall.testing import Group  # noqa: E402

torch = sys.modules.get("torch")
as_tensor = torch.from_numpy if torch else np.asarray


@rpc.script
def scaled_sum(x, y):
    return (x + y) * 0.5


@rpc.script
def product(x, y):
    return x @ y


def check_calls():
    def add_over_tensorpipe():
        x = as_tensor(np.arange(1 << 21, dtype=np.float32))
        total = rpc.rpc_sync("worker1", rpc.ops.add, (x, x))
        assert type(total) is type(x) and (total == 2 * x).all()
        assert rpc.metrics()["sent_bytes"]["tensorpipe"] >= x.nbytes

    with Group(2, rpc.Options(_transports=["uv"]), preload=sys.argv[1:]) as group:
        group.run(0, add_over_tensorpipe)


def check_compiling():
    x = as_tensor(np.arange(1000, dtype=np.float32))
    scaled_sum(x, x)
    scaled_sum.wait_until_compiled(timeout=120)
    assert (scaled_sum(x, x) == x).all()
    stats = scaled_sum.stats()
    assert stats["stage"] >= 1 and stats["compile_jobs"] >= 1, stats


def check_openblas():
    x = as_tensor(np.arange(10_000.0).reshape(100, 100))
    assert (product(x, x) == x @ x).all()
    assert "/libopenblas" in Path("/proc/self/maps").read_text()  # NumPy's has another name.


def check_files():
    assert rpc.__file__.startswith(sys.prefix), f"{rpc.__file__} is not the installed package"
    subprocess.run([Path(sys.prefix, "bin/farcall"), "--help"], check=True, capture_output=True)
    assert Path(rpc.__file__).with_name("compat").joinpath("_startup/sitecustomize.py").exists()


if __name__ == "__main__":
    check_files()
    check_calls()
    check_compiling()
    check_openblas()
    print("torch:", torch.__version__ if importlib.util.find_spec("torch") else "absent")
