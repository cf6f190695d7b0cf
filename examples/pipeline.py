"""Trains a small transformer to reverse sequences, with its layers spread over two stages.

    torchrun --standalone --nproc-per-node 3 examples/pipeline.py

Each batch is cut into micro-batches, so a stage works on one while the next stage has another.
"""

import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import farcall as rpc
from farcall import autograd
from farcall.optim import DistributedOptimizer

STEPS = 60
BATCH_SIZE = 32
MICRO_BATCHES = 4
LEARNING_RATE = 0.003
VOCABULARY, LENGTH, WIDTH, BLOCKS = 10, 6, 32, 4


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.add(self.tokens(tokens), self.positions)


def make_layers() -> list[nn.Module]:
    torch.manual_seed(0)  # So that every worker makes the same model.
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True)
        for _ in range(BLOCKS)
    ]
    return [Embedding(), *blocks, nn.Linear(WIDTH, VOCABULARY)]


def batches() -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        yield torch.randint(VOCABULARY, (BATCH_SIZE, LENGTH), generator=generator)


def loss_of(logits: Tensor, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.mT, tokens.flip(1))


class Stage:
    """One worker's share of the layers."""

    def __init__(self, index: int, stages: int) -> None:
        layers = make_layers()
        first, last = len(layers) * index // stages, len(layers) * (index + 1) // stages
        self._layers = nn.Sequential(*layers[first:last])

    def forward(self, x: rpc.RRef[Tensor]) -> Tensor:
        output: Tensor = self._layers(x.to_here())  # Straight from the stage before.
        return output

    def parameters(self) -> list[rpc.RRef[nn.Parameter]]:
        return [rpc.RRef(parameter) for parameter in self._layers.parameters()]


def train(workers: int) -> Iterator[float]:
    """Runs on rank 0. Yields each step's loss."""
    # As actors, the stages take their micro-batches one at a time, and in order.
    stages = [rpc.remote(i + 1, Stage, (i, workers), max_concurrency=1) for i in range(workers)]
    parameters = [each for stage in stages for each in stage.rpc_sync().parameters()]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=LEARNING_RATE)
    for tokens in batches():
        with autograd.context() as context_id:
            flowing = [rpc.RRef(part) for part in tokens.chunk(MICRO_BATCHES)]
            for stage in stages:
                flowing = [stage.remote().forward(x) for x in flowing]  # Nothing waits here.
            loss = loss_of(torch.cat([x.to_here() for x in flowing]), tokens)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        yield loss.item()


if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rpc.init_rpc(f"stage{rank}" if rank else "driver")
    if rank == 0:
        for loss in train(world_size - 1):
            print(f"loss {loss:.4f}")
    rpc.shutdown()  # The stages serve here until the driver is done.
