"""The ways that a group gathers."""

import os
import secrets
import subprocess
import sys

import pytest

import farcall as rpc
from farcall.testing import Group
from launching import TORCHRUN, free_port, master_on_loopback, run_together, torchrun

# Each rank calls the next one. The arguments are the steps to take, in order.
RING = """
import os, sys
import numpy as np
import farcall as rpc

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

def start_gloo():
    import torch.distributed
    torch.distributed.init_process_group("gloo")

def start_rpc():
    rpc.init_rpc(f"worker{rank}")

def use_gloo():
    import torch
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total == size
    torch.distributed.destroy_process_group()

def own_rank():
    return rank

def use_rpc():
    peer = (rank + 1) % size
    large = np.arange(1 << 20)
    assert (rpc.rpc_sync(peer, np.negative, (large,)) == -large).all()
    os.write(1, f"{rank}->{rpc.rpc_sync(peer, own_rank)} ".encode())

for step in sys.argv[1:]:
    globals()[step]()
rpc.shutdown()
"""
RPC_ALONE = ["start_rpc", "use_rpc"]
beside_gloo = pytest.mark.parametrize(
    "steps",
    [
        pytest.param(["start_gloo", "start_rpc", "use_rpc", "use_gloo"], id="gloo_first"),
        pytest.param(["start_rpc", "start_gloo", "use_rpc", "use_gloo"], id="rpc_first"),
    ],
)


@pytest.fixture
def ring(tmp_path):
    (tmp_path / "ring.py").write_text(RING)
    return tmp_path / "ring.py"


def by_hand(size, *program):
    commands = [["env", f"RANK={rank}", sys.executable, *program] for rank in range(size)]
    return "".join(run_together(*commands, env=master_on_loopback() | {"WORLD_SIZE": str(size)}))


def test_env_gathers_a_group_started_by_hand(ring):
    assert by_hand(3, ring, *RPC_ALONE).split() == ["0->1", "1->2", "2->0"]


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_a_url_gathers_a_group_with_no_variables_set(scheme, tmp_path):
    url = {"tcp": f"tcp://127.0.0.1:{free_port()}", "file": f"file://{tmp_path}/store"}[scheme]

    def join_and_call_next(rank):
        options = rpc.Options(init_method=url)
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=3, rpc_backend_options=options)
        return rpc.rpc_sync((rank + 1) % 3, os.getpid)

    with Group(3, init=False) as group:
        # Rank 0 comes last, so the others have to wait for its store.
        calls = [group.submit(rank, join_and_call_next, rank) for rank in (2, 1, 0)]
        assert [call.result() for call in calls] == [group.pid(0), group.pid(2), group.pid(1)]


def test_torchrun_gathers_a_group(ring):
    assert sorted(torchrun(3, ring, *RPC_ALONE).split()) == ["0->1", "1->2", "2->0"]


@beside_gloo
def test_a_process_group_shares_torchruns_store(ring, steps):
    assert {"0->1", "1->0"} <= set(torchrun(2, ring, *steps).split())


@beside_gloo
def test_a_process_group_shares_the_master_port_without_torchrun(ring, steps):
    # A program that uses gloo has imported torch by the time it starts anything.
    ring.write_text("import torch.distributed\n" + RING)
    assert {"0->1", "1->0"} <= set(by_hand(2, ring, *steps).split())


ADDRESSES = ["10.77.0.1", "10.77.0.2"]


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and by nothing else."""
    names = [f"farcall-{secrets.token_hex(4)}" for _ in ADDRESSES]

    def ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)

    try:
        ip(f"netns add {names[0]}")
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"making network namespaces needs root and iproute2: {error}")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_torchrun_gathers_a_group_across_two_hosts(hosts, ring):
    def node(rank):
        launch = ["--nnodes=2", "--nproc-per-node=2", f"--node-rank={rank}"]
        launch += [f"--master-addr={ADDRESSES[0]}", f"--local-addr={ADDRESSES[rank]}"]
        return ["ip", "netns", "exec", hosts[rank], *TORCHRUN, *launch, ring, *RPC_ALONE]

    outputs = run_together(node(0), node(1), env={})
    assert [sorted(output.split()) for output in outputs] == [["0->1", "1->2"], ["2->3", "3->0"]]
    counter = ["ip", "netns", "exec", hosts[0], "cat", "/sys/class/net/eth0/statistics/rx_bytes"]
    large_bytes = 8 << 20
    assert int(subprocess.check_output(counter)) > 2 * large_bytes  # A reply and a request.
