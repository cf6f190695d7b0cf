"""Exceptions as the runtime holds them: a kind, a text and, if possible, a pickle."""

import contextlib
import traceback
from collections.abc import Callable

from farcall import _pickling
from farcall._errors import BY_KIND, RemoteTraceback

# farcall.compat replaces these. The first sees what a handler raises, and the second what arrives.
on_handler_error: Callable[[BaseException], None] = lambda exception: None  # noqa: E731
adapt_remote: Callable[[Exception], Exception] = lambda exception: exception  # noqa: E731


def encode(exception: BaseException) -> tuple[int, str, bytes | None]:
    on_handler_error(exception)
    kind, summary, _ = encode_briefly(exception)
    text = f"{summary}\n\n{_valid_utf8(''.join(traceback.format_exception(exception)))}"
    # A handler's SystemExit or KeyboardInterrupt is not meant for its caller's process.
    if isinstance(exception, Exception):
        with contextlib.suppress(Exception):
            return kind, text, _pickling.dumps(exception, None)
    return kind, text, None


def encode_briefly(exception: BaseException) -> tuple[int, str, None]:
    kind = next((BY_KIND.index(cls) for cls in type(exception).__mro__ if cls in BY_KIND), 0)
    summary = type(exception).__qualname__
    with contextlib.suppress(Exception):
        summary += f": {exception}"
    return kind, _valid_utf8(summary), None


def decode(kind: int, text: str, pickled: bytes | None) -> BaseException:
    if pickled is not None:
        with contextlib.suppress(Exception):  # Its class may not exist here.
            exception = _pickling.loads(pickled, [])
            if isinstance(exception, Exception):
                exception = adapt_remote(exception)
                exception.__cause__ = RemoteTraceback(text)
                return exception
    return BY_KIND[kind](text)


def _valid_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
