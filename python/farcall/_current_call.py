"""The call that a handler is serving."""

from contextvars import ContextVar

from farcall import _core

# The runtime knows the call by its thread, but `async def` handlers share one.
coroutine_call: ContextVar[_core.Call | None] = ContextVar("coroutine_call", default=None)


def current_call() -> _core.Call:
    """The call being served: its `caller`, and whether it has been `cancelled()`.

    Raises outside a handler.
    """
    return coroutine_call.get() or _core.current_call()
