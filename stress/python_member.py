"""A Python worker for python_group.py: `python -m stress.python_member RANK SIZE MODULE...`.

It imports the modules and prints the time. Then, for each line `LIBRARY LINK INIT_METHOD` that it
reads, it joins a group, calls every other member, shuts down, and prints the time again.
"""

import importlib
import operator
import sys
import time
import warnings


def take_part(rank: int, size: int, library: str, link: str, init_method: str) -> None:
    rpc = importlib.import_module(library)
    narrowing = {"_transports": ["uv"], "_channels": ["basic"]} if link == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=init_method, rpc_timeout=500, **narrowing)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=options)
    peers = [(rank + step) % size for step in range(1, size)]
    replies = [rpc.rpc_async(peer, operator.add, (rank, peer)) for peer in peers]
    if [reply.wait() for reply in replies] != [rank + peer for peer in peers]:
        sys.exit("a reply is wrong")
    rpc.shutdown()


def main() -> None:
    rank, size, *modules = sys.argv[1:]
    # torch RPC warns of its own use of deprecated parts, at times whatever the filters say.
    warnings.showwarning = lambda *_, **__: None
    for module in modules:
        importlib.import_module(module)
    print(time.monotonic(), flush=True)
    for line in sys.stdin:
        take_part(int(rank), int(size), *line.split())
        print(time.monotonic(), flush=True)


if __name__ == "__main__":
    main()
