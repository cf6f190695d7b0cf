"""Stands in for torch.distributed.nn.api.remote_module."""

from typing import Any

from farcall import RRef, nn
from farcall.compat._future import Future

__all__ = ["RemoteModule"]


class RemoteModule(nn.RemoteModule):
    """farcall's, with futures that behave as torch's."""

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[Any]) -> nn.RemoteModule:
        module = nn.RemoteModule.init_from_module_rref(remote_device, module_rref)
        module.__class__ = RemoteModule
        return module

    def forward_async(self, *args: Any, **kwargs: Any) -> Future[Any]:  # type: ignore[override]
        return Future(super().forward_async(*args, **kwargs))


_RemoteModule = RemoteModule
# What a RemoteModule takes along besides the state of any nn.Module.
_REMOTE_MODULE_PICKLED_ATTRIBUTES = ("on", "device", "module_rref")
