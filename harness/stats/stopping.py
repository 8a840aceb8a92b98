"""How far a column's leader can be from the fastest, and which cells still have a chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.stats.comparisons import ALPHA, Comparisons, Series, levelled, obviously_slower

FEWEST_ROUNDS = 2  # of `trials: auto`, for a cell that is obviously slower
MIN_ROUNDS = 3
MAX_ROUNDS = 20
# `auto` looks after every round. Most columns end early, so the first looks get most of ALPHA.
_EARLY_LOOKS, _ALPHA_EARLY, _ALPHA_LATE = 6, 0.012, 0.003


@dataclass(frozen=True)
class Lead:
    leader: Series
    within: float | None  # how much slower than the fastest it can be; None from a single trial
    contenders: list[Series]  # with the leader: those that may be the fastest


def alpha_at(rounds: int, sequential: bool) -> float:
    """The one-sided level of one look, such that all looks together stay within ALPHA."""
    if not sequential:
        return ALPHA
    return _ALPHA_EARLY if rounds <= _EARLY_LOOKS else _ALPHA_LATE


def lead_of(cells: Sequence[Series], sequential: bool) -> Lead:
    """A comparison with the best, which needs far fewer rounds than ordering close cells."""
    leader, _ = levelled(cells)
    rivals = [cell for cell in cells if cell is not leader and not obviously_slower(cell, leader)]
    comparisons = Comparisons([leader, *rivals])
    alpha = alpha_at(len(leader.logs), sequential) / max(1, len(rivals))
    gaps = [comparisons.gap(leader, rival) for rival in rivals]
    bounds = [math.inf if gap is None else gap.mean + gap.reach(alpha) for gap in gaps]
    worst = max([0, *bounds])
    within = None if math.isinf(worst) or len(leader.logs) < 2 else math.expm1(min(worst, 50))
    in_reach = [
        rival
        for rival, bound in zip(rivals, bounds, strict=True)
        if bound > 0 or len(rival.logs) < MIN_ROUNDS
    ]
    return Lead(leader, within, [leader, *in_reach])


def still_open(cells: Sequence[Series], close_enough: float) -> list[Series]:
    """The cells that `trials: auto` gives another round, of those that have FEWEST_ROUNDS."""
    lead = lead_of(cells, sequential=True)
    settled = lead.within is not None and lead.within <= close_enough
    return [] if settled and len(lead.leader.logs) >= MIN_ROUNDS else lead.contenders
