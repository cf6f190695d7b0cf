"""Starts the C++ embedding server, and trains its table. It needs NumPy, but not torch.

    python examples/embedding_client.py build/dev/bin/farcall-embedding-server

The model is the sum of the rows of a bag of ids.
"""

import os
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import farcall as rpc

ROWS, WIDTH = 1000, 16  # As in the server.
STEPS = 200
BATCH_SIZE, BAG_SIZE = 64, 4
LEARNING_RATE = 0.1

lookup, descend = rpc.builtin("lookup"), rpc.builtin("descend")


def batches() -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
    """Bags of ids, and their sums in a table that the server does not know."""
    generator = np.random.default_rng(0)
    hidden = generator.standard_normal((ROWS, WIDTH), np.float32)
    for _ in range(STEPS):
        bags = generator.integers(ROWS, size=(BATCH_SIZE, BAG_SIZE))
        yield bags, hidden[bags].sum(1)


def train() -> Iterator[float]:
    for bags, targets in batches():
        ids = bags.ravel()
        rows = rpc.rpc_sync("embeddings", lookup, args=(ids,))
        errors = rows.reshape(BATCH_SIZE, BAG_SIZE, WIDTH).sum(1) - targets
        rpc.rpc_sync("embeddings", descend, args=(ids, errors.repeat(BAG_SIZE, 0), LEARNING_RATE))
        yield np.mean(errors**2)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: embedding_client.py SERVER_PROGRAM")
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    with subprocess.Popen(sys.argv[1], env=os.environ | {"RANK": "0", "WORLD_SIZE": "2"}):
        rpc.init_rpc("client", rank=1, world_size=2)
        try:
            for loss in list(train())[::20]:
                print(f"loss {loss:.4f}")
            try:
                rpc.rpc_sync("embeddings", lookup, args=(np.array([ROWS]),))
            except ValueError as error:  # C++'s kInvalidArgument.
                print("refused:", error)
        finally:
            rpc.shutdown()  # Which lets the server end.
