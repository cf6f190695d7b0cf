"""Groups whose members are on hosts of their own."""

import contextlib
import os

import pytest

from farcall.testing import Group


@contextlib.contextmanager
def on_hosts(*args, **kwargs):
    """Skips the test where the system allows no namespaces, except in CI."""
    with contextlib.ExitStack() as stack:
        try:
            group = stack.enter_context(Group(*args, separate_hosts=True, **kwargs))
        except OSError as error:
            if os.environ.get("CI") or "hosts of their own" not in str(error):
                raise
            pytest.skip(str(error))
        yield group
