"""Pickles unusual NumPy arrays in terms of plain ones, which are then lifted out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def reduce_array(array: NDArray[Any]) -> Any:
    cls = type(array)
    if (
        cls.__reduce__ is not np.ndarray.__reduce__
        or cls.__reduce_ex__ is not np.ndarray.__reduce_ex__
    ):
        return NotImplemented  # The class has its own way.
    if cls is not np.ndarray:
        return _with_class, (np.asarray(array), cls, getattr(array, "__dict__", {}))
    if array.dtype.hasobject or array.nbytes == 0:
        return NotImplemented
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    packed = np.asarray(array.transpose(axes), order="C")
    return _from_bytes, (packed.reshape(-1).view(np.uint8), array.dtype, packed.shape, axes)


def _with_class(array: NDArray[Any], cls: Any, attributes: dict[str, Any]) -> Any:
    array = array.view(cls)
    for name, value in attributes.items():
        setattr(array, name, value)
    return array


def _from_bytes(
    data: NDArray[np.uint8], dtype: np.dtype[Any], shape: tuple[int, ...], axes: list[int]
) -> NDArray[Any]:
    return data.view(dtype).reshape(shape).transpose(np.argsort(axes))
