"""Summarise what `tune` found, and list every candidate that it tried."""

import math
import re
import shlex
from collections.abc import Iterator

from harness.messages import times
from harness.protocol.load import SAMPLES_FOR
from harness.quality.verdict import samples_without_a_change
from harness.report import machines, wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.report.pick import missed
from harness.report.wording import UNKNOWN
from harness.results.cells import Cell, Results
from harness.results.choice import Choice, choose_tuned
from harness.results.figures import items_per_run
from harness.results.metrics import METRICS, Estimate
from harness.results.records import Outcome, Search, Tried

BY_COST = "The cost of a million samples"
_RULED_OUT: dict[Outcome, str] = {
    "inaccurate": "Not accurate enough:",
    "over_budget": "Over budget:",
    "failed": "Did not run:",
    "unavailable": "Could not be installed:",
}
_GAINS = {"memory": "less memory than", "cold-start": "sooner to start than"}
_SET_BY_TUNE = re.compile("`(runs|trials|duration)`")  # so it is no use to advise on these
_WORTH_PROVING = 1.05
_MOST_ACTIVITIES, _USUAL_MINUTES = 4, 5


def blocks(results: Results, command: list[str] | None = None) -> Iterator[Block]:
    """Summarise each search. `command` goes on with them, if their folder is known."""
    for search in results.searches:
        yield Heading(f"{title(results, search)}, tuned for {search.goal.objective}")
        yield Items(lines(results, search, command))
    if by_cost := cheapest(results):
        yield Heading(BY_COST)
        yield Items(by_cost)


def title(results: Results, search: Search) -> str:
    where = f" on {machines.names(results)[search.machine]}" if results.machines[1:] else ""
    return search.model + where


def cheapest(results: Results) -> list[tuple[str, str]]:
    """Rank each model's tuned stacks by cost, where it was tuned on several machines."""
    names, winners = machines.names(results), dict[tuple[str, str], list[Cell]]()
    for search in results.searches:
        for cell in results.of_search(search).cells:
            if cell.recommended and (workload := results.workload_of(cell)):
                winners.setdefault((search.model, workload.identity), []).append(cell)
    items = []
    for (model, _), cells in winners.items():
        costs = [(_cost(results, cell), cell) for cell in cells if cell.cost_per_million]
        if not costs or not cells[1:]:
            continue
        (least, best), *others = sorted(costs, key=lambda pair: pair[0].value)
        parts = [f"{names[best.machine]} with {_name(best)}, at {wording.figure(least.value)}"]
        for cost, cell in others:
            apart = least.interval and cost.interval and least.interval[1] < cost.interval[0]
            parts.append(
                f"{names[cell.machine]} with {_name(cell)} costs {times(cost.value / least.value)} "
                f"as much{'' if apart else ' (undecided)'}"
            )
        parts += [f"{names[c.machine]} has no hourly cost" for c in cells if not c.cost_per_million]
        items.append((f"Cheapest for {model}:", f"{'; '.join(parts)}."))
    return items


def _cost(results: Results, cell: Cell) -> Estimate:
    """Estimate the cost of a million samples, since the winners' batch sizes may differ."""
    workload = results.workload_of(cell)
    assert workload and cell.cost_per_million and cell.items_per_s
    cost = cell.cost_per_million / items_per_run(workload.groups, cell.spec.load)
    if cell.spec.load.fixed_rate:
        return Estimate(cost, (cost, cost))
    rates, hourly = cell.items_per_s_interval, cost * cell.items_per_s
    return Estimate(cost, rates and (hourly / rates[1], hourly / rates[0]))


def lines(
    results: Results, search: Search, command: list[str] | None = None
) -> list[tuple[str, str]]:
    choice = choose_tuned(results.of_search(search), search.goal)
    winner = choice.winner if choice else None
    items = list(_winner(results, search, choice, winner) if choice and winner else _none(choice))
    for outcome, label in _RULED_OUT.items():
        if matching := [tried for tried in search.candidates if tried.outcome == outcome]:
            more = f", and {len(matching) - 1} more" if matching[1:] else ""
            items.append((label, f"{_name(matching[0])} ({matching[0].reason}){more}."))
    items += _unproven(results, search, winner)
    tried = f"{len(search.candidates)} of {search.space:,} candidates"
    if search.untried and not search.finished:
        tried += f", and none yet on {', '.join(search.untried)}"
    if search.finished:
        others = "; none of the others is likely to win" * (len(search.candidates) < search.space)
        return [*items, ("Searched:", f"{tried}{others}.")]
    return [*items, ("Searched:", f"{tried}; a better one may be left."), *_rest(search, command)]


def _rest(search: Search, command: list[str] | None) -> Iterator[tuple[str, str]]:
    """Say what used the time of an unfinished search, and how to go on."""
    longest = sorted(search.spent.items(), key=lambda item: -item[1])[:_MOST_ACTIVITIES]
    if longest:
        yield "Time:", "; ".join(f"{seconds:.0f} s for {what}" for what, seconds in longest) + "."
    minutes = max(_USUAL_MINUTES, math.ceil(2 * sum(search.spent.values()) / 60))
    words = shlex.join([*(command or ["harness", "tune", "."]), "--time", f"{minutes}m"])
    yield "Next:", f"to go on, run{'' if command else ' in the results folder'}: {words}"


def _winner(
    results: Results, search: Search, choice: Choice, winner: Cell
) -> Iterator[tuple[str, str]]:
    objective = METRICS[search.goal.objective]
    figures = wording.summary(winner, objective, hide_wide=True)
    trials = f"{len(winner.trials)} fresh trials" if winner.trials[1:] else "one fresh trial"
    yield "Deploy:", f"{_name(winner)}: {figures}, in {trials}.{_caution(results, winner)}"
    [recommendation] = [
        r for r in results.recommendations if (r.machine, r.model) == (winner.machine, winner.model)
    ]
    baseline = results.baseline_of(search)
    if baseline and baseline.key == winner.key:
        yield "Gain:", "none: this is the model as given, and nothing confirmed is better."
    elif baseline and recommendation.gain:
        figure = wording.amount(objective, objective.adjusted(baseline), hide_wide=True)
        gain = f"{times(recommendation.gain)} {_GAINS.get(objective.name, 'faster than')}"
        yield "Gain:", f"{gain} the model as given, on {baseline.target}: {figure}."
    yield "Accuracy:" if winner.quality else "Output error:", _accuracy(results, winner)
    rivals = [
        (cell, gap) for cell, gap in choice.rivals if not baseline or cell.key != baseline.key
    ]
    for rival, comparison in rivals[:1]:
        unproven = "" if comparison.verdict == "different" else f" ({comparison.verdict})"
        yield (
            "Runner-up:",
            f"{_name(rival)}, {times(comparison.ratio)} {objective.worse}{unproven}.",
        )
    for warning in winner.warnings:
        remedy = "" if _SET_BY_TUNE.search(warning.remedy) else f"; {warning.remedy}"
        yield "Warning:", f"{warning.message}{remedy}."
    workload = results.workload_of(winner)
    notes = [note for note in winner.notes if winner.lower_precision]
    notes = [note for note in notes if not _SET_BY_TUNE.search(note)]
    notes += [*_lack_of_p99(winner), *(workload.notes if workload else [])]
    notes += [] if winner.quality else winner.spec.workload.caveats(winner)
    yield from (("Note:", f"{note}.") for note in notes)


def _caution(results: Results, cell: Cell) -> str:
    """Say so where a lower precision has met nothing but noise."""
    workload = results.workload_of(cell)
    if cell.quality or not (cell.lower_precision and workload and workload.has_random_inputs):
        return ""
    calibrated = "calibrated and " * any("calibrated on random" in note for note in cell.notes)
    return (
        f" Its {cell.lower_precision} was {calibrated}checked on random inputs only, so it may "
        "answer real ones wrongly; give --data before you ship it."
    )


def _lack_of_p99(cell: Cell) -> Iterator[str]:
    if (rate := cell.spec.load.fixed_rate) and "p99" not in cell.percentiles_ms:
        seconds = SAMPLES_FOR["p99"] / rate
        yield (
            f"a p99 needs {SAMPLES_FOR['p99']:,} requests, which take {seconds:,.0f} s at this "
            f"rate; a new tuning with --time {math.ceil(4 * seconds / 60)}m has room for them"
        )


def _accuracy(results: Results, cell: Cell) -> str:
    error = "not checked" if cell.error is None else f"within {wording.error(cell.error)}"
    if not (quality := cell.quality):
        workload = results.workload_of(cell)
        where = ", on random inputs" if workload and workload.has_random_inputs else ""
        return (
            f"its outputs are {error}{'' if cell.error is None else f' of the reference{where}'}."
        )
    text = f"{wording.quality(cell)} ({wording.against_reference(quality)}), on "
    text += f"{quality.samples:,} samples that did not guide the search"
    return (
        f"{text}; {quality.reason}."
        if cell.lower_precision or not quality.labels_fit
        else f"{text}."
    )


def _none(choice: Choice | None) -> Iterator[tuple[str, str]]:
    if choice and choice.over_budget:
        nearest, misses = choice.over_budget[0]
        yield (
            "Nothing fits.",
            f"The nearest is {_name(nearest)}: {missed(nearest, misses, advises=False)}.",
        )
    else:
        yield "Nothing to deploy:", "no candidate is confirmed."


def _unproven(results: Results, search: Search, winner: Cell | None) -> list[tuple[str, str]]:
    """Say what the unproven lower precisions would gain, and how to prove them."""
    costs = {
        (candidate.batch_size, candidate.target): candidate.cost for candidate in search.candidates
    }
    cost = costs.get((winner.batch_size, winner.target)) if winner else None
    gains: dict[str, str] = {}
    for candidate in search.candidates:
        if candidate.outcome != "unproven" or not candidate.cost:
            continue
        if not cost:
            gains.setdefault(candidate.precision, f"{candidate.target}, since {candidate.reason}")
        elif cost / candidate.cost > _WORTH_PROVING:
            facts = f"about {times(cost / candidate.cost)}, error {wording.error(candidate.error)}"
            gains.setdefault(candidate.precision, f"{candidate.target} would gain {facts}")
    how = "give --data with real samples, or allow an error with --max-error"
    if search.samples:
        least = samples_without_a_change(results.runs[-1].settings.max_drop)
        more = f"at least {least:,}" if least and least > search.samples else "more"
        how = (
            f"{more} samples must be scored, where {search.samples:,} are, or --max-drop be larger"
        )
    return [("Not proven:", f"{'; '.join(gains.values())}. To prove that, {how}.")] if gains else []


def candidates(search: Search) -> Table:
    objective, best = METRICS[search.goal.objective], front(search)
    rows = [
        [
            candidate.target,
            str(candidate.batch_size or "mixed"),
            wording.cost(candidate.cost, objective) if candidate.cost else UNKNOWN,
            UNKNOWN if candidate.score is None else f"{candidate.score:.1%}",
            wording.error(candidate.error),
            "front" if candidate in best else "",
            candidate.reason or "",
        ]
        for candidate in search.candidates
    ]
    header = ["target", "batch", objective.name, "score", "error", "", "ruled out, since"]
    caption = "Every candidate, as the screening rounds measured it"
    return Table(caption, header, rows, keys=2, numeric=False).without_unknown_columns()


def placed(search: Search) -> list[tuple[Tried, float, float]]:
    """List each candidate with its cost and its loss, which is its negated score or its error."""
    scored = any(candidate.score is not None for candidate in search.candidates)
    losses = [(c, c.score and -c.score if scored else c.error) for c in search.candidates]
    return [
        (candidate, candidate.cost, loss)
        for candidate, loss in losses
        if candidate.cost and loss is not None
    ]


def front(search: Search) -> list[Tried]:
    """List the Pareto front of speed and quality, the fastest first."""
    pareto: list[tuple[Tried, float]] = []
    for candidate, _, loss in sorted(placed(search), key=lambda point: point[1:]):
        pareto += [(candidate, loss)] if not pareto or loss < pareto[-1][1] else []
    return [candidate for candidate, _ in pareto]


def _name(cell: Cell | Tried) -> str:
    return (
        cell.target
        if cell.batch_size == 1
        else f"{cell.target} at {wording.batch(cell.batch_size)}"
    )
