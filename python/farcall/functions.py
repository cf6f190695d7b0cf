"""Decorators for handlers."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from farcall._core import Future

__all__ = ["async_execution"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def async_execution(fn: Callable[_P, Future[_T]]) -> Callable[_P, Future[_T]]:
    """Marks a handler that returns a Future. Its thread is free at once, and the call is answered
    when that future completes."""

    @functools.wraps(fn)
    def handler(*args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future = fn(*args, **kwargs)
        if not isinstance(future, Future):
            raise TypeError(
                f"{fn!r} is marked async_execution, so it must return a farcall.Future, but it "
                f"returned {type(future).__module__}.{type(future).__qualname__}. Return what "
                "rpc_async() or then() gives, or make one with farcall.Future()."
            )
        return future

    return handler
