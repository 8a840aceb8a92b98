"""Choose what to deploy. The grid, the report, `pick` and `tune` all show what is decided here."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from harness import messages, registry
from harness.errors import BadInputError
from harness.matrix.settings import Settings
from harness.protocol.load import SAMPLES_FOR, limits_of
from harness.results.cells import Cell, Recommendation, Results, by_model
from harness.results.figures import items_per_run
from harness.results.metrics import METRICS, Estimate, Metric, limited_by
from harness.results.ranking import alpha_for, series_of, speed
from harness.results.records import CellKey, Goal, Search
from harness.stats.comparisons import MARGIN, Comparison, Comparisons, Series
from harness.stats.stopping import lead_of


@dataclass(frozen=True)
class Miss:
    """Describes a budget that a cell does not meet, or is not known to meet."""

    metric: Metric
    limit: float
    measured: Estimate | None
    excess: float  # the factor by which it would have to improve


@dataclass(frozen=True)
class Choice:
    """Holds the best cell of one model on one machine, and why each other cell lost."""

    machine: str
    model: str
    winner: Cell | None
    recommendation: Recommendation | None  # of the winner in its column, where speed decides
    rivals: list[tuple[Cell, Comparison]]  # within the budgets, best first, against the winner
    over_budget: list[tuple[Cell, list[Miss]]]  # nearest first
    not_candidates: list[tuple[Cell, str]]

    def as_recommendation(self, objective: Metric) -> Recommendation | None:
        """Make one also for an objective other than speed, whose lead has no bound."""
        if self.recommendation or not self.winner:
            return self.recommendation
        return _recommendation(
            self.winner,
            within=None,
            settled=all(comparison.verdict != "undecided" for _, comparison in self.rivals),
            reason=messages.BEST_FOR.format(self.winner.target, objective.name),
        )


def recommend(
    cells: Sequence[Cell],
    runs: Sequence[Settings],
    costs: dict[CellKey, Series] | None = None,
    any_over_budget: bool = False,
) -> Recommendation | None:
    """Recommend the fastest of the competing cells that keep the quality, if any does.

    They are one column, unless `costs` makes several batch sizes or loads comparable.
    """
    speeds = costs or {cell.key: speed(cell) for cell in cells}
    if not (kept := [cell for cell in cells if not cell.ruled_out]):
        return None
    close_enough = min(settings.close_enough for settings in runs)
    sequential = any(settings.trials == "auto" for settings in runs)
    lead = lead_of([speeds[cell.key] for cell in kept], sequential=sequential)
    leader = next(cell for cell in kept if speeds[cell.key] is lead.leader)
    ratios = {cell.key: speeds[cell.key].shown / lead.leader.shown for cell in cells}
    others = sorted((c for c in cells if c is not leader), key=lambda cell: ratios[cell.key])
    rivals = [cell for cell in others if not cell.ruled_out]
    # A recommendation's fields name targets, so they can refer only to the leader's own column.
    beside = [cell for cell in rivals if _share_column(cell, leader)]
    exact = (cell for cell in beside if leader.lower_precision and not cell.lower_precision)
    faster = (
        cell
        for cell in others
        if _share_column(cell, leader) and 1 / ratios[cell.key] > 1 + close_enough
    )
    outranked = all((cell.rank or 0) > (leader.rank or 0) for cell in beside)
    outranked &= all(ratios[cell.key] > MARGIN for cell in rivals)
    # Other programs slow some runtimes far more than others, which interleaving cannot cancel.
    busy = bool(rivals) and any(w.code == "busy_machine" for c in kept for w in c.warnings)
    ranking = messages.Ranking(
        leader=leader,
        rivals=rivals,
        ratios=ratios,
        within=lead.within,
        close_enough=close_enough,
        is_proven_fastest=lead.within == 0 and outranked,
        machine_was_busy=busy,
        any_ruled_out=len(kept) < len(cells),
        any_over_budget=any_over_budget,
        best_exact=next(exact, None),
        faster_unproven=next(faster, None),
    )
    baseline = None if _is_plain(leader) else next(filter(_is_plain, beside), None)
    return _recommendation(
        leader,
        within=lead.within,
        settled=lead.within is not None and lead.within <= close_enough and not busy,
        reason=messages.recommendation(ranking),
        as_good=[cell.target for cell in beside if ratios[cell.key] <= 1 + close_enough],
        exact_target=ranking.best_exact and ranking.best_exact.target,
        unproven_target=ranking.faster_unproven and ranking.faster_unproven.target,
        baseline=baseline and baseline.target,
        gain=baseline and ratios[baseline.key],
    )


def _share_column(a: Cell, b: Cell) -> bool:
    return (a.batch_size, a.spec.load) == (b.batch_size, b.spec.load)


def _recommendation(cell: Cell, **fields: object) -> Recommendation:
    names = cell.key._asdict() | registry.request_keys(cell.spec)
    return Recommendation.model_validate(names | fields)


def _is_plain(cell: Cell) -> bool:
    spec = cell.spec
    unchanged = spec.precision == "fp32" and not (spec.options or spec.threads or spec.packages)
    return spec.runtime == registry.BASELINE_RUNTIME and unchanged


def choose(
    results: Results,
    objective: Metric,
    budgets: dict[str, float],
    batch_size: int | None = None,
    rate: float | None = None,
    needs_evidence: bool = False,
) -> list[Choice]:
    """Make one choice for each machine and model. Budgets are by metric, each in its unit.

    With `needs_evidence`, a lower precision must be judged by data or by a budget for its error,
    even where the model has no data.
    """
    if not results.cells:
        raise BadInputError("the results hold no cells")
    if not (cells := [cell for cell in results.cells if batch_size in (None, cell.batch_size)]):
        sizes = ", ".join(dict.fromkeys(str(cell.batch_size or "mixed") for cell in results.cells))
        raise BadInputError(f"no cell has batch size {batch_size}; the results have {sizes}")
    if not (cells := [cell for cell in cells if not rate or _rate(cell) == rate]):
        rates = ", ".join(f"{known:g}" for known in sorted({*map(_rate, results.cells)} - {0}))
        raise BadInputError(f"no cell has the rate {rate:g}; the results have {rates or 'none'}")
    judged = (_judged(results, cell, budgets, needs_evidence) for cell in cells)
    return [_choose(results, group, objective, budgets) for group in by_model(judged).values()]


def choose_tuned(results: Results, goal: Goal) -> Choice | None:
    """Choose among one search's cells. A lower precision must be proven, and must gain speed."""
    if not results.cells:
        return None
    objective = METRICS[goal.objective]
    [choice] = choose(results, objective, goal.budgets, needs_evidence=True)
    if choice.winner and choice.winner.lower_precision:
        near = 1 + results.run_of(choice.winner).settings.close_enough
        if any(gap.ratio <= near and not cell.lower_precision for cell, gap in choice.rivals):
            cells = [cell for cell in results.cells if not cell.lower_precision]
            [exact] = choose(results.replace(cells=cells), objective, goal.budgets)
            return replace(
                exact, over_budget=choice.over_budget, not_candidates=choice.not_candidates
            )
    return choice


def with_searches(results: Results, searches: list[Search]) -> Results:
    """Recommend for each tuned model by its search's objective and budgets."""
    tuned = {(search.machine, search.model) for search in searches}
    recommendations = [r for r in results.recommendations if (r.machine, r.model) not in tuned]
    for search in searches:
        objective, baseline = METRICS[search.goal.objective], results.baseline_of(search)
        choice = choose_tuned(results.of_search(search), search.goal)
        if not (choice and choice.winner and (best := choice.as_recommendation(objective))):
            continue
        if baseline and baseline.key != choice.winner.key and objective.estimate(baseline):
            was, now = (cost_series(results, c, objective).shown for c in (baseline, choice.winner))
            recommendations.append(best.replace(baseline=baseline.target, gain=was / now))
        else:
            recommendations.append(best.replace(baseline=None, gain=None))
    return results.replace(searches=searches, recommendations=recommendations)


def _judged(results: Results, cell: Cell, budgets: dict[str, float], needs_evidence: bool) -> Cell:
    max_drop = budgets.get("drop", results.run_of(cell).settings.max_drop)
    unproven = cell.ruled_out or (needs_evidence and cell.lower_precision)
    return cell.judged(max_drop, "drop" in budgets or bool(unproven and "error" not in budgets))


def _choose(
    results: Results, cells: list[Cell], objective: Metric, budgets: dict[str, float]
) -> Choice:
    not_candidates, over_budget, eligible, costs = [], [], [], {}
    unsuitable_load = _unsuitable_load(cells, objective, "p99" in budgets)
    for cell in cells:
        if cell.status != "ok":
            not_candidates.append((cell, f"{cell.status}: {cell.reason}"))
        elif cell.unranked:
            not_candidates.append((cell, cell.unranked))
        elif reason := unsuitable_load(cell):
            not_candidates.append((cell, reason))
        elif objective.estimate(cell) is None:
            not_candidates.append((cell, messages.NOT_MEASURED.format(objective.name)))
        else:
            costs[cell.key] = cost_series(results, cell, objective)
            usual = {"drop": results.run_of(cell).settings.max_drop}
            if misses := list(_misses(cell, usual | budgets)):
                over_budget.append((cell, misses))
            else:
                eligible.append(cell)
    over_budget.sort(key=lambda entry: max(miss.excess for miss in entry[1]))
    # A lighter load is always served sooner, so only the heaviest that fits is compared.
    heaviest = max(map(_rate, eligible), default=0)
    not_candidates += [(cell, messages.LIGHTER_LOAD) for cell in eligible if _rate(cell) < heaviest]
    eligible = [cell for cell in eligible if _rate(cell) == heaviest]
    eligible.sort(key=lambda cell: costs[cell.key].shown)
    rivals = _against_best(results, eligible, cells, costs) if eligible else []
    winner = eligible[0] if eligible else None
    recommendation = None
    if winner and objective.name in ("throughput", winner.spec.load.metric):
        lossy = [
            cell for cell, misses in over_budget if {m.metric.name for m in misses} == {"drop"}
        ]
        # A larger batch is bound to take longer, but it competes on a rate.
        competing = [
            cell
            for cell in eligible + lossy
            if objective.higher_is_better or _share_column(cell, winner)
        ]
        methods = [results.run_of(cell).settings for cell in competing]
        recommendation = recommend(competing, methods, costs, len(over_budget) > len(lossy))
    machine, model = cells[0].machine, cells[0].model
    return Choice(machine, model, winner, recommendation, rivals, over_budget, not_candidates)


def _rate(cell: Cell) -> float:
    return cell.spec.load.fixed_rate


def _unsuitable_load(
    cells: list[Cell], objective: Metric, has_p99_budget: bool
) -> Callable[[Cell], str | None]:
    """Return a function that says why a cell's load does not suit the question, if so."""
    any_served = any(cell.spec.served for cell in cells if cell.status == "ok")
    loads = {c.spec.load for c in cells if c.status == "ok" and c.spec.served == any_served}
    any_single_stream = any(not load.under_load for load in loads)

    def reason(cell: Cell) -> str | None:
        load = cell.spec.load
        if any_served and not (load.served or cell.spec.url):
            return messages.NOT_SERVED
        if objective.name == "capacity":
            return None if load.metric == objective.name else messages.NO_RATE_SEARCH
        if has_p99_budget and not load.has_queue and any(other.has_queue for other in loads):
            return messages.NO_QUEUE
        if load.metric == "capacity" and any(other.fixed_rate for other in loads):
            return messages.UNDER_LOAD.format(load.metric)
        if load.fixed_rate and objective.name == "throughput":
            return messages.RATE_IS_GIVEN
        if load.has_queue:
            return messages.RATE_NOT_ASKED if any_single_stream and not has_p99_budget else None
        if load.under_load and any_single_stream and objective.name != load.metric:
            return messages.UNDER_LOAD.format(load.metric)
        return None

    return reason


def _against_best(
    results: Results, within: list[Cell], cells: list[Cell], costs: dict[CellKey, Series]
) -> list[tuple[Cell, Comparison]]:
    """Compare each rival with the winner. Those in its column are compared as in the grid."""
    winner, *rivals = within
    alpha = min(alpha_for(results.run_of(cell).settings) for cell in within)
    column = {c.key: costs[c.key] for c in cells if c.key in costs and _share_column(c, winner)}
    near = Comparisons(list(column.values()), alpha)
    far = Comparisons([costs[cell.key] for cell in within], alpha)
    return [
        (cell, (near if cell.key in column else far).between(costs[cell.key], costs[winner.key]))
        for cell in rivals
    ]


def cost_series(results: Results, cell: Cell, objective: Metric) -> Series:
    """Return each trial's cost by an objective. For throughput, that is milliseconds per item."""
    if objective.of_trial:
        return series_of(cell.fits[objective.name], cell.trials)
    if objective.unit != "items/s":
        return speed(cell)
    workload = results.workload_of(cell)
    items = items_per_run(workload.groups, cell.spec.load) if workload else 1
    return speed(cell, items)


def _misses(cell: Cell, budgets: dict[str, float]) -> Iterator[Miss]:
    for name, limit in budgets.items():
        metric = limited_by(name, cell)
        measured = metric.estimate(cell)
        if name == "drop":
            if cell.ruled_out:
                loss = cell.quality and cell.quality.loss
                yield Miss(metric, limit, measured, 1 + (loss.value if loss else 1) / (limit or 1))
            continue
        if measured is None:
            worst = math.inf
        elif limits_of(cell.spec).get(name, math.inf) <= limit and _is_confirmed(cell, metric):
            continue
        elif measured.interval:
            worst = measured.interval[1]
        else:
            worst = measured.value * metric.margin
        if worst > limit:
            yield Miss(metric, limit, measured, worst / limit if limit else worst)


def _is_confirmed(cell: Cell, percentile: Metric) -> bool:
    """Say whether each trial searched for capacity, and ended on enough requests to show this."""
    least = SAMPLES_FOR.get(percentile.name.rpartition("-")[2], math.inf)
    return bool(cell.capacity_per_s) and all(trial.kept >= least for trial in cell.trials)
