"""A recommendation in words, and as JSON."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from harness import registry
from harness.protocol.load import SAMPLES_FOR
from harness.report import wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.report.wording import UNKNOWN, figure, megabytes
from harness.results.cells import Cell, Results, work_of
from harness.results.choice import Choice, Miss, fixed_rate
from harness.results.metrics import METRICS, Estimate, Metric, Unit
from harness.results.recommendation import times
from harness.stats.comparisons import Comparison

_UNITS: dict[Unit, tuple[str, Callable[[float], str]]] = {
    "ms": (" ms", figure),
    "items/s": (" items/s", figure),
    "requests/s": (" requests/s", figure),
    "bytes": (" MB", megabytes),
    "%": (" points", lambda share: f"{100 * share:.1f}"),
    "": ("", wording.error),
}
_LATENCY, _MEMORY = METRICS["latency"], METRICS["memory"]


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
    """Only the same requests are compared, at the same rate or else flat out."""
    priced: dict[tuple[str, object], list[Cell]] = {}
    for cell in (choice.winner for choice in choices):
        if cell and cell.cost_per_million:
            at = f", {rate:g} requests/s" if (rate := fixed_rate(cell)) else ""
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
    """What `--json` prints."""

    def entry(cell: Cell, comparison: Comparison | None = None) -> dict[str, Any]:
        measured = objective.estimate(cell)
        return {
            **cell.model_dump(include={"machine", "model", "target", "batch_size"}),
            **registry.scenario_keys(cell.spec),
            "value": measured and measured.value,
            "interval": measured and measured.interval,
            **cell.model_dump(include={"mean_ms", "items_per_s", "error", "cold_start_ms"}),
            **cell.model_dump(include={"peak_rss_bytes", "device_memory_bytes", "warnings"}),
            **cell.model_dump(include={"notes", "quality", "generation", "percentiles_ms"}),
            **cell.model_dump(include={"capacity_per_s", "cost_per_million"}),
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
            found = {**entry(choice.winner), "margin": margin, "level": close}
            if why := choice.recommendation:
                found |= why.model_dump(include={"within", "settled", "reason", "exact_target"})
            picks.append({**found, "ruled_out": ruled_out})
        else:
            nearest = entry(choice.over_budget[0][0]) if choice.over_budget else None
            found = {"machine": choice.machine, "model": choice.model, "nearest": nearest}
            unmet.append({**found, "ruled_out": ruled_out})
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
    facts = [f"{_names([winner])}: {shown_as(objective.estimate(winner), objective)}"]
    if objective != _LATENCY:
        facts.append(f"latency {figure(winner.mean_ms)} ms")
    facts += tail_of(winner)
    if made := winner.generation:
        facts.append(f"first token {figure(made.ttft_ms)} ms, {figure(made.tokens_per_s)} tokens/s")
    if objective != _MEMORY and (memory := _MEMORY.estimate(winner)):
        facts.append(f"{megabytes(memory.value)} MB")
    facts.append(f"error {'unknown' if winner.error is None else wording.error(winner.error)}")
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


def tail_of(cell: Cell) -> list[str]:
    """Its highest percentile, where that says something."""
    tail = [f"{name} {figure(value)} ms" for name, value in cell.percentiles_ms.items()][1:]
    if cell.spec.scenario.under_load:
        return tail[-1:]
    return [f"{tail[-1]} with no queue"] if "p99" in cell.percentiles_ms else []


def _what_separates(winner: Cell, close: list[tuple[Cell, Comparison]], objective: Metric) -> Table:
    def row(cell: Cell, verdict: str, ratio: str) -> list[str]:
        memory = _MEMORY.estimate(cell)
        return [
            cell.target,
            str(cell.batch_size or "mixed"),
            verdict,
            ratio,
            figure(cell.mean_ms) if objective != _LATENCY else UNKNOWN,
            megabytes(memory.value if memory else None),
            figure(cell.cold_start_ms),
            megabytes(cell.spec.installed_bytes),
        ]

    header = ["target", "batch", "", "ratio", "ms", "memory", "cold start", "installed"]
    rows = [row(winner, "picked", "")]
    rows += [row(cell, each.verdict, wording.times(each.ratio)) for cell, each in close]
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
    return ", ".join(f"{target} at batch {'/'.join(own)}" for target, own in sizes.items())


def _worse(comparison: Comparison, objective: Metric) -> str:
    parts = times(comparison.ratio), objective.worse, wording.bounds(comparison.interval)
    return " ".join(filter(None, parts))


def shown_as(measured: Estimate | None, metric: Metric, telling: bool = False) -> str:
    """With `telling`, an interval so wide that it says nothing is left out."""
    if measured is None:
        return "unknown"
    unit, shown = _UNITS[metric.unit]
    between = " to " if metric.unit == "%" else "-"
    interval = wording.telling_interval(measured.interval) if telling else measured.interval
    ends = f" ({between.join(map(shown, interval))})" if interval else ""
    return shown(measured.value) + unit + ends


def missed(cell: Cell, misses: list[Miss]) -> str:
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
        limit = shown_as(Estimate(miss.limit, None), miss.metric)
        unsure = how != "is above" and miss.metric.name == "p99"
        advice = ", which more `trials` would settle" if unsure else ""
        return f"{miss.metric.name} {shown_as(miss.measured, miss.metric)} {how} {limit}{advice}"

    return "; ".join(map(sentence, misses))
