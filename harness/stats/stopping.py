"""Decide when a race has enough rounds, by sequential tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from harness.stats.comparisons import (
    ALPHA,
    Comparison,
    Comparisons,
    Series,
    around,
    cheapest,
    interval,
    obviously_slower,
)

FEWEST_ROUNDS = 2  # that give an interval
MIN_ROUNDS = 3
MAX_ROUNDS = 20
# `auto` tests after every round. Most columns end early, so the first tests get most of ALPHA.
_EARLY_ROUNDS, _ALPHA_EARLY, _ALPHA_LATE = 6, 0.012, 0.003
_LONG_STALL = math.log(1.1)  # raises a trial's mean by this much
_UNSEEN_STALLS = 3  # their true rate may be this many times the rate that was seen


@dataclass(frozen=True)
class Lead:
    leader: Series
    within: float | None  # how much slower than the fastest it can be; None from a single trial
    contenders: list[Series]  # with the leader: those that may be the fastest


def alpha_at(rounds: int, sequential: bool) -> float:
    """Return the one-sided level of one round's test, so that all rounds stay within ALPHA."""
    if not sequential:
        return ALPHA
    return _ALPHA_EARLY if rounds <= _EARLY_ROUNDS else _ALPHA_LATE


def lead_of(cells: Sequence[Series], sequential: bool) -> Lead:
    """Bound the leader's gap to the true best, which needs fewer rounds than a full ranking."""
    leader = cheapest(cells)
    rivals = [cell for cell in cells if cell is not leader and not obviously_slower(cell, leader)]
    comparisons = Comparisons([leader, *rivals])
    alpha = alpha_at(len(leader.logs), sequential) / max(1, len(rivals))
    gaps = [comparisons.gap(leader, rival) for rival in rivals]
    bounds = [math.inf if gap is None else gap.mean + gap.half_width(alpha) for gap in gaps]
    bounds = [max(bound, _stall_bound(leader, r)) for r, bound in zip(rivals, bounds, strict=True)]
    worst = max([0, *bounds])
    within = None if math.isinf(worst) or len(leader.logs) < 2 else math.expm1(min(worst, 50))
    may_be_faster = [
        rival
        for rival, bound in zip(rivals, bounds, strict=True)
        if bound > 0 or len(rival.logs) < MIN_ROUNDS
    ]
    return Lead(leader, within, [leader, *may_be_faster])


def _stall_bound(leader: Series, rival: Series) -> float:
    """Bound the leader's log ratio to a rival by the stalls that the medians have ignored.

    Long stalls that hit only the leader may be its own, and more frequent than the few seen.
    """
    shared = leader.ignored.keys() & rival.ignored.keys()
    extra = [leader.ignored[block] - rival.ignored[block] for block in shared] or [0]
    one_sided = max(extra) > _LONG_STALL and min(extra) > -_LONG_STALL / 4
    return math.log(leader.shown / rival.shown) + (_UNSEEN_STALLS if one_sided else 1) * fmean(
        extra
    )


def paired_change(old: Series, new: Series, sequential: bool, pairs: int) -> Comparison:
    """Compare two interleaved cells. The interval holds over all rounds, and all `pairs`."""
    ratio, gap = new.shown / old.shown, Comparisons([old, new]).gap(new, old)
    if gap is None:
        return Comparison(ratio, None)
    alpha = alpha_at(len(new.logs), sequential) / pairs
    low, high = around(math.exp(gap.mean), gap.half_width(alpha))
    return Comparison(ratio, (min(low, ratio), max(high, ratio)))


@dataclass(frozen=True)
class StoppingRule:
    """Decides which cells need another round. Under `trials: auto`, only undecided ones do."""

    trials: int | Literal["auto"] = "auto"
    budget: float = math.inf  # seconds, for the rounds after MIN_ROUNDS
    close_enough: float = 0.05  # to the fastest, which the leader must be shown to be
    max_latency: float = math.inf  # which every cell must be shown to meet or to miss
    per_item: bool = False  # all batch sizes and loads compete, by their time for each item
    drops_slow_cells: bool = True  # after one round; not where a slow cell may win by another goal
    # With `pairs`, the cells are an old and a new one, and the question is how much slower it is.
    pairs: int = 0
    max_slowdown: float | None = None

    def takes_all(self, round: int) -> bool:
        """Say whether every cell takes part in a round, counted from 0, whatever it has shown."""
        return round < (1 if self.trials == "auto" else self.trials)

    def allows(self, seconds: Sequence[float]) -> bool:
        """Say whether there is room for a further round, given the seconds of those so far."""
        if self.trials != "auto" or len(seconds) >= MAX_ROUNDS:
            return False
        return len(seconds) < MIN_ROUNDS or sum(seconds[MIN_ROUNDS:]) + seconds[-1] <= self.budget

    def needs_second_trial(self, cell: Series, exact: Sequence[Series]) -> bool:
        """Say whether a cell needs a second trial. One that an exact rival far outruns does not."""
        beaten = any(obviously_slower(cell, rival) for rival in exact)
        return len(cell.logs) < FEWEST_ROUNDS and not (
            beaten and self.drops_slow_cells and not self.pairs
        )

    def undecided(self, rivals: Sequence[Series]) -> list[Series]:
        """List those of a column's cells that need another round."""
        if self.pairs:
            return list(rivals) if self._change_is_open(rivals) else []
        lead = lead_of(rivals, sequential=True)
        settled = lead.within is not None and lead.within <= self.close_enough
        contenders = [] if settled and len(lead.leader.logs) >= MIN_ROUNDS else lead.contenders
        return [cell for cell in rivals if cell in contenders or self._budget_is_open(cell)]

    def _budget_is_open(self, cell: Series) -> bool:
        _, high = interval(list(map(math.exp, cell.logs))) or (0, 0)
        return cell.shown < self.max_latency < high

    def _change_is_open(self, pair: Sequence[Series]) -> bool:
        if any(len(cell.logs) < MIN_ROUNDS for cell in pair):
            return True
        if len(pair) < 2:
            return False
        change = paired_change(pair[0], pair[1], sequential=True, pairs=self.pairs)
        if self.max_slowdown is None or change.interval is None:
            return change.verdict == "undecided"
        return change.interval[0] <= 1 + self.max_slowdown < change.interval[1]


def is_unfinished(made: int, most_in_column: int, planned: int | Literal["auto"]) -> bool:
    """Say whether a cell lacks trials that every finished race would have given it."""
    if planned != "auto":
        return made < planned
    return not made or most_in_column < MIN_ROUNDS
