"""Format a recommendation in words, and as JSON."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from harness import registry
from harness.messages import times
from harness.protocol.load import SAMPLES_FOR
from harness.report import wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.report.wording import UNKNOWN, figure
from harness.results.cells import Cell, Results, work_of
from harness.results.choice import Choice, Miss
from harness.results.metrics import METRICS, Estimate, Metric, shown_in
from harness.stats.comparisons import Comparison

_LATENCY = METRICS["latency"]


def blocks(results: Results, choices: list[Choice], objective: Metric) -> Iterator[Block]:
    names = {machine.id: machine.name for machine in results.machines}
    for choice in choices:
        where = f" on {names[choice.machine]}" if len(names) > 1 else ""
        yield Heading(f"{choice.model}{where}, for {objective.name}")
        workload = choice.winner and results.workload_of(choice.winner)
        notes = [("Note:", note) for note in workload.notes] if workload else []
        yield Items(_headline(choice, objective) + notes)
        if choice.winner and (close := _close(choice)):
            yield _what_separates(choice.winner, close, objective)
        ruled_out: dict[str, list[Cell]] = {}
        for cell, why in _ruled_out(choice, objective):
            ruled_out.setdefault(why, []).append(cell)
        if ruled_out:
            yield Items([(f"Not {_names(cells)}:", why) for why, cells in ruled_out.items()])
    if by_cost := _by_cost(results, choices, names):
        yield Heading("The cost of a million requests, the cheapest machine first")
        yield Items(by_cost)


def _by_cost(
    results: Results, choices: list[Choice], machines: dict[str, str]
) -> list[tuple[str, str]]:
    """List the winners' costs by machine, comparing only equal work at an equal rate."""
    priced: dict[tuple[str, object], list[Cell]] = {}
    for cell in (choice.winner for choice in choices):
        if cell and cell.cost_per_million:
            at = f", {rate:g} requests/s" if (rate := cell.spec.load.fixed_rate) else ""
            title = f"{cell.model}, {wording.batch(cell.batch_size)}{at}:"
            priced.setdefault((title, work_of(results, cell)), []).append(cell)
    return [
        (
            title,
            "; ".join(
                f"{machines[cell.machine]} {wording.price(cell)}, with {cell.target}"
                for cell in sorted(cells, key=attrgetter("cost_per_million"))
            ),
        )
        for (title, _), cells in priced.items()
        if cells[1:]
    ]


def document(results: Results, choices: list[Choice], objective: Metric) -> dict[str, Any]:
    """Build what `--json` prints. An entry has each field of the cell that holds a metric."""
    fields = {metric.path.partition(".")[0] for metric in METRICS.values() if metric.path} - {
        "spec"
    }

    def entry(cell: Cell, comparison: Comparison | None = None) -> dict[str, Any]:
        measured = objective.estimate(cell)
        return {
            **cell.model_dump(include={"machine", "model", "target", "batch_size"}),
            **registry.request_keys(cell.spec),
            "value": measured and measured.value,
            "interval": measured and measured.interval,
            **cell.model_dump(include=fields | {"warnings", "notes"}),
            "installed_bytes": cell.spec.installed_bytes,
            **(_against_winner(comparison) if comparison else {}),
        }

    picks, unmet = [], []
    for choice in choices:
        ruled_out = [
            {"target": cell.target, "batch_size": cell.batch_size, "reason": why}
            for cell, why in _ruled_out(choice, objective)
        ]
        if choice.winner:
            margin = entry(*choice.rivals[0]) if choice.rivals else None
            close = [entry(*rival) for rival in _close(choice)]
            picked = {**entry(choice.winner), "margin": margin, "level": close}
            if why := choice.recommendation:
                picked |= why.model_dump(include={"within", "settled", "reason", "exact_target"})
            picks.append({**picked, "ruled_out": ruled_out})
        else:
            nearest = entry(choice.over_budget[0][0]) if choice.over_budget else None
            picked = {"machine": choice.machine, "model": choice.model, "nearest": nearest}
            unmet.append({**picked, "ruled_out": ruled_out})
    return {"for": objective.name, "unit": objective.unit, "picks": picks, "unmet": unmet}


def _against_winner(comparison: Comparison) -> dict[str, Any]:
    ratio, interval = comparison.ratio, comparison.interval
    return {"ratio": ratio, "ratio_interval": interval, "verdict": comparison.verdict}


def _close(choice: Choice) -> list[tuple[Cell, Comparison]]:
    return [rival for rival in choice.rivals if rival[1].verdict != "different"]


def _headline(choice: Choice, objective: Metric) -> list[tuple[str, str]]:
    winner = choice.winner
    if winner is None:
        if not choice.over_budget:
            return [("Nothing fits:", "no target has a valid figure")]
        nearest, misses = choice.over_budget[0]
        return [("Nothing fits.", f"The nearest is {_names([nearest])}: {missed(nearest, misses)}")]
    facts = [f"{_names([winner])}: {wording.summary(winner, objective)}"]
    facts += ["error unknown"] if winner.error is None else []
    facts += [wording.quality(winner)] if winner.quality else []
    lines = [("Pick", ", ".join(facts))]
    if winner.cost_per_million:
        lines.append(("Cost:", f"{wording.price(winner)} for a million requests"))
    if choice.recommendation:
        lines.append(("Why:", choice.recommendation.reason))
    # The same target at a larger batch is bound to take longer, so it is no runner-up.
    others = [r for r in choice.rivals if objective != _LATENCY or r[0].target != winner.target]
    if others:
        rival, comparison = others[0]
        unproven = "" if comparison.verdict == "different" else f": {comparison.verdict}"
        margin = f"the next, {_names([rival])}, is {_worse(comparison, objective)}{unproven}"
        lines.append(("Margin:", margin))
    if len(winner.trials) < 2:
        lines.append(("Caution:", "one trial gives no interval; measure with more `trials`"))
    lines += [("Warning:", f"{w.code}: {w.message}; {w.remedy}") for w in winner.warnings]
    return lines + [("Note:", note) for note in winner.notes]


def _what_separates(winner: Cell, close: list[tuple[Cell, Comparison]], objective: Metric) -> Table:
    metrics = shown_in("ties")

    def row(cell: Cell, verdict: str, ratio: str) -> list[str]:
        latency = figure(cell.adjusted_ms) if objective != _LATENCY else UNKNOWN
        figures = (wording.adjusted_number(metric, cell) for metric in metrics)
        return [cell.target, str(cell.batch_size or "mixed"), verdict, ratio, latency, *figures]

    header = ["target", "batch", "", "ratio", "ms", *(m.headings["ties"] for m in metrics)]
    rows = [row(winner, "picked", "")]
    rows += [row(cell, gap.verdict, wording.times(gap.ratio)) for cell, gap in close]
    caption = "What separates those that are tied or undecided (MB; cold start in ms)"
    return Table(caption, header, rows, keys=2).without_unknown_columns()


def _ruled_out(choice: Choice, objective: Metric) -> Iterator[tuple[Cell, str]]:
    for cell, comparison in choice.rivals:
        if comparison.verdict == "different":
            yield cell, _worse(comparison, objective)
    for cell, misses in choice.over_budget:
        yield cell, missed(cell, misses)
    yield from choice.not_candidates


def _names(cells: list[Cell]) -> str:
    sizes: dict[str, list[str]] = {}
    for cell in cells:
        sizes.setdefault(cell.target, []).append(str(cell.batch_size or "mixed"))
    return ", ".join(f"{target} at batch {'/'.join(batches)}" for target, batches in sizes.items())


def _worse(comparison: Comparison, objective: Metric) -> str:
    parts = times(comparison.ratio), objective.worse, wording.bounds(comparison.interval)
    return " ".join(filter(None, parts))


def missed(cell: Cell, misses: list[Miss], advises: bool = True) -> str:
    def sentence(miss: Miss) -> str:
        if miss.metric.name == "drop":
            return str(cell.ruled_out)
        if miss.measured is None:
            needs = SAMPLES_FOR.get(miss.metric.name)
            why = f": it needs {needs:,} requests" if needs else ""
            return f"its {miss.metric.name} is unknown{why}"
        how = "is above"
        if miss.measured.value <= miss.limit:
            how = "may be above" if miss.measured.interval else "from one trial is too close to"
        limit = wording.amount(miss.metric, Estimate(miss.limit, None))
        unsure = advises and how != "is above" and miss.metric.name == "p99"
        advice = ", which more `trials` would settle" if unsure else ""
        measured = wording.amount(miss.metric, miss.measured)
        name = "mean latency" if miss.metric is _LATENCY else miss.metric.name
        return f"{name} {measured} {how} {limit}{advice}"

    return "; ".join(map(sentence, misses))
