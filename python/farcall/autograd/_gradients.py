"""A context's gradients, and the short spells that they spend in `.grad`.

Accumulation, its hooks, DistributedDataParallel and optimizers all work on `.grad`, of which a leaf
has one. So contexts take turns at it.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

import torch

from farcall._core import Future

_lock = threading.Lock()  # Guards _holders.
_holders: dict[int, Future[None]] = {}  # By id() of what is held: completes when it is let go.


@contextlib.contextmanager
def holding(things: Iterable[object]) -> Iterator[None]:
    """Keeps other holders from `things`. It takes all or none, so holders cannot deadlock."""
    keys = set(map(id, things))
    turn: Future[None] = Future()
    while True:
        with _lock:
            taken = _holders.keys() & keys
            if not taken:
                _holders.update(dict.fromkeys(keys, turn))
                break
            other_turn = _holders[taken.pop()]
        other_turn.wait()  # Unlike a wait for a lock, this frees a handler's place in the pool.
    try:
        yield
    finally:
        with _lock:
            for key in keys:
                del _holders[key]
        turn.set_result(None)


class Gradients:
    """Usable from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards replacing _by_leaf.
        # A future, so that a reader's streams wait for those that wrote the gradients.
        self._by_leaf: Future[dict[torch.Tensor, torch.Tensor]] | None = None

    def by_leaf(self) -> dict[torch.Tensor, torch.Tensor]:
        return {} if self._by_leaf is None else dict(self._by_leaf.value())

    @contextlib.contextmanager
    def in_grad(self, leaves: Sequence[torch.Tensor]) -> Iterator[None]:
        """Puts each leaf's gradient, or None, in its `.grad`, and then takes what is there."""
        with holding(leaves):
            displaced = [leaf.grad for leaf in leaves]
            try:
                known = self.by_leaf()
                for leaf in leaves:
                    leaf.grad = known.get(leaf)
                yield
                self._update({leaf: grad for leaf in leaves if (grad := leaf.grad) is not None})
            finally:
                for leaf, gradient in zip(leaves, displaced, strict=True):
                    leaf.grad = gradient

    def _update(self, gradients: dict[torch.Tensor, torch.Tensor]) -> None:
        updated: Future[dict[torch.Tensor, torch.Tensor]] = Future()
        with self._lock:
            updated.set_result(self.by_leaf() | gradients)
            self._by_leaf = updated
