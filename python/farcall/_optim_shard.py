"""The part of a DistributedOptimizer that lives with one worker's parameters."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from farcall._core import RRef
from farcall._errors import InvalidArgument
from farcall.autograd import _contexts
from farcall.autograd._gradients import InGrad, Turn

Group = dict[str, Any]

_THE_WORKER = object()  # Held for each step.


def settings_of(group: Group) -> Group:
    return {name: value for name, value in group.items() if name != "params"}


class Shard:
    def __init__(self, optimizer: Any, parameters: list[torch.Tensor]) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._accelerators = {each.device for each in parameters if not each.is_cpu}

    @staticmethod
    def create(
        siblings: list[RRef["Shard"]],
        groups: list[Group],
        optimizer_class: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[RRef["Shard"], Group, list[Group]]:
        """Also returns the optimizer's defaults, and each group's settings with those filled in."""
        for group in groups:
            group["params"] = [rref.local_value() for rref in group["params"]]
        parameters = [parameter for group in groups for parameter in group["params"]]
        taken = {id(each) for sibling in siblings for each in sibling.local_value()._parameters}
        if not taken.isdisjoint(map(id, parameters)):
            raise InvalidArgument("a parameter of the new group is in this optimizer already")
        is_plain = len(groups) == 1 and not settings_of(groups[0])
        optimizer = optimizer_class(parameters if is_plain else groups, *args, **kwargs)
        # A class with only a constructor and step() will do.
        settings = [settings_of(group) for group in getattr(optimizer, "param_groups", groups)]
        return RRef(Shard(optimizer, parameters)), getattr(optimizer, "defaults", {}), settings

    def step(self, context_id: int, changes: list[Group]) -> None:
        gradients = _contexts.gradients_of(context_id)
        with InGrad(gradients, self._parameters, _THE_WORKER):
            for index, changed in enumerate(changes):
                if changed:
                    self._optimizer.param_groups[index].update(changed)
            self._optimizer.step()
            self._synchronise()

    def state_dict(self) -> Any:
        with Turn([_THE_WORKER]):
            return copy_to_cpu(self._optimizer.state_dict())

    def load(self, states: list[Any], settings: list[Group]) -> None:
        """Takes each parameter's state or None, and each group's settings."""
        indices = itertools.count()
        groups = [
            loaded | {"params": [next(indices) for _ in group["params"]]}
            for group, loaded in zip(self._optimizer.param_groups, settings, strict=True)
        ]
        state = {index: each for index, each in enumerate(states) if each is not None}
        with Turn([_THE_WORKER]):
            self._optimizer.load_state_dict({"state": state, "param_groups": groups})
            self._synchronise()

    def _synchronise(self) -> None:
        """The next handler to use the parameters runs on other streams than this one."""
        for device in self._accelerators:
            torch.accelerator.current_stream(device).synchronize()


def copy_to_cpu(state: Any) -> Any:
    """A reply is read after its handler has returned, when a step may be changing the originals."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)
