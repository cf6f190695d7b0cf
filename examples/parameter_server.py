"""Trains a small network on scikit-learn's digits, with one parameter server and two trainers.

    torchrun --standalone --nproc-per-node 3 examples/parameter_server.py

At each step every trainer sends its gradients, and gets the new weights once all have.
"""

import os
import threading
from collections.abc import Iterator
from itertools import islice

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import cross_entropy

import farcall as rpc

ROUNDS = 12
STEPS_A_ROUND = 50
BATCH_SIZE = 32
LEARNING_RATE = 0.003

Weights = list[Tensor]
Digits = tuple[Tensor, Tensor]  # Images and labels.


def initial_weights() -> Weights:
    torch.manual_seed(0)
    return [torch.randn(64, 64) / 8, torch.zeros(64), torch.randn(64, 10) / 8, torch.zeros(10)]


def predict(weights: Weights, images: Tensor) -> Tensor:
    hidden, hidden_bias, output, output_bias = weights
    return torch.tanh(images @ hidden + hidden_bias) @ output + output_bias


def split_digits(shards: int) -> tuple[Digits, list[Digits]]:
    """The digits that are held out, and a shard of the rest for each trainer."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    parts = [(images[p], labels[p]) for p in (order[:360], *order[360:].tensor_split(shards))]
    return parts[0], parts[1:]


def batches(shard: Digits, seed: int) -> Iterator[Digits]:
    images, labels = shard
    generator = torch.Generator().manual_seed(seed)
    while True:
        batch = torch.randint(len(images), (BATCH_SIZE,), generator=generator)
        yield images[batch], labels[batch]


@rpc.script  # Interpreted at first, and fused kernels a moment later.
def adam(
    weights: Weights, gradients: list[Weights], means: Weights, squares: Weights, t: int, lr: float
) -> None:
    """Step number `t`, in place, along the mean of the trainers' gradients."""
    for i in range(len(weights)):
        gradient = torch.stack([each[i] for each in gradients]).mean(0)
        means[i].lerp_(gradient, 0.1)
        squares[i].lerp_(gradient * gradient, 0.001)
        spread = (squares[i] / (1 - 0.999**t)).sqrt() + 1e-8
        weights[i].addcdiv_(means[i], spread, value=-lr / (1 - 0.9**t))


class ParameterServer:
    def __init__(self, trainers: int) -> None:
        self._trainers = trainers
        self._lock = threading.Lock()  # Guards the rest: handlers run on several threads.
        self._received: dict[int, Weights] = {}
        self._stepped: rpc.Future[Weights] = rpc.Future()
        self._steps = 0
        self.weights = initial_weights()
        self._moments = [[torch.zeros_like(each) for each in self.weights] for _ in range(2)]

    def step(self, trainer: int, gradients: Weights) -> rpc.Future[Weights]:
        with self._lock:
            stepped = self._stepped
            self._received[trainer] = gradients
            if len(self._received) < self._trainers:
                return stepped
            self._steps += 1
            in_order = [self._received.pop(index) for index in range(self._trainers)]
            adam(self.weights, in_order, *self._moments, self._steps, LEARNING_RATE)
            self._stepped = rpc.Future()
        stepped.set_result(self.weights)  # They change again only when every trainer has its copy.
        return stepped


server: ParameterServer  # On rank 0 only.


@rpc.functions.async_execution
def step(trainer: int, gradients: Weights) -> rpc.Future[Weights]:
    """The reply is sent when the future completes. No thread waits for the other trainers."""
    return server.step(trainer, gradients)


class Trainer:
    def __init__(self, index: int, weights: Weights, shard: Digits) -> None:
        self._index, self._weights, self._batches = index, weights, batches(shard, seed=index)

    def train(self) -> float:
        """Takes a round of steps, and returns their mean loss."""
        total = 0.0
        for images, labels in islice(self._batches, STEPS_A_ROUND):
            weights = [weight.requires_grad_() for weight in self._weights]
            loss = cross_entropy(predict(weights, images), labels)
            gradients = list(torch.autograd.grad(loss, weights))
            self._weights = rpc.rpc_sync(0, step, args=(self._index, gradients))
            total += loss.item()
        return total / STEPS_A_ROUND


def rounds(workers: int) -> Iterator[tuple[float, float]]:
    """Runs on rank 0. Yields each round's loss, and the accuracy on the held-out digits."""
    global server
    server = ParameterServer(workers)
    (images, labels), shards = split_digits(workers)
    trainers = [rpc.remote(i + 1, Trainer, (i, server.weights, shards[i])) for i in range(workers)]
    while True:
        losses = rpc.wait_all([trainer.rpc_async().train() for trainer in trainers])
        right = predict(server.weights, images).argmax(1) == labels
        yield sum(losses) / workers, right.float().mean().item()


if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rpc.init_rpc(f"trainer{rank}" if rank else "ps")
    if rank == 0:
        for loss, accuracy in islice(rounds(world_size - 1), ROUNDS):
            print(f"loss {loss:.4f}, held-out accuracy {accuracy:.1%}")
    rpc.shutdown()  # The trainers serve here until the server is done.
