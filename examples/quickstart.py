"""Two workers on this host. It needs NumPy: python examples/quickstart.py"""

import multiprocessing
import os

import numpy as np

import farcall as rpc


def greet(name: str) -> str:
    return f"Hello, {name}, from {rpc.get_worker_info().name}!"


def serve() -> None:
    rpc.init_rpc("server", rank=1, world_size=2)
    rpc.shutdown()  # Serves until the client is done too.


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    server = multiprocessing.Process(target=serve, daemon=True)
    server.start()
    rpc.init_rpc("client", rank=0, world_size=2)

    print(rpc.rpc_sync("server", greet, args=("client",)))

    x = np.arange(3.0)
    future = rpc.rpc_async("server", rpc.ops.add, args=(x, x))
    print("x + x =", future.wait())

    kept = rpc.remote("server", np.ones, args=(2,))  # The result stays on the server.
    print(kept.owner().name, "holds", kept.to_here())

    rpc.shutdown()
    server.join()
