"""torch's streams wait for a value however it is reached. These need a GPU."""

import asyncio

import pytest
import torch

import farcall as rpc

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.usefixtures("in_worker0"),
]


def late_increment(tensor):
    """Its result is wrong for any stream that reads it without waiting."""
    result = torch.zeros_like(tensor)
    torch.cuda._sleep(100_000_000)
    return torch.add(tensor, 1, out=result)


async def late_increment_in_coroutine(tensor):
    await asyncio.sleep(0)
    return late_increment(tensor)


CONSUMERS = {
    "sync": rpc.rpc_sync,
    "wait": lambda *call: rpc.rpc_async(*call).wait(),
    "then": lambda *call: rpc.rpc_async(*call).then(lambda done: done.value().clone()).wait(),
    "remote": lambda *call: rpc.remote(*call).to_here(),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("handler", [late_increment, late_increment_in_coroutine])
@pytest.mark.parametrize("to", ["worker1", "worker0"])
def test_a_call_is_ordered_between_the_callers_kernels(consumer, handler, to):
    # Loading a kernel synchronises the device, so only the second round can show a missing wait.
    for start in (0, 10):
        with torch.cuda.stream(torch.cuda.Stream()):
            argument = late_increment(torch.full((8, 8), start, device="cuda"))[:, ::2]
            assert (CONSUMERS[consumer](to, handler, (argument,)) == start + 2).all()


def test_a_future_carries_the_events_of_tensors_inside_any_object():
    for start in (0, 10):
        future = rpc.Future()
        with torch.cuda.stream(torch.cuda.Stream()):
            future.set_result({"result": late_increment(torch.full((8,), start, device="cuda"))})
        with torch.cuda.stream(torch.cuda.Stream()):
            assert (future.value()["result"] == start + 1).all()
