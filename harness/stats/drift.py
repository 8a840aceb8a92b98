"""Take the machine's drift out of cells' costs, with one model of cell and round.

The model is: log cost = the cell's effect + the round's effect. See docs/verdicts.md.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from harness.datamodel import DataModel

FEWEST_QUIET_ROUNDS = 2  # with fewer, the disturbed rounds have to count too
_DISTURBED_WEIGHT = 1e-6  # so that such a round places only the cells that have no other
_STALL_EXCESS = math.log(1.02)  # a trial shows stalls if they raise its mean by this much
_STALL_ERRORS = 2.5  # all trials' excess must be this many standard errors
_RARE_STALL_TRIALS = 4  # so many trials with stalls count if the rival has none
_STALLED_MEAN = 1.2  # a mean this much too high for its block does not set the block's scale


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
    levels: list[float | None]  # each trial's cost in comparisons; None where it is left out
    ignored: list[float]  # the log of what each level would gain if every stall counted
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
    drops_disturbed = max(map(len, quiet)) >= FEWEST_QUIET_ROUNDS
    counted = [
        numbers if drops_disturbed and numbers else list(range(len(trials)))
        for numbers, trials in zip(quiet, cells, strict=True)
    ]
    means = [average([trial.mean for trial in trials]) for trials in cells]
    best_measured = sorted(range(len(cells)), key=lambda at: (-len(quiet[at]), means[at]))
    first = best_measured[0]
    is_single_round = max(map(len, cells)) == 1  # which has no drift, and gives the plain means
    pairings = {} if is_single_round else _pairings(cells, best_measured)
    by_means, stalls = _own_stalls(pairings, counted, first)
    levels = _levels(cells, pairings, by_means)
    with_stalls = _levels(cells, pairings, range(len(cells)))
    effects = _cell_effects(cells, levels, _DISTURBED_WEIGHT if drops_disturbed else 1)
    scale = average([levels[first][number] for number in counted[first]])
    values = [scale * math.exp(effect - effects[first]) for effect in effects]
    return [
        Fit(
            value=means[at] if is_single_round else values[at],
            mean=means[at],
            levels=[level if n in kept else None for n, level in enumerate(levels[at])],
            ignored=np.log(np.divide(with_stalls[at], levels[at])).tolist(),
            stalls=stalls.get(at),
        )
        for at, kept in enumerate(map(set, counted))
    ]


class _Pairing(NamedTuple):
    """Holds the log ratio of a trial to its anchor, which is the block's longest trial."""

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
        return cls(typical, math.log(runs.sum() / partners.sum()), variance)

    @property
    def excess(self) -> float:
        return self.of_means - self.typical


_Pairings = dict[int, dict[int, _Pairing]]  # by the positions of the cell and of its trial


def _pairings(cells: Sequence[Trials], best_measured: list[int]) -> _Pairings:
    pairings: _Pairings = defaultdict(dict)
    for members in _by_block(cells).values():
        members.sort(key=lambda m: (-len(cells[m[0]][m[1]].runs), best_measured.index(m[0])))
        anchor = cells[members[0][0]][members[0][1]]
        for at, number in members[1:]:
            if len(cells[at][number].runs):
                pairings[at][number] = _Pairing.of(cells[at][number], anchor)
    return dict(pairings)


def _own_stalls(
    pairings: _Pairings, counted: list[list[int]], usual_anchor: int
) -> tuple[set[int], dict[int, float]]:
    """Find the cells to compare by their means, and the share that stalls add to each cell.

    The median ignores stalls, which is right when the machine caused them. Where the ratio of
    the means differs from it in trial after trial, a runtime causes them.
    """
    excess, by_means = {usual_anchor: 0.0}, set[int]()
    for at, by_trial in pairings.items():
        own = [by_trial[number] for number in counted[at] if number in by_trial]
        if _excess_persists(own):
            by_means.add(at)
        if own[1:]:
            excess[at] = fmean(pairing.excess for pairing in own) if at in by_means else 0
    if (least := min(excess.values())) < 0:  # the anchor stalls, which every ratio must count
        by_means = set(pairings)
    return by_means, {
        at: math.expm1(value - least) for at, value in excess.items() if value > least
    }


def _excess_persists(pairings: Sequence[_Pairing]) -> bool:
    """Say whether stalls raise the same side's mean in many trials, and by more than chance."""
    total = sum(pairing.excess for pairing in pairings)
    signed = [math.copysign(1, total) * pairing.excess for pairing in pairings]
    stalled = sum(excess > _STALL_EXCESS for excess in signed)
    one_sided = min(signed, default=0) > -_STALL_EXCESS
    often = stalled >= max(2, len(pairings) / 2) or (one_sided and stalled >= _RARE_STALL_TRIALS)
    return often and abs(total) > _STALL_ERRORS * math.sqrt(sum(p.variance for p in pairings))


def _levels(
    cells: Sequence[Trials], pairings: _Pairings, by_means: Container[int]
) -> list[list[float]]:
    """Give the trials of each block costs that have their paired ratios, on their means' scale."""
    levels = [[trial.mean for trial in trials] for trials in cells]
    for members in _by_block(cells).values():
        paired = [pairings.get(at, {}).get(number) for at, number in members]
        if not any(paired):
            continue
        ratios = [
            math.exp(pairing.of_means if at in by_means else pairing.typical) if pairing else 1
            for (at, _), pairing in zip(members, paired, strict=True)
        ]
        scales = [levels[at][n] / ratio for (at, n), ratio in zip(members, ratios, strict=True)]
        scale = fmean(scale for scale in scales if scale <= _STALLED_MEAN * min(scales))
        for (at, number), ratio in zip(members, ratios, strict=True):
            levels[at][number] = scale * ratio
    return levels


def _cell_effects(
    cells: Sequence[Trials], levels: list[list[float]], disturbed_weight: float
) -> list[float]:
    """Solve the model by least squares, with the rounds' effects eliminated beforehand."""
    normal_matrix, totals = np.zeros((len(cells), len(cells))), np.zeros(len(cells))
    for members in _by_block(cells).values():
        places = [at for at, _ in members]
        logs = np.log([levels[at][number] for at, number in members])
        weight = disturbed_weight if any(cells[at][n].disturbed for at, n in members) else 1
        normal_matrix[np.ix_(places, places)] += weight * (np.eye(len(places)) - 1 / len(places))
        totals[places] += weight * (logs - logs.mean())
    # Only differences are defined, so the first cell's effect is set to 0.
    return [0.0, *np.linalg.solve(normal_matrix[1:, 1:], totals[1:]).tolist()]
