"""The modes that torch keeps for each thread, and that a handler may have left changed."""

import sys
from typing import NamedTuple

from farcall._core import torch_is_imported

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    gradients: bool = True
    autocast: tuple[bool, ...] = (False,) * len(_AUTOCAST_DEVICES)


def swap(modes: Modes) -> Modes:
    """Sets this thread's modes, and returns those that it had."""
    if not torch_is_imported():
        return modes
    torch = sys.modules["torch"]
    before = Modes(
        torch.is_grad_enabled(), tuple(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))
    )
    if before != modes:
        torch.set_grad_enabled(modes.gradients)
        for device, enabled in zip(_AUTOCAST_DEVICES, modes.autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)
    return before


def reset() -> None:
    swap(Modes())
