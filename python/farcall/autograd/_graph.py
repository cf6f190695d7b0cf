"""The part of one worker's graph that a backward pass reaches."""

from collections.abc import Iterable
from typing import Any

import torch

from farcall.autograd import _nodes

_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_RECEIVE: Any = _nodes.Receive._backward_cls
_ENGINE: Any = torch.autograd.Variable._execution_engine
_ABOVE_ALL_SENDS = 1 << 40


class Graph:
    def __init__(self) -> None:
        self._roots: list[torch.Tensor] = []
        self._root_gradients: list[torch.Tensor] = []
        self._nodes: set[Any] = {None}  # An input that needs no gradient has no node.
        self._leaves: list[torch.Tensor] = []
        self._ordinary_nodes: list[Any] = []
        self._last_send = 0
        # With find_unused_parameters, DistributedDataParallel also writes the `.grad` of
        # parameters that only other processes have used.
        self._reduced_leaves: list[torch.Tensor] = []

    def add_root(self, root: torch.Tensor) -> list[_nodes.Origin]:
        """Returns where the graph goes on in other workers, as far as that is news."""
        self._roots.append(root)
        self._root_gradients.append(torch.ones_like(root))
        return self._walk([root.grad_fn or torch.autograd.graph.get_gradient_edge(root).node])

    def add_send(self, stand_in: torch.Tensor) -> list[_nodes.Origin]:
        """As add_root(), for the output of a Send."""
        send: Any = stand_in.grad_fn
        self._add_stand_in(stand_in)
        self._last_send = max(self._last_send, send.number)
        return self._walk(node for node, _ in send.next_functions)

    def written_leaves(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(self._leaves + self._reduced_leaves))

    def run(self, retain_graph: bool) -> None:
        """One run of torch's engine, on this thread, so that each node and hook runs once.

        A Send waits for its gradient, so it must come after all that can run without one. Its
        priority is its number, and Accumulate's is lower still.
        """
        for node in self._ordinary_nodes:
            if (priority := node._sequence_nr()) <= self._last_send:  # Each thread counts from 0.
                node._set_sequence_nr(priority + _ABOVE_ALL_SENDS)
        leaves = [leaf for leaf in self._leaves if leaf.requires_grad]
        if leaves:
            self._add_stand_in(_nodes.with_priority(0, _nodes.Accumulate, *leaves))
        with torch.autograd.set_multithreading_enabled(False):
            _ENGINE.run_backward(
                tuple(self._roots),
                tuple(self._root_gradients),
                keep_graph=bool(retain_graph),
                create_graph=False,
                # Naming these makes a reentrant checkpoint refuse, whose leaves no walk can find.
                inputs=(*leaves, _nodes.ANCHOR),
                allow_unreachable=True,
                accumulate_grad=True,
            )

    def _add_stand_in(self, stand_in: torch.Tensor) -> None:
        self._roots.append(stand_in)
        self._root_gradients.append(_nodes.ONE)

    def _walk(self, starts: Iterable[Any]) -> list[_nodes.Origin]:
        origins = []
        unvisited = list(starts)
        while unvisited:
            node = unvisited.pop()
            if node in self._nodes:
                continue
            self._nodes.add(node)
            if type(node) is _ACCUMULATE_GRAD:
                self._leaves.append(node.variable)
                continue
            self._ordinary_nodes.append(node)
            if type(node) is _RECEIVE:
                origins.append(node.origin)
                continue
            if hasattr(node, "ddp_weakref"):
                self._reduced_leaves += node.ddp_weakref().parameters()
            unvisited += [following for following, _ in node.next_functions]
        return origins
