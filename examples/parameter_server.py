"""Trains a small network on scikit-learn's digits, with one parameter server and two trainers.

    torchrun --standalone --nproc-per-node 3 examples/parameter_server.py

At each step every trainer sends its gradients, and gets the new weights once all have.
"""

from __future__ import annotations

import os
import threading

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import cross_entropy

import farcall as rpc

STEPS = 600
BATCH_SIZE = 32
HELD_OUT = 360

Weights = list[Tensor]


def predict(weights: Weights, images: Tensor) -> Tensor:
    hidden, hidden_bias, output, output_bias = weights
    return torch.relu(images @ hidden + hidden_bias) @ output + output_bias


@rpc.script
def descend(weight: Tensor, gradient: Tensor) -> Tensor:
    # Interpreted at first, and a compiled kernel a moment later.
    return weight - 0.3 * (gradient + 1e-4 * weight)


class ParameterServer:
    def __init__(self, trainers: int) -> None:
        self._trainers = trainers
        self._lock = threading.Lock()  # Guards the rest: handlers run on several threads.
        self._received: list[Weights] = []
        self._next_weights: rpc.Future[Weights] = rpc.Future()
        self.weights = [torch.randn(64, 64) / 8, torch.zeros(64)]
        self.weights += [torch.randn(64, 10) / 8, torch.zeros(10)]

    def step(self, gradients: Weights) -> rpc.Future[Weights]:
        with self._lock:
            next_weights = self._next_weights
            self._received.append(gradients)
            if len(self._received) < self._trainers:
                return next_weights
            means = [torch.stack(each).mean(0) for each in zip(*self._received, strict=True)]
            self.weights = list(map(descend, self.weights, means))
            self._received, self._next_weights = [], rpc.Future()
        next_weights.set_result(self.weights)
        return next_weights


server: ParameterServer  # On rank 0 only.


@rpc.functions.async_execution
def step(gradients: Weights) -> rpc.Future[Weights]:
    """The reply is sent when the future completes. No thread waits for the other trainers."""
    return server.step(gradients)


def train(weights: Weights, images: Tensor, labels: Tensor) -> float:
    """Runs on a trainer. Returns the last batch's loss."""
    for _ in range(STEPS):
        batch = torch.randint(len(images), (BATCH_SIZE,))
        weights = [weight.requires_grad_() for weight in weights]
        loss = cross_entropy(predict(weights, images[batch]), labels[batch])
        weights = rpc.rpc_sync("ps", step, args=(list(torch.autograd.grad(loss, weights)),))
    return loss.item()


def direct_training(trainers: list[str]) -> None:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    order = torch.randperm(len(images))
    held_out, shards = order[:HELD_OUT], order[HELD_OUT:].tensor_split(len(trainers))

    runs = [
        rpc.rpc_async(trainer, train, args=(server.weights, images[shard], labels[shard]))
        for trainer, shard in zip(trainers, shards, strict=True)
    ]
    for trainer, run in zip(trainers, runs, strict=True):
        print(f"{trainer}: last loss {run.wait():.3f}")
    right = predict(server.weights, images[held_out]).argmax(1) == labels[held_out]
    print(f"held-out accuracy: {right.float().mean():.1%}")


if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    if rank == 0:
        server = ParameterServer(trainers=world_size - 1)
        rpc.init_rpc("ps")
        direct_training([f"trainer{number}" for number in range(1, world_size)])
    else:
        rpc.init_rpc(f"trainer{rank}")
    rpc.shutdown()  # The trainers serve here until the server is done.
