"""The recommendation of a tuned model, which goes by the search's objective and budgets."""

from dataclasses import replace

from harness.results.cells import Cell, Recommendation, Results
from harness.results.choice import Choice, choose, cost_series
from harness.results.metrics import METRICS
from harness.results.records import Goal, Search
from harness.stats.comparisons import ratio_of


def choice_of(results: Results, goal: Goal) -> Choice | None:
    """Among one model's cells. Unlike `pick`, it never takes a lower precision on trust."""
    if not results.cells:
        return None
    objective = METRICS[goal.objective]
    [choice] = choose(results, objective, goal.budgets, needs_evidence=True)
    if choice.winner and choice.winner.lower_precision:
        near = 1 + results.run_of(choice.winner).settings.close_enough
        # A lower precision must gain something for what it may lose.
        if any(gap.ratio <= near and not cell.lower_precision for cell, gap in choice.rivals):
            cells = [cell for cell in results.cells if not cell.lower_precision]
            [exact] = choose(results.replace(cells=cells), objective, goal.budgets)
            return replace(
                exact, over_budget=choice.over_budget, not_candidates=choice.not_candidates
            )
    return choice


def confirmed(results: Results, search: Search) -> Results:
    """The cells that a search led to."""
    own = [c for c in results.cells if (c.machine, c.model) == (search.machine, search.model)]
    return results.replace(cells=own)


def baseline_of(results: Results, search: Search) -> Cell | None:
    cells = confirmed(results, search).cells
    return next(
        (c for c in cells if (c.batch_size, c.target) == search.baseline and c.trials), None
    )


def with_searches(results: Results, searches: list[Search]) -> Results:
    tuned = {(search.machine, search.model) for search in searches}
    kept = [each for each in results.recommendations if (each.machine, each.model) not in tuned]
    found = [each for search in searches if (each := _recommendation(results, search))]
    return results.replace(searches=searches, recommendations=kept + found)


def _recommendation(results: Results, search: Search) -> Recommendation | None:
    objective, baseline = METRICS[search.goal.objective], baseline_of(results, search)
    choice = choice_of(confirmed(results, search), search.goal)
    if not (choice and choice.winner and (found := choice.as_recommendation(objective))):
        return None
    if baseline is None or is_same(baseline, choice.winner) or not objective.estimate(baseline):
        return found.replace(baseline=None, gain=None)
    gain = ratio_of(*(cost_series(results, each, objective) for each in (baseline, choice.winner)))
    return found.replace(baseline=baseline.target, gain=gain)


def is_same(a: Cell | None, b: Cell) -> bool:
    return a is not None and (a.batch_size, a.target) == (b.batch_size, b.target)
