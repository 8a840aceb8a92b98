"""Choose a stack for each model: the best by one objective among those within the budgets."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from harness import registry
from harness.errors import BadInputError
from harness.results.cells import Cell, Recommendation, Results, by_model, columns_of
from harness.results.figures import items_per_run
from harness.results.metrics import METRICS, Estimate, Metric
from harness.results.ranking import alpha_for, speed
from harness.results.recommendation import recommend
from harness.stats.comparisons import Comparison, Comparisons, Series, levelled


@dataclass(frozen=True)
class Miss:
    """A budget that a cell does not meet, or is not known to."""

    metric: Metric
    limit: float
    measured: Estimate | None
    excess: float  # the factor by which it would have to improve


@dataclass(frozen=True)
class Choice:
    machine: str
    model: str
    winner: Cell | None
    recommendation: Recommendation | None  # of the winner in its column, where speed decides
    rivals: list[tuple[Cell, Comparison]]  # within the budgets, best first, against the winner
    over_budget: list[tuple[Cell, list[Miss]]]  # nearest first
    not_candidates: list[tuple[Cell, str]]

    def as_recommendation(self, objective: Metric) -> Recommendation | None:
        """Also for an objective other than speed, which has no bound."""
        if self.recommendation or not self.winner:
            return self.recommendation
        return Recommendation(
            **self.winner.model_dump(include={"machine", "model", "batch_size", "target"}),
            **registry.scenario_keys(self.winner.spec),
            within=None,
            settled=all(comparison.verdict != "undecided" for _, comparison in self.rivals),
            reason=f"{self.winner.target} is best for {objective.name}.",
        )


def choose(
    results: Results,
    objective: Metric,
    budgets: dict[str, float],
    batch_size: int | None = None,
    rate: float | None = None,
    needs_evidence: bool = False,
) -> list[Choice]:
    """One choice for each machine and model. Budgets are by metric, each in its unit.

    With `needs_evidence`, a lower precision must be judged by data or by a budget for its error,
    even where the model has no data.
    """
    models = by_model(cell for cell in results.cells if batch_size in (None, cell.batch_size))
    if not results.cells:
        raise BadInputError("the results hold no cells")
    if not models:
        sizes = ", ".join(dict.fromkeys(str(cell.batch_size or "mixed") for cell in results.cells))
        raise BadInputError(f"no cell has batch size {batch_size}; the results have {sizes}")
    if rate:
        models = by_model(c for own in models.values() for c in own if fixed_rate(c) == rate)
    if not models:
        rates = ", ".join(f"{each:g}" for each in sorted({*map(fixed_rate, results.cells)} - {0}))
        raise BadInputError(f"no cell has the rate {rate:g}; the results have {rates or 'none'}")
    judged = (
        [_judged(results, c, budgets, needs_evidence) for c in own] for own in models.values()
    )
    return [_choose(results, cells, objective, budgets) for cells in judged]


def _judged(results: Results, cell: Cell, budgets: dict[str, float], needs_evidence: bool) -> Cell:
    max_drop = budgets.get("drop", results.run_of(cell).settings.max_drop)
    unproven = cell.ruled_out or (needs_evidence and cell.lower_precision)
    return cell.judged(max_drop, "drop" in budgets or bool(unproven and "error" not in budgets))


def _choose(
    results: Results, cells: list[Cell], objective: Metric, budgets: dict[str, float]
) -> Choice:
    not_candidates, over_budget, within, costs = [], [], [], {}
    other_traffic = _other_traffic(cells, objective, "p99" in budgets)
    for cell in cells:
        if cell.status != "ok":
            not_candidates.append((cell, f"{cell.status}: {cell.reason}"))
        elif cell.overloaded:
            not_candidates.append((cell, f"overloaded: {cell.overloaded}"))
        elif reason := other_traffic(cell):
            not_candidates.append((cell, reason))
        elif objective.estimate(cell) is None:
            not_candidates.append((cell, f"its {objective.name} was not measured"))
        else:
            costs[id(cell)] = cost_series(results, cell, objective)
            usual = {"drop": results.run_of(cell).settings.max_drop}
            if misses := list(_misses(cell, usual | budgets)):
                over_budget.append((cell, misses))
            else:
                within.append(cell)
    over_budget.sort(key=lambda entry: max(miss.excess for miss in entry[1]))
    # A lighter load is always served sooner, so only the heaviest that fits is compared.
    heaviest = max((fixed_rate(cell) for cell in within), default=0)
    not_candidates += [
        (c, "measured at a lower rate, or with none") for c in within if fixed_rate(c) < heaviest
    ]
    within = _best_first([cell for cell in within if fixed_rate(cell) == heaviest], costs)
    rivals = _against_best(results, within, cells, costs) if within else []
    winner = within[0] if within else None
    why = None
    if winner and objective.name in ("throughput", winner.spec.scenario.metric):
        lossy = [
            cell for cell, misses in over_budget if {m.metric.name for m in misses} == {"drop"}
        ]
        column = columns_of(within + lossy)[0].cells
        methods = [results.run_of(cell).settings for cell in column]
        why = recommend(column, methods)
    machine, model = cells[0].machine, cells[0].model
    return Choice(machine, model, winner, why, rivals, over_budget, not_candidates)


def fixed_rate(cell: Cell) -> float:
    """0 without a `rate`, and for `rate: max`."""
    return cell.spec.rate if isinstance(cell.spec.rate, float) else 0


def _other_traffic(
    cells: list[Cell], objective: Metric, tail: bool
) -> Callable[[Cell], str | None]:
    """Gives why a cell's traffic does not suit the question. `tail` is a budget for p99."""
    measured = [cell for cell in cells if cell.status == "ok"]
    unloaded = any(not cell.spec.scenario.under_load for cell in measured)
    fixed, paced = any(map(fixed_rate, measured)), any(cell.spec.rate for cell in measured)

    def reason(cell: Cell) -> str | None:
        scenario = cell.spec.scenario
        if objective.name == "capacity":
            return None if cell.spec.rate == "max" else "measured without `rate: max`"
        if tail and paced and not cell.spec.rate:
            return "measured without a `rate`, so its p99 has no queue in it"
        if cell.spec.rate == "max" and fixed:
            return "measured under load, which counts for capacity"
        if fixed_rate(cell) and objective.name == "throughput":
            return "its throughput is the rate that it was given"
        if cell.spec.rate and not tail and unloaded:
            return "measured at a rate; give --rate or --max-p99"
        if scenario.under_load and not cell.spec.rate and unloaded:
            counts = objective.name == scenario.metric
            return None if counts else f"measured under load, which counts for {scenario.metric}"
        return None

    return reason


def _best_first(cells: list[Cell], costs: dict[int, Series]) -> list[Cell]:
    """Within a column, cells go by their ratio in shared rounds, as in the grid."""
    order = {}
    for column in columns_of(cells):
        best, ratios = levelled([costs[id(cell)] for cell in column.cells])
        for cell, ratio in zip(column.cells, ratios, strict=True):
            order[id(cell)] = best.shown * ratio, costs[id(cell)] is not best
    return sorted(cells, key=lambda cell: order[id(cell)])


def _against_best(
    results: Results, within: list[Cell], cells: list[Cell], costs: dict[int, Series]
) -> list[tuple[Cell, Comparison]]:
    """Cells of the winner's column are compared as in the grid, so that the two agree."""
    winner, *rivals = within
    alpha = min(alpha_for(results.run_of(cell).settings) for cell in within)
    column = {
        id(cell): costs[id(cell)]
        for cell in cells
        if id(cell) in costs
        and (cell.batch_size, cell.spec.scenario) == (winner.batch_size, winner.spec.scenario)
    }
    near = Comparisons(list(column.values()), alpha)
    far = Comparisons([costs[id(cell)] for cell in within], alpha)
    return [
        (cell, (near if id(cell) in column else far).between(costs[id(cell)], costs[id(winner)]))
        for cell in rivals
    ]


def cost_series(results: Results, cell: Cell, objective: Metric) -> Series:
    """By an objective. For throughput, it is milliseconds an item."""
    if objective.name == cell.spec.scenario.metric and objective.unit != "items/s":
        return speed(cell)
    if objective.of_trial:
        return Series.of(objective.trial_values(cell), [trial.block for trial in cell.trials])
    workload = results.workload_of(cell)
    items = items_per_run(workload.groups, cell.spec.scenario) if workload else 1
    return speed(cell, items)


def _misses(cell: Cell, budgets: dict[str, float]) -> Iterator[Miss]:
    for name, limit in budgets.items():
        metric = METRICS[name]
        measured = metric.estimate(cell)
        if name == "drop":
            if cell.ruled_out:
                loss = cell.quality and cell.quality.loss
                yield Miss(metric, limit, measured, 1 + (loss.value if loss else 1) / (limit or 1))
            continue
        if measured is None:
            worst = math.inf
        elif name == "p99" and (cell.spec.max_p99 or math.inf) <= limit:
            continue  # each of its trials confirmed that on fresh arrivals
        elif measured.interval:
            worst = measured.interval[1]
        else:
            worst = measured.value * metric.spare
        if worst > limit:
            yield Miss(metric, limit, measured, worst / limit if limit else worst)
