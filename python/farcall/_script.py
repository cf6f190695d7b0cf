"""The decorator that makes script functions and methods."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, overload

from farcall._errors import ScriptError
from farcall._script_function import Script
from farcall._script_method import ScriptMethod
from farcall._script_source import bind_own_name, capture, is_method


@overload
def script(fn: Callable[..., Any], *, dynamic: bool | None = None) -> Script | ScriptMethod: ...
@overload
def script(
    *, dynamic: bool | None = None
) -> Callable[[Callable[..., Any]], Script | ScriptMethod]: ...
def script(fn: Callable[..., Any] | None = None, *, dynamic: bool | None = None) -> Any:
    """Makes `fn` a script function, to be called here or on any worker, even one with no Python.

    It answers at once from an interpreter, and from compiled kernels when those are ready. If its
    first parameter is `self`, it is a method. Raises ScriptError, showing the line, for anything
    outside the script language.

    With `dynamic=True` a kernel serves any sizes, and with False only one set of them. None learns
    from the calls which sizes change.
    """
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be True, False or None, but got {dynamic!r}")
    if fn is None:
        return functools.partial(script, dynamic=dynamic)
    if not isinstance(fn, FunctionType) or fn.__name__ == "<lambda>":
        raise ScriptError(f"a script must be a function written with `def`, but got {fn!r}")
    try:
        source, twin, names_itself = capture(fn, dynamic)
    except RecursionError:
        raise ScriptError(
            f"an expression in '{fn.__name__}' is too deep. Assign parts of it to names."
        ) from None
    made = ScriptMethod(source, twin) if is_method(fn) else Script(source, twin)
    if isinstance(made, Script) and names_itself:
        bind_own_name(twin, made._unnamed)
    functools.update_wrapper(made, fn)
    return made
