"""From samples to figures, and from figures to a table."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from bench.rows import Metric, Row
from bench.sampling import Samples
from bench.targets import AtP99, Target


@dataclass(frozen=True)
class Figures:
    """Medians over the rounds, so that one disturbed round moves nothing."""

    label: str
    p50: float
    p99: float | None  # None where a round has one sample. Below 100 samples, it is their maximum.
    p50_by_round: list[float]
    samples: int


@dataclass(frozen=True)
class Result:
    name: str
    unit: str
    ours: Figures
    rival: Figures | None
    target: str | None
    met: bool | None


def summarise(label: str, rounds: list[Samples]) -> Figures:
    p50s = [statistics.median(samples) for samples in rounds]
    p99s = [sorted(samples)[math.ceil(0.99 * len(samples)) - 1] for samples in rounds]
    count = sum(map(len, rounds))
    p99 = statistics.median(p99s) if count > len(rounds) else None
    return Figures(label, statistics.median(p50s), p99, p50s, count)


def judge(row: Row, rounds: Mapping[Metric, list[Samples]]) -> Result:
    ours = summarise(row.ours.label, rounds[row.ours])
    rivals = [summarise(metric.label, rounds[metric]) for metric in row.rivals]
    rival = min(rivals, key=lambda figures: figures.p50, default=None)
    return verdict(row.name, row.unit, ours, rival, row.target)


def verdict(
    name: str, unit: str, ours: Figures, rival: Figures | None, target: Target | None
) -> Result:
    if target is None:
        return Result(name, unit, ours, rival, None, None)

    def judged(figures: Figures) -> float:
        # Without a p99, each round's one sample is its slowest too.
        return (figures.p99 or figures.p50) if isinstance(target, AtP99) else figures.p50

    met = target.is_met(judged(ours), judged(rival) if rival else math.nan)
    return Result(name, unit, ours, rival, str(target), met)


def table(results: list[Result]) -> str:
    """In Markdown, aligned so that it also reads well in a terminal."""
    header = ["row", "unit", "p50", "p99", "beside", "p50", "p99", "farcall is", "target", "met"]
    lines = [header, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    aligns = "<<>><>>><<"
    columns = list(zip(aligns, widths, strict=True))
    template = "| " + " | ".join(f"{{:{align}{width}}}" for align, width in columns) + " |"
    return "\n".join(template.format(*line) for line in lines)


def _cells(result: Result) -> list[str]:
    ours, rival = result.ours, result.rival
    beside = ["", "", "", ""]
    if rival is not None:
        ratio = "" if result.unit == "% core" else _ratio(ours.p50, rival.p50)
        beside = [rival.label, _number(rival.p50), _number(rival.p99), ratio]
    own = [result.name, result.unit, _number(ours.p50), _number(ours.p99)]
    return [*own, *beside, result.target or "", {True: "yes", False: "NO", None: ""}[result.met]]


def _ratio(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.2f}x faster" if ours <= theirs else f"{ours / theirs:.2f}x slower"


def _number(value: float | None) -> str:
    if value is None:
        return ""
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 4
    return f"{value:,.{decimals}f}"
