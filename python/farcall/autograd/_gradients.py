"""A context's gradients, and the short spells that they spend in `.grad`.

Accumulation, its hooks, DistributedDataParallel and optimizers all work on `.grad`, of which a leaf
has one. So contexts take turns at it.
"""

import threading
from collections.abc import Iterable, Sequence

import torch

from farcall._core import Future

_lock = threading.Lock()  # Guards _holders, and each Turn's _waiters.
_holders: dict[int, "Turn"] = {}  # By id() of what is held.


class Turn:
    """A `with` block that has `things` to itself. It takes all or none, so none can deadlock."""

    def __init__(self, things: Iterable[object]) -> None:
        self._keys = set(map(id, things))
        self._waiters: list[Future[None]] = []

    def __enter__(self) -> None:
        while True:
            with _lock:
                taken = _holders.keys() & self._keys
                if not taken:
                    _holders.update(dict.fromkeys(self._keys, self))
                    return
                let_go: Future[None] = Future()
                _holders[taken.pop()]._waiters.append(let_go)
            let_go.wait()  # Unlike a wait for a lock, this frees a handler's place in the pool.

    def __exit__(self, *_: object) -> None:
        with _lock:
            for key in self._keys:
                del _holders[key]
        for waiter in self._waiters:
            waiter.set_result(None)


class Gradients:
    """Usable from any thread."""

    def __init__(self) -> None:
        self._by_leaf: dict[torch.Tensor, torch.Tensor] = {}
        self._device_writes: list[Future[object]] = []

    def by_leaf(self) -> dict[torch.Tensor, torch.Tensor]:
        by_leaf = self._by_leaf.copy()
        for written in self._device_writes:
            written.value()  # Makes the current streams wait for those that wrote.
        return by_leaf

    def collect(self, leaves: Sequence[torch.Tensor]) -> None:
        """Takes their `.grad`, during an InGrad."""
        found = {leaf: gradient for leaf in leaves if (gradient := leaf.grad) is not None}
        # One tensor for each device will do, and keeps no more alive than that.
        if on_devices := {each.device: each for each in found.values() if not each.is_cpu}:
            written: Future[object] = Future()
            written.set_result(list(on_devices.values()))
            self._device_writes.append(written)
        self._by_leaf.update(found)


class InGrad(Turn):
    """A turn during which each leaf's `.grad` is its gradient in `gradients`, or None."""

    def __init__(self, gradients: Gradients, leaves: Sequence[torch.Tensor], *also: object) -> None:
        super().__init__([*leaves, *also])
        self._gradients, self._leaves = gradients, leaves

    def __enter__(self) -> None:
        super().__enter__()
        self._displaced = [leaf.grad for leaf in self._leaves]
        try:
            self._assign(map(self._gradients.by_leaf().get, self._leaves))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._assign(self._displaced)
        finally:
            super().__exit__()

    def _assign(self, gradients: Iterable[torch.Tensor | None]) -> None:
        for leaf, gradient in zip(self._leaves, gradients, strict=True):
            leaf.grad = gradient
