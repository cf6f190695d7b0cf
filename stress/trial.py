"""What every trial is given, and what it hands back.

A trial is a module with `def run(settings: Settings) -> Iterator[Figure]`. It raises if a promise
is broken. A timing never raises, since it depends on the machine: it is a figure with a target.
"""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    short: bool  # The form that CI runs: the same checks, in seconds.
    seed: int


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    def misses_target(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)

    def __str__(self) -> str:
        number = f"{self.value:,.0f}" if abs(self.value) >= 100 else f"{self.value:.3g}"
        bounds = {"at most": self.at_most, "at least": self.at_least}
        target = ", ".join(
            f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None
        )
        verdict = f"{'MISSES' if self.misses_target() else 'meets'} {target}" if target else ""
        return f"{self.name:<64} {number:>11} {self.unit:<6} {verdict}".rstrip()


class BrokenPromise(AssertionError):
    pass


def require(kept: object, otherwise: str) -> None:
    """As `assert`, which `python -O` would drop."""
    if not kept:
        raise BrokenPromise(otherwise)


def program(name: str) -> Path:
    """A program that `./dev` has built."""
    return Path(os.environ["FARCALL_BUILD_DIR"], "bin", name)
