"""What `tune` found, in a few lines, and every candidate that it tried."""

from collections.abc import Iterator

from harness.quality.verdict import samples_without_a_change
from harness.report import wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.report.pick import missed, shown_as, tail_of
from harness.report.wording import UNKNOWN
from harness.results.cells import Cell, Results
from harness.results.choice import Choice
from harness.results.metrics import METRICS
from harness.results.recommendation import ENGINES, times
from harness.results.records import Outcome, Search, Tried
from harness.results.tuned import baseline_of, choice_of, confirmed, is_same

_RULED_OUT: dict[Outcome, str] = {
    "inaccurate": "Not accurate enough:",
    "over_budget": "Over budget:",
    "failed": "Did not run:",
}
_GAINS = {"memory": "less memory than", "cold-start": "sooner to start than"}
_WORTH_PROVING = 1.05


def blocks(results: Results) -> Iterator[Block]:
    for search in results.searches:
        yield Heading(f"{search.model}, tuned for {search.goal.objective}")
        yield Items(lines(results, search))


def lines(results: Results, search: Search) -> list[tuple[str, str]]:
    choice = choice_of(confirmed(results, search), search.goal)
    winner = choice.winner if choice else None
    found = list(_winner(results, search, choice, winner) if choice and winner else _none(choice))
    for outcome, label in _RULED_OUT.items():
        if own := [each for each in search.candidates if each.outcome == outcome]:
            more = f", and {len(own) - 1} more" if own[1:] else ""
            found.append((label, f"{_name(own[0])} ({own[0].reason}){more}."))
    found += _unproven(results, search, winner)
    tried = f"{len(search.candidates)} of {search.space:,} candidates"
    ending = "none of the others is likely to win" if search.finished else "--resume goes on"
    return [*found, ("Searched:", f"{tried}; {ending}.")]


def _winner(
    results: Results, search: Search, choice: Choice, winner: Cell
) -> Iterator[tuple[str, str]]:
    objective = METRICS[search.goal.objective]
    facts = [shown_as(objective.estimate(winner), objective, telling=True)]
    facts += [f"latency {wording.figure(winner.mean_ms)} ms"] if objective.name != "latency" else []
    facts += tail_of(winner)
    trials = f"{len(winner.trials)} fresh trials" if winner.trials[1:] else "one fresh trial"
    yield "Deploy:", f"{_name(winner)}: {', '.join(facts)}, in {trials}."
    [found] = [
        r for r in results.recommendations if (r.machine, r.model) == (winner.machine, winner.model)
    ]
    baseline = baseline_of(results, search)
    if is_same(baseline, winner):
        yield "Gain:", "none: this is the model as given, and nothing confirmed is better."
    elif baseline and found.gain:
        figure = shown_as(objective.estimate(baseline), objective, telling=True)
        gain = f"{times(found.gain)} {_GAINS.get(objective.name, 'faster than')}"
        yield "Gain:", f"{gain} the model as given, on {baseline.target}: {figure}."
    yield "Accuracy:", _accuracy(results, winner)
    for rival, comparison in [each for each in choice.rivals if not is_same(baseline, each[0])][:1]:
        unproven = "" if comparison.verdict == "different" else f" ({comparison.verdict})"
        yield (
            "Runner-up:",
            f"{_name(rival)}, {times(comparison.ratio)} {objective.worse}{unproven}.",
        )
    yield from (("Warning:", f"{each.message}; {each.remedy}.") for each in winner.warnings)
    workload = results.workload_of(winner)
    notes = (winner.notes if winner.lower_precision else []) + (workload.notes if workload else [])
    notes += [ENGINES] if winner.generation else []
    yield from (("Note:", f"{note}.") for note in notes)


def _accuracy(results: Results, cell: Cell) -> str:
    error = "not checked" if cell.error is None else f"within {wording.error(cell.error)}"
    if not (found := cell.quality):
        return f"its outputs are {error}{'' if cell.error is None else ' of the reference'}."
    text = f"{wording.quality(cell)}, against the reference's {found.reference_score:.1%}, on "
    text += f"{found.samples:,} samples that did not guide the search"
    return (
        f"{text}; {found.reason}." if cell.lower_precision or not found.labels_fit else f"{text}."
    )


def _none(choice: Choice | None) -> Iterator[tuple[str, str]]:
    if choice and choice.over_budget:
        nearest, misses = choice.over_budget[0]
        yield "Nothing fits.", f"The nearest is {_name(nearest)}: {missed(nearest, misses)}."
    else:
        yield "Nothing to deploy:", "no candidate is confirmed."


def _unproven(results: Results, search: Search, winner: Cell | None) -> list[tuple[str, str]]:
    """What the lower precisions would gain, and how to prove them."""
    costs = {(each.batch_size, each.target): each.cost for each in search.candidates}
    cost = costs.get((winner.batch_size, winner.target)) if winner else None
    gains: dict[str, str] = {}
    for each in search.candidates:
        if each.outcome != "unproven" or not each.cost:
            continue
        if not cost:
            gains.setdefault(each.precision, f"{each.target}, since {each.reason}")
        elif cost / each.cost > _WORTH_PROVING:
            facts = f"about {times(cost / each.cost)}, error {wording.error(each.error)}"
            gains.setdefault(each.precision, f"{each.target} would gain {facts}")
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
            each.target,
            str(each.batch_size or "mixed"),
            wording.cost(each.cost, objective) if each.cost else UNKNOWN,
            UNKNOWN if each.score is None else f"{each.score:.1%}",
            wording.error(each.error),
            "front" if each in best else "",
            each.reason or "",
        ]
        for each in search.candidates
    ]
    header = ["target", "batch", objective.name, "score", "error", "", "ruled out, since"]
    caption = "Every candidate, as the search's short looks saw it"
    return Table(caption, header, rows, keys=2, numeric=False).without_unknown_columns()


def placed(search: Search) -> list[tuple[Tried, float, float]]:
    """Each candidate with its cost and its loss: its score, negated, or else its error."""
    scored = any(each.score is not None for each in search.candidates)
    losses = [(c, c.score and -c.score if scored else c.error) for c in search.candidates]
    return [(each, each.cost, own) for each, own in losses if each.cost and own is not None]


def front(search: Search) -> list[Tried]:
    """Those that no other beats in both speed and quality, the fastest first."""
    found: list[tuple[Tried, float]] = []
    for each, _, own in sorted(placed(search), key=lambda point: point[1:]):
        found += [(each, own)] if not found or own < found[-1][1] else []
    return [each for each, _ in found]


def _name(cell: Cell | Tried) -> str:
    return (
        cell.target
        if cell.batch_size == 1
        else f"{cell.target} at {wording.batch(cell.batch_size)}"
    )
