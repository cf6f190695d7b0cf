"""Runs programs that were written for torch.distributed.rpc on farcall, unchanged."""

import functools
import sys

from farcall.compat import _children, _import_hooks

__all__ = ["install"]


@functools.cache
def install() -> None:
    """Redirects torch's RPC, distributed autograd, DistributedOptimizer and RemoteModule to
    farcall, for good, in this process and in the Python processes that it goes on to start.

    It does not import torch, and may come before or after that.
    """
    _children.pass_on()
    if "torch" in sys.modules:
        _redirect_torch()
    else:
        _import_hooks.after_import("torch", _redirect_torch)


def _redirect_torch() -> None:
    from farcall.compat._redirect import redirect

    redirect()
