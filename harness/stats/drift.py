"""Take the machine's drift out of cells' costs, with one model of cell and round.

The model is: log cost = the cell's effect + the round's effect. See docs/verdicts.md.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from harness.datamodel import DataModel

FEWEST_QUIET_ROUNDS = 2  # with fewer, the disturbed rounds have to count too
_STALL = math.log(1.02)  # a mean this far above the typical run, in many trials, matters
_STALL_ERRORS = 2.5  # if it is also this many standard errors above it
_LAST_RESORT = 1e-6  # the weight of a disturbed round, which places only cells that have no other


class Measurement(NamedTuple):
    """Holds one trial's cost. Lower is better."""

    mean: float
    block: str | None = None  # shared by the trials that were interleaved
    disturbed: bool = False
    runs: Sequence[float] = ()  # run i was made at about the same time in every trial of the block


class Fit(DataModel, frozen=True):
    """Holds one cell's cost according to the model."""

    value: float
    mean: float  # of all its trials, as measured
    levels: list[float | None]  # each trial's cost as it is compared; None where it is left out
    stalls: float | None = None  # the share by which its own stalls raise its cost

    @property
    def counted(self) -> list[float]:
        return [level for level in self.levels if level is not None]


Trials = Sequence[Measurement]
Average = Callable[[Sequence[float]], float]


def fit(cells: Sequence[Trials], average: Average = fmean) -> list[Fit]:
    """Fit each set of cells that is linked by shared rounds. Every cell needs a trial."""
    fits: dict[int, Fit] = {}
    for members in _linked(cells):
        fits |= zip(members, _fit_linked([cells[at] for at in members], average), strict=True)
    return [fits[at] for at in range(len(cells))]


def _linked(cells: Sequence[Trials]) -> list[list[int]]:
    """Return the connected components of the graph in which a shared block is an edge."""
    components = {at: [at] for at in range(len(cells))}
    for trials in _by_block(cells).values():
        first = components[trials[0][0]]
        for at, _ in trials:
            if (other := components[at]) is not first:
                first += other
                components |= dict.fromkeys(other, first)
    return [members for at, members in components.items() if members[0] == at]


def _by_block(cells: Sequence[Trials]) -> dict[str, list[tuple[int, int]]]:
    """List each block's trials, as the positions of the cell and of the trial in it."""
    blocks = defaultdict(list)
    for at, trials in enumerate(cells):
        for number, trial in enumerate(trials):
            if trial.block:
                blocks[trial.block].append((at, number))
    return blocks


def _fit_linked(cells: Sequence[Trials], average: Average) -> list[Fit]:
    quiet = [[n for n, trial in enumerate(trials) if not trial.disturbed] for trials in cells]
    leaves_out = max(map(len, quiet)) >= FEWEST_QUIET_ROUNDS
    counted = [
        set(numbers if leaves_out and numbers else range(len(trials)))
        for numbers, trials in zip(quiet, cells, strict=True)
    ]
    means = [average([cells[at][n].mean for n in sorted(ns)]) for at, ns in enumerate(counted)]
    # The best-measured cell keeps its own mean, and the others are placed by their ratio to it.
    order = sorted(range(len(cells)), key=lambda at: (-len(quiet[at]), means[at]))
    levels, stalls = _levels(cells, counted, order)
    effects = _cell_effects(cells, levels, _LAST_RESORT if leaves_out else 1)
    is_single_round = max(map(len, cells)) == 1
    return [
        Fit(
            value=means[at]
            if is_single_round
            else means[order[0]] * math.exp(effects[at] - effects[order[0]]),
            mean=average([trial.mean for trial in trials]),
            levels=[level if n in counted[at] else None for n, level in enumerate(levels[at])],
            stalls=stalls.get(at),
        )
        for at, trials in enumerate(cells)
    ]


class _Pairing(NamedTuple):
    """Holds the log ratio of a trial to its block's anchor, estimated in two ways."""

    anchor_mean: float
    typical: float  # the median of the paired runs' ratios
    of_means: float
    variance: float  # of the difference between those two, if no run stalled

    @classmethod
    def of(cls, trial: Measurement, anchor: Measurement) -> "_Pairing":
        runs, partners = np.asarray(trial.runs), np.asarray(anchor.runs[: len(trial.runs)])
        ratios = np.log(runs / partners)
        typical = float(np.median(ratios))
        deviation = 1.4826 * float(np.median(np.abs(ratios - typical)))  # from the MAD
        variance = (math.pi / 2 - 1) * deviation**2 / len(runs)
        return cls(anchor.mean, typical, math.log(runs.sum() / partners.sum()), variance)

    @property
    def excess(self) -> float:
        return self.of_means - self.typical


def _levels(
    cells: Sequence[Trials], counted: list[set[int]], order: list[int]
) -> tuple[list[list[float]], dict[int, float]]:
    """Compare the trials of each block run by run. Return their levels, and the cells' stalls.

    A trial's level is the mean of its block's anchor, times the median ratio of their paired
    runs. That ignores stalls, which is right when the machine caused them. Where the ratio of
    the means differs from it in trial after trial, a runtime causes them, and that ratio is used.
    """
    levels = [[trial.mean for trial in trials] for trials in cells]
    if max(map(len, cells)) == 1:
        return levels, {}
    pairings: dict[int, dict[int, _Pairing]] = defaultdict(dict)
    for members in _by_block(cells).values():
        members.sort(key=lambda m: (-len(cells[m[0]][m[1]].runs), order.index(m[0])))
        anchor = cells[members[0][0]][members[0][1]]
        for at, number in members[1:]:
            if len(cells[at][number].runs):
                pairings[at][number] = _Pairing.of(cells[at][number], anchor)
    excess = {order[0]: 0.0}
    for at, by_trial in pairings.items():
        own = [pairing for number, pairing in by_trial.items() if number in counted[at]]
        by_means = _excess_persists(own)
        if own[1:]:
            excess[at] = fmean(pairing.excess for pairing in own) if by_means else 0
        for number, pairing in by_trial.items():
            gap = pairing.of_means if by_means else pairing.typical
            levels[at][number] = pairing.anchor_mean * math.exp(gap)
    steadiest = min(excess.values())
    return levels, {at: math.expm1(e - steadiest) for at, e in excess.items() if e > steadiest}


def _excess_persists(pairings: Sequence[_Pairing]) -> bool:
    """Say whether one side's mean is raised in at least half of the trials, by more than chance."""
    total = sum(pairing.excess for pairing in pairings)
    showing = sum(math.copysign(1, total) * pairing.excess > _STALL for pairing in pairings)
    error = math.sqrt(sum(pairing.variance for pairing in pairings))
    return showing >= max(2, len(pairings) / 2) and abs(total) > _STALL_ERRORS * error


def _cell_effects(
    cells: Sequence[Trials], levels: list[list[float]], disturbed_weight: float
) -> list[float]:
    """Solve the model by least squares, with the rounds' effects eliminated beforehand."""
    information, totals = np.zeros((len(cells), len(cells))), np.zeros(len(cells))
    for members in _by_block(cells).values():
        places = [at for at, _ in members]
        logs = np.log([levels[at][number] for at, number in members])
        weight = disturbed_weight if any(cells[at][n].disturbed for at, n in members) else 1
        information[np.ix_(places, places)] += weight * (np.eye(len(places)) - 1 / len(places))
        totals[places] += weight * (logs - logs.mean())
    # Only differences are defined, so the first cell's effect is set to 0.
    return [0.0, *np.linalg.solve(information[1:, 1:], totals[1:]).tolist()]
