"""A program for launchers: each rank calls the next. The arguments are the steps to take."""

import os
import secrets
import sys
import threading
from pathlib import Path

import numpy as np

import farcall as rpc


def import_torch():
    import torch.distributed  # noqa: F401


def start_gloo():
    import torch.distributed

    torch.distributed.init_process_group("gloo")


def start_rpc():
    rpc.init_rpc(secrets.token_hex(8))


def use_gloo():
    import torch

    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total == len(rpc.members())
    torch.distributed.destroy_process_group()


def own_rank():
    return rpc.get_worker_info().id


def use_rpc():
    peer = (own_rank() + 1) % len(rpc.members())
    large = np.arange(1 << 20)
    assert (rpc.rpc_sync(peer, np.negative, (large,)) == -large).all()
    os.write(1, f"{own_rank()}->{rpc.rpc_sync(peer, own_rank)} ".encode())


def fail_the_first_time():
    """Rank 1 dies, and the others go on until the launcher ends them."""
    mark = Path(os.environ["MARKS"], str(own_rank()))
    if mark.exists():
        return
    mark.touch()
    rpc.barrier()
    if own_rank() == 1:
        rpc.rpc_sync(0, abs, (0,))
        os._exit(1)
    threading.Event().wait()


if __name__ == "__main__":
    for step in sys.argv[1:]:
        globals()[step]()
    rpc.shutdown()
