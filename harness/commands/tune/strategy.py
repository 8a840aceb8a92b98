"""Which candidates to look at next: the likeliest gains first, and then a race of the best few."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from harness.commands.tune.space import Candidate, Family
from harness.commands.tune.standings import Standings
from harness.registry import DEFAULT_TARGETS

_USUAL_RUNTIMES = {name.partition("-")[0] for name in DEFAULT_TARGETS}
_NEWCOMER_GAIN = 1.5  # of another runtime over the best
_AT_ONCE = 6
_WORTH_IT = 1.03
_RACERS, _RACE_LOOKS, _IN_REACH = 4, 4, 1.2


class _Move(NamedTuple):
    hope: float  # the lowest cost that the candidate is likely to have
    candidate: Candidate


def first_look(families: list[Family]) -> list[Candidate]:
    """The model as it is, on the usual runtimes."""
    exact = [family.plain for family in families if not family.lowers]
    return [each for each in exact if each.target.runtime in _USUAL_RUNTIMES] or exact


def next_look(standings: Standings) -> list[Candidate]:
    """Nothing once no other candidate is likely to win, and the best few are told apart."""
    moves = [move for family in standings.families for move in _moves(family, standings)]

    def only_for_show(move: _Move) -> bool:
        return move.candidate.family.lowers and not standings.can_prove_anything

    best = standings.costs[standings.leader] if standings.leader else math.inf
    best_shown = min([best, *(standings.costs[each] for each in standings.having("unproven"))])
    moves = [move for move in moves if move.hope < (best_shown if only_for_show(move) else best)]
    moves.sort(key=lambda move: (only_for_show(move), move.hope))
    if not moves:
        return _race(standings)
    if only_for_show(moves[0]) and (racers := _race(standings)):
        return racers
    # A new family needs a conversion, and may change all that is worth trying.
    family = moves[0].candidate.family
    return [move.candidate for move in moves if move.candidate.family is family][:_AT_ONCE]


def finalists(standings: Standings) -> list[Candidate]:
    """The winner, a runner-up of another family and a close exact one; or else the nearest."""
    over = [each for each in standings.having("over_budget") if each in standings.costs]
    ranked = standings.eligible or sorted(over, key=standings.excess)
    ranked = ranked or sorted(standings.costs, key=standings.excess)[:1]
    others = [each for each in ranked[1:] if each.family is not ranked[0].family] or ranked[1:]
    exact = [each for each in _in_reach(standings) if not each.family.lowers]
    return list(dict.fromkeys(ranked[:1] + others[:1] + exact[:1]))


def _moves(family: Family, standings: Standings) -> Iterator[_Move]:
    if family.plain not in standings.cells:
        yield _Move(_hope(family, standings), family.plain)
        return
    tried = [c for c in standings.having("eligible", "over_budget") if c.family is family]
    tried = [each for each in tried if each in standings.costs]
    if not tried:
        return
    origin = min(tried, key=lambda c: (c not in standings.eligible, standings.handicapped(c)))
    plain = standings.costs.get(family.plain, math.inf)
    for neighbour, at in origin.neighbours():
        choice = neighbour.choices[at]
        alike = [c for c in standings.cells if c.family is family and c.choices[at] == choice]
        gained = any(standings.costs.get(c, math.inf) * _WORTH_IT < plain for c in alike)
        if neighbour not in standings.cells and (gained or not alike):
            yield _Move(standings.costs[origin] / family.gains[at][choice], neighbour)


def _hope(family: Family, standings: Standings) -> float:
    if family.follows:
        return _hope_of_gentler(family, standings)
    place = attrgetter("target.runtime", "target.device")
    exact = {each: cost for each, cost in standings.costs.items() if not each.family.lowers}
    own = [cost for each, cost in exact.items() if place(each) == place(family.plain)]
    cost = min(own or exact.values(), default=0)
    return cost / (family.variant.gain if family.lowers else _NEWCOMER_GAIN)


def _hope_of_gentler(family: Family, standings: Standings) -> float:
    """It is no faster than the harsher one before it, and needed only where that one fails."""
    harsher = family.follows
    while harsher and harsher.plain not in standings.cells:
        if harsher.follows is None or _may_help(harsher, standings):
            return math.inf  # that one comes first
        harsher = harsher.follows
    failed = harsher and harsher.plain in standings.having("inaccurate", "unproven")
    if not (harsher and failed and standings.can_prove_anything and _may_help(family, standings)):
        return math.inf
    return standings.costs.get(harsher.plain, math.inf)


def _may_help(family: Family, standings: Standings) -> bool:
    """Whether the error that it aims for is within budget, and well below those seen so far."""
    aim, errors, harsher = family.variant.error, [], family.follows
    while harsher:
        if (cell := standings.cells.get(harsher.plain)) and cell.error is not None:
            errors.append(cell.error)
        harsher = harsher.follows
    least = min(errors, default=math.inf)
    return aim is None or aim <= min(0.8 * least, standings.goal.budgets.get("error", math.inf))


def _in_reach(standings: Standings) -> list[Candidate]:
    """Those that may yet be the best."""
    costs = {each: standings.handicapped(each) for each in standings.eligible}
    return [each for each, cost in costs.items() if cost <= min(costs.values()) * _IN_REACH]


def _race(standings: Standings) -> list[Candidate]:
    """Longer looks at the best few."""
    close = _in_reach(standings)[:_RACERS]
    unsure = any(len(standings.cells[each].trials) < _RACE_LOOKS for each in close)
    return close if close[1:] and unsure else []
