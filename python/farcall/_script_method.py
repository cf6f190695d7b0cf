"""A script whose first parameter is `self`."""

import ast
import operator
import time
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from farcall import _core, _names
from farcall._script_function import Script
from farcall._script_source import CALLER, Source, path_of
from farcall._script_text import parse_definition

_Path = tuple[str, ...]  # From `self`.


class ScriptMethod:
    """What it reads of `self` is passed to its script on every call. Which scripted methods it
    calls depends on the object, so it has a script for each answer to that."""

    def __init__(self, source: Source, in_torch: FunctionType) -> None:
        self._source = source
        self._in_torch = in_torch
        nodes = ast.walk(parse_definition(source.text))
        paths = [path_of(node.func) for node in nodes if isinstance(node, ast.Call)]
        self._called = sorted({tuple(p[1:]) for p in paths if len(p) > 1 and p[0] == "self"})
        self._forms: list[_Form] = []
        self._latest: _Form | None = None
        if self._called:
            _core.check_script_syntax(source)
        else:
            self._form_for(None)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        form = self._latest
        if form is None or (form.callees and not form.fits(instance)):
            form = self._latest = self._form_for(instance)
        try:
            attributes = form.read(instance)
        except AttributeError:
            attributes = tuple(_follow(instance, path, NotImplemented) for path in form.paths)
        result = form.script(*attributes, *args, **kwargs)
        return self._in_torch(instance, *args, **kwargs) if result is NotImplemented else result

    def stats(self) -> dict[str, Any]:
        """Counts of variants, calls by stage and compile jobs, for all objects in this process."""
        counts = ("variants", "compile_jobs", "cache_hits", "failed_jobs")
        each = [form.script.stats() for form in self._forms]
        return {
            "stage": self._latest.script.stats()["stage"] if self._latest else 0,
            "calls_by_stage": [sum(s["calls_by_stage"][i] for s in each) for i in range(3)],
            **{count: sum(s[count] for s in each) for count in counts},
        }

    def wait_until_compiled(self, timeout: float = 0.0) -> bool:
        """Waits for the kernels of the inputs seen so far. False on a time-out; 0 means none."""
        deadline = time.monotonic() + timeout

        def time_left() -> float:
            return max(deadline - time.monotonic(), 1e-6) if timeout > 0 else timeout

        return all(form.script.wait_until_compiled(time_left()) for form in self._forms)

    def _form_for(self, instance: object, callers: tuple[tuple[Any, int], ...] = ()) -> "_Form":
        for form in self._forms:
            if form.fits(instance):
                return form
        callers = (*callers, (self, id(instance)))
        source = self._source._replace(
            names={**self._source.names}, scripts={**self._source.scripts}
        )
        callees: dict[_Path, ScriptMethod | None] = {}
        for path in self._called:
            spelling, owner = ".".join(("self", *path)), _follow(instance, path[:-1])
            method = callees[path] = _method_of(owner, path[-1])
            if (method, id(owner)) in callers:
                source.names[spelling] = CALLER
            elif method is not None:
                inner = method._form_for(owner, callers)
                source.scripts[spelling] = inner.script
                callees.update({path[:-1] + rest: m for rest, m in inner.callees.items()})
        form = _Form(Script(source, _decline), callees)
        self._forms.append(form)
        return form

    def __reduce__(self) -> tuple[Any, ...]:
        if name := _names.importable_name(self):
            return _names.resolve, (name,)
        return ScriptMethod, (self._source, self._in_torch)

    def __repr__(self) -> str:
        return f"<script method {self._in_torch.__qualname__}>"


class _Form:
    """A method's script, for the objects that have these scripted methods at these paths."""

    def __init__(self, script: Script, callees: dict[_Path, ScriptMethod | None]) -> None:
        self.script = script
        self.callees = callees
        self.paths = [tuple(name.split(".")[1:]) for name in script._attributes()]
        self.read = _reader([".".join(path) for path in self.paths])

    def fits(self, instance: object) -> bool:
        for path, method in self.callees.items():
            if _method_of(_follow(instance, path[:-1]), path[-1]) is not method:
                return False
        return True


def _reader(names: list[str]) -> Callable[[object], tuple[Any, ...]]:
    if not names:
        return lambda instance: ()
    read = operator.attrgetter(*names)
    return read if len(names) > 1 else lambda instance: (read(instance),)


def _follow(thing: object, path: _Path, missing: object = None) -> Any:
    try:
        for name in path:
            thing = getattr(thing, name)
    except AttributeError:
        return missing
    return thing


def _method_of(owner: object, name: str) -> ScriptMethod | None:
    found = getattr(type(owner), name, None)
    is_overridden = name in getattr(owner, "__dict__", ())
    return found if isinstance(found, ScriptMethod) and not is_overridden else None


def _decline(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented
