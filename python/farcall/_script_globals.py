"""What the names in a script's source are bound to, at the time it is defined."""

import ast
import contextlib
import sys
from types import FunctionType, ModuleType
from typing import Any

from farcall._simplify import simplify
from farcall._targets import Operator

_OPERATOR_MODULES = ("torch", "torch.nn.functional", "torch.special", "math", "builtins")
_UNBOUND = object()


def capture_globals(function: FunctionType, text: str) -> dict[str, Any]:
    """Maps each dotted name in `text` to a number, or to the full name of what it stands for."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            scope[name] = cell.cell_contents

    # The `if` lets an indented definition parse as it is.
    tree = ast.parse(f"if True:\n{text}" if text[0].isspace() else text)
    definition = next(
        n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)
    )
    captured = {}
    for node in ast.walk(definition):
        if isinstance(node, ast.expr) and (value := _look_up(node, scope)) is not _UNBOUND:
            captured[ast.unparse(node)] = _describe(value)
    return captured


def _look_up(node: ast.expr, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id, _UNBOUND)
    if isinstance(node, ast.Attribute) and (owner := _look_up(node.value, scope)) is not _UNBOUND:
        with contextlib.suppress(Exception):
            return getattr(owner, node.attr)
    return _UNBOUND


def _describe(value: Any) -> Any:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, Operator):
        return repr(value)
    if callable(value):
        name = getattr(value, "__name__", "").removeprefix("special_")
        for module in _OPERATOR_MODULES:
            if getattr(sys.modules.get(module), name, None) is value:
                return f"{module}.{name}"
    elif value is None or isinstance(number := simplify(value), (int, float)):
        return None if value is None else number
    return "?"  # Listed all the same, since a name such as `abs` or `F` has lost its usual meaning.
