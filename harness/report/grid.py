"""Format the full comparison grid, for `grid.md` and for the terminal with --verbose."""

import math
from collections.abc import Iterator
from statistics import fmean

from harness.report import advice, compare, details, machines, tuning, wording
from harness.report.blocks import Block, Heading, Items, Table, markdown
from harness.results.cells import Cell, Results, by_model
from harness.results.changes import model_changes
from harness.results.records import CellWarning, WorkloadRecord

MARKS = {
    "unavailable": "n/a", "unsupported": "unsup.", "skipped": "skip", "failed": "FAIL",
    "crashed": "CRASH", "timeout": "TIMEOUT", "out_of_memory": "OOM",
}  # fmt: skip
HARMLESS = ("unavailable", "unsupported", "skipped")
_LEGEND = (
    "the machine's drift is taken out, and the tables below have the plain means. After each "
    "figure come its 95% interval and its ratio to the fastest, with ? where that is undecided."
)


class Footnotes:
    def __init__(self) -> None:
        self._notes: dict[str, tuple[str, set[str]]] = {}  # by text: its mark, and the figures seen

    def mark(self, text: str, figure: str | None = None) -> str:
        """Return a footnote's mark, and add the footnote if it is new. `figure` replaces {}."""
        mark, figures = self._notes.setdefault(text, (f"[{len(self._notes) + 1}]", set()))
        if figure:
            figures.add(figure)
        return mark

    def mark_warning(self, warning: CellWarning) -> str:
        text = f"{warning.code}: {warning.template or warning.message}; {warning.remedy}"
        return self.mark(text, warning.figure)

    def items(self) -> list[tuple[str, str]]:
        return [
            (mark, text.format(_span(figures)) if figures else text)
            for text, (mark, figures) in self._notes.items()
        ]


def grid_markdown(results: Results) -> str:
    return "# Comparison grid\n\n" + markdown(blocks(results))


def blocks(results: Results, command: list[str] | None = None) -> Iterator[Block]:
    workloads = by_model(results.workloads)
    if results.gate:
        yield from compare.blocks(model_changes(results), interleaved=True)
    yield _preamble(results)
    for key, cells in by_model(results.cells).items():
        yield Heading(title(results, cells[0]))
        yield from _model(cells, workloads.get(key, []))
    yield from machines.blocks(results)
    yield from map(tuning.candidates, results.searches)
    if not results.gate:
        yield from conclusion(results, command)


def conclusion(results: Results, command: list[str] | None) -> Iterator[Block]:
    yield from tuning.blocks(results, command)
    if not results.searches or by_model(results.cells).keys() - advice.tuned(results):
        yield Heading("Recommendation")
        yield advice.items(results, command)


def title(results: Results, cell: Cell) -> str:
    """Return the title of the cell's model."""
    return (
        f"{cell.model} on {results.machine_of(cell).name}" if results.machines[1:] else cell.model
    )


def grids(cells: list[Cell], footnotes: Footnotes) -> Iterator[Table]:
    """Yield one grid for each load."""
    for load in sorted(
        {cell.spec.load for cell in cells}, key=lambda load: (load.served, load.order)
    ):
        yield _grid([cell for cell in cells if cell.spec.load == load], footnotes)


def by_speed(cells: list[Cell]) -> list[str]:
    """List the targets, the fastest over all columns first and the unranked last."""
    ratios: dict[str, list[float]] = {cell.target: [] for cell in cells}
    for cell in cells:
        ratios[cell.target] += [cell.ratio] if cell.ratio else []
    return sorted(ratios, key=lambda target: fmean(ratios[target] or [math.inf]))


def _preamble(results: Results) -> Items:
    items = []
    for machine in results.machines:
        items.append((f"{machine.name}:", wording.system_in(results, machine)))
        if versions := wording.versions(c for c in results.cells if c.machine == machine.id):
            items.append(("Runtimes:", ", ".join(versions)))
    methods = dict.fromkeys(wording.method(run.settings) for run in results.runs)
    items += [("Method:", method) for method in methods]
    items += [("Method:", text) for text in wording.explanations(results)]
    items.append(("Figures:", _LEGEND))
    return Items(items)


def _model(cells: list[Cell], workloads: list[WorkloadRecord]) -> Iterator[Block]:
    if workloads:
        yield workload_items(workloads)
    footnotes = Footnotes()
    yield from grids(cells, footnotes)
    if below := footnotes.items() + notes(cells):
        yield Items(below)
    yield from details.tables([cell for cell in cells if cell.mean_ms is not None])


def workload_items(workloads: list[WorkloadRecord]) -> Items:
    """Describe a model's weights and inputs."""
    first = workloads[0]
    inputs = [
        f"{info.name} {info.dtype} [{', '.join(map(str, info.shape))}] ({info.origin})"
        for info in first.inputs
    ]
    stored = f", stored as {first.precision}" if first.precision != "fp32" else ""
    at = f" at {wording.batch(first.batch_size)}" if len(workloads) > 1 else ""
    own_notes = dict.fromkeys(note for workload in workloads for note in workload.notes)
    commit = f", commit {first.commit[:12]}" if first.commit else ""
    return Items(
        [
            ("Weights:", first.weights + stored + commit),
            (f"Inputs{at}:", "; ".join(inputs) or "none"),
            *(("Note:", note) for note in own_notes),
        ]
    )


def _grid(cells: list[Cell], footnotes: Footnotes) -> Table:
    targets = {name: row for row, name in enumerate(by_speed(cells))}
    batches = list(dict.fromkeys(cell.batch_size for cell in cells))
    rows = [[target, *[""] * len(batches)] for target in targets]
    styles = {}
    for at, size in enumerate(batches, 1):
        column = [cell for cell in cells if cell.batch_size == size]
        parts = [_figure_parts(cell) for cell in column]
        widths = [max(map(len, texts)) for texts in zip(*parts, strict=True)]
        for cell, (value, interval, ratio) in zip(column, parts, strict=True):
            aligned = value.rjust(widths[0]), interval.ljust(widths[1]), ratio.ljust(widths[2])
            entry = " ".join(filter(None, aligned)) if value else MARKS[cell.status]
            marks = "".join(_marks(cell, footnotes))
            rows[targets[cell.target]][at] = f"{entry} {marks}".rstrip()
            styles[targets[cell.target], at] = _style(cell)
    caption = wording.caption(cells[0].spec.load)
    header = ["target", *map(wording.batch, batches)]
    return Table(caption, header, rows, numeric=False, styles=styles)


def _figure_parts(cell: Cell) -> tuple[str, str, str]:
    if cell.mean_ms is None:
        return "", "", ""
    marks = wording.standing(cell), wording.choice_mark(cell)
    return *wording.headline(cell), ", ".join(filter(None, marks))


def _style(cell: Cell) -> str:
    if cell.is_valid:
        return "bold green" if cell.recommended else "yellow" if cell.ruled_out else ""
    return "dim" if cell.status in HARMLESS else "red"


def _marks(cell: Cell, footnotes: Footnotes) -> Iterator[str]:
    if cell.status != "ok":
        yield footnotes.mark(
            cell.status
            + (f" in {cell.phase}" if cell.phase and cell.status not in HARMLESS else "")
            + f": {cell.reason}"
            + (f"; {cell.remedy}" if cell.remedy else "")
            + (f" (see {cell.log})" if cell.log and cell.status not in HARMLESS else "")
        )
    elif cell.ruled_out:
        yield footnotes.mark(f"{wording.state(cell)}: {cell.ruled_out}")
    yield from map(footnotes.mark_warning, cell.warnings)


def notes(cells: list[Cell]) -> list[tuple[str, str]]:
    """List each note once, with the targets that it applies to."""
    targets: dict[str, dict[str, None]] = {}
    for cell in cells:
        device = cell.actual.device_name or cell.spec.device_name
        named = [f"the device is {device}"] if device and cell.spec.device != "cpu" else []
        for note in named + cell.notes:
            targets.setdefault(note, {})[cell.target] = None
    return [(f"{', '.join(names)}:", note) for note, names in targets.items()]


def _span(figures: set[str]) -> str:
    ordered = sorted(figures, key=float)
    return "-".join(dict.fromkeys(ordered[:1] + ordered[-1:]))
