"""Choose the candidates of each screening round: the likeliest gains, then a race of the best."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from harness.commands.tune.space import Candidate, Family
from harness.commands.tune.standings import Standings
from harness.registry import DEFAULT_TARGETS

_USUAL_RUNTIMES = {name.partition("-")[0] for name in DEFAULT_TARGETS}
_NEW_RUNTIME_GAIN = 1.5  # the best case for a runtime that has not been tried
_CANDIDATES_PER_ROUND = 6
_UNLIKELY = 1.6  # of the product of several settings' best cases
_SMALLEST_GAIN = 1.02  # a setting must gain this much to be combined with others
_LEVEL = 1.06  # a count that costs at most this much of the best is worth a further step
_RACERS, _RACE_ROUNDS = 4, 4
_CLOSE_TO_LEADER = 1.2


class _Option(NamedTuple):
    best_case_cost: float
    candidate: Candidate


def first_candidates(families: list[Family]) -> list[Candidate]:
    """Start with the model as it is: on the usual runtimes, or on one if better ones come next."""
    exact = [family.plain for family in families if not family.is_lossy]
    usual = [c for c in exact if c.target.runtime in _USUAL_RUNTIMES] or exact
    if any(family.variant.first for family in families):
        return [c for c in usual if c.target.runtime == usual[0].target.runtime]
    return usual


def next_candidates(standings: Standings) -> list[Candidate]:
    """Return nothing once no other candidate is likely to win, and the best few have raced."""

    def cannot_be_validated(option: _Option) -> bool:
        """Say whether nothing can judge its quality, so it is measured only to report its gain."""
        return option.candidate.family.is_lossy and not standings.can_prove_anything

    best = standings.costs[standings.leader] if standings.leader else math.inf
    best_unproven = min([best, *(standings.costs[c] for c in standings.having("unproven"))])
    options = [
        option
        for family in standings.families
        for option in _options(family, standings)
        if option.best_case_cost < (best_unproven if cannot_be_validated(option) else best)
    ]
    options.sort(key=lambda option: (cannot_be_validated(option), option.best_case_cost))
    if not options:
        return _racers(standings)
    if cannot_be_validated(options[0]) and (racers := _racers(standings)):
        return racers
    # A new family needs a conversion, and its result may change what else is worth trying.
    family = options[0].candidate.family
    return [o.candidate for o in options if o.candidate.family is family][:_CANDIDATES_PER_ROUND]


def finalists(standings: Standings) -> list[Candidate]:
    """Return the leader, a runner-up of another family, and an exact candidate that is close.

    Where nothing meets the budgets, those that come nearest take their place.
    """
    over_budget = [c for c in standings.having("over_budget") if c in standings.costs]
    ranked = standings.eligible or sorted(over_budget, key=standings.excess)
    ranked = ranked or sorted(standings.costs, key=standings.excess)[:1]
    others = [c for c in ranked[1:] if c.family is not ranked[0].family] or ranked[1:]
    exact = [c for c in _close_to_leader(standings) if not c.family.is_lossy]
    return list(dict.fromkeys(ranked[:1] + others[:1] + exact[:1]))


def _options(family: Family, standings: Standings) -> Iterator[_Option]:
    """Give a family's defaults first, and then each change of one setting from its best so far."""
    if family.plain not in standings.cells:
        yield _Option(_best_case_cost(family, standings), family.plain)
        return
    usable = standings.having("eligible", "over_budget")
    if not (tried := [c for c in usable if c.family is family and c in standings.costs]):
        return
    origin = min(tried, key=lambda c: (c not in standings.eligible, standings.penalised_cost(c)))
    plain_cost = standings.costs.get(family.plain, math.inf)
    level = [c for c in tried if standings.costs[c] <= standings.costs[origin] * _LEVEL]
    for neighbour, setting in origin.neighbours():
        choice = neighbour.choices[setting]
        alike = [c for c in standings.cells if c.family is family and c.choices[setting] == choice]
        gained = any(standings.costs.get(c, math.inf) * _SMALLEST_GAIN < plain_cost for c in alike)
        is_due = gained if alike else _is_next_step(neighbour, setting, level, standings)
        if is_due and neighbour not in standings.cells:
            gain = family.settings[setting][choice].gain * _further_gain(family, standings, setting)
            yield _Option(standings.costs[origin] / gain, neighbour)


def _further_gain(family: Family, standings: Standings, besides: int | None = None) -> float:
    """Estimate what a family's untried settings may add. They rarely all give their most."""
    tried = [candidate for candidate in standings.cells if candidate.family is family]
    gains = [
        max(variant.gain for variant in alternatives[1:])
        for at, alternatives in enumerate(family.settings[:-1])
        if at != besides and alternatives[1:] and not any(c.choices[at] for c in tried)
    ]
    return max(1, math.prod(gains) / _UNLIKELY)


def _is_next_step(
    candidate: Candidate, setting: int, reached: list[Candidate], standings: Standings
) -> bool:
    """Say whether no other count lies between a candidate's and one that has been reached."""
    family, alternatives = candidate.family, candidate.family.settings[setting]
    if (variant := alternatives[candidate.choices[setting]]).count is None:
        return True
    key, count = variant.count
    # A runtime that does not tell its threads has one for each core.
    threads = standings.cells[family.plain].actual.threads or candidate.probed.cores
    default = threads if key == "threads" else 1
    counts = {at: v.count[1] for at, v in enumerate(alternatives) if v.count and v.count[0] == key}
    return (
        variant.first and (count != default or bool(candidate.probed.performance_cores))
    ) or any(
        start != count
        and not any(min(start, count) < n < max(start, count) for n in counts.values())
        for start in (counts.get(c.choices[setting], default) for c in reached)
    )


def _best_case_cost(family: Family, standings: Standings) -> float:
    if family.fallback_for:
        return _best_case_of_fallback(family, standings)
    if family.variant.first:
        return 0
    place = attrgetter("target.runtime", "target.device")
    exact = {c: cost for c, cost in standings.costs.items() if not c.family.is_lossy}
    same_place = [
        cost / _further_gain(c.family, standings)
        for c, cost in exact.items()
        if place(c) == place(family.plain)
    ]
    cost = min(same_place or exact.values(), default=0)
    return cost / (family.variant.gain if family.is_lossy else _NEW_RUNTIME_GAIN)


def _best_case_of_fallback(family: Family, standings: Standings) -> float:
    """Return a fallback's best-case cost: it is never faster than the family that it replaces."""
    earlier = family.fallback_for
    while earlier and earlier.plain not in standings.cells:
        if earlier.fallback_for is None or _may_help(earlier, standings):
            return math.inf  # that one comes first
        earlier = earlier.fallback_for
    failed = earlier and earlier.plain in standings.having("inaccurate", "unproven")
    if not (earlier and failed and standings.can_prove_anything and _may_help(family, standings)):
        return math.inf
    return standings.costs.get(earlier.plain, math.inf)


def _may_help(family: Family, standings: Standings) -> bool:
    """Say whether the error that it aims for is within budget, and well below those seen so far."""
    aim, errors, earlier = family.variant.error, [], family.fallback_for
    while earlier:
        if (cell := standings.cells.get(earlier.plain)) and cell.error is not None:
            errors.append(cell.error)
        earlier = earlier.fallback_for
    least = min(errors, default=math.inf)
    return aim is None or aim <= min(0.8 * least, standings.goal.budgets.get("error", math.inf))


def _close_to_leader(standings: Standings) -> list[Candidate]:
    costs = {candidate: standings.penalised_cost(candidate) for candidate in standings.eligible}
    return [c for c, cost in costs.items() if cost <= min(costs.values()) * _CLOSE_TO_LEADER]


def _racers(standings: Standings) -> list[Candidate]:
    """Return the best few, until each of them has had enough rounds."""
    close = _close_to_leader(standings)[:_RACERS]
    unsure = any(len(standings.cells[candidate].trials) < _RACE_ROUNDS for candidate in close)
    return close if close[1:] and unsure else []
