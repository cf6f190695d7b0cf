import functools

from farcall.testing import Group


@functools.cache
def can_make_hosts() -> bool:
    """Says why not, since a trial then leaves out its partitions."""
    try:
        with Group(1, init=False, separate_hosts=True):
            return True
    except OSError as error:
        print(f"  no member will be cut off: {error}")
        return False
