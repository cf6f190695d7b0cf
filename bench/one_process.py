"""What two of the examples must yield, computed without a call. Tests compare with it too."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch.nn.functional import cross_entropy

from examples import actors, parameter_server


def parameter_server_losses(workers: int) -> Iterator[float]:
    """With torch's own Adam, on the trainers' batches laid end to end."""
    example = parameter_server
    weights = [weight.requires_grad_() for weight in example.initial_weights()]
    optimizer = torch.optim.Adam(weights, lr=example.LEARNING_RATE)
    _, shards = example.split_digits(workers)
    steps = zip(*(example.batches(shard, seed) for seed, shard in enumerate(shards)), strict=True)
    while True:
        total = 0.0
        for batches in islice(steps, example.STEPS_A_ROUND):
            images, labels = map(torch.cat, zip(*batches, strict=True))
            loss = cross_entropy(example.predict(weights, images), labels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item()
        yield total / example.STEPS_A_ROUND


def actors_falls(workers: int) -> Iterator[int]:
    """One action that reached the wrong cart would change all that follows."""
    policy, carts = actors.Policy(), [actors.CartPole(seed) for seed in range(workers)]
    while True:
        falls = []
        for _ in range(actors.STEPS_A_ROUND):
            actions = policy.choose(torch.stack([cart.observe() for cart in carts]))
            falls.append([cart.push(action) for cart, action in zip(carts, actions, strict=True)])
        policy.learn(torch.tensor(falls))
        yield sum(map(sum, falls))
