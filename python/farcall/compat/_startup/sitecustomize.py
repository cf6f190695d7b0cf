"""Run at the start of every interpreter that descends from a redirected one.

Such a process may have nothing to do with torch, or be of another installation. So nothing of
farcall is imported until torch is, and the `sitecustomize` that this one hides still runs.
"""

import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_HERE = os.path.dirname(__file__)


def _install() -> None:
    try:
        import farcall.compat
    except ImportError as error:
        message = f"{sys.executable} keeps torch's own RPC, since it cannot import farcall: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    else:
        farcall.compat.install()


def _run(spec: ModuleSpec, module: ModuleType) -> None:
    assert spec.loader is not None
    spec.loader.exec_module(module)


def _install_after_torch() -> None:
    spec = PathFinder.find_spec("_import_hooks", [os.path.dirname(_HERE)])
    assert spec is not None
    hooks = importlib.util.module_from_spec(spec)
    _run(spec, hooks)
    hooks.after_import("torch", _install)


def _run_hidden_sitecustomize() -> None:
    if spec := PathFinder.find_spec(__name__):
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        _run(spec, sys.modules[__name__])


sys.path[:] = [path for path in sys.path if path != _HERE]
if "torch" in sys.modules:  # A .pth file has imported it.
    _install()
else:
    _install_after_torch()
_run_hidden_sitecustomize()
