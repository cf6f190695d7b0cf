"""Pickles with their tensors lifted out, so that those travel like any other."""

import copyreg
import io
import pickle
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import cloudpickle

from farcall import _names
from farcall._core import TensorTable, rpc_sync
from farcall._errors import InvalidArgument
from farcall._reduce_exception import reduce_exception

_arriving_tensors: ContextVar[list[Any]] = ContextVar("arriving_tensors")

# The functions of farcall._core have a type of their own, and pickle by name like any other.
copyreg.pickle(type(rpc_sync), lambda function: function.__qualname__)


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
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._table = table

    def reducer_override(self, thing: Any) -> Any:
        if thing is _lifted_tensor:
            return NotImplemented
        if isinstance(thing, (type, FunctionType)):
            # cloudpickle would copy what the main script defines, and its globals with it.
            if thing.__module__ in _names.MAIN_MODULES and (name := _names.importable_name(thing)):
                return _names.resolve, (name,)
            return super().reducer_override(thing)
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
