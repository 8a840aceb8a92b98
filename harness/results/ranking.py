"""Rank the cells of a column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from harness.datamodel import Interval
from harness.matrix.settings import Settings
from harness.results.cells import Cell, Standing, TrialResult
from harness.results.figures import MeasuredRuns
from harness.results.records import Trial
from harness.stats.comparisons import ALPHA, Comparisons, Series, Verdict, fastest_and_ratios

# `auto` tests after every round, and each test is a chance of a false winner. With this level
# for each, all of them together stay within ALPHA.
_ALPHA_PER_TEST = 0.007

STANDINGS: dict[Verdict, Standing] = {
    "different": "slower",
    "tied": "tied",
    "undecided": "undecided",
}


@dataclass(frozen=True)
class Place:
    rank: int | None
    standing: Standing
    ratio: float
    ratio_interval: Interval | None


def alpha_for(settings: Settings) -> float:
    """Return the significance level at which a run's cells are compared."""
    return _ALPHA_PER_TEST if settings.trials == "auto" else ALPHA


def places(cells: Sequence[Series], alpha: float) -> list[Place]:
    """Rank cells: a rank is 1 plus the number of cells that are significantly faster."""
    comparisons = Comparisons(cells, alpha)
    fastest, ratios = fastest_and_ratios(cells)

    def place(cell: Series, ratio: float) -> Place:
        faster = (other for other, value in zip(cells, ratios, strict=True) if value < ratio)
        beaten = sum(comparisons.between(cell, other).verdict == "different" for other in faster)
        rank = 1 + beaten if len(cell.logs) > 1 else None
        if cell is fastest:
            return Place(rank, "fastest", 1.0, None)
        lead = comparisons.between(cell, fastest)
        return Place(rank, STANDINGS[lead.verdict], ratio, lead.interval)

    return list(map(place, cells, ratios))


def speed(cell: Cell, items: float = 1) -> Series:
    """Return what a cell is ranked by: its latency or, for a rate, the time between answers."""
    means = [(trial.mean_ms, trial.extended_ms) for trial in cell.trials]
    return _series(cell.trials, means, items)


def speed_so_far(measured: Sequence[MeasuredRuns]) -> Series:
    """Return the series of `speed` for a cell that is still being measured."""
    means = [(runs.mean_ms, runs.extended_ms) for runs in measured]
    return _series([runs.trial for runs in measured], means)


def _series(
    trials: Sequence[Trial | TrialResult], means: list[tuple[float, float | None]], items: float = 1
) -> Series:
    blocks = [trial.block for trial in trials]
    if rates := [trial.requests_per_s * items for trial in trials if trial.requests_per_s]:
        return Series.of([1000 / rate for rate in rates], blocks, shown=1000 / fmean(rates))
    extended = {
        block: math.log(longer / items)
        for block, (_, longer) in zip(blocks, means, strict=True)
        if block and longer
    }
    return replace(Series.of([mean / items for mean, _ in means], blocks), extended=extended)
