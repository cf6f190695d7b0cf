"""A function that the runtime interprets, and then compiles."""

import functools
from collections.abc import Callable
from typing import Any

from farcall import _core, _names
from farcall._script_source import Source


class Script(_core.Script):
    """Its `_in_torch`, a Python function, runs in its place where only torch can."""

    def __init__(self, source: Source, in_torch: Callable[..., Any] | None = None) -> None:
        super().__init__(source)
        self._source = source
        self._in_torch = in_torch

    # Unlike the methods of a native class, these two can themselves be called remotely.

    def stats(self) -> dict[str, Any]:
        """Counts of variants, calls by stage and compile jobs, in this process."""
        return super().stats()

    def wait_until_compiled(self, timeout: float = 0.0) -> bool:
        """Waits for the kernels of the inputs seen so far. False on a time-out; 0 means none."""
        return super().wait_until_compiled(timeout)

    @functools.cached_property
    def _unnamed(self) -> "Script":
        return _Nested(self._source, self._in_torch)

    def __reduce__(self) -> tuple[Any, ...]:
        if name := _names.importable_name(self):
            return _names.resolve, (name,)
        state = {"_in_torch": self._in_torch}  # Which may lead back here.
        return type(self), (self._source,), state

    def __repr__(self) -> str:
        return f"<script function {getattr(self._in_torch, '__qualname__', '?')}>"


class _Nested(Script):
    """A script as another one's Python function sees it. It is pickled by value, since by name a
    callee would use globals of its own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Its caller runs in torch, which must see all that happens to a tensor."""
        return (self._in_torch or super().__call__)(*args, **kwargs)
