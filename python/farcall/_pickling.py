"""Pickles with their tensors lifted out, so that those travel like any other."""

import io
import pickle
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import cloudpickle

from farcall import _names
from farcall._core import TensorTable, name_of, resolve_name
from farcall._errors import InvalidArgument
from farcall._reduce_exception import reduce_exception

_arriving_tensors: ContextVar[list[Any]] = ContextVar("arriving_tensors")


def dumps(thing: object, table: TensorTable | None) -> bytes:
    """With no table, tensors stay inside the pickle."""
    file = io.BytesIO()
    try:
        _Pickler(file, table).dump(thing)
    except Exception as error:
        raise InvalidArgument(
            f"a value cannot be sent, because it cannot be pickled: {error}. Leave that part out, "
            "or give its class a __reduce__ method."
        ) from error
    return file.getvalue()


def loads(data: bytes, tensors: list[Any]) -> Any:
    token = _arriving_tensors.set(tensors)
    try:
        return pickle.loads(data)
    finally:
        _arriving_tensors.reset(token)


def _lifted_tensor(index: int) -> Any:
    return _arriving_tensors.get()[index]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, table: TensorTable | None) -> None:
        # cloudpickle chains two tables, and a miss in a ChainMap costs more than merging them.
        own, registered = cloudpickle.Pickler.dispatch_table.maps
        self.dispatch_table = registered | own
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._table = table

    def reducer_override(self, thing: Any) -> Any:
        if thing is resolve_name:
            return "resolve_name"
        if isinstance(thing, (type, FunctionType)):
            # Names are cached at both ends, and cloudpickle would copy the main script's objects.
            name = name_of(thing)
            return (resolve_name, (name,)) if name else super().reducer_override(thing)
        if isinstance(thing, BaseException):
            return reduce_exception(thing)
        if self._table is None:
            return NotImplemented
        if (index := self._table.add(thing)) is not None:
            return _lifted_tensor, (index,)
        if _names.is_instance(thing, "torch", "Tensor"):
            from farcall._reduce_torch import reduce_tensor

            return reduce_tensor(thing)
        if _names.is_instance(thing, "numpy", "ndarray"):
            from farcall._reduce_numpy import reduce_array

            return reduce_array(thing)
        return NotImplemented
