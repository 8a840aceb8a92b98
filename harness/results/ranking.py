"""Take the drift out of cells' figures, and rank the cells of a column by them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, harmonic_mean

from harness import messages
from harness.datamodel import Interval
from harness.matrix.settings import Settings
from harness.results.cells import Cell, Standing, TrialResult, speed_fit
from harness.results.metrics import METRICS, OBJECTIVES
from harness.stats.comparisons import ALPHA, Comparisons, Series, Verdict, cheapest
from harness.stats.drift import Average, Fit, Measurement, fit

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
    has_rivals: bool


def alpha_for(settings: Settings) -> float:
    """Return the significance level at which a run's cells are compared."""
    return _ALPHA_PER_TEST if settings.trials == "auto" else ALPHA


def places(cells: Sequence[Series], alpha: float) -> list[Place]:
    """Rank cells: a rank is 1 plus the number of cells that are significantly faster."""
    comparisons, fastest = Comparisons(cells, alpha), cheapest(cells)
    is_single_round = all(len(cell.logs) == 1 for cell in cells)

    def place(cell: Series) -> Place:
        faster = (other for other in cells if other.shown < cell.shown)
        beaten = sum(comparisons.between(cell, other).verdict == "different" for other in faster)
        rank = None if is_single_round or (len(cell.logs) == 1 and not beaten) else 1 + beaten
        if cell is fastest:
            return Place(rank, "fastest", 1.0, None, len(cells) > 1)
        lead = comparisons.between(cell, fastest)
        return Place(rank, STANDINGS[lead.verdict], lead.ratio, lead.interval, True)

    return list(map(place, cells))


def fits_of(cells: Sequence[Sequence[TrialResult]]) -> list[dict[str, Fit]]:
    """Fit every objective that each cell's trials measured. Under load, a rate is fitted too."""
    fits: list[dict[str, Fit]] = [{} for _ in cells]
    for name in OBJECTIVES:
        costs = {at: found for at, trials in enumerate(cells) if (found := _costs(trials, name))}
        # The mean of rates is the harmonic mean of the times between answers.
        average: Average = harmonic_mean if name == "throughput" else fmean
        for at, fitted in zip(costs, fit(list(costs.values()), average), strict=True):
            fits[at][name] = fitted
    return fits


def _costs(trials: Sequence[TrialResult], name: str) -> list[Measurement]:
    """Return nothing unless every trial measured this objective."""
    of_trial = _time_between_answers if name == "throughput" else METRICS[name].of_trial
    costs = [
        Measurement(
            cost, trial.block, trial.disturbed, trial.paired_ms if name == "latency" else ()
        )
        for trial in trials
        if of_trial and (cost := of_trial(trial))
    ]
    return costs if len(costs) == len(trials) else []


def _time_between_answers(trial: TrialResult) -> float | None:
    return trial.requests_per_s and 1000 / trial.requests_per_s


def without_drift(cells: Sequence[Cell]) -> list[Cell]:
    """Give the measured cells their adjusted figures. Cells of any model may share a round."""
    return [
        _adjusted(cell.replace(fits=fits)) if cell.trials else cell
        for cell, fits in zip(cells, fits_of([cell.trials for cell in cells]), strict=True)
    ]


def _adjusted(cell: Cell) -> Cell:
    latency, fitted = METRICS["latency"].adjusted(cell), cell.speed_fit
    assert latency
    notes, warnings = list(cell.notes), cell.warnings
    if left_out := fitted.levels.count(None):
        notes.append(messages.left_out(left_out, len(cell.trials), cell.batch_size))
        warnings = [warning for warning in warnings if warning.code != "busy_machine"]
    if fitted.stalls:
        notes.append(messages.stalls(fitted.stalls, cell.batch_size))
    return cell.replace(
        adjusted_ms=latency.value,
        adjusted_interval_ms=latency.interval,
        trials=[trial.replace(paired_ms=[]) for trial in cell.trials],
        notes=notes,
        warnings=warnings,
    )


def series_of(fitted: Fit, trials: Sequence[TrialResult], items: float = 1) -> Series:
    """Return the trials that count for a verdict, with their costs divided among `items`."""
    counted = [(level, t.block) for level, t in zip(fitted.levels, trials, strict=True) if level]
    costs, blocks = [level / items for level, _ in counted], [block for _, block in counted]
    series = Series.of(costs, blocks, shown=fitted.value / items)
    stalls = zip(trials, fitted.ignored, strict=True)
    return replace(
        series, ignored={t.block: log for t, log in stalls if t.block in series.by_block}
    )


def speed(cell: Cell, items: float = 1) -> Series:
    """Return what a cell is ranked by: its latency or, under load, the time between answers."""
    return series_of(cell.speed_fit, cell.trials, items)


def own_speed(cell: Cell) -> Series:
    """Return a speed that owes nothing to other cells, for a comparison with another run."""
    levels = cell.speed_fit.levels
    counted = [trial for trial, level in zip(cell.trials, levels, strict=True) if level]
    [fits] = fits_of([[trial.replace(block=None) for trial in counted]])
    return series_of(speed_fit(fits), counted)
