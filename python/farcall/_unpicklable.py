"""Says why a value could not be pickled, and where in it the trouble lies."""

from collections import deque
from types import MethodType, ModuleType

from farcall._core import Future, RRef


def explain(root: object, culprit: object, error: Exception) -> str:
    """`culprit` is the part of `root` at which the pickler stopped."""
    if isinstance(culprit, (Future, RRef)):
        return str(error)
    for suspect in (root, culprit):
        if hasattr(cls := type(suspect), "add_done_callback"):
            return (
                f"a {cls.__module__}.{cls.__qualname__} cannot be sent. Send its result, or, to "
                "answer a call later, return a farcall.Future()."
            )
    cause = f"a value cannot be sent, because it cannot be pickled: {str(error).rstrip('.')}."
    if isinstance(error.__cause__, RecursionError):
        return f"{cause} Flatten it, or raise sys.setrecursionlimit()."
    place = f" It is in {holder}." if (holder := _holder(root, culprit)) else ""
    return f"{cause}{place} Leave that part out, or give its class a __reduce__ method."


def _holder(root: object, culprit: object) -> str | None:
    """The innermost attribute on the way from `root` to `culprit`."""
    seen = {}  # It holds the objects, so that no other takes the id of one.
    queue: deque[tuple[object, str | None]] = deque([(root, None)])
    while queue:
        thing, holder = queue.popleft()
        if thing is culprit:
            return holder
        if id(thing) in seen or isinstance(thing, (type, ModuleType)):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, (dict, list, tuple)):
            items = thing.values() if isinstance(thing, dict) else thing
            queue.extend([(item, holder) for item in list(items)])
        elif isinstance(thing, MethodType):
            queue.append((thing.__self__, holder))
        elif type(thing).__dictoffset__:
            owner = type(thing).__qualname__
            queue.extend([(item, f"{owner}.{name}") for name, item in list(vars(thing).items())])
    return None
