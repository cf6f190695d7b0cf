"""Script functions: Python source that the runtime interprets, and then compiles."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from farcall import _core, _names
from farcall._errors import ScriptError
from farcall._script_globals import capture_globals


class Source(NamedTuple):
    text: str
    file: str
    first_line: int
    globals: dict[str, Any]


class Script(_core.Script):
    """Its `__wrapped__`, the original function, runs in its place where only torch can."""

    def __init__(self, function: FunctionType, source: Source) -> None:
        super().__init__(*source)
        functools.update_wrapper(self, function)
        self._recipe = (function, source)

    # Unlike the methods of a native class, these two can themselves be called remotely.

    def stats(self) -> dict[str, Any]:
        """Counts of variants, calls by stage and compile jobs, in this process."""
        return super().stats()

    def wait_until_compiled(self, timeout: float = 0.0) -> bool:
        """Waits for the kernels of the inputs seen so far. False on a time-out; 0 means none."""
        return super().wait_until_compiled(timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        name = _names.importable_name(self)
        return (_names.resolve, (name,)) if name else (Script, self._recipe)

    def __repr__(self) -> str:
        return f"<script function {self._recipe[0].__qualname__}>"


def script(fn: Callable[..., Any]) -> Script:
    """Makes `fn` a script function, to be called here or on any worker, even one with no Python.

    It answers at once from an interpreter, and from a compiled kernel when that is ready. Raises
    ScriptError, showing the line, for anything outside the script language.
    """
    if not isinstance(fn, FunctionType) or fn.__name__ == "<lambda>":
        raise ScriptError(f"a script must be a function written with `def`, but got {fn!r}")
    try:
        lines, first_line = inspect.getsourcelines(fn.__code__)
    except OSError as error:
        raise ScriptError(
            f"the source of '{fn.__name__}' cannot be read. Define it in a file or a notebook."
        ) from error
    text = "".join(lines)
    return Script(fn, Source(text, fn.__code__.co_filename, first_line, capture_globals(fn, text)))
