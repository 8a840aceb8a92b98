"""Ranks within a column, and the stopping rule of `trials: auto`."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from harness.matrix.settings import Settings
from harness.protocol.scenario import Scenario
from harness.results.cells import Cell, Interval, Standing, TrialResult
from harness.results.records import GroupInfo, Trial
from harness.results.samples import MeasuredRuns
from harness.results.statistics import ALPHA, Comparisons, Series, Verdict

MIN_ROUNDS = 3
MAX_ROUNDS = 20
# `auto` looks after every round, and each look is a chance of a false winner. At this level a
# look, all the looks together stay within ALPHA.
_ALPHA_A_LOOK = 0.007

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
    """The level at which a run's cells are compared."""
    return _ALPHA_A_LOOK if settings.trials == "auto" else ALPHA


def places(cells: Sequence[Series], alpha: float) -> list[Place]:
    """A cell's rank is 1 plus the number of cells that are faster and different."""
    comparisons = Comparisons(cells, alpha)
    fastest = min(cells, key=lambda cell: cell.shown)

    def place(cell: Series) -> Place:
        faster = (other for other in cells if other.shown < cell.shown)
        beaten = sum(comparisons.between(cell, other).verdict == "different" for other in faster)
        rank = 1 + beaten if len(cell.logs) > 1 else None
        if cell is fastest:
            return Place(rank, "fastest", 1.0, None)
        lead = comparisons.between(cell, fastest)
        return Place(rank, STANDINGS[lead.verdict], lead.ratio, lead.interval)

    return [place(cell) for cell in cells]


def speed(cell: Cell, items: float = 1) -> Series:
    """What a cell is ranked by: its latency or, under load, the time between two answers."""
    return _series(cell.trials, [trial.mean_ms for trial in cell.trials], items)


def _series(
    trials: Sequence[Trial | TrialResult], means_ms: list[float], items: float = 1
) -> Series:
    blocks = [trial.block for trial in trials]
    if rates := [trial.requests_per_s * items for trial in trials if trial.requests_per_s]:
        return Series.of([1000 / rate for rate in rates], blocks, shown=1000 / fmean(rates))
    return Series.of([mean / items for mean in means_ms], blocks)


def first_place_undecided(
    trials: list[Trial],
    groups: list[GroupInfo],
    settings: Settings,
    scenarios: dict[str, Scenario],
) -> bool:
    """Whether another round could settle a column. Give the trials of the cells still running."""
    wrong = {trial.target for trial in trials if trial.check.mismatch}
    by_scenario: dict[Scenario, dict[str, list[Trial]]] = {}
    for trial in trials:
        if trial.target not in wrong:
            rivals = by_scenario.setdefault(scenarios[trial.target], {})
            rivals.setdefault(trial.target, []).append(trial)
    for scenario, rivals in by_scenario.items():
        cells = [
            _series(
                own, [MeasuredRuns.of(trial, groups, settings, scenario).mean_ms for trial in own]
            )
            for own in rivals.values()
        ]
        if any(place.standing == "undecided" for place in places(cells, alpha_for(settings))):
            return True
    return False
