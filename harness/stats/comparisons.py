"""Compute intervals and comparisons on the logs of trials' figures. See docs/verdicts.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.datamodel import Interval

ALPHA = 0.05
MARGIN = 1.03  # a smaller ratio is not worth a verdict
OBVIOUS = 1.6  # such a gap hardly arises by chance, however many pairs and tests there are
_BEYOND_DRIFT = 3  # and no machine drifts so far between the trials of one column
# A pair's error borrows this many degrees of freedom from the rest of its column. With more,
# quiet cells lend their certainty to noisy ones, which then win by chance.
_BORROWED = 2

Verdict = Literal["different", "tied", "undecided"]
_RANGES = np.linspace(0, 12, 1201)


@dataclass(frozen=True, eq=False)
class Series:
    """Holds one cell's cost, trial by trial. Lower is better."""

    shown: float  # the cell's figure as displayed
    logs: list[float]
    by_block: dict[str, float]  # the logs of the trials that were interleaved
    ignored: dict[str, float] = field(default_factory=dict)  # by block: the stalls not in its log

    @classmethod
    def of(
        cls, costs: Sequence[float], blocks: Sequence[str | None] = (), shown: float | None = None
    ) -> "Series":
        logs = [math.log(cost) for cost in costs]
        by_block = {block: log for block, log in zip(blocks, logs, strict=False) if block}
        return cls(shown or fmean(costs), logs, by_block)


@dataclass(frozen=True)
class Comparison:
    ratio: float
    interval: Interval | None  # None from a single trial
    obvious: bool = False  # a gap that needs no statistics

    @property
    def verdict(self) -> Verdict:
        if self.obvious:
            return "different"
        if self.interval is None:
            return "undecided"
        low, high = self.interval
        if (low > 1 and self.ratio > MARGIN) or (high < 1 and self.ratio < 1 / MARGIN):
            return "different"
        return "tied" if low >= 1 / MARGIN and high <= MARGIN else "undecided"


class Gap(NamedTuple):
    """Holds an estimate of the logarithm of a ratio."""

    mean: float
    variance: float
    df: float

    def half_width(self, one_sided_alpha: float) -> float:
        return student(2 * one_sided_alpha, self.df) * math.sqrt(self.variance)


def cheapest(cells: Sequence[Series]) -> Series:
    return min(cells, key=lambda cell: cell.shown)


def obviously_slower(a: Series, b: Series) -> bool:
    gaps = [log - other for log, other in _shared(a, b)]
    in_every_round = bool(gaps) and min(gaps) >= math.log(OBVIOUS)
    return in_every_round or min(a.logs) - max(b.logs) >= math.log(_BEYOND_DRIFT)


def interval(figures: Sequence[float]) -> Interval | None:
    """Return the 95% interval of the mean of some trials' figures."""
    if len(figures) < 2 or min(figures) <= 0:
        return None
    logs = [math.log(figure) for figure in figures]
    half_width = student(ALPHA, len(logs) - 1) * math.sqrt(variance(logs) / len(logs))
    return around(fmean(figures), half_width)


def around(centre: float, half_width: float) -> Interval:
    factor = math.exp(min(half_width, 50))
    return centre / factor, centre * factor


def variance(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)


def welch(a: Sequence[float], b: Sequence[float]) -> tuple[float, float]:
    """Return the variance of a difference of two independent means, and its degrees of freedom."""
    of_a, of_b = variance(a) / len(a), variance(b) / len(b)
    spread = of_a**2 / (len(a) - 1) + of_b**2 / (len(b) - 1)
    df = (of_a + of_b) ** 2 / spread if spread else len(a) + len(b) - 2
    return of_a + of_b, math.floor(df * 8 + 1e-6) / 8  # few distinct values, few quantiles


class Comparisons:
    """Compares every pair of a column's cells, with intervals that hold for all pairs at once."""

    def __init__(self, cells: Sequence[Series], alpha: float = ALPHA) -> None:
        self._cells = cells
        self._alpha = alpha
        pairs = [gaps for a, b in combinations(cells, 2) if (gaps := _paired_gaps(a, b))]
        # For complete blocks this is twice the residual variance of the two-way layout.
        weights = sum(len(gaps) - 1 for gaps in pairs)
        self._pooled = sum(variance(gaps) * (len(gaps) - 1) for gaps in pairs) / (weights or 1)
        self._pooled_df = _residual_df(cells)
        # A far slower cell is no rival, and its noise says nothing about that of the close ones.
        classes = _classes(cells)
        close = [members for members in classes if len(members) > 1] if len(classes) > 1 else []
        self._classes = [Comparisons(members, alpha / len(close)) for members in close]

    def between(self, a: Series, b: Series) -> Comparison:
        """Estimate the ratio of the cost of `a` to that of `b`."""
        ratio, obvious = a.shown / b.shown, obviously_slower(a, b) or obviously_slower(b, a)
        if len(a.logs) == len(b.logs) == 1:  # nothing shows how much either varies
            obvious = abs(math.log(ratio)) >= math.log(_BEYOND_DRIFT)
        if (gap := self.gap(a, b)) is None:
            return Comparison(ratio, None, obvious)
        family = self._family(a, b)
        alpha, count = family._alpha, len(family._cells)
        if abs(gap.mean) >= math.log(OBVIOUS):
            critical = student(ALPHA, gap.df)
        elif _paired_gaps(a, b):
            critical = tukey(alpha, count, gap.df)
        else:  # Bonferroni, since Tukey's value is too small for Welch's error from few trials
            critical = student(alpha / math.comb(count, 2), gap.df)
        low, high = around(math.exp(gap.mean), critical * math.sqrt(gap.variance))
        # The ratio comes from all of the column's rounds, and the interval from the pair's.
        return Comparison(ratio, (min(low, ratio), max(high, ratio)), obvious)

    def gap(self, a: Series, b: Series) -> Gap | None:
        """Estimate the log ratio of `a` to `b`, unless either has a single trial."""
        if min(len(a.logs), len(b.logs)) < 2:
            return None
        if gaps := _paired_gaps(a, b):
            return Gap(fmean(gaps), *self._family(a, b)._paired_error(gaps))
        return Gap(fmean(a.logs) - fmean(b.logs), *welch(a.logs, b.logs))

    def _family(self, a: Series, b: Series) -> "Comparisons":
        shared = (group for group in self._classes if a in group._cells and b in group._cells)
        return next(shared, self) if _paired_gaps(a, b) else self

    def _paired_error(self, gaps: list[float]) -> tuple[float, float]:
        pair_df, pair_variance = len(gaps) - 1, variance(gaps)
        rest_df = self._pooled_df - pair_df
        if rest_df <= 0:
            return pair_variance / len(gaps), pair_df
        rest = max(0, self._pooled * self._pooled_df - pair_variance * pair_df) / rest_df
        borrowed = min(rest_df, _BORROWED)
        df = pair_df + borrowed
        return (pair_variance * pair_df + rest * borrowed) / df / len(gaps), df


def _classes(cells: Sequence[Series]) -> list[list[Series]]:
    """Sort cells by cost, and split them wherever the gap to the next is obvious."""
    classes: list[list[Series]] = []
    for cell in sorted(cells, key=lambda cell: cell.shown):
        if not classes or cell.shown >= OBVIOUS * classes[-1][-1].shown:
            classes.append([])
        classes[-1].append(cell)
    return classes


def _shared(a: Series, b: Series) -> list[tuple[float, float]]:
    """Pair two cells' log costs by block, or return no pairs if too few trials have a partner."""
    pairs = [(log, b.by_block[block]) for block, log in a.by_block.items() if block in b.by_block]
    return pairs if len(pairs) >= min(len(a.logs), len(b.logs)) / 2 else []


def _paired_gaps(a: Series, b: Series) -> list[float]:
    pairs = _shared(a, b)
    return [log - other for log, other in pairs] if pairs[1:] else []


def _residual_df(cells: Sequence[Series]) -> int:
    """Count residual degrees of freedom: trials - cells - blocks + connected components."""
    linked: list[set[str]] = []
    for cell in cells:
        if blocks := set(cell.by_block):
            apart = [other for other in linked if blocks.isdisjoint(other)]
            linked = [*apart, blocks.union(*(other for other in linked if other not in apart))]
    trials_less_cells = sum(len(cell.by_block) - 1 for cell in cells if cell.by_block)
    return trials_less_cells - sum(len(blocks) - 1 for blocks in linked)


def student(alpha: float, df: float) -> float:
    """Return the value that |t| exceeds with probability `alpha`."""
    return tukey(alpha, 2, df)


@cache
def tukey(alpha: float, means: int, df: float) -> float:
    """Return the value that the largest |t| among `means` means exceeds with chance `alpha`."""
    # The estimated deviation over the true one, on a grid that is even in its logarithm.
    width = 1 / math.sqrt(2 * df)
    logs = np.linspace(-6 * width - 16 / df, 6 * width, 500)
    scales = np.exp(logs)
    weights = np.exp(df * (logs - (scales**2 - 1) / 2))
    weights /= weights.sum()
    low, high = 1e-2, 1e6
    for _ in range(24):
        middle = math.sqrt(low * high)
        if weights @ np.interp(middle * scales, _RANGES, _range_exceeds(means)) > alpha:
            low = middle
        else:
            high = middle
    return high / math.sqrt(2)


@cache
def _range_exceeds(means: int) -> NDArray[np.float64]:
    """Return the chance that the range of `means` standard normals exceeds each of _RANGES."""
    step, every = _RANGES[1], 10
    points = np.arange(-800, 800 + len(_RANGES)) * step
    below = np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in points])
    lowest = np.arange(0, 1600, every)  # the index of the smallest value
    others_within = below[lowest + np.arange(len(_RANGES))[:, None]] - below[lowest]
    density = np.exp(-(points[lowest] ** 2) / 2) / math.sqrt(2 * math.pi)
    within = (others_within ** (means - 1) * density).sum(axis=1)
    exceeds: NDArray[np.float64] = 1 - means * within * step * every
    return exceeds
