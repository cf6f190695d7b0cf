"""What the names in a script's text are bound to, at the time it is defined."""

import ast
import builtins
import contextlib
import copy
import inspect
import sys
from collections.abc import Iterable
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from farcall import _core
from farcall._errors import ScriptError
from farcall._script_text import find_text
from farcall._simplify import simplify
from farcall._targets import Builtin, Operator

# These two are jit::ScriptSource's.
CALLER = "caller:"
_BUILTIN_PREFIX = "builtin:"

_HOMES = ("torch", "torch.nn.functional", "torch.special", "torch.linalg", "math", "builtins")
_LIBRARIES = ("torch", "math", "numpy", "farcall")
_MAX_DEPTH = 32
_MAX_ITEMS = 2_000_000  # As jit::Builder allows.
_NO_CONSTANT = object()

_Members = dict[str, "_Members"]


class Source(NamedTuple):
    """As jit::ScriptSource."""

    text: str
    file: str
    first_line: int
    globals: dict[str, Any]
    names: dict[str, str]
    scripts: dict[str, _core.Script]
    defaults: dict[str, Any]
    dynamic: bool | None


def is_method(function: FunctionType) -> bool:
    code = function.__code__
    return code.co_argcount > 0 and code.co_varnames[0] == "self"


def capture(function: FunctionType, dynamic: bool | None) -> tuple[Source, FunctionType, bool]:
    """Also returns a copy of `function` that sees those same values whatever happens later, and
    whether that needs bind_own_name()."""
    code = function.__code__
    text, definition = find_text(function)
    source = Source(text, code.co_filename, code.co_firstlineno, {}, {}, {}, {}, dynamic)
    members = _members_in(definition.body)

    outer = members.keys() - {*code.co_varnames, *code.co_cellvars}
    scope = {
        n: function.__globals__[n] for n in outer - {*code.co_freevars} if n in function.__globals__
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            scope[name] = cell.cell_contents
    if not is_method(function) and _is_earlier_self(scope.get(code.co_name), function):
        del scope[code.co_name]
    frozen = {n: _capture(source, n, thing, members.get(n, {})) for n, thing in scope.items()}

    cells = tuple(CellType(frozen[n]) if n in frozen else CellType() for n in code.co_freevars)
    scope = {**frozen, "__name__": function.__module__, "__builtins__": vars(builtins)}
    twin = FunctionType(code, scope, closure=cells)
    twin.__qualname__ = function.__qualname__
    twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    for name, parameter in inspect.signature(twin).parameters.items():
        if (default := _Constant(name).of(parameter.default)) is not _NO_CONSTANT:
            source.defaults[name] = default
    return source, twin, code.co_name in outer and code.co_name not in frozen


def bind_own_name(twin: FunctionType, script: object) -> None:
    code = twin.__code__
    if code.co_name in code.co_freevars and twin.__closure__:
        twin.__closure__[code.co_freevars.index(code.co_name)].cell_contents = script
    twin.__globals__[code.co_name] = script


def path_of(node: ast.AST) -> list[str]:
    """["a", "b"] for `a.b`. Empty for anything but a dotted name."""
    if isinstance(node, ast.Attribute):
        owner = path_of(node.value)
        return owner and [*owner, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _is_earlier_self(thing: object, function: FunctionType) -> bool:
    """As when a notebook's cell is run again: the name is about to stand for the new script."""
    return getattr(thing, "__qualname__", None) == function.__qualname__ and (
        getattr(thing, "__module__", None) == function.__module__
    )


def _members_in(statements: Iterable[ast.stmt]) -> _Members:
    """All dotted names, as a tree."""
    root: _Members = {}
    for statement in statements:
        for node in ast.walk(statement):
            members = root
            for name in path_of(node):
                members = members.setdefault(name, {})
    return root


def _capture(source: Source, spelling: str, thing: Any, members: _Members) -> Any:
    """Notes `thing` and those of its members in `source`, and returns a lasting stand-in."""
    if isinstance(thing, _core.Script):
        source.scripts[spelling] = unnamed = thing._unnamed  # type: ignore[attr-defined]
        return unnamed
    constant = _Constant(spelling).of(thing)
    if constant is _NO_CONSTANT:
        source.names[spelling] = _full_name(thing)
    else:
        source.globals[spelling] = constant
    frozen = {}
    for name, inner in members.items():
        try:
            member = getattr(thing, name)
        except Exception:  # The script's own error will say what is missing.
            continue
        frozen[name] = _capture(source, f"{spelling}.{name}", member, inner)
        if source.names.get(f"{spelling}.{name}") == "" and not inner:
            del source.names[f"{spelling}.{name}"]  # Its owner and its name say all there is.
    if constant is not _NO_CONSTANT:
        return copy.deepcopy(thing)
    is_library = isinstance(thing, ModuleType) and thing.__name__.partition(".")[0] in _LIBRARIES
    return thing if is_library or not frozen else SimpleNamespace(**frozen)


class _Constant:
    """Converts one global or default, and counts its items: `t = t, t` doubles those."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling
        self._items = 0
        self._seen: dict[int, tuple[Any, Any, int]] = {}  # A container, its result and its items.

    def of(self, thing: Any, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH or hasattr(type(thing), "__dlpack__"):  # Tensors are arguments.
            return _NO_CONSTANT
        if seen := self._seen.get(id(thing)):
            self._count(seen[2])
            return seen[1]
        plain: Any = thing if type(thing) is bool else simplify(thing)
        if type(plain) is int and not -(2**63) <= plain < 2**63:
            return _NO_CONSTANT
        if plain is None or type(plain) in (bool, int, float, str):
            return plain
        if type(plain) not in (tuple, list, dict):
            return _NO_CONSTANT
        before = self._items
        self._count(len(plain))
        items = []
        for item in plain.items() if type(plain) is dict else plain:
            items.append(self.of(item, depth + 1))
            if items[-1] is _NO_CONSTANT:
                return _NO_CONSTANT
        result = type(plain)(items)
        self._seen[id(thing)] = thing, result, self._items - before
        return result

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > _MAX_ITEMS:
            raise ScriptError(
                f"the constants of a script may hold 2 million items, and '{self._spelling}' has"
                " more. Pass it as an argument."
            )


def _full_name(thing: Any) -> str:
    """Empty for what scripts cannot use, which still hides the usual meaning of `abs` or `F`."""
    if isinstance(thing, ModuleType):
        return "farcall" if thing.__name__ == "farcall.compat._rpc" else thing.__name__
    if isinstance(thing, Operator):
        return repr(thing)
    if isinstance(thing, Builtin):
        return _BUILTIN_PREFIX + thing._name
    if callable(thing):
        name = str(getattr(thing, "__name__", "")).removeprefix("special_").removeprefix("linalg_")
        for home in (*_HOMES, "farcall"):
            if home in sys.modules and vars(sys.modules[home]).get(name) is thing:
                return f"{home}.{name}"
    return ""
