"""Choose a stack for each model: the best by one objective among those within the budgets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from harness.errors import BadInputError
from harness.results.cells import Cell, Interval, Results, by_model
from harness.results.figures import items_a_run
from harness.results.ranking import alpha_for, speed
from harness.results.statistics import Comparison, Comparisons, Series, interval

Objective = Literal["latency", "throughput", "memory", "cold-start"]
Quantity = Literal["latency", "memory", "error"]

# One trial has no interval. It meets a budget with this factor to spare.
_SPARE = {"latency": 2, "memory": 1.1}


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None


@dataclass(frozen=True)
class Miss:
    """A budget that a cell does not meet, or is not known to."""

    quantity: Quantity
    limit: float
    measured: Estimate | None
    excess: float  # the factor by which it would have to improve


@dataclass(frozen=True)
class Choice:
    machine: str
    model: str
    winner: Cell | None
    rivals: list[tuple[Cell, Comparison]]  # within the budgets, best first, against the winner
    over_budget: list[tuple[Cell, list[Miss]]]  # nearest first
    not_candidates: list[tuple[Cell, str]]


def choose(
    results: Results,
    objective: Objective,
    budgets: dict[Quantity, float],
    batch_size: int | None = None,
) -> list[Choice]:
    """One choice for each machine and model. Budgets are in milliseconds, bytes and L2 error."""
    models = by_model(cell for cell in results.cells if batch_size in (None, cell.batch_size))
    if not results.cells:
        raise BadInputError("the results hold no cells")
    if not models:
        sizes = ", ".join(dict.fromkeys(str(cell.batch_size or "mixed") for cell in results.cells))
        raise BadInputError(f"no cell has batch size {batch_size}; the results have {sizes}")
    return [_choose(results, cells, objective, budgets) for cells in models.values()]


def estimate(cell: Cell, objective: Objective) -> Estimate | None:
    """In milliseconds, items a second or bytes. None where it was not measured."""
    if objective == "throughput":
        return Estimate(cell.items_per_s, cell.items_per_s_interval) if cell.items_per_s else None
    values = trial_values(cell, objective)
    return Estimate(sum(values) / len(values), interval(values)) if values else None


def trial_values(cell: Cell, objective: Objective) -> list[float]:
    """Memory is what a deployment must provide: the whole process at its peak, and the device's."""
    values: list[float | None]
    if objective == "memory":
        values = [
            (peak := trial.rss_bytes.get("peak")) and peak + (trial.device_memory_bytes or 0)
            for trial in cell.trials
        ]
    elif objective == "cold-start":
        values = [trial.cold_start_ms for trial in cell.trials]
    else:
        values = [trial.mean_ms for trial in cell.trials]
    known = [value for value in values if value]
    return known if len(known) == len(values) else []


def _choose(
    results: Results, cells: list[Cell], objective: Objective, budgets: dict[Quantity, float]
) -> Choice:
    unloaded = any(cell.status == "ok" and not cell.spec.concurrency for cell in cells)
    not_candidates, over_budget, within, costs = [], [], [], {}
    for cell in cells:
        if cell.status != "ok":
            not_candidates.append((cell, f"{cell.status}: {cell.reason}"))
        elif cell.spec.concurrency and unloaded and objective != "throughput":
            not_candidates.append((cell, "measured under load, which counts for throughput"))
        elif estimate(cell, objective) is None:
            not_candidates.append((cell, f"its {objective} was not measured"))
        else:
            costs[id(cell)] = _cost(results, cell, objective)
            if misses := list(_misses(cell, budgets)):
                over_budget.append((cell, misses))
            else:
                within.append(cell)
    over_budget.sort(key=lambda entry: max(miss.excess for miss in entry[1]))
    within.sort(key=lambda cell: costs[id(cell)].shown)
    rivals = _against_best(results, within, cells, costs) if within else []
    winner = within[0] if within else None
    return Choice(cells[0].machine, cells[0].model, winner, rivals, over_budget, not_candidates)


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
        and (cell.batch_size, cell.spec.concurrency) == (winner.batch_size, winner.spec.concurrency)
    }
    near = Comparisons(list(column.values()), alpha)
    far = Comparisons([costs[id(cell)] for cell in within], alpha)
    return [
        (cell, (near if id(cell) in column else far).between(costs[id(cell)], costs[id(winner)]))
        for cell in rivals
    ]


def _cost(results: Results, cell: Cell, objective: Objective) -> Series:
    if objective != "throughput":
        return Series.of(trial_values(cell, objective), [trial.block for trial in cell.trials])
    workload = results.workload_of(cell)
    items = items_a_run(workload.groups, bool(cell.spec.concurrency)) if workload else 1
    return speed(cell, items)


def _misses(cell: Cell, budgets: dict[Quantity, float]) -> Iterator[Miss]:
    for quantity, limit in budgets.items():
        if quantity == "error":
            measured = None if cell.error is None else Estimate(cell.error, None)
        else:
            measured = estimate(cell, quantity)
        if measured is None:
            worst = math.inf
        elif measured.interval:
            worst = measured.interval[1]
        else:
            worst = measured.value * _SPARE.get(quantity, 1)
        if worst > limit:
            yield Miss(quantity, limit, measured, worst / limit if limit else worst)
