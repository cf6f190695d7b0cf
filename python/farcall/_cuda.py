"""torch's side of the bridge between its CUDA streams and the runtime's.

This is imported only once CUDA is in use. A handle is a cudaStream_t as a number.
"""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch


def current_handles() -> list[int]:
    """By device index."""
    return [torch._C._cuda_getCurrentRawStream(i) for i in range(torch.cuda.device_count())]


def current_streams() -> list[Any]:
    return [torch.cuda.current_stream(index) for index in range(torch.cuda.device_count())]


def adopt_handles(handles: dict[int, int]) -> list[Any]:
    """As swap_streams(), for the runtime's streams, by device index."""
    return swap_streams([_stream_of(handle, index) for index, handle in handles.items()])


def swap_streams(streams: list[Any]) -> list[Any]:
    """Makes each stream current on its device, and returns those that were."""
    before = [torch.cuda.current_stream(stream.device) for stream in streams]
    for stream, current in zip(streams, before, strict=True):
        if stream != current:  # Which also keeps a context from being made on an unused device.
            with torch.cuda.device(stream.device):
                torch.cuda.set_stream(stream)
    return before


def dense_stand_ins(thing: object) -> list[torch.Tensor]:
    """Flat tensors on the devices of those in `thing`, which keep the same memory alive."""
    return [
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        if _has_own_memory(tensor)
        else torch.empty(0, device=tensor.device)
        for tensor in _cuda_tensors(thing)
    ]


def record_streams(thing: object) -> None:
    for tensor in _cuda_tensors(thing):
        if _has_own_memory(tensor):
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def _has_own_memory(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (
        is_wrapper or tensor.is_quantized or tensor.is_nested
    )


def _stream_of(handle: int, index: int) -> Any:
    if handle == 0:
        return torch.cuda.default_stream(index)
    return torch.cuda.ExternalStream(handle, index)  # type: ignore[no-untyped-call]


def _cuda_tensors(root: object) -> Iterator[torch.Tensor]:
    seen = {id(root)}
    stack = [root]
    while stack:
        thing = stack.pop()
        if isinstance(thing, torch.Tensor):
            if thing.is_cuda:
                yield thing
        elif not isinstance(thing, (type, ModuleType, FunctionType)):  # These lead everywhere.
            for part in gc.get_referents(thing):
                if id(part) not in seen:
                    seen.add(id(part))
                    stack.append(part)
