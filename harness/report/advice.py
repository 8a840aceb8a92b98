"""Word recommendations, with what separates tied targets and what to run next."""

import shlex
from dataclasses import dataclass

from harness.protocol.load import limits_of
from harness.report import wording
from harness.report.blocks import Items
from harness.results.cells import Cell, Column, Recommendation, Results
from harness.results.metrics import shown_in


@dataclass(frozen=True)
class Advice:
    """Holds a recommendation, with the cells that it names."""

    recommendation: Recommendation
    column: Column

    @property
    def cell(self) -> Cell:
        return self.named(self.recommendation.target)

    def named(self, target: str) -> Cell:
        return next(cell for cell in self.column.cells if cell.target == target)

    @property
    def what_separates(self) -> str:
        """Describe how the equally fast targets differ, or return an empty string."""
        if not (equals := self.recommendation.as_good):
            return ""
        names = wording.listing(equals)
        named = [self.named(target) for target in wording.listed(equals)]
        compared = [
            f"{metric.headings['ties']} {'/'.join(rest)} {wording.unit_of(metric)} against {best}"
            for metric in shown_in("ties")
            for best, *rest in [[wording.adjusted_number(metric, c) for c in (self.cell, *named)]]
            if wording.UNKNOWN not in (best, *rest)
        ]
        verb = ("are" if equals[1:] else "is") if self.recommendation.settled else "may be"
        return ": ".join(filter(None, [f"{names} {verb} as good", ", ".join(compared)])) + "."


def advice_of(results: Results) -> list[Advice]:
    """List the recommendations in the order of the grid."""
    by_key = {recommendation.key: recommendation for recommendation in results.recommendations}
    return [
        Advice(by_key[cell.key], column)
        for column in results.columns()
        for cell in column.cells
        if cell.key in by_key
    ]


def tuned(results: Results) -> set[tuple[str, str]]:
    """Return the (machine, model) pairs that `tune` searched."""
    return {(search.machine, search.model) for search in results.searches}


def items(results: Results, command: list[str] | None = None) -> Items:
    """Word each recommendation. `command` is the `tune` command for the same models, if known."""
    lines = []
    for advice in advice_of(results):
        column = advice.column
        where = f" on {results.machine_of(column).name}" if results.machines[1:] else ""
        text = f"{advice.recommendation.reason} {advice.what_separates}".strip()
        lines.append((f"{column.model}{where}, {wording.place(column)}:", text))
    advised = [advice.column for advice in advice_of(results)]
    lines += [
        (f"{column.model}, {wording.place(column)}:", "no target is shown to meet `max_drop`.")
        for column in results.columns()
        if column.fastest and column not in advised
        if (column.machine, column.model) not in tuned(results)
    ]
    if not lines:
        lines.append(("Nothing to recommend:", "no target has a valid figure."))
    if hint := next_step(results, command):
        lines.append(("Next:", hint))
    return Items(lines)


def next_step(results: Results, command: list[str] | None = None) -> str | None:
    """Give the `tune` command for the same models, and say what it needs to lower the precision."""
    models = [workload for workload in results.workloads if workload.source != "op"]
    if results.searches or not (models and results.recommendations):
        return None
    if any(workload.random_weights for workload in models):
        needs = " With real --weights and --data, it also tries lower precisions."
    elif not all(workload.has_data for workload in models):
        needs = " With --data, it can also prove that a lower precision is safe."
    else:
        needs = ""
    words = command or ["harness", "tune", *shlex.split(results.runs[-1].command)[2:]]
    tune = shlex.join([*words, *_load_flags(results)])
    where = "" if command else " in the results folder"
    return f"tuning finds faster settings and writes a deployment.{needs} Run{where}: {tune}"


def _load_flags(results: Results) -> list[str]:
    """Return the flags that make `tune`, which takes one load, aim at the heaviest of the run."""
    cells = [cell for cell in results.cells if cell.is_valid]
    if searched := next((cell.spec for cell in cells if cell.spec.rate == "max"), None):
        flags = [(f"--max-{name}", f"{limit:g}ms") for name, limit in limits_of(searched).items()]
        return ["--for", searched.load.metric, *(word for flag in flags for word in flag)]
    if rate := max(cell.spec.load.fixed_rate for cell in cells):
        return ["--rate", f"{rate:g}"]
    return ["--for", "throughput"] if all(cell.spec.concurrency for cell in cells) else []
