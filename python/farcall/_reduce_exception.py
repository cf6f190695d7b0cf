"""Pickles exceptions without calling their constructors.

By default pickle calls the class with `args`, which fails or garbles the message whenever the
constructor takes other arguments than it passes on.
"""

import copyreg
from typing import Any


def reduce_exception(exception: BaseException) -> Any:
    cls = type(exception)
    base = _builtin_base(cls)
    if cls.__reduce__ is not base.__reduce__ or cls.__reduce_ex__ is not base.__reduce_ex__:
        return NotImplemented  # The class has its own way.
    reduced: Any = base.__reduce__(exception)
    attributes = dict(reduced[2] or {}) if len(reduced) > 2 else {}
    for slot in copyreg._slotnames(cls):  # type: ignore[attr-defined]
        if hasattr(exception, slot):
            attributes[slot] = getattr(exception, slot)
    return _rebuild, (cls, reduced[1]), attributes, None, None, _set_attributes


def _builtin_base(cls: Any) -> Any:
    while cls.__module__ != "builtins":
        cls = cls.__base__
    return cls


def _rebuild(cls: type[BaseException], args: tuple[Any, ...]) -> Any:
    base = _builtin_base(cls)
    exception = base.__new__(cls, *args)
    base.__init__(exception, *args)  # Sets fields such as OSError's errno.
    return exception


def _set_attributes(exception: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(exception, name, value)
