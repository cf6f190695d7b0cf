"""Script functions as Python sees them."""

import math as maths
import types

import numpy as np
import pytest
import torch
from torch import tanh as squash
from torch.nn import functional
from torch.nn.functional import gelu

import farcall as rpc

SCALE = 3
config = types.SimpleNamespace(shift=np.float32(0.5))


@rpc.script
def with_globals(x):
    return squash(x) * SCALE + config.shift + maths.pi + functional.relu(x) + gelu(x)


@rpc.script
def square_plus(x, y=1):
    return rpc.ops.mul(x, x) + y


def scaled_by(factor):
    @rpc.script
    def scale(x):
        return x * factor

    return scale


def test_global_numbers_and_aliases_are_captured():
    x = torch.randn(5)
    torch.testing.assert_close(with_globals(x), with_globals.__wrapped__(x))


def test_closures_over_different_numbers_are_different_functions():
    assert [scaled_by(factor)(torch.ones(1)).item() for factor in (2, 3)] == [2, 3]


def test_a_shadowed_name_loses_its_usual_meaning():
    def abs(x):
        return x

    with pytest.raises(rpc.ScriptError, match="abs"):

        @rpc.script
        def shadowed(x):
            return abs(x)


def test_an_error_shows_the_file_and_the_line():
    with pytest.raises(rpc.ScriptError, match=r"(?s)test_script\.py.*import os"):

        @rpc.script
        def outside_the_language(x):
            import os

            return os


def test_only_a_def_with_source_can_be_a_script():
    scope = {}
    exec("def hidden(x): return x", scope)
    for function, explanation in [(lambda x: x, "def"), (scope["hidden"], "in a file")]:
        with pytest.raises(rpc.ScriptError, match=explanation):
            rpc.script(function)


def test_the_first_call_is_interpreted_and_a_later_one_compiled():
    scale, x = scaled_by(17), torch.rand(1 << 16)
    assert torch.equal(scale(x), x * 17)
    assert scale.stats()["stage"] == 0
    assert scale.wait_until_compiled(timeout=120)
    assert torch.equal(scale(x), x * 17)
    assert scale.stats()["stage"] > 0
    assert sum(scale.stats()["calls_by_stage"]) == 2


def test_gradients_flow_through_a_script():
    x = torch.nn.Parameter(torch.tensor([3.0]))
    square_plus(x).sum().backward()
    assert x.grad.item() == 6


def test_a_parameter_needs_no_torch_while_gradients_are_off():
    calls = sum(square_plus.stats()["calls_by_stage"])
    with torch.no_grad():
        assert square_plus(torch.nn.Parameter(torch.tensor([3.0]))).item() == 10
    assert sum(square_plus.stats()["calls_by_stage"]) == calls + 1


def test_tensors_that_operators_do_not_take_run_in_torch():
    assert square_plus(torch.tensor([2j]), y=2).item() == -2
    assert scaled_by(2)(torch.eye(2).to_sparse()).is_sparse


@pytest.mark.usefixtures("in_worker0")
def test_a_remote_script_runs_in_torch_where_it_must():
    result = rpc.rpc_sync("worker1", square_plus, (torch.tensor([3.0], requires_grad=True),))
    assert (result.item(), result.requires_grad) == (10, True)
    assert rpc.rpc_sync("worker1", square_plus, (torch.tensor([2j]),)).item() == -3


@pytest.mark.usefixtures("in_worker0")
def test_the_callee_need_not_have_the_script_and_equal_ones_share_their_statistics():
    for _ in range(3):
        assert rpc.rpc_sync("worker1", scaled_by(23), (torch.ones(1),)).item() == 23
    stats = rpc.rpc_sync("worker1", lambda script: script.stats(), (scaled_by(23),))
    assert sum(stats["calls_by_stage"]) == 3


@rpc.script
def watched_from_afar(x):
    return x * x - 7


@pytest.mark.usefixtures("in_worker0")
def test_a_caller_can_watch_the_callees_stage_rise():
    for script in (watched_from_afar, scaled_by(17)):
        rpc.rpc_sync("worker1", script, (torch.ones(3),))
        assert rpc.rpc_sync("worker1", script.wait_until_compiled, (60,))
        rpc.rpc_sync("worker1", script, (torch.ones(3),))
        assert rpc.rpc_sync("worker1", script.stats)["calls_by_stage"][:2] == [1, 1]
