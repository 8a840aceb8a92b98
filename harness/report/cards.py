"""The report's first screen: for each recommendation, what a buyer of hardware asks."""

from dataclasses import dataclass

from harness.report import wording
from harness.report.advice import Advice, memory_of
from harness.results.cells import Cell
from harness.results.recommendation import times


@dataclass(frozen=True)
class Fact:
    name: str
    value: str
    detail: str


@dataclass(frozen=True)
class Card:
    advice: Advice
    facts: list[Fact]
    doubts: list[str]  # why the run may not be trusted


def card(advice: Advice, titles: dict[str, str]) -> Card:
    """`titles` names the warnings and the statuses."""
    cell, found = advice.cell, advice.recommendation
    bounds = wording.bounds(cell.interval_ms).strip("()")
    facts = [
        Fact("Latency", f"{wording.figure(cell.mean_ms)} ms", f"95%: {bounds}" if bounds else ""),
        Fact(
            "Load" if isinstance(cell.spec.rate, float) else "Capacity",
            f"{wording.figure(cell.items_per_s)} items/s",
            advice.column.scenario.qualifier or "one request at a time",
        ),
        Fact("Memory", f"{wording.megabytes(memory_of(cell))} MB", "whole process, at its peak"),
        _fidelity(cell),
    ]
    if cell.spec.rate:
        p99, ends = cell.percentiles_ms.get("p99"), cell.percentile_intervals_ms.get("p99")
        spread = wording.bounds(ends).strip("()") if p99 else "too few requests"
        facts.insert(1, Fact("p99", f"{wording.figure(p99)} ms", spread))
    if made := cell.generation:
        detail = f"the first after {wording.figure(made.ttft_ms)} ms"
        facts[1] = Fact("Generation", f"{wording.figure(made.tokens_per_s)} tokens/s", detail)
    if cell.cost_per_million:
        facts.append(Fact("Cost", wording.price(cell), "for a million requests"))
    if found.gain and found.baseline:
        titled = (c.spec.title for c in advice.column.cells if c.target == found.baseline)
        over = next(
            (f"Gain over plain {title}" for title in titled), "Gain over the model as given"
        )
        facts.append(Fact(over, f"{times(found.gain)} faster", found.baseline))
    return Card(advice, facts, _doubts(advice, titles))


def _fidelity(cell: Cell) -> Fact:
    if found := cell.quality:
        misfit = "" if found.labels_fit else ", so the labels prove nothing"
        detail = f"the reference has {found.reference_score:.1%}{misfit}"
        detail += f"; {found.changed:.1%} of answers changed"
        return Fact("Quality", wording.quality(cell), detail)
    if cell.error is None:
        return Fact("Fidelity", "not checked", "")
    agreement = cell.top1_agreement
    detail = "" if agreement is None else f"; top-1 agreement {agreement:.0%}"
    return Fact("Fidelity", f"error {wording.error(cell.error)}", f"against the reference{detail}")


def _doubts(advice: Advice, titles: dict[str, str]) -> list[str]:
    """A rival that was disturbed, or that failed, may be the better target."""
    targets: dict[str, list[str]] = {}
    for cell in advice.column.cells:
        broken = cell.status not in ("ok", "skipped", "unavailable", "unsupported")
        for code in [cell.status] if broken else [warning.code for warning in cell.warnings]:
            targets.setdefault(titles.get(code, code), []).append(cell.target)
    doubts = [f"{title} ({wording.listing(names)})" for title, names in targets.items()]
    if advice.cell.lower_precision and not advice.cell.quality:
        doubts.append(f"The quality of {advice.cell.lower_precision} was not measured on data")
    return doubts + ([] if advice.recommendation.settled else ["The lead is not settled"])
