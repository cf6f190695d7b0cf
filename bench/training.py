"""A training step over three workers. `rpc` is farcall or torch.distributed.rpc."""

import importlib
from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import ModuleType

import torch

from bench.sampling import Samples, repeat

BATCH = 32
LEARNING_RATE = 0.05
WARM_UP_STEPS = 10  # With wide layers, malloc takes this long to settle, under either library.


def make_layer(width: int, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    return torch.nn.Linear(width, width)


def loss_of(layers: list[torch.nn.Module], x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    first, second, third = layers
    return torch.nn.functional.mse_loss(third(second(first(x).relu()).relu()), target)


def training_step(width: int, rpc: ModuleType, seconds: float) -> Samples:
    """A context with a forward pass, backward and SGD. This worker has the first layer."""
    package = rpc.__name__.removesuffix(".rpc")
    autograd, nn, optim = (
        importlib.import_module(f"{package}.{name}") for name in ("autograd", "nn", "optim")
    )
    first = make_layer(width, 0)
    others = [nn.RemoteModule(f"worker{rank}/cpu", make_layer, (width, rank)) for rank in (1, 2)]
    parameters = [rpc.RRef(parameter) for parameter in first.parameters()]
    parameters += [rref for layer in others for rref in layer.remote_parameters()]
    optimizer = optim.DistributedOptimizer(torch.optim.SGD, parameters, lr=LEARNING_RATE)
    x, target = torch.randn(2, BATCH, width)
    losses = []

    def measure() -> float:
        start = perf_counter()
        with autograd.context() as context_id:
            loss = loss_of([first, *others], x, target)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        losses.append(loss.item())
        del loss
        return (perf_counter() - start) * 1e6

    for _ in range(WARM_UP_STEPS):
        measure()
    samples = repeat(measure, seconds)
    _check(losses, [rref.to_here() for rref in parameters], x, target)
    return samples


def _check(
    losses: list[float], weights: list[torch.Tensor], x: torch.Tensor, target: torch.Tensor
) -> None:
    """Takes the same steps in one process."""
    layers = [make_layer(x.shape[1], seed) for seed in range(3)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=LEARNING_RATE)
    for measured in losses:
        optimizer.zero_grad()
        loss = loss_of(layers, x, target)
        torch.testing.assert_close(measured, loss.item(), rtol=1e-5, atol=0)
        torch.autograd.backward(loss)
        optimizer.step()
    torch.testing.assert_close(weights, parameters)


AMONG_THREE: dict[str, Callable[[ModuleType, float], Samples]] = {
    f"width-{width}": partial(training_step, width) for width in (64, 2048)
}
