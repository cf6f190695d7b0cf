"""Groups of real worker processes, for integration tests."""

from farcall.testing._group import Group
from farcall.testing._member import MemberError

__all__ = ["Group", "MemberError"]
