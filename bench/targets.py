"""What a row must reach. Every figure is a cost, so less is better."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Faster:
    times: float

    def is_met(self, ours: float, theirs: float) -> bool:
        return theirs >= ours * self.times

    def __str__(self) -> str:
        return f"{self.times:g}x faster"


@dataclass(frozen=True)
class Within:
    times: float

    def is_met(self, ours: float, theirs: float) -> bool:
        return ours <= theirs * self.times

    def __str__(self) -> str:
        return f"within {self.times:g}x"


@dataclass(frozen=True)
class AddsUnder:
    limit: float

    def is_met(self, ours: float, theirs: float) -> bool:
        return ours - theirs < self.limit

    def __str__(self) -> str:
        return f"adds under {self.limit:g}"


@dataclass(frozen=True)
class Under:
    limit: float

    def is_met(self, ours: float, theirs: float) -> bool:
        return ours < self.limit

    def __str__(self) -> str:
        return f"under {self.limit:g}"


@dataclass(frozen=True)
class AtP99:
    """A target for the 99th percentiles. The others are for the medians."""

    target: Faster | Within | Under

    def is_met(self, ours: float, theirs: float) -> bool:
        return self.target.is_met(ours, theirs)

    def __str__(self) -> str:
        return f"p99 {self.target}"


Target = Faster | Within | AddsUnder | Under | AtP99
