"""Prints how the installed stub differs from the module. mypy's stubtest cannot read nanobind's."""

import ast
import re
from pathlib import Path

from farcall import _core


def keywords(function):
    """The parameters that can be named, and how many have defaults."""
    given = function.args
    named = [
        [each.arg for each in kind if each.arg != "self"] for kind in (given.args, given.kwonlyargs)
    ]
    return named, len(given.defaults) + sum(each is not None for each in given.kw_defaults)


def bound_signatures(thing):
    for text, *_ in getattr(thing, "__nb_signature__", ()):
        yield ast.parse(re.sub(r"\\\d+", "...", text) + ": ...").body[0]


def differences(stub, scope):
    declared = [each for each in stub.body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    for name, thing in vars(scope).items():
        is_public = not name.startswith("_") and hasattr(thing, "__nb_signature__")
        if is_public and name not in (each.name for each in declared):
            yield f"{name} is not in the stub"
    for each in declared:
        thing = getattr(scope, each.name, None)
        if thing is None:
            yield f"{each.name} is only in the stub"
        elif isinstance(each, ast.ClassDef):
            yield from differences(each, thing)
        elif (bound := list(map(keywords, bound_signatures(thing)))) and keywords(
            each
        ) not in bound:
            yield f"{each.name} takes {bound}, but its stub {keywords(each)}"


stub = ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text())
print(*differences(stub, _core), sep="\n", end="")
